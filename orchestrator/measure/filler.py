"""Filler text of any length, made offline. The same seed always gives the same text."""

import json
import random

_NOUNS = "harbour ledger orchard signal furnace valley archive bridge market engine garden island letter tower".split()  # noqa: SIM905
_VERBS = "repaired measured crossed watched moved counted painted opened studied guarded mapped sold".split()  # noqa: SIM905
_ADJECTIVES = "quiet old narrow bright distant heavy northern empty careful second wooden crowded".split()  # noqa: SIM905


def filler(content: str, seed: int, characters: int) -> str:
    """Return exactly this many characters of "prose", "code", "reasoning" or "json"."""
    writers = {"prose": _sentence, "code": _function, "reasoning": _statement, "json": _record}
    chance = random.Random(seed)
    pieces = []
    length = 0
    while length < characters:
        piece = writers[content](chance)
        pieces.append(piece)
        length += len(piece)
    return "".join(pieces)[:characters]


def _sentence(chance: random.Random) -> str:
    first, second, third = chance.sample(_NOUNS, 3)
    look, mood = chance.sample(_ADJECTIVES, 2)
    return f"The keeper of the {look} {first} {chance.choice(_VERBS)} the {second} beside a {mood} {third}. "


def _function(chance: random.Random) -> str:
    name, items, item = chance.sample(_NOUNS, 3)
    return (
        f"def {chance.choice(_VERBS)}_{name}({items}s, limit={chance.randint(2, 99)}):\n"
        f"    return [{item} * {chance.randint(2, 9)} for {item} in {items}s if {item} < limit]\n\n"
    )


def _statement(chance: random.Random) -> str:
    first, second = chance.sample(_NOUNS, 2)
    return f"The {first} holds {chance.randint(2, 60)} more crates than the {chance.choice(_ADJECTIVES)} {second}. "


def _record(chance: random.Random) -> str:
    record = {"site": chance.choice(_NOUNS), "state": chance.choice(_ADJECTIVES), "count": chance.randint(0, 999)}
    return json.dumps(record) + "\n"
