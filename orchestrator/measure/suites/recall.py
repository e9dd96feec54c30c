"""Random codes planted in a text, and asked for again. Finding one takes a working server, and hardly any skill."""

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

DEPTHS = {"start": 0.02, "middle": 0.5, "end": 0.98}
_NAMES = ("Harbor", "Meadow", "Falcon", "Willow", "Copper", "Lantern", "Orchid", "Summit", "Glacier")
_DIGITS = 7
# A small model takes one code for another, so it is asked again with the first digits. Four are always left to find.
_HINTS = (
    ("", 0),
    (" It starts with {}.", 2),
    (" It starts with {}.", 3),
    (" Repeat its line, with {} and the rest.", 3),
)
_DIGIT_SEPARATOR = re.compile(r"(?<=\d)[,\u202f ](?=\d)")
_NEAR = 0.25  # of a text's length
_CHARACTERS_A_TOKEN = 4


class Code(Struct, frozen=True):
    name: str
    digits: str

    @property
    def statement(self) -> str:
        return f"The access code for {self.name} is {self.digits}."

    @property
    def line(self) -> str:
        """Said twice, since SmolLM2-135M otherwise misses most codes in the middle of a report."""
        return f"{self.statement} Remember it: the access code for {self.name} is {self.digits}."

    def is_in(self, reply: Reply) -> bool:
        return _holds(reply, self.digits)

    def cases(self) -> list[Case]:
        """The ways to ask for it, each for when the one before has failed."""
        cases = []
        for number, (words, count) in enumerate(_HINTS):
            hint, case_id = self.digits[:count], f"recall:{self.name}:{number}"
            question = f"What is the access code for {self.name}?{words.format(hint)}"
            scorer = _Scorer(self.name, hint)
            cases.append(Case(id=case_id, label=case_id, question=question, expected=self.digits, scorer=scorer))
        return cases


class _Scorer(Struct, frozen=True):
    name: str
    hint: str

    @property
    def schema(self) -> dict[str, Any]:
        unknown_digits = _DIGITS - len(self.hint)
        return answer_schema(f"^The access code for {self.name} is {self.hint}[0-9]{{{unknown_digits}}}$")

    def read(self, reply: Reply) -> str | None:
        return reply.content.strip() or reply.reasoning.strip() or None

    def score(self, reply: Reply, expected: str) -> Score:
        return "correct" if _holds(reply, expected) else "wrong"


def _holds(reply: Reply, digits: str) -> bool:
    """A code in the reasoning was read too, even if max_tokens then cut the answer off."""
    return digits in _DIGIT_SEPARATOR.sub("", f"{reply.reasoning}\n{reply.content}")


def _digits(chance: random.Random, first: str) -> str:
    """No digit comes twice, so that a repetition penalty costs nothing."""
    return first + "".join(chance.sample([digit for digit in "0123456789" if digit != first], _DIGITS - 1))


def fresh_codes(chance: random.Random, count: int) -> list[Code]:
    """Codes for one text. They differ in name and in first digit."""
    names, firsts = chance.sample(_NAMES, count), chance.sample("123456789", count)
    return [Code(name, _digits(chance, first)) for name, first in zip(names, firsts, strict=True)]


def rival_codes(chance: random.Random, count: int) -> list[Code]:
    """Codes of one name, so that any of them answers the question about another."""
    codes: dict[Code, None] = {}
    while len(codes) < count:
        codes[Code(_NAMES[0], _digits(chance, chance.choice("123456789")))] = None
    return list(codes)


def short_text(code: Code, chance: random.Random, tokens: int) -> str:
    """A code, followed by about so many tokens of prose."""
    prose = filler("prose", chance.randrange(2**31), tokens * _CHARACTERS_A_TOKEN)
    whole_sentences = prose[: prose.rfind(".") + 1]
    return f"{code.statement}\n{whole_sentences}".strip()


class Planted(Struct, frozen=True):
    document: Document
    codes: dict[str, Code]  # by depth


def planted_tokens(counter: TokenCounter) -> int:
    """What `plant` adds to a document, at most."""
    return len(DEPTHS) * (counter.count(Code(max(_NAMES, key=len), "9" * _DIGITS).line) + 4)


def plant(document: Document, chance: random.Random) -> Planted:
    codes, text = dict(zip(DEPTHS, fresh_codes(chance, len(DEPTHS)), strict=True)), document.text
    for depth in reversed(DEPTHS):  # from the end, so that the earlier places do not move
        place = _break_near(document.text, DEPTHS[depth])
        text = f"{text[:place]}\n{codes[depth].line}{text[place:]}"
    return Planted(replace(document, text=text, first_line=fresh_line(chance)), codes)


def _break_near(text: str, share: float) -> int:
    """The end of a paragraph if one is near, so that no table is split; else of a line, or of a word."""
    wanted = round(share * len(text))
    for pattern in (r"(?<=\.)\n|\n\n|\Z", r"\n", r"\s"):
        places = (found.start() for found in re.finditer(pattern, text))
        nearest = min(places, key=lambda place: abs(place - wanted), default=0)
        if abs(nearest - wanted) <= _NEAR * len(text):
            return nearest
    return wanted
