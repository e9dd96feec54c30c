"""Text of any length, made offline from a seed."""

import json
import random

_NOUNS = "harbour ledger orchard signal furnace valley archive bridge market engine garden island letter tower".split()  # noqa: SIM905
_VERBS = "repaired measured crossed watched moved counted painted opened studied guarded mapped sold".split()  # noqa: SIM905
_ADJECTIVES = "quiet old narrow bright distant heavy northern empty careful second wooden crowded".split()  # noqa: SIM905


def _prose(chance: random.Random) -> str:
    first, second, third = chance.sample(_NOUNS, 3)
    look, mood = chance.sample(_ADJECTIVES, 2)
    return f"The keeper of the {look} {first} {chance.choice(_VERBS)} the {second} beside a {mood} {third}. "


def _code(chance: random.Random) -> str:
    name, items, item = chance.sample(_NOUNS, 3)
    return (
        f"def {chance.choice(_VERBS)}_{name}({items}s, limit={chance.randint(2, 99)}):\n"
        f"    return [{item} * {chance.randint(2, 9)} for {item} in {items}s if {item} < limit]\n\n"
    )


def _reasoning(chance: random.Random) -> str:
    first, second = chance.sample(_NOUNS, 2)
    return f"The {first} holds {chance.randint(2, 60)} more crates than the {chance.choice(_ADJECTIVES)} {second}. "


def _json(chance: random.Random) -> str:
    record = {"site": chance.choice(_NOUNS), "state": chance.choice(_ADJECTIVES), "count": chance.randint(0, 999)}
    return json.dumps(record) + "\n"


_PIECES = {"prose": _prose, "code": _code, "reasoning": _reasoning, "json": _json}


def filler(content: str, seed: int, characters: int) -> str:
    chance, pieces, length = random.Random(seed), [], 0
    while length < characters:
        pieces.append(_PIECES[content](chance))
        length += len(pieces[-1])
    return "".join(pieces)[:characters]
