"""The projects that this user has worked in: where their servers' records are, and whose weights must stay."""

from contextlib import suppress
from pathlib import Path

from orchestrator import settings
from orchestrator.runs.folders import StateFolder
from orchestrator.runs.records import fingerprint, read_if_sound, write_record


def _folder() -> Path:
    return settings.cache_dir() / "projects"


def remember(state: StateFolder) -> None:
    path = _folder() / f"{fingerprint(state)}.json"
    if read_if_sound(path, StateFolder) != state:
        with suppress(OSError):  # no command fails for this
            write_record(path, state)


def records() -> dict[Path, StateFolder | None]:
    """None for one that is damaged."""
    return {path: read_if_sound(path, StateFolder) for path in sorted(_folder().glob("*.json"))}


def states() -> list[StateFolder]:
    return list(filter(None, records().values()))
