"""How many conversations a server keeps cached, as each engine reports it."""

import shlex

from msgspec import Struct

from orchestrator.registry.overrides import Overrides


class Change(Struct, frozen=True):
    """A Change is some keys to set in an entry, and some words to add to its `extra_args`."""

    keys: Overrides = {}
    words: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = [f"{key} = {value}" for key, value in self.keys.items()]
        if self.words:
            parts.append(f"{shlex.join(self.words)} in extra_args")
        return " and ".join(parts)


class Warmth(Struct, frozen=True):
    """This says how many unrelated conversations of one depth can take turns without any being read again."""

    conversations: int | None  # None if it cannot be counted
    reason: str  # what decides the count, or why there is none, as a clause
    conversation_mib: float | None = None  # the most that one takes in the cache
    changes: tuple[Change, ...] = ()  # what may keep one more, with the most natural first
    proviso: str | None = None  # a sentence on conversations that are not unrelated
