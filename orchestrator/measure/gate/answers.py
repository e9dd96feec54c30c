"""Checks on what the model said.

Does the server read the whole of a long prompt? Any working model can find a code in it.

The user's own cases, every one of which must be met.
"""

import re

from orchestrator.endpoint.reply import ErrorKind, Exchange, Reply
from orchestrator.files import quoted
from orchestrator.measure.gate.evidence import NOT_REACHED, NOTHING_ANSWERED, Asker, Evidence, Finding, Reading, pass_if
from orchestrator.measure.gate.text import ran_out_of_budget
from orchestrator.measure.statistics import wilson_interval
from orchestrator.measure.suites.numbers import read_number
from orchestrator.measure.suites.own_cases import OwnCases
from orchestrator.measure.suites.recall import DEPTHS
from orchestrator.measure.suites.suite import Miss, Row, ask


def all_answered(evidence: Evidence) -> Finding:
    count = f"{len(evidence.answered)} of {evidence.expected_items} items answered"
    asked = {"81 / 9": evidence.division_streamed or Reply()}
    asked |= {row.id: row.reply for reading in evidence.readings for row in reading.rows + reading.recall_rows}
    asked |= {exchange.check: exchange.reply for exchange in evidence.exchanges if exchange.reply.server_is_gone}
    for name, reply in asked.items():
        if reply.error:
            return Finding("fail", f"{count}; {name} ({reply.error_kind}): {reply.error}", _fix_for(reply))
    if not evidence.readings:
        return NOT_REACHED
    if len(evidence.answered) < evidence.expected_items:
        return Finding("fail", f"{count}; stopped early: {evidence.stopped_early}")
    return Finding("pass", count)


def _fix_for(failed: Reply) -> str:
    if failed.error_kind is ErrorKind.TIMEOUT:
        return "Read the server's log; for a slow box, raise --timeout or gate.request_timeout_s."
    return "Read the server's log."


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


def _finished(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not (row.reply.error or row.truncated)]


def _score(rows: list[Row]) -> tuple[int, int]:
    finished = _finished(rows)
    return sum(row.score == "correct" for row in finished), len(finished)


def accuracy(evidence: Evidence) -> Finding:
    """The floor holds for all items together, and for each document as far as its few items can show."""
    (right, finished), floor = _score(evidence.rows), evidence.settings.min_accuracy
    if not finished:
        return Finding("unknown", "no answer was finished")
    scores = [(reading, *_score(reading.rows)) for reading in evidence.readings if _finished(reading.rows)]
    each = ", ".join(f"{reading.name} {good} of {count}" for reading, good, count in scores)
    scale = sum(row.score == "scale_error" for row in evidence.rows)
    detail = f"{right} of {finished} right ({each}), {scale} off by scale (floor: {floor:.0%})"
    low = [reading for reading, good, count in scores if good / count < floor]
    clearly_low = any((wilson_interval(good, count) or (0, 1))[1] < floor for _, good, count in scores)
    if right / finished < floor or clearly_low:
        return _low_accuracy(detail, low)
    for reading in evidence.readings:
        cut_off = sum(row.truncated for row in reading.rows)
        if cut_off > len(reading.rows) / 2:
            detail += f"; {cut_off} of {reading.name}'s {len(reading.rows)} answers were cut off, so it is not judged"
            return Finding("unknown", detail, "Raise gate.max_tokens, or set a reasoning_budget.")
    if low:
        return Finding("warn", f"{detail}; {low[0].name} is below it, by no more than chance")
    return Finding("pass", detail)


def _low_accuracy(detail: str, low: list[Reading]) -> Finding:
    if all(reading.was_recalled for reading in low):
        detail += "; the server reads its prompt, so the model may be too weak for these questions"
        return Finding("fail", detail, "If this model is known to be small, make accuracy advisory and require recall.")
    return Finding("fail", detail, "Read gate-rows.jsonl; suspect the quant, the KV types or the template.")


def dividend_echo(evidence: Evidence) -> Finding:
    reply = evidence.division_streamed or Reply()
    if reply.error or not reply.content.strip():
        reason = "max_tokens cut it off" if reply.is_cut_off else "it was empty"
        return Finding("unknown", f"81 / 9 got no answer: {reply.error or reason}")
    result = read_number(re.sub(r"81\s*(?:/|÷|\\div|divided by)\s*9", "", reply.content))
    if result == 9:
        return Finding("pass", "81 / 9 = 9")
    if result == 81:
        fix = 'Reported with thinking off: try reasoning = "on".'
        return Finding("fail", "81 / 9 was answered with the dividend, 81", fix)
    fix = "Suspect the quant or the KV types. For a model too small to divide, make dividend_echo advisory."
    return Finding("fail", f"81 / 9 was answered with {quoted(reply.content)}", fix)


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


def recall(evidence: Evidence) -> Finding:
    readings = evidence.readings
    losses = [f"{reading.label} lost the {_listed(reading.lost_depths)}" for reading in readings if reading.lost_depths]
    recalled = [reading.label for reading in readings if reading.was_recalled]
    proof = f"the {_listed(list(DEPTHS))} of {_listed(recalled)}"
    lost, allowed = sum(len(reading.lost_depths) for reading in readings), evidence.settings.max_lost_codes
    detail = "; ".join(losses + [f"found {proof}"] * bool(recalled))
    if lost > allowed:
        fix = "Suspect RoPE or YaRN flags, a quantised KV cache, or a cut prompt. gate-replies.jsonl has the replies."
        return Finding("fail", detail, fix)
    if any(len(reading.found_at) < len(DEPTHS) for reading in readings):  # all_answered says why
        return Finding("skipped", "the gate stopped before every code was asked for")
    if lost:
        return Finding("pass", f"{detail} (lost codes allowed: {allowed})")
    return Finding("pass", f"found the codes at {proof}")


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


_FAILURES_SHOWN = 5


def suite(asker: Asker) -> Finding:
    evidence, met = asker.evidence, 0
    if not evidence.settings.suites:
        return Finding("skipped", "none is given", "Name a file with --suite or gate.suites.")
    own = OwnCases(evidence.settings)
    documents = own.documents(asker.client, evidence.facts.ctx_per_slot, asker.progress, for_gate=True)
    for number, document in enumerate(documents):
        (case,) = document.cases
        asker.working(f"case {case.label}", number, len(documents))
        row = ask(asker.client, document, case, evidence.settings, warm=False)
        asker.keep(Exchange("suite", case.request, row.reply))
        if row.score == "correct":
            met += 1
        else:
            evidence.suite_failures.append(Miss.of(case, row))
        if row.reply.server_is_gone:
            break
    lines = [f"{met} of {len(documents)} cases of {own.corpus} are met", *evidence.suite_failures[:_FAILURES_SHOWN]]
    if len(evidence.suite_failures) > _FAILURES_SHOWN:
        lines.append(f"and {len(evidence.suite_failures) - _FAILURES_SHOWN} more, in gate.json")
    return Finding("fail" if evidence.suite_failures else "pass", "\n".join(map(str, lines)))
