"""Receipts for the files that we put among the weights. They lie beside the weights, so they move and last with them.

`prune` deletes no file without one: it could be the user's own, or belong to a project that we do not know of.

Which files have been read and found to have their sha256, so that 97 GB is read for that only once.

A file that arrives in spans, in any order, and a record of them that outlives kill -9.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator import settings
from orchestrator.runs.records import fingerprint, read_if_sound, write_record


class Receipt(Struct, frozen=True):
    repo: str | None  # that the file came from, or was converted from
    size_bytes: int
    modified_ns: int


def _place_for(path: Path) -> Path:
    return settings.models_records_dir() / "files" / f"{path.relative_to(settings.models_dir())}.json"


def _as_it_is(path: Path, repo: str | None) -> Receipt:
    return Receipt(repo, path.stat().st_size, path.stat().st_mtime_ns)


def read_receipt(path: Path) -> Receipt | None:
    return read_if_sound(_place_for(path), Receipt)


def write_receipt(path: Path, repo: str | None) -> None:
    """Record that this file is as we fetched or made it. One in another tool's cache gets no receipt."""
    if path.is_relative_to(settings.models_dir()) and read_receipt(path) != _as_it_is(path, repo):
        with suppress(OSError):  # a shared folder, which only its owner writes to
            write_record(_place_for(path), _as_it_is(path, repo))


def discard_receipt(path: Path) -> None:
    _place_for(path).unlink(missing_ok=True)


def doubt_about(path: Path) -> str | None:
    """Return why this file is not known to be ours and unchanged, or None if it is."""
    receipt = read_receipt(path)
    if receipt is None:
        return "no record shows that we put it there"
    return None if receipt == _as_it_is(path, receipt.repo) else "it has changed since we put it there"


class _Seen(Struct, frozen=True):
    sha256: str
    size_bytes: int
    modified_ns: int


def _record(path: Path) -> Path:
    return settings.cache_dir() / "verified" / f"{fingerprint(path)}.json"


def _verified_as_it_is(path: Path, sha256: str) -> _Seen:
    return _Seen(sha256, path.stat().st_size, path.stat().st_mtime_ns)


def reads_as(path: Path, sha256: str | None) -> bool:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == sha256


def remember_verified(path: Path, sha256: str | None) -> None:
    if sha256:
        write_record(_record(path), _verified_as_it_is(path, sha256))


def is_verified(path: Path, sha256: str | None) -> bool:
    return sha256 is not None and read_if_sound(_record(path), _Seen) == _verified_as_it_is(path, sha256)


def was_replaced(path: Path) -> bool:
    seen = read_if_sound(_record(path), _Seen)
    return seen is not None and seen != _verified_as_it_is(path, seen.sha256)


class Span(Struct):
    """The bytes from `start` to `end`, of which those before `position` are in the file."""

    start: int
    position: int
    end: int | None  # None until the server has said how long the file is

    @property
    def is_done(self) -> bool:
        return self.position == self.end


class _Record(Struct, frozen=True):
    size_bytes: int | None
    spans: list[Span]


class PartialFile:
    def __init__(self, path: Path, size_bytes: int | None) -> None:
        self.path = path
        self.record_path = path.with_name(f"{path.name}.json")
        self.size_bytes = size_bytes
        self.spans = self._recorded_spans() or [Span(0, 0, size_bytes)]

    def _recorded_spans(self) -> list[Span] | None:
        record = read_if_sound(self.record_path, _Record)
        if not (record and self.size_bytes and record.size_bytes == self.size_bytes and self.path.is_file()):
            return None
        reached, on_disk = 0, self.path.stat().st_size
        for span in record.spans:
            was_written = span.position == span.start or span.position <= on_disk
            if not (was_written and reached == span.start <= span.position <= (span.end or 0)):
                return None
            reached = span.end or 0
        return record.spans if reached == self.size_bytes else None

    @property
    def done_bytes(self) -> int:
        return sum(span.position - span.start for span in self.spans)

    @property
    def unbroken_bytes(self) -> int:
        """How far the file is whole from its start."""
        return next((span for span in self.spans if not span.is_done), self.spans[-1]).position

    def divide(self, most_bytes: int) -> None:
        """Cut what is left into spans of at most this size."""
        divided = []
        for span in self.spans:
            start, position = span.start, span.position
            while span.end is not None and span.end - position > most_bytes:
                divided.append(Span(start, position, position + most_bytes))
                start = position = position + most_bytes
            divided.append(Span(start, position, span.end))
        self.spans = divided

    def join(self) -> None:
        """Make it one span, for a server that sends only whole files."""
        self.spans = [Span(0, self.unbroken_bytes, self.size_bytes)]

    def begin_with(self, start_of_file: Path) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.spans = [Span(0, min(start_of_file.stat().st_size, self.size_bytes or 0), self.size_bytes)]
        start_of_file.replace(self.path)
        self.save()

    def flush(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())

    def save(self) -> None:
        """The spans are read before the file is flushed, so that the record claims nothing that a power cut loses."""
        spans = [Span(span.start, span.position, span.end) for span in self.spans]
        self.flush()
        write_record(self.record_path, _Record(self.size_bytes, spans))

    def discard(self) -> None:
        self.record_path.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)
