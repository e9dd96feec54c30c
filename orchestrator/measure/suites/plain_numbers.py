r"""Read the number that a reply gives as its answer, as a person would. `numbers.py` has the conventions of filings.

A reply is first rewritten in one plain notation. Then its numbers are found, and one of them is chosen.

A broken server can send any text, so the work must grow only with its length. Each pattern here therefore either
looks at a bounded stretch, or cannot fail once it has entered a long run, as `\d+` with an optional rest cannot.
"""

import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

_LONGEST_NUMBER = 400  # characters, which is more than a float can hold
_NEARBY = 40  # characters

_UNITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_UNITS += ["thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_VALUE_BY_WORD = dict(zip(_UNITS + _TENS, [*range(20), *range(20, 100, 10)], strict=True))
_PARTS = ["half", "third", "quarter", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]
_POWER_BY_WORD = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "bn": 9, "trillion": 12}
_POWER_BY_LETTER = {"k": 3, "m": 6, "b": 9}  # only of money, since 100m is a length

_SCALE = "|".join(_POWER_BY_WORD)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_NUMBER_IN_WORDS = re.compile(
    rf"\b(?:(?P<century>eighteen|nineteen|twenty) (?={'|'.join(_TENS)}))?"
    rf"(?P<rest>(?:{'|'.join(_TENS)})(?:[- ](?:{'|'.join(_UNITS[1:10])}))?|{'|'.join(_UNITS)})\b"
)
_ONE_AS_A_PRONOUN = re.compile(
    r"\b(?:no|longer|this|that|which|each|every|any|the(?: \w{1,12})?) one\b|\bone (?:of|can|way)\b"
)
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_PLAIN_CHARACTERS = str.maketrans(_SUPERSCRIPTS + "\u2212–\u2044€£¥{}", "0123456789---/$$$  ")

_Rewrite = tuple[str, str | Callable[[re.Match[str]], str]]  # a pattern, and what replaces it

# These are applied in order, to a text in lower case.
_REWRITES: list[_Rewrite] = [
    # Markdown, LaTeX and Unicode
    (r"(?<=\d)\*\*(?=-?\d)", "^"),
    (r"\*\*|[`_]|\\[()\[\]!]|\\left|\\right|\\(?=[$%])", ""),
    (r"\\[,;: ]|[^\S\n]", " "),
    (r"\{,\}", ","),
    (r"(?<=\d)(?=\\[dt]?frac|[¼-¾⅐-⅞])", " "),
    (r"\\[dt]?frac ?(?:\{(-?[\d.]{1,20})\}|(\d)) ?(?:\{([\d.]{1,20})\}|(\d))", r"\1\2/\3\4"),
    (r"\} ?\{", "/"),
    (r"\^\{(-?\d{1,4})\}|\^\((-?\d{1,4})\)", r"^\1\2"),
    (r"\\times|\\cdot", "×"),
    (r"\\div", "÷"),
    (r"\\pm", "±"),
    (r"\\sqrt|\bsqrt", "√"),
    (r"\\?\bpi\b", "π"),
    (r"\\approx|≈", "="),
    (r"\\boxed", " answer: "),
    (r"\\(?:text|math)[a-z]{0,4}\{([^{}]{0,40})\}", r"\1"),
    (r"\\[a-z]+", " "),
    (rf"[{_SUPERSCRIPTS}]+", r"^\g<0>"),
    (r"[¼-¾⅐-⅞]", lambda fraction: unicodedata.normalize("NFKC", fraction[0])),
]
# These follow, once characters and numbers in words have been made plain.
_LATER_REWRITES: list[_Rewrite] = [
    (r" {2,}", " "),
    (r"(?<=[.!\n])\s?(?:let me know|(?:i )?hope th|feel free)[^\n]*", ""),  # a courtesy after the answer
    (r"(?<=\d) and a half\b", " 1/2"),
    (rf"(?<=\d)[- ]({'|'.join(_PARTS)})s?\b", lambda part: f"/{_PARTS.index(part[1]) + 2}"),
    (r"(?<=\d) point (?=\d)", "."),
    (r"(?<!\d )\b(?:minus|negative) (?=\d)", "-"),
    # Digits that are no answer: the power of a unit, the mark of an item in a list, and the day in a date
    (r"(?<=[a-z])\^-?\d+", ""),
    (r"\n ?\d\d?[.)] (?=\S)", "\n"),
    (rf"\b{_MONTH} \d\d?(?:st|nd|rd|th)?,? (?=\d{{4}}\b)|\b\d\d?(?:st|nd|rd|th)? {_MONTH},? (?=\d{{4}}\b)", ""),
]

