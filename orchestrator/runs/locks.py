"""Locks between commands. The operating system releases one when its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator import settings
from orchestrator.progress import SILENT, Progress


@contextmanager
def locked(name: str, activity: str, progress: Progress = SILENT) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path = settings.cache_dir() / "locks" / f"{name}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        progress.working(f"waiting for another command that is {activity}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
