"""The one writer of the files that a user names for our output.

It replaces only a plain file that we made and that no one has changed since. Anything else is refused when the
`Output` is created, which every verb does before it loads a model.
"""

import hashlib
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.textfile import write_atomically
from orchestrator.units import MIB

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
