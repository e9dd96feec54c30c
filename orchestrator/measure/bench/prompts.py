"""Prompts made offline from a seed. Each is unique from its first line, so no request finds another's in a cache."""

import random
import zlib

from orchestrator.endpoint.tokens import TokenCounter
from orchestrator.measure.filler import filler

_TEMPLATE_TOKENS = 48  # left for the chat template and the first line
_TASKS = {
    "prose": "Continue this story at great length.",
    "code": "Explain each function above and write tests for it.",
    "reasoning": "Work out, step by step, which of these statements conflict.",
    "json": "Rewrite these records as one JSON object grouped by site.",
}


def seed_for(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode()) & 0x7FFFFFFF


def body(content: str, seed: int, characters: int) -> str:
    return f"{filler(content, seed, characters)}\n\n{_TASKS[content]}"


def prompt(counter: TokenCounter, content: str, tokens: int, seed: int) -> str:
    """A prompt of about this many tokens. The seed decides all but its first line, which keeps it out of caches."""
    characters = counter.longest_within(lambda size: body(content, seed, size), tokens - _TEMPLATE_TOKENS)
    return f"{random.SystemRandom().randrange(10**12):012}\n{body(content, seed, characters)}"
