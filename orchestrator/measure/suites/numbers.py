"""The number that a model's answer gives, and whether it is the right one."""

import math
import re

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.schemas import answer_schema
from orchestrator.measure.suites.suite import Score

TOLERANCE = 0.005

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b\.?"
_NOT_FIGURES = re.compile(
    rf"\b{_MONTH} (?:\d{{4}}|\d{{1,2}}(?:st|nd|rd|th)?(?:,? \d{{4}})?)\b(?!,\d)|\b\d{{1,2}} {_MONTH},? \d{{4}}\b"
    r"|\b\d{4}-\d\d-\d\d\b|\b\d\d?/\d\d?/\d{2,4}\b|\b(?:fiscal(?: year)?|FY) ?\d{2,4}\b(?![,.]\d)"
    r"|\b10-[KQ]\b|\b(?:item|note|page) \d+\b",
    re.IGNORECASE,
)
_NUMBER = re.compile(
    r"(?P<lead>(?:[-\u2212(]|\$ ?|USD ?){0,3})(?<![\w.])"
    r"(?P<digits>(?:\d{1,3}(?:[,\u202f\u00a0 ]\d{3}(?!\d))+|\d+)(?:\.\d+)?(?:e\+?\d{1,2})?)"
    r"(?P<close>\))?(?: ?(?P<scale>thousand|million|billion|trillion|bn|mm|[kmbt])s?\b)?(?P<percent> ?%)?",
    re.IGNORECASE,
)
_SCALES = {"thousand": 1e3, "k": 1e3, "million": 1e6, "m": 1e6, "mm": 1e6}
_SCALES |= {"billion": 1e9, "b": 1e9, "bn": 1e9, "trillion": 1e12, "t": 1e12}
_CONCLUSION = re.compile(r"\banswer\b\W{0,3}(?:is|:)|=|\\boxed", re.IGNORECASE)


def read_number(answer: str, *, last: bool = False) -> float | None:
    """The number that a text gives as its answer.

    A last line that is only a number wins. Then comes what follows "the answer is" or "=", and then the whole text.
    Of several that look alike it is the first, or the `last`.
    """
    text = _NOT_FIGURES.sub(" ", answer.rpartition("</think>")[2].replace("*", "")).strip()
    if alone := _NUMBER.fullmatch(text.rpartition("\n")[2].strip(" .`")):
        return _value(alone)
    for part in (_CONCLUSION.split(text)[-1], text):
        if found := [match for match in _NUMBER.finditer(part) if not match["percent"]]:
            return _value(min(reversed(found) if last else found, key=_doubt))
    return None


def _doubt(match: re.Match[str]) -> int:
    """0 for what looks like an amount, 1 for any other number, and 2 for what may be a year."""
    if "$" in match["lead"] or match["scale"] or not match["digits"].isdecimal():
        return 0
    return 2 if re.fullmatch(r"(?:19|20)\d\d", match["digits"]) else 1


def _value(match: re.Match[str]) -> float | None:
    lead = match["lead"]
    negative = "-" in lead or "\u2212" in lead or ("(" in lead and match["close"])
    value = float(re.sub(r"[,\s]", "", match["digits"])) * _SCALES.get((match["scale"] or "").lower(), 1)
    if not math.isfinite(value):
        return None
    return -value if negative else value


class NumberScorer:
    """Right is within 0.5%. An answer in thousands or millions is told apart from one that is simply wrong."""

    schema = answer_schema(r"^-?[0-9]{1,15}(\.[0-9]{1,2})?$")

    def read(self, reply: Reply) -> float | None:
        return None if reply.is_cut_off else read_number(reply.content)  # it may end in half a number

    def score(self, reply: Reply, expected: float) -> Score:
        return score_number(self.read(reply) or 0, expected)


def score_number(answer: float, expected: float) -> Score:
    def near(factor: float) -> bool:
        return abs(answer * factor - expected) <= abs(expected) * TOLERANCE

    if near(1):
        return "correct"
    return "scale_error" if any(map(near, (1e3, 1e6, 1e-3, 1e-6))) else "wrong"
