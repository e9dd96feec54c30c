"""Many short requests at once, each with a code of its own: does each get its own answer?"""

import threading
from queue import Empty, SimpleQueue
from typing import Any

import httpx
from msgspec import Struct

from orchestrator.endpoint.reply import Exchange, Reply
from orchestrator.files import quoted
from orchestrator.measure.gate.evidence import Asker, Evidence, Finding, Trouble, fix_for, user
from orchestrator.measure.suites.recall import Code, rival_codes, short_text

_REQUESTS = 60
_CHECK = "isolation"
_FILLER_TOKENS = (0, 10, 20, 40, 200)
_REPLY_TOKENS = 128
_MOST_AT_ONCE = 8
_AT_ONCE_IF_UNKNOWN = 4
_ASKED_AGAIN = 8


class _Call(Struct):
    code: Code
    request: dict[str, Any]
    reply: Reply


def isolation(asker: Asker) -> Finding:
    evidence = asker.evidence
    slots = evidence.facts.slots or evidence.claims.slots
    if slots == 1:
        return Finding("skipped", "the server has one slot")
    at_once = min(slots or _AT_ONCE_IF_UNKNOWN, _MOST_AT_ONCE)
    codes = rival_codes(asker.chance, _REQUESTS)
    calls = _overlapping(asker, codes, at_once)
    fix = fix_for(Trouble.CROSSED_REQUESTS, evidence)
    if crossed := [call for call in calls if _has_a_rivals_code(call, codes)]:
        detail = f"{len(crossed)} of {len(calls)} replies hold another request's code: "
        detail += f"the one that was given {crossed[0].code.digits} said {quoted(crossed[0].reply.content)}"
        return Finding("fail", detail, fix)
    if failed := [call for call in calls if call.reply.error]:
        if slots is None and all(call.reply.http_status == httpx.codes.TOO_MANY_REQUESTS for call in failed):
            return Finding("warn", f"it declines {at_once} requests at once: {failed[0].reply.error}")
        return _errors(asker, failed, len(calls), fix)
    return _misses(asker, calls, f"{len(calls)} requests, {at_once} at once", fix)


def _request(asker: Asker, code: Code, number: int, at_once: int) -> dict[str, Any]:
    evidence, case = asker.evidence, code.cases()[0]
    share = _share_of_context(evidence, at_once)
    filler_tokens = min(_FILLER_TOKENS[number % len(_FILLER_TOKENS)], share // 4)
    fields: dict[str, Any] = {"max_tokens": max(min(evidence.settings.max_tokens, _REPLY_TOKENS, share // 4), 1)}
    # Sixty thoughts would outlast the documents. But where the switch does nothing, it would only misdirect the parser.
    if evidence.rendered_on != evidence.rendered_off:
        fields["chat_template_kwargs"] = {"enable_thinking": False}
    prompt = f"{short_text(code, asker.chance, filler_tokens)}\n\n{case.question}"
    return asker.request([user(prompt)], case.scorer, **fields)


def _share_of_context(evidence: Evidence, at_once: int) -> int:
    """The slots may share one cache."""
    return max(evidence.facts.context_tokens // at_once - evidence.shared_opening_tokens, 128)


def _overlapping(asker: Asker, codes: list[Code], at_once: int) -> list[_Call]:
    """Each sender starts its next request as its last ends, so that prefill and decoding mix. A fault ends it."""
    waiting: SimpleQueue[tuple[Code, dict[str, Any]]] = SimpleQueue()
    for number, code in enumerate(codes):
        waiting.put((code, _request(asker, code, number, at_once)))
    calls: list[_Call] = []
    enough = threading.Event()

    def send() -> None:
        while not enough.is_set():
            try:
                code, request = waiting.get_nowait()
            except Empty:
                return
            call = _Call(code, request, asker.client.complete(request))
            calls.append(call)
            if call.reply.error or _has_a_rivals_code(call, codes):
                enough.set()

    # Daemon threads, not a pool: Ctrl-C must not wait for a server that hangs.
    senders = [threading.Thread(target=send, daemon=True) for _ in range(at_once)]
    try:
        for sender in senders:
            sender.start()
        for sender in senders:
            while sender.is_alive():
                asker.working(f"overlapping requests, {len(calls)} of {len(codes)}")
                sender.join(0.5)
    finally:
        enough.set()
    for call in calls:
        asker.keep(Exchange(_CHECK, call.request, call.reply))
    return calls


def _has_a_rivals_code(call: _Call, codes: list[Code]) -> bool:
    return any(code.is_in(call.reply) for code in codes if code != call.code)


def _alone(asker: Asker, call: _Call) -> Reply:
    reply = asker.client.complete(call.request)
    asker.keep(Exchange(_CHECK, call.request, reply))
    return reply


def _errors(asker: Asker, failed: list[_Call], sent: int, fix: str) -> Finding:
    first = failed[0]
    detail = f"{len(failed)} of {sent} overlapping requests failed: {first.reply.error}"
    if not first.reply.server_is_gone and not _alone(asker, first).error:
        detail += "; sent alone, the same request is answered"
    return Finding("fail", detail, fix)


def _misses(asker: Asker, calls: list[_Call], what: str, fix: str) -> Finding:
    """A reply without its code is the model's doing if the same request alone fares no better."""
    missed = [call for call in calls if not call.code.is_in(call.reply)]
    detail = f"{what}: {len(calls) - len(missed)} gave their own code, and none another's"
    again = missed[:_ASKED_AGAIN]
    right_alone = sum(call.code.is_in(_alone(asker, call)) for call in again)
    if right_alone >= 3 and right_alone >= len(again) - 1:
        detail += f"; {right_alone} of {len(again)} that missed are right when sent alone"
        return Finding("fail", detail, fix)
    if len(missed) > len(calls) / 2:
        return Finding("warn", f"{detail}; too few codes came back to be sure")
    return Finding("pass", detail)
