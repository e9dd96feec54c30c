"""A server's command line that someone else wrote, on its way to becoming a registry entry."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.errors import BadInput
from orchestrator.registry.coerce import fields_of
from orchestrator.registry.schema import INNER_TABLES, ModelSettings


def unusable(reason: str, hint: str | None = None) -> BadInput:
    return BadInput(Cause.NOT_IMPORTABLE, f"{reason[0].upper()}{reason[1:]}.", hint)


class CommandLine:
    """Flags move into `keys`. Those that are left at the end are the entry's `extra_args`."""

    def __init__(self, name: str, flags: Flags, env: dict[str, str], place_of: Callable[[str], str | None]) -> None:
        """`place_of` gives a path as this machine knows it, or None for one that only a container has."""
        self.name, self.flags, self.env, self.place_of = name, flags, env, place_of
        self.keys: dict[str, Any] = {}
        self.notes: list[str] = []

    def pop(self, flag: str) -> str | None:
        value = self.flags.get(flag)
        self.flags = self.flags.without(flag)
        return value

    def drop_if(self, flag: str, *words: str) -> bool:
        """Drop a flag whose last word is one of these."""
        found = self.flags.find(flag)
        return found is not None and found.words[-1] in words and self.pop(flag) is not None

    def take(self, key: str, flag: str, parse: Callable[[str], object] = str) -> None:
        """A value that the key cannot hold stays with its flag."""
        found = self.flags.find(flag)
        if found is None or len(found.words) > 2:
            return
        table, _, inner = key.rpartition(".")
        annotation, _ = fields_of(INNER_TABLES.get(table, ModelSettings))[inner]
        for strict in (True, False):
            with suppress(ValueError, OverflowError):
                self.set(key, msgspec.convert(parse(found.value), annotation, strict=strict))
                self.pop(flag)
                return

    def set(self, key: str, value: object) -> None:
        table, _, inner = key.rpartition(".")
        (self.keys.setdefault(table, {}) if table else self.keys)[inner] = value

    def path(self, text: str) -> str:
        """Of weights, which must be on this machine to be sized."""
        place = self.place_of(text)
        if place is None:
            raise unusable(f"{text} is inside the container, and on no folder that the command mounts")
        return place
