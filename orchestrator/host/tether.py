"""Tie a program's life or a folder's to ours, so that not even kill -9 of this command leaves it behind.

A small watcher, which is this module run as a program, waits for a pipe from us to close.
"""

import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.host import processes
from orchestrator.host.processes import ProcessId

_GRACE_S = 5
_LET_GO = b"let go"
_FOLDER = "folder"


@contextmanager
def tethered(program: ProcessId, *, outlives: bool = True) -> Iterator[None]:
    """End the program and its descendants if this block raises, or if this process dies inside it.

    Unless it `outlives` the block, it is ended in any case.
    """
    with _watched(str(program.pid), program.started, lets_go=outlives):
        yield


@contextmanager
def tethered_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new private folder, which is removed however this block or this process ends."""
    folder = parent.absolute() / f"{prefix}{secrets.token_hex(6)}"
    with _watched(_FOLDER, str(folder), lets_go=False):
        folder.mkdir(mode=0o700, parents=True)
        yield folder


@contextmanager
def _watched(*arguments: str, lets_go: bool) -> Iterator[None]:
    argv = processes.python_module(__name__, *arguments)
    watcher = subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, **processes.detached_popen_options()
    )
    try:
        yield
    except BaseException:
        watcher.communicate()
        raise
    watcher.communicate(_LET_GO if lets_go else b"")


def _watch(arguments: list[str]) -> None:
    if sys.stdin.buffer.read() == _LET_GO:
        return
    if arguments[0] == _FOLDER:
        shutil.rmtree(arguments[1], ignore_errors=True)
    else:
        members = processes.family([ProcessId(int(arguments[0]), arguments[1])])
        processes.end_all(lambda: processes.family(members), _GRACE_S)


if __name__ == "__main__":
    _watch(sys.argv[1:])
