"""Keep an engine's log within bounds, and follow it.

The engine appends to the file itself, so that nothing of ours can hold it up. Its first lines, which are the load's,
always stay. When it passes the limit, the rest moves to a second file in place of what was there.
"""

import codecs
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
        draft = log.with_name(f".{log.name}.tmp")
        with log.open("r+b", buffering=0) as file:
            file.seek(KEPT_BYTES)
            with suppress(OSError), draft.open("wb", buffering=0) as older:  # on a full disk they are lost
                shutil.copyfileobj(file, older)
            file.truncate(KEPT_BYTES)
        with log.open("ab") as file:
            file.write(f"\n[the lines that followed are in {older_part(log).name}]\n".encode())
        draft.replace(older_part(log))


def _moved_at(log: Path) -> int | None:
    with suppress(OSError):
        return older_part(log).stat().st_mtime_ns
    return None


def _follow_bytes(log: Path, has_ended: Callable[[], bool]) -> Iterator[bytes]:
    with log.open("rb", buffering=0) as file:
        moved_at = _moved_at(log)
        while True:
            is_last_look = has_ended()
            if moved_at != _moved_at(log):  # what we had not yet read has gone to the other file
                moved_at = _moved_at(log)
                yield file.read(max(KEPT_BYTES - file.tell(), 0))
                with suppress(OSError):
                    yield older_part(log).read_bytes()[file.tell() - KEPT_BYTES :]
                file.seek(KEPT_BYTES)
            if data := file.read(MIB):
                yield data
            elif is_last_look:
                return
            else:
                time.sleep(_POLL_S)


def follow(log: Path, has_ended: Callable[[], bool]) -> Iterator[str]:
    """Its text from the start, and then as it is written."""
    return codecs.iterdecode(_follow_bytes(log, has_ended), "utf-8", errors="replace")
