"""Tie another program's life to ours, so that not even kill -9 of this command leaves it running.

A small watcher, which is this module run as a program, waits for a pipe from us to close.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.host import processes
from orchestrator.host.processes import ProcessId

_GRACE_S = 5
_LET_GO = b"let go"


@contextmanager
def tethered(program: ProcessId) -> Iterator[None]:
    """End the program and its descendants if this block raises, or if this process dies inside it."""
    argv = processes.python_module(__name__, str(program.pid), program.started)
    watcher = subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, **processes.detached_popen_options()
    )
    try:
        yield
    except BaseException:
        watcher.communicate()
        raise
    watcher.communicate(_LET_GO)


def _watch(program: ProcessId) -> None:
    if sys.stdin.buffer.read() != _LET_GO:
        members = processes.family([program])
        processes.end_all(lambda: processes.family(members), _GRACE_S)


if __name__ == "__main__":
    _watch(ProcessId(int(sys.argv[1]), sys.argv[2]))
