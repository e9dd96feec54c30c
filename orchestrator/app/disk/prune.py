"""List the items, and remove those that have no reason to stay."""

import shlex
from collections import Counter
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator.app.disk import items
from orchestrator.app.disk.items import Item, Kind
from orchestrator.app.disk.needed import Needed
from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.engines.pins.store import manifest_in
from orchestrator.errors import BadInput
from orchestrator.runs import seen
from orchestrator.runs.folders import RunFolder
from orchestrator.weights import receipts


class Usage(Struct, frozen=True):
    """`kept` is why it stays, or None if it may go."""

    kind: Kind
    name: str
    path: Path
    size_bytes: int
    kept: str | None


class Pruned(Struct, frozen=True):
    """`freed_bytes` leaves out a file that another name keeps on the disk."""

    items: list[Usage]
    freed_bytes: int
    removed: bool
    notes: list[str]


def forget(registry: Path) -> None:
    """Drop the records of a registry that is gone, so that it no longer keeps anything."""
    registry = registry.expanduser().absolute()
    records = [path for path, one in seen.records().items() if one and one.registry == registry and one.is_gone]
    if not records:
        message = f"{registry} is not a registry that was known and is now gone."
        raise BadInput(Cause.USAGE, message, "`orchestrator prune` names those.")
    for path in records:
        path.unlink()


def prune(project: Project, *, remove: bool, days: int) -> Pruned:
    needed = Needed(project)
    found = [*items.weights(needed, days), *items.installed_engines(needed), *items.runs(project, needed, days)]
    usages = [Usage(item.kind, item.name, item.path, _size_bytes(item.files), item.kept) for item in found]
    spare = [item for item in found if item.kept is None]
    freed_bytes = _freed_bytes([file for item in spare for file in item.files])
    for item in spare if remove else ():
        _remove(item)
    notes = [f"{doubt}, so all weights and engines stay." for doubt in needed.doubts]
    for path in sorted(needed.gone):
        if needed.doubts or any(str(path) in (item.kept or "") for item in found):
            command = f"orchestrator prune --forget {shlex.quote(str(path))}"
            notes.append(f"A project that had {path} is gone. To let go of what it named: {command}")
    return Pruned(usages, freed_bytes, remove, notes)


def _size_bytes(files: list[Path]) -> int:
    total = 0
    for file in files:
        with suppress(FileNotFoundError):  # of work that is under way
            total += file.lstat().st_size
    return total


def _freed_bytes(files: list[Path]) -> int:
    stats = [file.lstat() for file in files]
    names = Counter((stat.st_dev, stat.st_ino) for stat in stats)
    last = {(stat.st_dev, stat.st_ino): stat for stat in stats}
    return sum(stat.st_size for inode, stat in last.items() if names[inode] >= stat.st_nlink)


def _remove(item: Item) -> None:
    """What vouches for the rest goes first, so that a prune that is cut short leaves nothing that looks whole."""
    first = RunFolder(item.path).record, manifest_in(item.path)
    for file in sorted(item.files, key=lambda file: file not in first):
        file.unlink(missing_ok=True)
        if item.kind == "weights":
            receipts.discard(file)
    for folder in sorted([item.path, *item.path.rglob("*")], reverse=True):
        with suppress(OSError):  # it is not empty
            folder.rmdir()