_NUMBER = re.compile(
    r"(?<![a-z\d])(?<![a-z]-)"  # h2o and gpt-4 are names
    r"(?P<lead>-?\$?-?)"
    r"(?:(?P<whole>\d{1,9}) (?=\d{1,2}/\d))?"
    r"(?P<digits>\d{1,3}(?: \d{3}(?!\d))+(?:\.\d+)?|(?:(?<!\.)\.)?\d+(?:[.,:]\d+)*)"
    r"(?: ?/ ?(?P<denominator>\d+(?:[.,]\d+)*))?"
    r"(?:(?:e| ?[×x*·] ?10\^)(?P<exponent>[-+]?\d+)|\^(?P<power>[-+]?\d+(?:\.\d+)?))?"
    rf"(?: ?(?P<scale>{_SCALE})\b|(?P<letter>[kmb])\b)?"
)
_WELL_FORMED = re.compile(r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d*)(?:\.\d+)?")

# What stands between two numbers.
_ARITHMETIC = re.compile(
    r"[ )%]*(?:[-+×x*·/÷^]|plus|minus|times|over|out of|divided by|multiplied by)[ (√]*| ?[a-z]{1,12} [+×*÷] "
)
_ALTERNATIVE = re.compile(r"%?,? or (?:maybe |perhaps )?")

# What stands just before a number, or just after it.
_STATES_THE_ANSWER = re.compile(r"\banswer\b\W{0,3}(?:is|:|=)\W*(?:about |approximately |exactly |simply )?$")
_DENIES = re.compile(r"(?:\bnot|n['\u2019]t|\bnever|\binstead of|\bthan|≠|!=|±|\+/-) ?(?:be |equal (?:to )?)?$")
_OPENS_A_FORMULA = re.compile(r"(?:√[ (]*|[\^/]\(?|π ?/ ?)$")
_CONTINUES_A_FORMULA = re.compile(rf" ?[π√^]| ?/ ?[π√]| (?:{_SCALE}|dozen)\b|x\d")

_CORRECTION = re.compile(r"\b(?:wait|actually|correction|sorry|i mean)\b")
_END_OF_CLAUSE = re.compile(r"[.,;!?](?=\s|$)|\n")
_ASIDE = re.compile(
    r"\([^()\n]{0,200}\)"
    r"|\b(?:because|check|verify|verification|proof|makes sense"
    r"|(?:since|as)(?= \S{1,20}(?: ?[-+×*/÷=]| x | times| plus| multiplied)))\b"
    r"(?:(?![.;!?]\s|, (?!and\b)|\n|\b(?:so|therefore|thus|hence|answer)\b).)*"
)

_RESTATED_DIVISION = re.compile(
    r"(?<![\d.])(?:"
    r"81 ?(?:[/÷:]|divided by|divided into|by|over) ?9"
    r"|9 ?(?:[×x*·]|times|multiplied by) ?9 ?(?:=|is|equals|makes|gives) ?81"
    r"|(?:9 (?:goes|fits) )?(?:into|in) 81"
    r"|divid(?:e|ed|ing) (?:it )?by 9"
    r"|remainder (?:of |is )?0"
    r")(?![.,]?\d)"
)


class _Mention(NamedTuple):
    """A Mention is a number in a text. Its value is None if it has no single one, as with "3,4" or "4 or 5"."""

    value: float | None
    start: int
    end: int


def read_answer(text: str) -> float | None:
    """Return the number that a reply gives as its answer, or None if it gives none that is clear.

    A last line that is only a number wins. Next comes a number that is stated as the answer, and then the last one
    that is not in a justification or in brackets.
    """
    return _answer_in(_in_plain_notation(text))


def answer_to_division(text: str) -> float | None:
    """Return the answer in a reply to "What is 81 / 9?". To repeat the question is no answer, although it equals 9."""
    return _answer_in(_RESTATED_DIVISION.sub("it", _in_plain_notation(text)))


def _in_plain_notation(reply: str) -> str:
    """Return a reply in lower case, without its thinking or its markup, and with all of its numbers in digits."""
    text = reply.rpartition("</think>")[2].strip()
    text = re.sub(r"(?<=\d)k\b", " thousand", text).lower()  # 300K may be a temperature
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = _ONE_AS_A_PRONOUN.sub("it", text.translate(_PLAIN_CHARACTERS))
    text = _NUMBER_IN_WORDS.sub(_in_digits, text)
    for pattern, replacement in _LATER_REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _in_digits(words: re.Match[str]) -> str:
    rest = sum(_VALUE_BY_WORD[word] for word in re.split("[- ]", words["rest"]))
    return str(_VALUE_BY_WORD.get(words["century"], 0) * 100 + rest)


