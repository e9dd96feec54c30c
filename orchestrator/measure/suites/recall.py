"""Plant random codes in a text, and ask for them again.

Finding a code takes a working server but hardly any skill, so it tests the server and not the model.
"""

import random
import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.endpoint.facts import TokenCounter
from orchestrator.endpoint.reply import Reply
from orchestrator.measure.filler import filler
from orchestrator.measure.schemas import answer_schema
from orchestrator.measure.suites.suite import Case, Document, Score, fresh_line

DEPTHS = {"start": 0.02, "middle": 0.5, "end": 0.98}  # where codes are planted, as shares of a text's length

_NAMES = ("Harbor", "Meadow", "Falcon", "Willow", "Copper", "Lantern", "Orchid", "Summit", "Glacier")
_DIGITS = 7
# A small model takes one code for another, so it is asked again with a hint. Each hint is its words, and how many of
# the first digits it gives away. Four digits are always left to find.
_HINTS = (
    ("", 0),
    (" It starts with {}.", 2),
    (" It starts with {}.", 3),
    (" Repeat its line, with {} and the rest.", 3),
)
_DIGIT_SEPARATOR = re.compile(r"(?<=\d)[,\u202f ](?=\d)")
_BREAKS = (r"(?<=\.)\n|\n\n|\Z", r"\n", r"\s")  # the end of a paragraph, of a line and of a word
_FURTHEST_BREAK = 0.25  # from the wanted place, as a share of the text's length
_CHARACTERS_PER_TOKEN = 4


class AccessCode(Struct, frozen=True):
    """This is a named, random access code that a server is asked to find again."""

    name: str
    digits: str

    @property
    def statement(self) -> str:
        return f"The access code for {self.name} is {self.digits}."

    @property
    def line(self) -> str:
        """Return the line that is planted in a document.

        It gives the code twice, since SmolLM2-135M otherwise misses most codes in the middle of a report.
        """
        return f"{self.statement} Remember it: the access code for {self.name} is {self.digits}."

    def is_in(self, reply: Reply) -> bool:
        return self.digits in searchable_text(reply)

    def cases(self) -> list[Case]:
        """Return the ways to ask for the code. Each is for when the one before it has failed."""
        cases = []
        for number, (hint, given_count) in enumerate(_HINTS):
            given_digits = self.digits[:given_count]
            case_id = f"recall:{self.name}:{number}"
            question = f"What is the access code for {self.name}?{hint.format(given_digits)}"
            scorer = _CodeScorer(self.name, given_digits)
            cases.append(Case(id=case_id, label=case_id, question=question, expected=self.digits, scorer=scorer))
        return cases


class PlantedDocument(Struct, frozen=True):
    """This holds a document, and the codes that were planted in it."""

    document: Document
    codes: dict[str, AccessCode]  # by depth


class _CodeScorer(Struct, frozen=True):
    """This scores a reply by whether it holds the code."""

    name: str
    given_digits: str

    @property
    def schema(self) -> dict[str, Any]:
        unknown_digits = _DIGITS - len(self.given_digits)
        return answer_schema(f"^The access code for {self.name} is {self.given_digits}[0-9]{{{unknown_digits}}}$")

    def read(self, reply: Reply) -> str | None:
        return reply.content.strip() or reply.reasoning.strip() or None

    def score(self, reply: Reply, expected: str) -> Score:
        return "correct" if expected in searchable_text(reply) else "wrong"


def plant(document: Document, chance: random.Random) -> PlantedDocument:
    """Return the document with a new code at each of the `DEPTHS`, and with a new first line."""
    codes = dict(zip(DEPTHS, fresh_codes(chance, len(DEPTHS)), strict=True))
    text = document.text
    for depth in reversed(DEPTHS):  # from the end, so that the earlier places do not move
        place = _break_near(document.text, DEPTHS[depth])
        text = f"{text[:place]}\n{codes[depth].line}{text[place:]}"
    return PlantedDocument(replace(document, text=text, first_line=fresh_line(chance)), codes)


def planted_tokens(counter: TokenCounter) -> int:
    """Return the most tokens that `plant` adds to a document."""
    longest_code = AccessCode(max(_NAMES, key=len), "9" * _DIGITS)
    return len(DEPTHS) * (counter.count(longest_code.line) + 4)


def fresh_codes(chance: random.Random, count: int) -> list[AccessCode]:
    """Return codes for one text. They differ in name and in first digit."""
    names = chance.sample(_NAMES, count)
    first_digits = chance.sample("123456789", count)
    codes = []
    for name, first_digit in zip(names, first_digits, strict=True):
        codes.append(AccessCode(name, _random_digits(chance, first_digit)))
    return codes


def rival_codes(chance: random.Random, count: int) -> list[AccessCode]:
    """Return different codes with the same name, so that any of them would answer the question about another."""
    codes: list[AccessCode] = []
    while len(codes) < count:
        code = AccessCode(_NAMES[0], _random_digits(chance, chance.choice("123456789")))
        if code not in codes:
            codes.append(code)
    return codes


def short_text(code: AccessCode, chance: random.Random, tokens: int) -> str:
    """Return a text that states the code, and then goes on with about this many tokens of prose."""
    prose = filler("prose", chance.randrange(2**31), tokens * _CHARACTERS_PER_TOKEN)
    whole_sentences = prose[: prose.rfind(".") + 1]
    return f"{code.statement}\n{whole_sentences}".strip()


def searchable_text(reply: Reply) -> str:
    """Return the text in which a code is looked for: the reasoning and the answer, with no separators among digits.

    A code in the reasoning was read too, even if max_tokens then cut the answer off.
    """
    return _DIGIT_SEPARATOR.sub("", f"{reply.reasoning}\n{reply.content}")


def _random_digits(chance: random.Random, first: str) -> str:
    """Return the digits of a code. No digit comes twice, so that a repetition penalty costs nothing."""
    others = [digit for digit in "0123456789" if digit != first]
    return first + "".join(chance.sample(others, _DIGITS - 1))


def _break_near(text: str, share: float) -> int:
    """Return a place to insert a line, about this share of the way through the text.

    The end of a paragraph is best, since it splits no table. If none is near, the end of a line or a word will do.
    """
    wanted = round(share * len(text))
    for pattern in _BREAKS:
        places = [match.start() for match in re.finditer(pattern, text)]
        nearest = min(places, key=lambda place: abs(place - wanted), default=0)
        if abs(nearest - wanted) <= _FURTHEST_BREAK * len(text):
            return nearest
    return wanted
