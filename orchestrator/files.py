"""Text files as people save them, written back the same way and never half-written.

The one writer of the files that a user names for our output.

It replaces only a plain file that we made and that no one has changed since. Anything else is refused when the
`Output` is created, which every verb does before it loads a model.
"""

import codecs
import hashlib
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure
from orchestrator.units import MIB, format_bytes

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class TextFile(Struct, frozen=True):
    """A file's text with its own encoding and line ends, so that an edit keeps every other byte."""

    path: Path
    text: str
    encoding: str = "utf-8"
    mark: bytes = b""

    @property
    def newline(self) -> str:
        crlf = self.text.count("\r\n")
        counts = {"\n": self.text.count("\n") - crlf, "\r\n": crlf, "\r": self.text.count("\r") - crlf}
        return max(counts, key=counts.__getitem__)

    @property
    def unix_text(self) -> str:
        return self.text.replace("\r\n", "\n").replace("\r", "\n")

    def storable(self, text: str) -> str:
        """The text as it will be read back, if the encoding lacks some of its characters."""
        return text.encode(self.encoding, errors="xmlcharrefreplace").decode(self.encoding)

    def require_writable(self) -> None:
        # By its mode too, since root may write anything, and a replacement needs only the folder's leave.
        if not (self.path.stat().st_mode & stat.S_IWUSR and os.access(self.path, os.W_OK)):
            raise BadInput(Cause.READ_ONLY, f"{self.path} is read-only.", "Make it writable, if it is to be updated.")

    def save(self, text: str) -> None:
        if self.path.exists():
            self.require_writable()
            if self.path.read_bytes() != self._encoded(self.text):
                raise Failure(
                    Cause.EDITED_MEANWHILE, f"{self.path} was edited while this ran.", "Run the command again."
                )
        write_atomically(self.path, self._encoded(text))

    def _encoded(self, text: str) -> bytes:
        return self.mark + self.storable(text).encode(self.encoding)


def read_text_file(path: Path, what: str, limit_bytes: int) -> TextFile:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise unreadable(f"the {what} {path}", error) from None
    if len(data) > limit_bytes:
        message = f"{path} is over the limit of {format_bytes(limit_bytes)} for a {what}."
        raise BadInput(Cause.TOO_LARGE, message, "Check that it is the right file.")
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    for encoding in _likely_encodings(data, mark):
        try:
            return TextFile(path, data[len(mark) :].decode(encoding), encoding, mark)
        except UnicodeDecodeError:
            continue
    raise BadInput(Cause.UNREADABLE_FILE, f"The {what} {path} is not text.", "Save it as UTF-8.")


def unreadable(what: object, error: OSError) -> BadInput:
    return BadInput(Cause.UNREADABLE_FILE, f"Cannot read {what}: {error.strerror}.", "Check the path.")


def _likely_encodings(data: bytes, mark: bytes) -> list[str]:
    if mark:
        return [_MARKS[mark]]
    if b"\0" in data[:2]:
        return ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    return ["utf-8", "cp1252"]


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    """Replace a file so that after a crash or a full disk it is either the old one or the new one.

    A file keeps its mode and owner. A new one that is `private` can be read by this user alone.
    """
    path = path.resolve()  # a symbolic link stays one
    if path.exists() and not path.is_file():
        raise BadInput(Cause.EXISTS, f"{path} is not a plain file, so it is not replaced.", "Move it away.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        draft.touch(0o600 if private or path.exists() else 0o666)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            _copy_owner(path, draft)
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_owner(source: Path, path: Path) -> None:
    if sys.platform != "win32":
        owner = source.stat()
        for user in (-1, owner.st_uid):  # anyone may keep a group of theirs; only root may keep another's file theirs
            with suppress(OSError):
                os.chown(path, user, owner.st_gid)


def quoted(text: str, length: int = 60) -> str:
    """The start of a text, on one line."""
    return repr(text if len(text) <= length else f"{text[:length]}…")


def printable(text: str) -> str:
    """Text from a model, a log or a user, without the control characters that a terminal would obey."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return " " if character.isspace() else "\ufffd"


_LARGEST_BYTES = 64 * MIB


class Output:
    """A file that we may write. `is_ours` tells from a file's bytes whether it is an unedited one of this `kind`."""

    def __init__(self, path: Path, kind: str, is_ours: Callable[[bytes], bool]) -> None:
        self.path = path.expanduser()
        self._kind = kind
        self._is_ours = is_ours
        self.old_bytes = b""
        self.old_bytes = self._replaceable_bytes()

    def write(self, data: bytes, *, private: bool = False) -> None:
        """Write the file, unless someone has changed it since it was claimed."""
        self._replaceable_bytes()
        write_atomically(self.path, data, private=private)

    def _replaceable_bytes(self) -> bytes:
        path = self.path
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if path.exists() and not path.is_file():
            raise BadInput(Cause.EXISTS, f"{path} is not a plain file.", f"Name a file for the {self._kind}.")
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise BadInput(
                Cause.READ_ONLY, f"{path} cannot be written: {folder} takes no new file.", "Name another place."
            )
        if not path.exists():
            return b""
        if not path.stat().st_mode & stat.S_IWUSR:
            raise BadInput(Cause.READ_ONLY, f"{path} is read-only.", "Make it writable, or name another file.")
        if path.stat().st_size <= _LARGEST_BYTES:
            data = path.read_bytes()
            if data in (b"", self.old_bytes) or self._is_ours(data):
                return data
        message = f"{path} is there already, and is not known to be an unedited {self._kind} of ours."
        raise BadInput(Cause.EXISTS, message, "Name another file, or move that one away.")


def sealed(text: str, kind: str, comment: str) -> str:
    """Return the text with a last line by which `is_sealed` knows it. `comment` is its format's, such as "# {}"."""
    seal = f"orchestrator replaces this {kind} only while it is unedited: {_checksum(text.encode())}"
    return f"{text}{comment.format(seal)}\n"


def is_sealed(data: bytes, kind: str) -> bool:
    """Return True if these bytes are a sealed file of this kind, changed in nothing but its line ends."""
    body, newline, last_line = data.replace(b"\r\n", b"\n").removesuffix(b"\n").rpartition(b"\n")
    seal = rf"\S+ orchestrator replaces this {kind} only while it is unedited: {_checksum(body + newline)}(?: -->)?"
    return re.fullmatch(seal.encode(), last_line) is not None


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
