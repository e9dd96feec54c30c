"""The projects that have been worked in: where their servers' records are, and whose weights must stay.

Each is recorded in the cache and beside the weights, since several caches may share one folder of weights.
"""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator import settings
from orchestrator.runs.folders import StateFolder
from orchestrator.runs.records import fingerprint, read_if_sound, write_record


class Named(Struct, frozen=True):
    """What a registry names. A path among the weights is relative to their folder."""

    repos: list[str]
    paths: list[Path]


class SeenProject(Struct, frozen=True):
    """`named` is what its registry named when it was last read, which counts once that registry is gone."""

    path: Path  # of its state folder
    registry: Path | None = None
    named: Named | None = None
    inode: int | None = None  # of its registry's folder

    @property
    def is_gone(self) -> bool:
        """Return True if its registry is no longer there, or if another project has taken its folder's name."""
        if self.registry is None:
            return False
        return not os.path.exists(self.registry) or self.inode not in (None, _inode_of(self.registry))  # noqa: PTH110

    @property
    def state(self) -> StateFolder:
        return StateFolder(self.path, self.registry)


def _inode_of(registry: Path | None) -> int | None:
    return registry.parent.stat().st_ino if registry else None


def _cache_folder() -> Path:
    return settings.cache_dir() / "projects"


def _folders() -> list[Path]:
    return [_cache_folder(), settings.models_records_dir() / "projects"]


def remember(state: StateFolder, named: Named) -> None:
    for folder in _folders():
        path = folder / f"{fingerprint(state)}.json"
        with suppress(OSError):  # no command fails for this
            earlier = read_if_sound(path, SeenProject)
            project = SeenProject(state.path, state.registry, named, _inode_of(state.registry))
            if earlier and earlier.is_gone:
                write_record(path.with_suffix(f".{earlier.inode}.json"), earlier)
            if earlier != project:
                write_record(path, project)


def records() -> dict[Path, SeenProject | None]:
    """Return every record by its path, with None for one that is damaged."""
    return {path: read_if_sound(path, SeenProject) for folder in _folders() for path in sorted(folder.glob("*.json"))}


def states() -> list[StateFolder]:
    """Return this user's state folders. The records beside the weights may be other users', and are left out."""
    return [project.state for path, project in records().items() if project and path.parent == _cache_folder()]
