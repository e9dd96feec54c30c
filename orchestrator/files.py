"""Reading and writing the text files that belong to a user.

A file is read however it was saved, and written back the same way. No file is ever left half-written, and our output
replaces only a file that we made and that nobody has changed since.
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

UNNAMED_SECTION = "default"  # llama.cpp's name for the settings above the first header of an INI file

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # UTF-16 is known by its BOM
_ENCODING_OF_BOM = {codecs.BOM_UTF8: "utf_8", codecs.BOM_UTF16_LE: "utf_16_le", codecs.BOM_UTF16_BE: "utf_16_be"}
_MAX_OUTPUT_BYTES = 64 * MIB
_INI_COMMENT = re.compile("[;#].*")
_INI_HEADER = re.compile(r"\[([^\]]+)\]")
_INI_SETTING = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=(.*)")


class TextFile(Struct, frozen=True):
    """A TextFile is a file's text with its encoding and line ends, so that an edit keeps every other byte."""

    path: Path
    text: str
    encoding: str = "utf_8"
    bom: bytes = b""

    @property
    def newline(self) -> str:
        """Return the line end that the file uses most."""
        crlf_count = self.text.count("\r\n")
        counts = {
            "\n": self.text.count("\n") - crlf_count,
            "\r\n": crlf_count,
            "\r": self.text.count("\r") - crlf_count,
        }
        return max(counts, key=lambda line_end: counts[line_end])

    @property
    def unix_text(self) -> str:
        """Return the text with a line feed as every line end."""
        return self.text.replace("\r\n", "\n").replace("\r", "\n")

    def storable(self, text: str) -> str:
        """Return the text as it would be read back. A character that the encoding lacks becomes `&#NUMBER;`."""
        return text.encode(self.encoding, errors="xmlcharrefreplace").decode(self.encoding)

    def require_writable(self) -> None:
        """Raise if the file is read-only.

        Its mode is checked too, since root may write anything, and since replacing a file needs only the right to
        write to its folder.
        """
        mode_allows_it = self.path.stat().st_mode & stat.S_IWUSR
        if not (mode_allows_it and os.access(self.path, os.W_OK)):
            raise BadInput(Cause.READ_ONLY, f"{self.path} is read-only.", "Make it writable, if it is to be updated.")

    def save(self, text: str) -> None:
        """Write new text in the file's own encoding, unless the file has changed since it was read."""
        if self.path.exists():
            self.require_writable()
            if self.path.read_bytes() != self._encode(self.text):
                message = f"{self.path} was edited while this ran."
                raise Failure(Cause.EDITED_MEANWHILE, message, "Run the command again.")
        write_atomically(self.path, self._encode(text))

    def _encode(self, text: str) -> bytes:
        return self.bom + self.storable(text).encode(self.encoding)


class Ini(Struct, frozen=True):
    """This holds the settings of each section of an INI file, and the numbers of the lines that make no sense."""

    sections: dict[str, list[tuple[str, str]]]
    bad_lines: list[int]


class Output:
    """An Output is a file that the user has named for one of our results.

    Creating one raises unless the path is free or holds an unedited file of ours, and every verb creates its outputs
    before it loads a model. `is_ours` tells from a file's bytes whether it is an unedited file of this `kind`.
    """

    def __init__(self, path: Path, kind: str, is_ours: Callable[[bytes], bool]) -> None:
        self.path = path.expanduser()
        self._kind = kind
        self._is_ours = is_ours
        self.old_bytes = self._read_if_replaceable(accepted=b"")

    def write(self, data: bytes, *, private: bool = False) -> None:
        """Write the file, unless someone has changed it since this Output was created."""
        self._read_if_replaceable(accepted=self.old_bytes)
        write_atomically(self.path, data, private=private)

    def _read_if_replaceable(self, accepted: bytes) -> bytes:
        """Return the bytes at the path. Raise unless they are empty, ours, or the `accepted` ones."""
        path = self.path
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if path.exists() and not path.is_file():
            raise BadInput(Cause.EXISTS, f"{path} is not a plain file.", f"Name a file for the {self._kind}.")
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            message = f"{path} cannot be written: no file can be created in {folder}."
            raise BadInput(Cause.READ_ONLY, message, "Name another place.")
        if not path.exists():
            return b""

        if not path.stat().st_mode & stat.S_IWUSR:
            raise BadInput(Cause.READ_ONLY, f"{path} is read-only.", "Make it writable, or name another file.")
        if path.stat().st_size <= _MAX_OUTPUT_BYTES:
            data = path.read_bytes()
            if data in (b"", accepted) or self._is_ours(data):
                return data
        message = f"{path} is there already, and is not known to be an unedited {self._kind} of ours."
        raise BadInput(Cause.EXISTS, message, "Name another file, or move that one away.")


