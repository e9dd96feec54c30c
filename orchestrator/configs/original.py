"""What another tool's file says, in one shape for every format."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput

ANY_PORT = "0"  # in place of a port that the other tool would choose
MOST_MODELS = 500


class Original(Struct, frozen=True, kw_only=True):
    """One server, as it would have been started."""

    name: str
    words: list[str]
    env: dict[str, str] = {}
    image: str | None = None  # in which the words run
    keys: dict[str, Any] = {}  # registry keys that are not on its command line
    key: str | None = None  # an API key that its router asked of every client
    has_twin: bool = False
    left_out: list[str] = []


class Skipped(Struct, frozen=True):
    name: str
    reason: str

    @classmethod
    def by(cls, name: str, error: BadInput) -> "Skipped":
        return cls(name, f"{error.message} {error.hint or ''}".strip())


class Config(Struct, frozen=True):
    format: str
    entries: list[Original | Skipped]
    left_out: list[str] = []


def read_each(tables: Mapping[str, Any], read: Callable[[str, Any], Original]) -> list[Original | Skipped]:
    """One bad entry costs only itself."""
    if len(tables) > MOST_MODELS:
        raise BadInput(Cause.TOO_LARGE, f"The file has over {MOST_MODELS} models.", "Split it.")
    entries: list[Original | Skipped] = []
    for name, table in tables.items():
        try:
            entries.append(read(name, table))
        except BadInput as error:
            entries.append(Skipped.by(name, error))
    return entries


def entry_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).strip("-.+")[:80] or "model"


def not_a_config(problem: str, hint: str = "Correct the file, or check that it is the right one.") -> BadInput:
    return BadInput(Cause.BAD_CONFIG, f"{problem}.", hint)
