"""Keep an engine's log within bounds, and follow it.

The engine appends to the file itself, so that nothing of ours can hold it up. Its first lines, which are the load's,
always stay. When it passes the limit, the rest moves to a second file in place of what was there.
"""

import codecs
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator.runs.folders import older_part
from orchestrator.units import MIB

KEPT_BYTES = 4 * MIB
LIMIT_BYTES = 16 * MIB
_POLL_S = 0.1


def keep_bounded(log: Path) -> None:
    with suppress(OSError):  # it has been deleted
        if log.stat().st_size <= LIMIT_BYTES:
            return
        with log.open("r+b", buffering=0) as file:
            file.seek(KEPT_BYTES)
            with suppress(OSError), older_part(log).open("wb", buffering=0) as older:  # on a full disk they are lost
                shutil.copyfileobj(file, older)
            file.truncate(KEPT_BYTES)
        with log.open("ab") as file:
            file.write(f"\n[the lines that followed are in {older_part(log).name}]\n".encode())


def follow(log: Path, has_ended: Callable[[], bool]) -> Iterator[str]:
    """Its text from the start, and then as it is written."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with log.open("rb", buffering=0) as file:
        while True:
            is_last_look = has_ended()
            if file.tell() > max(os.fstat(file.fileno()).st_size, KEPT_BYTES):
                with suppress(OSError), older_part(log).open("rb") as older:
                    older.seek(file.tell() - KEPT_BYTES)
                    yield decoder.decode(older.read())
                file.seek(KEPT_BYTES)
            while data := file.read(MIB):
                yield decoder.decode(data)
            if is_last_look:
                return
            time.sleep(_POLL_S)
