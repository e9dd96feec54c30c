"""Records on disk: JSON that carries a format version. Each layer defines the types of its own records.

Locks between commands. The operating system releases one when its holder dies.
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

# Oldest first: the first turns format 1 into format 2. Each is given a record's type and its fields, and changes them
# in memory; the file stays as it is. A new field with a default needs none.
MIGRATIONS: list[Callable[[type, dict[str, Any]], None]] = []


def current_format() -> int:
    return len(MIGRATIONS) + 1


def to_plain(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=os.fspath)


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(to_plain(parts), order="sorted")).hexdigest()[:16]


def encode(record: msgspec.Struct) -> bytes:
    return msgspec.json.encode({"format": current_format(), **to_plain(record)})


def decode(data: bytes | str, kind: type[T], where: object) -> T:
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        _migrate(kind, fields, where)
        # Not strict: a file that has been through a data frame has 1000.0 for 1000.
        return msgspec.convert(fields, kind, strict=False, dec_hook=lambda path_type, text: path_type(text))
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        message = f"{where} is not a valid record: {error}."
        raise BadInput(Cause.BAD_RECORD, message, "Restore it or move it away.") from None


def _migrate(kind: type, fields: dict[str, Any], where: object) -> None:
    version = fields.get("format")
    if not isinstance(version, int):
        version = 1
    if version > current_format():
        message = f"{where} has format {version}, and this release reads formats up to {current_format()}."
        raise BadInput(Cause.NEWER_FORMAT, message, "Upgrade llm-orchestrator.")
    for migration in MIGRATIONS[version - 1 :]:
        migration(kind, fields)


def write_record(path: Path, record: msgspec.Struct) -> None:
    write_atomically(path, msgspec.json.format(encode(record)) + b"\n")


def read_record(path: Path, kind: type[T]) -> T | None:
    try:
        return decode(path.read_bytes(), kind, path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_if_sound(path: Path, kind: type[T]) -> T | None:
    """For a record that the work can do without: one that is damaged counts as missing."""
    try:
        return read_record(path, kind)
    except (BadInput, OSError):
        return None


def encode_rows(rows: list[Any]) -> bytes:
    return b"".join(encode(row) + b"\n" for row in rows)


def write_rows(path: Path, rows: list[Any]) -> None:
    write_atomically(path, encode_rows(rows))


def append_row(path: Path, row: msgspec.Struct) -> None:
    """Add one line, or leave the file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        size_before = file.tell()
        unwritten = encode(row) + b"\n"
        try:
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size_before)
            raise


def read_rows(path: Path, kind: type[T]) -> list[T]:
    """The rows of a JSON Lines file. A last line without its newline was cut off by a crash, and is ignored."""
    if not path.exists():
        return []
    lines = path.read_bytes().split(b"\n")[:-1]
    return [decode(line, kind, f"{path}:{number}") for number, line in enumerate(lines, 1)]


def _path(name: str | Path) -> Path:
    """Return a lock's file. A name is a lock in the cache, and a path is one that lies beside what it guards."""
    return name if isinstance(name, Path) else settings.cache_dir() / "locks" / f"{name}.lock"


def is_locked(name: str | Path) -> bool:
    from filelock import FileLock, Timeout

    if not _path(name).exists():
        return False
    try:
        with FileLock(_path(name), blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def locked(name: str | Path, activity: str, progress: Progress = SILENT) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path = _path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        progress.working(f"waiting for another command that is {activity}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
