"""Our own marks in ASCII, for a stream whose encoding lacks them, as a Windows pipe's does."""

import codecs
from typing import TextIO

_HANDLER = "orchestrator-ascii"
_IN_ASCII = dict(zip("█▓▒░▞▚·•●–—─━×÷", "#=+:%~.**----x/", strict=True)) | {"…": "...", "±": "+/-", "←": "<-"}


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_IN_ASCII.get(character, "?") for character in error.object[error.start : error.end]), error.end


def fall_back_to_ascii(stream: TextIO) -> None:
    codecs.register_error(_HANDLER, _in_ascii)
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors=_HANDLER)
