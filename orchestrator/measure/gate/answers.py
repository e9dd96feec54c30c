"""Checks on what the model said."""

import re

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.gate.evidence import NOTHING_ANSWERED, Evidence, Finding, pass_if, quoted
from orchestrator.measure.gate.thinking import ran_out_of_budget
from orchestrator.measure.suites.numbers import read_number

_RULES = r"-=_*#. "  # drawn in long runs by healthy Markdown
_DEGENERATE = re.compile(
    rf"\ufffd|([^{_RULES}])\1{{23}}|(?![{_RULES}|:]{{8}})(.{{2,80}}?)\2{{11}}|(.)\3{{199}}", re.DOTALL
)


def all_answered(evidence: Evidence) -> Finding:
    count = f"{len(evidence.answered)} of {evidence.expected_items} items answered"
    if failed := [row for row in evidence.rows if row.reply.error]:
        fix = "Read the server's log; for a slow box, raise gate.request_timeout_s."
        return Finding("fail", f"{count}; {failed[0].id} ({failed[0].reply.error_kind}): {failed[0].reply.error}", fix)
    if len(evidence.answered) < evidence.expected_items:
        return Finding("fail", f"{count}; stopped early: {evidence.stopped_early}")
    return Finding("pass", count)


def empty_answers(evidence: Evidence) -> Finding:
    """Fails on an empty answer, unless the reasoning budget or max_tokens cut it off: those have their own checks."""
    if not evidence.answered:
        return NOTHING_ANSWERED
    blank = [row for row in evidence.answered if not row.reply.content.strip()]
    empty = [row for row in blank if not row.truncated and not ran_out_of_budget(row.reply, evidence.claims)]
    if empty:
        detail = f"{len(empty)} empty, first {empty[0].id} (finish_reason {empty[0].reply.finish_reason})"
        return Finding("fail", detail, "The template or the reasoning parser is losing the answer: check both.")
    return Finding("pass", "none")


def truncation(evidence: Evidence) -> Finding:
    if not evidence.answered:
        return NOTHING_ANSWERED
    count, settings = sum(row.truncated for row in evidence.answered), evidence.settings
    detail = f"{count} cut off by max_tokens {settings.max_tokens} (allowed: {settings.max_truncated})"
    fix = "Set a reasoning_budget, or raise gate.max_tokens or gate.max_truncated."
    return pass_if(count <= settings.max_truncated, detail, fix)


def degenerate_text(evidence: Evidence) -> Finding:
    if not evidence.replies:
        return NOTHING_ANSWERED
    for reply in evidence.replies:
        if found := _DEGENERATE.search(reply.content) or _DEGENERATE.search(reply.reasoning):
            return Finding("fail", f"a reply holds {quoted(found[0], 30)}", "Try an f16 KV cache, then another quant.")
    return Finding("pass", "no long repeats or broken characters")


def accuracy(evidence: Evidence) -> Finding:
    finished = [row for row in evidence.answered if not row.truncated]
    if not finished:
        return Finding("unknown", "no answer was finished")
    right = sum(row.score == "correct" for row in finished)
    scale = sum(row.score == "scale_error" for row in finished)
    floor = evidence.settings.min_accuracy
    detail = f"{right} of {len(finished)} right, {scale} off by scale (floor: {floor:.0%})"
    fix = "Read gate-rows.jsonl; suspect the quant, the KV types or the template."
    return pass_if(right / len(finished) >= floor, detail, fix)


def dividend_echo(evidence: Evidence) -> Finding:
    reply = evidence.division_streamed or Reply()
    if reply.error or not reply.content.strip():
        return Finding("unknown", f"81 / 9 got no answer: {reply.error or 'it was empty'}")
    result = read_number(re.sub(r"81\s*(?:/|÷|\\div|divided by)\s*9", "", reply.content))
    if result == 9:
        return Finding("pass", "81 / 9 = 9")
    if result == 81:
        fix = 'Reported with thinking off: try reasoning = "on".'
        return Finding("fail", "81 / 9 was answered with the dividend, 81", fix)
    return Finding("fail", f"81 / 9 was answered with {quoted(reply.content)}", "Suspect the quant or the KV types.")


def says_the_same(first: Reply, second: Reply) -> bool:
    def essence(reply: Reply) -> tuple[bool, bool, float | None]:
        return bool(reply.content.strip()), bool(reply.reasoning.strip()), read_number(reply.content)

    return essence(first) == essence(second)


def stream_agreement(evidence: Evidence) -> Finding:
    streamed, plain = evidence.division_streamed, evidence.division_plain
    if streamed is None or plain is None:
        return Finding("unknown", "the question was not asked both ways")
    for way, reply in (("streamed", streamed), ("plain", plain)):
        if reply.error:
            return Finding("fail", f"the {way} request failed: {reply.error}")
    if says_the_same(streamed, plain):
        return Finding("pass", "streamed and plain replies agree")
    detail = f"streamed {_in_brief(streamed)}, plain {_in_brief(plain)}"
    return Finding("fail", detail, "The streaming reasoning parser is at fault: change the pin.")


def _in_brief(reply: Reply) -> str:
    return f"{quoted(reply.content, 30)} {'with' if reply.reasoning else 'without'} reasoning"
