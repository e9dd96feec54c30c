"""Read the number that a model's answer gives, and judge whether it is the right one."""

import math
import re

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.schemas import answer_schema
from orchestrator.measure.suites.suite import Score

_TOLERANCE = 0.005
_WRONG_SCALES = (1e3, 1e6, 1e-3, 1e-6)
_SCALE_BY_WORD = {
    "thousand": 1e3,
    "k": 1e3,
    "million": 1e6,
    "m": 1e6,
    "mm": 1e6,
    "billion": 1e9,
    "b": 1e9,
    "bn": 1e9,
    "trillion": 1e12,
    "t": 1e12,
}

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b\.?"
_DIGITS_THAT_ARE_NO_FIGURE = re.compile(
    rf"\b{_MONTH} (?:\d{{4}}|\d{{1,2}}(?:st|nd|rd|th)?(?:,? \d{{4}})?)\b(?!,\d)"  # March 2025; March 3rd, 2025
    rf"|\b\d{{1,2}} {_MONTH},? \d{{4}}\b"  # 3 March 2025
    r"|\b\d{4}-\d\d-\d\d\b|\b\d\d?/\d\d?/\d{2,4}\b"  # 2025-03-03; 3/3/25
    r"|\b(?:fiscal(?: year)?|FY) ?\d{2,4}\b(?![,.]\d)"
    r"|\b10-[KQ]\b|\b(?:item|note|page) \d+\b",
    re.IGNORECASE,
)
_NUMBER = re.compile(
    r"(?P<lead>(?:[-\u2212(]|\$ ?|USD ?){0,3})(?<![\w.])"
    r"(?P<digits>(?:\d{1,3}(?:[,\u202f\u00a0 ]\d{3}(?!\d))+|\d+)(?:\.\d+)?(?:e\+?\d{1,2})?)"
    r"(?P<close>\))?"
    r"(?: ?(?P<scale>thousand|million|billion|trillion|bn|mm|[kmbt])s?\b)?"
    r"(?P<percent> ?%)?",
    re.IGNORECASE,
)
_CONCLUSION = re.compile(r"\banswer\b\W{0,3}(?:is|:)|=|\\boxed", re.IGNORECASE)


class NumberScorer:
    """This scores a reply by the number that it gives. See `score_number`."""

    schema = answer_schema(r"^-?[0-9]{1,15}(\.[0-9]{1,2})?$")

    def read(self, reply: Reply) -> float | None:
        if reply.is_cut_off:  # it may end in half a number
            return None
        return read_number(reply.content)

    def score(self, reply: Reply, expected: float) -> Score:
        return score_number(self.read(reply) or 0, expected)


def read_number(answer: str, *, last: bool = False) -> float | None:
    """Return the number that a text gives as its answer, or None if it gives none.

    A last line that is only a number wins. Next comes what follows "the answer is" or "=", and then the whole text.
    Among numbers that look equally like an amount the first is taken, or the `last`.
    """
    after_thinking = answer.rpartition("</think>")[2]
    text = _DIGITS_THAT_ARE_NO_FIGURE.sub(" ", after_thinking.replace("*", "")).strip()
    last_line = text.rpartition("\n")[2]
    if match := _NUMBER.fullmatch(last_line.strip(" .`")):
        return _value(match)

    conclusion = _CONCLUSION.split(text)[-1]
    for part in (conclusion, text):
        candidates = [match for match in _NUMBER.finditer(part) if not match["percent"]]
        if last:
            candidates.reverse()
        if candidates:
            return _value(min(candidates, key=_doubt))
    return None


def score_number(answer: float, expected: float) -> Score:
    """Return "correct" within 0.5%, "scale_error" if only a factor of a thousand or a million is wrong, or "wrong"."""
    if _is_near(answer, expected):
        return "correct"
    if any(_is_near(answer * scale, expected) for scale in _WRONG_SCALES):
        return "scale_error"
    return "wrong"


def _is_near(answer: float, expected: float) -> bool:
    return abs(answer - expected) <= abs(expected) * _TOLERANCE


def _doubt(match: re.Match[str]) -> int:
    """Return 0 for a number that looks like an amount, 2 for one that may be a year, and 1 for any other."""
    if "$" in match["lead"] or match["scale"] or not match["digits"].isdecimal():
        return 0
    if re.fullmatch(r"(?:19|20)\d\d", match["digits"]):
        return 2
    return 1


def _value(match: re.Match[str]) -> float | None:
    """Return the value of a matched number, or None if it is too large for a float."""
    value = float(re.sub(r"[,\s]", "", match["digits"]))
    if match["scale"]:
        value *= _SCALE_BY_WORD.get(match["scale"].lower(), 1)
    if not math.isfinite(value):
        return None
    lead = match["lead"]
    has_minus = "-" in lead or "\u2212" in lead
    is_in_brackets = "(" in lead and match["close"] is not None  # as accountants write a loss
    if has_minus or is_in_brackets:
        return -value
    return value
