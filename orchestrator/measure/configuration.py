"""A launch in named parts, such as its box, its pin and each of its flags."""

from msgspec import Struct

from orchestrator.secrets import with_bare_urls, without_secrets

Differences = dict[str, tuple[str | None, str | None]]


class Description(Struct, frozen=True, kw_only=True):
    """A launch in words, for a reader who has never seen its flags."""

    hardware: str
    pin: str
    weights: str
    settings: list[str]
    flags: str


def differences(first: dict[str, str], second: dict[str, str]) -> Differences:
    """Each side's words for the parts on which they differ."""
    first, second = _without_secrets(first), _without_secrets(second)
    side_by_side = {part: (first.get(part), second.get(part)) for part in first | second}
    return {part: (a, b) for part, (a, b) in side_by_side.items() if a != b}


def _without_secrets(parts: dict[str, str]) -> dict[str, str]:
    """A stored baseline or benchmark may hold a secret, which must not travel on into a gate's result."""
    return {part: without_secrets(with_bare_urls(words)) for part, words in parts.items()}