def read_text_file(path: Path, what: str, limit_bytes: int) -> TextFile:
    """Read a file that a person may have saved. `what` names its kind in errors, such as "registry"."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise unreadable(f"the {what} {path}", error) from None
    if len(data) > limit_bytes:
        message = f"{path} is over the limit of {format_bytes(limit_bytes)} for a {what}."
        raise BadInput(Cause.TOO_LARGE, message, "Check that it is the right file.")
    return decode_text(data, path, what)


def decode_text(data: bytes, path: Path, what: str) -> TextFile:
    """Turn the bytes of a file into text, from UTF-8, UTF-16 with a BOM or Windows-1252. Raise if they are not text."""
    from charset_normalizer import from_bytes

    # With an empty sample the library does not judge how much the text looks like prose, so valid UTF-8 is always
    # read as UTF-8. With a sample, it takes some short files that are rich in punctuation for another encoding.
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None or "\0" in str(match):
        message = f"The {what} {path} is not text in UTF-8, UTF-16 with a BOM or Windows-1252."
        raise BadInput(Cause.UNREADABLE_FILE, message, "Save it as UTF-8.")
    # With a BOM the library says only "utf_16", and writing the file back needs the byte order.
    for bom, encoding in _ENCODING_OF_BOM.items():
        if match.bom and data.startswith(bom):
            return TextFile(path, str(match), encoding, bom)
    return TextFile(path, str(match), match.encoding)


def unreadable(what: object, error: OSError) -> BadInput:
    """Return the error for a file or folder that could not be read."""
    return BadInput(Cause.UNREADABLE_FILE, f"Cannot read {what}: {error.strerror}.", "Check the path.")


def parse_ini(text: str) -> Ini:
    """Read INI text as llama.cpp does.

    configparser differs: to llama.cpp a comment starts at any ; or #, an indented line continues nothing, settings may
    come before the first header, and a repeated section starts again.
    """
    sections: dict[str, list[tuple[str, str]]] = {}
    bad_lines = []
    name = UNNAMED_SECTION
    for number, whole_line in enumerate(text.split("\n"), start=1):
        line = _INI_COMMENT.sub("", whole_line).strip()
        if header := _INI_HEADER.fullmatch(line):
            name = header[1].strip()
            sections[name] = []
        elif setting := _INI_SETTING.fullmatch(line):
            sections.setdefault(name, []).append((setting[1], setting[2].strip()))
        elif line:
            bad_lines.append(number)
    return Ini(sections, bad_lines)


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    """Replace a file so that after a crash or a full disk it is either the old one or the new one.

    A file keeps its mode and owner. A new one that is `private` can be read by this user alone.
    """
    path = path.resolve()  # so that a symbolic link stays a link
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


def with_seal(text: str, kind: str, comment: str) -> str:
    """Return the text with a last line that holds its checksum, by which `is_sealed` knows it.

    `comment` shows how the file's format writes a comment, such as "# {}".
    """
    seal = f"orchestrator replaces this {kind} only while it is unedited: {_checksum(text.encode())}"
    return f"{text}{comment.format(seal)}\n"


def is_sealed(data: bytes, kind: str) -> bool:
    """Return True if these bytes are a sealed file of this kind, changed in nothing but its line ends."""
    unix_data = data.replace(b"\r\n", b"\n").removesuffix(b"\n")
    body, newline, last_line = unix_data.rpartition(b"\n")
    seal = (
        rf"\S+ orchestrator replaces this {kind} only while it is unedited: {_checksum(body + newline)}(?: -->| #}})?"
    )
    return re.fullmatch(seal.encode(), last_line) is not None


def quoted(text: str, length: int = 60) -> str:
    """Return the start of a text, in quotes and on one line."""
    if len(text) > length:
        text = f"{text[:length]}…"
    return repr(text)


def printable(text: str) -> str:
    """Return text from a model, a log or a user without the control characters that a terminal would obey."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    if character.isspace():
        return " "
    return "\N{REPLACEMENT CHARACTER}"


def _copy_owner(source: Path, destination: Path) -> None:
    """Give a file the group and the owner of another, as far as this user may."""
    if sys.platform != "win32":
        status = source.stat()
        # Anyone may give a file to a group of their own, but only root may give it to another user.
        with suppress(OSError):
            os.chown(destination, -1, status.st_gid)
        with suppress(OSError):
            os.chown(destination, status.st_uid, status.st_gid)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
