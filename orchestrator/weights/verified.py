"""Which files have been read and found to have their sha256, so that 97 GB is read for that only once."""

import hashlib
from pathlib import Path

from msgspec import Struct

from orchestrator import settings
from orchestrator.runs.records import fingerprint, read_if_sound, write_record


class _Seen(Struct, frozen=True):
    sha256: str
    size_bytes: int
    modified_ns: int


def _record(path: Path) -> Path:
    return settings.cache_dir() / "verified" / f"{fingerprint(path)}.json"


def _as_it_is(path: Path, sha256: str) -> _Seen:
    return _Seen(sha256, path.stat().st_size, path.stat().st_mtime_ns)


def reads_as(path: Path, sha256: str | None) -> bool:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == sha256


def remember(path: Path, sha256: str | None) -> None:
    if sha256:
        write_record(_record(path), _as_it_is(path, sha256))


def is_known(path: Path, sha256: str | None) -> bool:
    return sha256 is not None and read_if_sound(_record(path), _Seen) == _as_it_is(path, sha256)


def was_replaced(path: Path) -> bool:
    seen = read_if_sound(_record(path), _Seen)
    return seen is not None and seen != _as_it_is(path, seen.sha256)
