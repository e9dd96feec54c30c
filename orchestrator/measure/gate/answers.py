"""Checks on the model's answers: that they arrive, that they are whole, and that they are right."""

from msgspec import Struct

from orchestrator.endpoint.reply import ErrorKind, Reply
from orchestrator.files import quoted
from orchestrator.measure.gate.cache import sign_of_cutting
from orchestrator.measure.gate.evidence import (
    NOT_REACHED,
    NOTHING_ANSWERED,
    Evidence,
    Finding,
    Reading,
    Trouble,
    pass_if,
)
from orchestrator.measure.gate.text import never_thinks, ran_out_of_budget
from orchestrator.measure.statistics import wilson_interval
from orchestrator.measure.suites.plain_numbers import answer_to_division
from orchestrator.measure.suites.recall import DEPTHS
from orchestrator.measure.suites.suite import Row
from orchestrator.units import format_list


class _Score(Struct, frozen=True):
    """A score counts the right answers among those that were finished: neither failed nor cut off."""

    right: int
    finished: int

    @classmethod
    def of(cls, rows: list[Row]) -> "_Score":
        finished = [row for row in rows if not row.reply.error and not row.truncated]
        return cls(sum(row.score == "correct" for row in finished), len(finished))

    def is_below(self, floor: float) -> bool:
        return self.right / self.finished < floor

    def is_clearly_below(self, floor: float) -> bool:
        """Return True if the score is further below the floor than chance can explain."""
        interval = wilson_interval(self.right, self.finished)
        return interval is not None and interval[1] < floor


def all_answered(evidence: Evidence) -> Finding:
    """Check that no request failed, and that every item was answered."""
    count = f"{len(evidence.answered)} of {evidence.expected_items} items answered"
    for name, reply in _replies_that_must_arrive(evidence).items():
        if not reply.error:
            continue
        fix = "Read the server's log."
        if reply.error_kind is ErrorKind.TIMEOUT:
            fix = "Read the server's log; for a slow box, raise --timeout or gate.request_timeout_s."
        return Finding("fail", f"{count}; the request for {name} failed ({reply.error_kind}): {reply.error}", fix)
    if not evidence.readings:
        return NOT_REACHED
    if len(evidence.answered) < evidence.expected_items:
        return Finding("fail", f"{count}; stopped early: {evidence.stopped_early}")
    return Finding("pass", count)


def empty_answers(evidence: Evidence) -> Finding:
    """Check that no answer is empty. Answers lost to max_tokens or to the reasoning budget have their own checks."""
    if not evidence.answered:
        return NOTHING_ANSWERED
    blank = [row for row in evidence.answered if not row.reply.content.strip()]
    unexplained = [row for row in blank if not row.truncated and not ran_out_of_budget(row.reply, evidence.claims)]
    if not unexplained:
        return Finding("pass", "no answer is empty")
    first = unexplained[0]
    detail = f"empty answers: {len(unexplained)}; the first is {first.id} (finish_reason {first.reply.finish_reason})"
    return Finding("fail", detail, Trouble.LEAKED_MARKUP)


def truncation(evidence: Evidence) -> Finding:
    """Check that max_tokens cut off no more answers than the settings allow."""
    if not evidence.answered:
        return NOTHING_ANSWERED
    settings = evidence.settings
    cut_off = sum(row.truncated for row in evidence.answered)
    detail = f"{cut_off} cut off by max_tokens {settings.max_tokens} (allowed: {settings.max_truncated})"
    return pass_if(cut_off <= settings.max_truncated, detail, _fix_for_cut_answers(evidence))


def accuracy(evidence: Evidence) -> Finding:
    """Check that enough items are right: of all together, and of each document as far as its few items can show."""
    floor = evidence.settings.min_accuracy
    total = _Score.of(evidence.rows)
    if not total.finished:
        return Finding("unknown", "no answer was finished")

    has_failed = total.is_below(floor)
    low_readings = []
    each_document = []
    for reading in evidence.readings:
        score = _Score.of(reading.rows)
        if not score.finished:
            continue
        each_document.append(f"{reading.name} {score.right} of {score.finished}")
        if score.is_below(floor):
            low_readings.append(reading)
        if score.is_clearly_below(floor):
            has_failed = True

    scale_errors = sum(row.score == "scale_error" for row in evidence.rows)
    detail = (
        f"{total.right} of {total.finished} right ({', '.join(each_document)}), "
        f"{scale_errors} wrong only in scale (floor: {floor:.0%})"
    )
    if has_failed:
        return _explain_low_accuracy(detail, low_readings)
    for reading in evidence.readings:
        cut_off = sum(row.truncated for row in reading.rows)
        if cut_off > len(reading.rows) / 2:
            detail += f"; {cut_off} of {reading.name}'s {len(reading.rows)} answers were cut off, so it is not judged"
            return Finding("unknown", detail, _fix_for_cut_answers(evidence))
    if low_readings:
        return Finding("warn", f"{detail}; {low_readings[0].name} is below the floor, but chance could explain that")
    return Finding("pass", detail)


