"""Make the operating system hold a process tree together, so that not even kill -9 leaves an orphan."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from orchestrator.host import windows_jobs

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_descendants() -> None:
    """Keep every descendant under this process."""
    windows_jobs.join_one_that_dies_with_us()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def dying_with_us(*, gently: bool) -> Callable[[], None] | None:
    """The `preexec_fn` for a child that must end when this process does."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()
    number = signal.SIGTERM if gently else signal.SIGKILL

    def bind_to_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
        if os.getppid() != parent:  # it died before the line above
            os._exit(1)
        with suppress(OSError):  # if the kernel must choose, it should take the engine and leave sshd
            Path("/proc/self/oom_score_adj").write_text("500")

    return bind_to_parent
