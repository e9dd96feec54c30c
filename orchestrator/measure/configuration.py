"""A set-up in the words that results store, for the layer that measures a server and knows no engine."""

from msgspec import Struct

from orchestrator.secrets import with_bare_urls, without_secrets

# For each part that differs, the words of the first side and of the second. None means that a side lacks the part.
Differences = dict[str, tuple[str | None, str | None]]


class Description(Struct, frozen=True, kw_only=True):
    """A Description tells a set-up to a reader who has never seen its flags."""

    hardware: str
    pin: str
    weights: str
    settings: list[str]
    flags: str


def differences(first: dict[str, str], second: dict[str, str]) -> Differences:
    """Return the parts, such as the box, the pin or one flag, in which two stored configurations differ."""
    first = _without_secrets(first)
    second = _without_secrets(second)
    differing: Differences = {}
    for part in first | second:
        if first.get(part) != second.get(part):
            differing[part] = (first.get(part), second.get(part))
    return differing


def _without_secrets(parts: dict[str, str]) -> dict[str, str]:
    """Return the parts without secrets. A stored baseline may hold one, which must not reach a new result."""
    return {part: without_secrets(with_bare_urls(words)) for part, words in parts.items()}
