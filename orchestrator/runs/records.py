"""Records on disk, and the locks by which commands take turns at them.

A record is JSON that carries a format version. Each layer defines the types of its own records.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.files import write_atomically
from orchestrator.progress import SILENT, Progress

T = TypeVar("T")

_REPORT_WAIT_S = 5

# Oldest first: the first migration turns format 1 into format 2. Each is given a record's type and its fields, and
# changes the fields in memory; the file stays as it is. A new field with a default needs no migration.
MIGRATIONS: list[Callable[[type, dict[str, Any]], None]] = []


# Encoding


def current_format() -> int:
    """Return the format version that this release writes."""
    return len(MIGRATIONS) + 1


def to_plain(value: object) -> Any:
    """Return the value as dicts, lists and scalars, with each path as a string."""
    return msgspec.to_builtins(value, enc_hook=os.fspath)


def fingerprint(*parts: object) -> str:
    """Return a short hash of these values. It does not depend on the order of any dict's keys."""
    canonical = msgspec.json.encode(to_plain(parts), order="sorted")
    return hashlib.sha256(canonical).hexdigest()[:16]


def encode(record: msgspec.Struct) -> bytes:
    """Return the record as one line of JSON, with its format version."""
    return msgspec.json.encode({"format": current_format(), **to_plain(record)})


def encode_rows(rows: list[Any]) -> bytes:
    """Return the records as JSON Lines."""
    return b"".join(encode(row) + b"\n" for row in rows)


def decode(data: bytes | str, kind: type[T], where: object) -> T:
    """Return the record of this type that the JSON holds. `where` names its source in an error."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        _migrate(kind, fields, where)
        # Not strict, because a file that has been through a data frame has 1000.0 for 1000.
        return msgspec.convert(fields, kind, strict=False, dec_hook=lambda path_type, text: path_type(text))
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        message = f"{where} is not a valid record: {error}."
        raise BadInput(Cause.BAD_RECORD, message, "Restore it or move it away.") from None


def _migrate(kind: type, fields: dict[str, Any], where: object) -> None:
    """Bring the fields of a record that was stored in an earlier format up to the current one.

    A record with no `format` key is in format 1. One in a newer format is refused.
    """
    version = fields.get("format")
    if not isinstance(version, int):
        version = 1
    if version > current_format():
        message = f"{where} has format {version}, and this release reads formats up to {current_format()}."
        raise BadInput(Cause.NEWER_FORMAT, message, "Upgrade llm-orchestrator.")
    for migration in MIGRATIONS[version - 1 :]:
        migration(kind, fields)


# Files of one record


def write_record(path: Path, record: msgspec.Struct) -> None:
    """Replace the file atomically with the record, as indented JSON."""
    write_atomically(path, msgspec.json.format(encode(record)) + b"\n")


def read_record(path: Path, kind: type[T]) -> T | None:
    """Return the record in the file, or None if there is no such file. Raise if the record is damaged."""
    try:
        return decode(path.read_bytes(), kind, path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_if_sound(path: Path, kind: type[T]) -> T | None:
    """Return the record in the file, or None if it is missing, unreadable or damaged.

    This is for a record that the work can do without.
    """
    try:
        return read_record(path, kind)
    except (BadInput, OSError):
        return None


# Files of one record a line


def write_rows(path: Path, rows: list[Any]) -> None:
    """Replace the file atomically with these records, one a line."""
    write_atomically(path, encode_rows(rows))


def append_row(path: Path, row: msgspec.Struct) -> None:
    """Add one line to the file. If that fails, leave the file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        size_before = file.tell()
        unwritten = encode(row) + b"\n"
        try:
            while unwritten:
                written_bytes = file.write(unwritten)
                unwritten = unwritten[written_bytes:]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size_before)
            raise


def read_rows(path: Path, kind: type[T]) -> list[T]:
    """Return the rows of a JSON Lines file, or no rows if there is no such file.

    A last line without its newline was cut off by a crash, and is ignored.
    """
    if not path.exists():
        return []
    lines = path.read_bytes().split(b"\n")[:-1]
    return [decode(line, kind, f"{path}:{number}") for number, line in enumerate(lines, 1)]


# Locks


@contextmanager
def locked(name: str | Path, activity: str, progress: Progress = SILENT) -> Iterator[None]:
    """Hold a lock for the length of a block, first waiting for any other command that holds it.

    `activity` tells the user what that command is doing. The operating system releases a lock when its holder dies.
    """
    from filelock import FileLock, Timeout

    path = _lock_path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    patience_s = 0
    while not lock.is_locked:
        try:
            lock.acquire(timeout=patience_s)
        except Timeout:  # said again and again, since systemd gives up on a start that falls silent
            progress.working(f"waiting for another command that is {activity}")
            patience_s = _REPORT_WAIT_S
    try:
        yield
    finally:
        lock.release()


def is_locked(name: str | Path) -> bool:
    """Return True if some command holds this lock now."""
    from filelock import FileLock, Timeout

    path = _lock_path(name)
    if not path.exists():
        return False
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True


def _lock_path(name: str | Path) -> Path:
    """Return a lock's file. A name is a lock in the cache, and a path is a lock that lies beside what it guards."""
    if isinstance(name, Path):
        return name
    return settings.cache_dir() / "locks" / f"{name}.lock"
