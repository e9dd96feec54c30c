"""Receipts for the files that we put among the weights. They lie beside the weights, so they move and last with them.

`prune` deletes no file without one: it could be the user's own, or belong to a project that we do not know of.
"""

from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator import settings
from orchestrator.runs.records import read_if_sound, write_record


class Receipt(Struct, frozen=True):
    repo: str | None  # that the file came from, or was converted from
    size_bytes: int
    modified_ns: int


def _place_for(path: Path) -> Path:
    return settings.models_records_dir() / "files" / f"{path.relative_to(settings.models_dir())}.json"


def _as_it_is(path: Path, repo: str | None) -> Receipt:
    return Receipt(repo, path.stat().st_size, path.stat().st_mtime_ns)


def read(path: Path) -> Receipt | None:
    return read_if_sound(_place_for(path), Receipt)


def write(path: Path, repo: str | None) -> None:
    """Record that this file is as we fetched or made it. One in another tool's cache gets no receipt."""
    if path.is_relative_to(settings.models_dir()) and read(path) != _as_it_is(path, repo):
        with suppress(OSError):  # a shared folder, which only its owner writes to
            write_record(_place_for(path), _as_it_is(path, repo))


def discard(path: Path) -> None:
    _place_for(path).unlink(missing_ok=True)


def doubt_about(path: Path) -> str | None:
    """Return why this file is not known to be ours and unchanged, or None if it is."""
    receipt = read(path)
    if receipt is None:
        return "no record shows that we put it there"
    return None if receipt == _as_it_is(path, receipt.repo) else "it has changed since we put it there"