def dividend_echo(evidence: Evidence) -> Finding:
    """Check that the model answers 81 / 9 with 9. A known fault is to answer with the dividend."""
    reply = evidence.division
    if reply.error:
        return Finding("unknown", f"81 / 9 got no answer: {reply.error}")
    if not reply.content.strip():
        reason = "max_tokens cut it off" if reply.is_cut_off else "the reply was empty"
        return Finding("unknown", f"81 / 9 got no answer: {reason}")

    answer = answer_to_division(reply.content)
    if answer == 9:
        return Finding("pass", "81 / 9 = 9")
    if answer == 81:
        fix = "For a model too small to divide, make dividend_echo advisory."
        if not reply.reasoning and not never_thinks(evidence):
            fix = f'Some models do this with thinking off: try reasoning = "on". {fix}'
        return Finding("fail", "81 / 9 was answered with the dividend, 81", fix)
    return Finding("fail", f"81 / 9 was answered with {quoted(reply.content)}", Trouble.NOISE)


def recall(evidence: Evidence) -> Finding:
    """Check that the server reads the whole of a long prompt, by asking for the codes that were planted in it.

    Any working model can find such a code.
    """
    lost_codes = 0
    losses = []
    recalled = []
    for reading in evidence.readings:
        lost_codes += len(reading.lost_depths)
        if reading.lost_depths:
            losses.append(f"{reading.label} lost the {format_list(reading.lost_depths)}")
        if reading.was_recalled:
            recalled.append(reading.label)
    detail = "; ".join(losses)
    if recalled:
        proof = f"found the codes at the {format_list(list(DEPTHS))} of {format_list(recalled)}"
        detail = "; ".join([*losses, proof])

    allowed = evidence.settings.max_lost_codes
    if lost_codes > allowed:
        was_cut = any(map(sign_of_cutting, evidence.readings))
        return Finding("fail", detail, Trouble.PROMPT_CUT if was_cut else Trouble.LOST_CODES)
    if any(len(reading.found_at) < len(DEPTHS) for reading in evidence.readings):  # all_answered says why
        return Finding("skipped", "the gate stopped before every code was asked for")
    if lost_codes:
        return Finding("pass", f"{detail} (lost codes allowed: {allowed})")
    return Finding("pass", detail)


def _replies_that_must_arrive(evidence: Evidence) -> dict[str, Reply]:
    """Return the replies whose errors count against `all_answered`, by the name of what was asked.

    An exercise judges its own errors, so its replies count here only if the server stopped answering.
    """
    replies = {"81 / 9": evidence.division}
    for reading in evidence.readings:
        for row in reading.all_rows:
            replies[row.id] = row.reply
    for exchange in evidence.exchanges:
        if exchange.reply.server_is_gone:
            replies[exchange.check] = exchange.reply
    return replies


def _fix_for_cut_answers(evidence: Evidence) -> str:
    """Return the fix for answers that max_tokens cut off. A budget helps only if it was their reasoning that ran on."""
    if not any(row.truncated and row.reply.reasoning for row in evidence.answered):
        return "Raise gate.max_tokens or gate.max_truncated."
    verb = "Set a" if evidence.claims.reasoning_budget is None else "Lower"
    return f"{verb} reasoning_budget, or raise gate.max_tokens or gate.max_truncated."


def _explain_low_accuracy(detail: str, low_readings: list[Reading]) -> Finding:
    """Return the failure. It blames the model if each of these documents passed recall, and the set-up otherwise."""
    if all(reading.was_recalled for reading in low_readings):
        detail += "; the server reads its prompt, so the model may be too weak for these questions"
        return Finding("fail", detail, "If this model is known to be small, make accuracy advisory and require recall.")
    return Finding("fail", detail, Trouble.NOISE)
