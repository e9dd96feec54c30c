"""The check that overlapping requests do not disturb each other.

It sends many short requests at once, each with a code of its own, and asks each for its code.
"""

import threading
from queue import Empty, SimpleQueue
from typing import Any

import httpx
from msgspec import Struct

from orchestrator.endpoint.reply import Exchange, Reply
from orchestrator.files import quoted
from orchestrator.measure.gate.evidence import Asker, Finding, Trouble, user_message
from orchestrator.measure.suites.recall import AccessCode, rival_codes, searchable_text, short_text

_REQUESTS = 60
_FILLER_TOKENS = (0, 10, 20, 40, 200)  # the requests take these lengths in turn
_REPLY_TOKENS = 128
_MIN_CONTEXT_SHARE_TOKENS = 128
_MOST_AT_ONCE = 8
_AT_ONCE_IF_UNKNOWN = 4
_MOST_ASKED_AGAIN = 8
_RIGHT_ALONE_TO_FAIL = 3


class _Call(Struct):
    """A call is one request, with the code that it was given and the reply that it got."""

    code: AccessCode
    request: dict[str, Any]
    reply: Reply


def isolation(asker: Asker) -> Finding:
    """Check that each of many overlapping requests gets its own answer."""
    evidence = asker.evidence
    slots = evidence.facts.slots or evidence.claims.slots
    if slots == 1:
        return Finding("skipped", "the server has one slot")

    at_once = min(slots or _AT_ONCE_IF_UNKNOWN, _MOST_AT_ONCE)
    codes = rival_codes(asker.chance, _REQUESTS)
    calls = _send_overlapping(asker, codes, at_once)

    crossed = [call for call in calls if _has_another_code(call, codes)]
    if crossed:
        detail = (
            f"{len(crossed)} of {len(calls)} replies hold another request's code: "
            f"the one that was given {crossed[0].code.digits} said {quoted(crossed[0].reply.content)}"
        )
        return Finding("fail", detail, Trouble.CROSSED_REQUESTS)

    failed = [call for call in calls if call.reply.error]
    if not failed:
        return _judge_missing_codes(asker, calls, at_once)
    first = failed[0]
    if slots is None and all(call.reply.http_status == httpx.codes.TOO_MANY_REQUESTS for call in failed):
        return Finding("warn", f"the server declines {at_once} requests at once: {first.reply.error}")
    detail = f"{len(failed)} of {len(calls)} overlapping requests failed: {first.reply.error}"
    if not first.reply.server_is_gone and not _send_alone(asker, first).error:
        detail += "; sent alone, the same request is answered"
    return Finding("fail", detail, Trouble.CROSSED_REQUESTS)


def _send_overlapping(asker: Asker, codes: list[AccessCode], at_once: int) -> list[_Call]:
    """Send a request for each code, `at_once` at a time, and stop at the first error or crossed reply.

    Each sender starts its next request as its last one ends, so that prefill and decoding mix.
    """
    waiting: SimpleQueue[tuple[AccessCode, dict[str, Any]]] = SimpleQueue()
    for number, code in enumerate(codes):
        waiting.put((code, _build_request(asker, code, number, at_once)))
    calls: list[_Call] = []
    stop = threading.Event()

    def send() -> None:
        while not stop.is_set():
            try:
                code, request = waiting.get_nowait()
            except Empty:
                return
            call = _Call(code, request, asker.client.complete(request))
            calls.append(call)
            if call.reply.error or _has_another_code(call, codes):
                stop.set()

    # These are daemon threads, and not a pool, so that Ctrl-C does not wait for a server that hangs.
    senders = [threading.Thread(target=send, daemon=True) for _ in range(at_once)]
    try:
        for sender in senders:
            sender.start()
        for sender in senders:
            while sender.is_alive():
                asker.working(f"overlapping requests, {len(calls)} of {len(codes)}")
                sender.join(0.5)
    finally:
        stop.set()
    for call in calls:
        asker.keep(Exchange("isolation", call.request, call.reply))
    return calls


def _build_request(asker: Asker, code: AccessCode, number: int, at_once: int) -> dict[str, Any]:
    """Build a request that states a code and asks for it. The slots may share one cache, so it is kept small."""
    evidence = asker.evidence
    share_tokens = evidence.facts.context_tokens // at_once - evidence.shared_opening_tokens
    quarter_tokens = max(share_tokens, _MIN_CONTEXT_SHARE_TOKENS) // 4
    filler_tokens = min(_FILLER_TOKENS[number % len(_FILLER_TOKENS)], quarter_tokens)
    max_tokens = min(evidence.settings.max_tokens, _REPLY_TOKENS, quarter_tokens)

    # Thinking in every reply would take longer than the documents do.
    fields = {"max_tokens": max(max_tokens, 1), **asker.without_thinking}

    case = code.cases()[0]
    prompt = f"{short_text(code, asker.chance, filler_tokens)}\n\n{case.question}"
    return asker.request([user_message(prompt)], case.scorer, **fields)


def _has_another_code(call: _Call, codes: list[AccessCode]) -> bool:
    text = searchable_text(call.reply)
    return any(code.digits in text for code in codes if code != call.code)


def _send_alone(asker: Asker, call: _Call) -> Reply:
    return asker.send("isolation", call.request)


def _judge_missing_codes(asker: Asker, calls: list[_Call], at_once: int) -> Finding:
    """Judge the replies that lack their own code. The model is to blame if the same requests fare no better alone."""
    missed = [call for call in calls if not call.code.is_in(call.reply)]
    asked_again = missed[:_MOST_ASKED_AGAIN]
    right_alone = 0
    for call in asked_again:
        if call.code.is_in(_send_alone(asker, call)):
            right_alone += 1

    right = len(calls) - len(missed)
    detail = f"{len(calls)} requests, {at_once} at once: {right} gave their own code, and none gave another's"
    if right_alone >= _RIGHT_ALONE_TO_FAIL and right_alone >= len(asked_again) - 1:
        detail += f"; {right_alone} of {len(asked_again)} that missed are right when sent alone"
        return Finding("fail", detail, Trouble.CROSSED_REQUESTS)
    if len(missed) > len(calls) / 2:
        return Finding("warn", f"{detail}; too few codes came back to be sure")
    return Finding("pass", detail)