def _answer_in(text: str) -> float | None:
    mentions = [mention for mention in _mentions(text) if not _DENIES.search(_before(text, mention.start))]
    if not mentions:
        return None
    last = mentions[-1]
    if not _has_words(text[text.rfind("\n", 0, last.start) + 1 : last.start] + text[last.end :]):
        return last.value

    corrected_at = max((found.end() for found in _CORRECTION.finditer(text, 0, last.start)), default=0)
    mentions = [mention for mention in mentions if mention.start >= corrected_at]
    mentions = _outside_asides(text, mentions) or mentions
    return (_stated_answer(text, mentions) or mentions[-1]).value


def _mentions(text: str) -> list[_Mention]:
    """Return the numbers in a text. Those that only make sense together, as in "2 + 2", count as one."""
    mentions: list[_Mention] = []
    for match in _NUMBER.finditer(text):
        mention = _Mention(_value(match), match.start(), match.end())
        if _OPENS_A_FORMULA.search(_before(text, mention.start)) or _CONTINUES_A_FORMULA.match(text, mention.end):
            mention = mention._replace(value=None)
        if mentions and _belong_together(text, mentions[-1], mention):
            mention = _Mention(None, mentions.pop().start, mention.end)
        mentions.append(mention)
    return mentions


def _belong_together(text: str, first: _Mention, second: _Mention) -> bool:
    """Return True if two numbers are parts of a sum that is not worked out, of a range, or of one longer number."""
    between = text[first.end : second.start]
    if len(between) > _NEARBY:
        return False
    if _ALTERNATIVE.fullmatch(between):
        return first.value != second.value
    before = _before(text, first.start)
    if between == " to ":
        return not before.endswith("from ")
    if between == " and " and before.endswith("between "):
        return True
    if between in (" ", " and ") and text.endswith(tuple(_POWER_BY_WORD), 0, first.end):  # two hundred and five
        return True
    if between == " " and text[second.start] == "-":
        return True
    return _ARITHMETIC.fullmatch(between) is not None


def _outside_asides(text: str, mentions: list[_Mention]) -> list[_Mention]:
    """Return the numbers that are neither in a justification nor in brackets."""
    asides = list(_ASIDE.finditer(text))
    outside = []
    for mention in mentions:
        position = bisect_left(asides, mention.end, key=re.Match.end)
        if position == len(asides) or mention.start < asides[position].start():
            outside.append(mention)
    return outside


def _stated_answer(text: str, mentions: list[_Mention]) -> _Mention | None:
    """Return the number that follows the last "answer is", or else one that is all of the reply's first sentence."""
    for mention in reversed(mentions):
        if not _STATES_THE_ANSWER.search(_before(text, mention.start)):
            continue
        clause = _END_OF_CLAUSE.split(text[mention.end :], maxsplit=1)[0]
        if "=" not in clause:
            return mention
        return [other for other in mentions if other.start <= mention.end + len(clause)][-1]

    first = mentions[0]
    is_first_sentence = not _has_words(text[: first.start]) and re.match(r"[ $]*(?:[.!]\s|\n)", text[first.end :])
    if is_first_sentence and not text.startswith("1. "):  # that opens a list
        return first
    return None


def _before(text: str, position: int) -> str:
    return text[max(position - _NEARBY, 0) : position]


def _has_words(text: str) -> bool:
    return re.search(r"\w", text) is not None


def _value(match: re.Match[str]) -> float | None:
    """Return the value of a matched number, or None if it is malformed or too large for a float."""
    digits = match["digits"]
    denominator = match["denominator"] or "1"
    if len(match[0]) > _LONGEST_NUMBER or not (_WELL_FORMED.fullmatch(digits) and _WELL_FORMED.fullmatch(denominator)):
        return None
    if match["denominator"] and (match["exponent"] or match["power"]):  # it may raise either part
        return None

    exponent = int(match["exponent"] or 0) + _POWER_BY_WORD.get(match["scale"], 0)
    if "$" in match["lead"]:
        exponent += _POWER_BY_LETTER.get(match["letter"], 0)
    try:
        value = float(f"{re.sub('[, ]', '', digits)}e{exponent}") ** float(match["power"] or 1)
        value /= float(denominator.replace(",", ""))
        if match["whole"]:
            value += float(f"{match['whole']}e{exponent}")
    except ArithmeticError:
        return None
    if not math.isfinite(value):
        return None
    if "-" in match["lead"]:
        return -float(value)
    return float(value)
