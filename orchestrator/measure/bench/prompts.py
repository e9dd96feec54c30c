"""Prompts made offline from a seed. Each is unique from its first line, so no request finds another's in a cache."""

import json
import random
import zlib
from collections.abc import Callable

from orchestrator.endpoint.tokens import TokenCounter

_TEMPLATE_TOKENS = 48  # left for the chat template and the first line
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


_KINDS: dict[str, tuple[Callable[[random.Random], str], str]] = {
    "prose": (_prose, "Continue this story at great length."),
    "code": (_code, "Explain each function above and write tests for it."),
    "reasoning": (_reasoning, "Work out, step by step, which of these statements conflict."),
    "json": (_json, "Rewrite these records as one JSON object grouped by site."),
}


def seed_for(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode()) & 0x7FFFFFFF


def body(content: str, seed: int, characters: int) -> str:
    make_piece, task = _KINDS[content]
    chance, pieces, length = random.Random(seed), [], 0
    while length < characters:
        pieces.append(make_piece(chance))
        length += len(pieces[-1])
    return f"{''.join(pieces)[:characters]}\n\n{task}"


def prompt(counter: TokenCounter, content: str, tokens: int, seed: int) -> str:
    """A prompt of about this many tokens. The seed decides all but its first line, which keeps it out of caches."""
    characters = counter.longest_within(lambda size: body(content, seed, size), tokens - _TEMPLATE_TOKENS)
    return f"{random.SystemRandom().randrange(10**12):012}\n{body(content, seed, characters)}"
