"""Locks between commands. The operating system releases one when its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator import settings
from orchestrator.progress import SILENT, Progress


def _path(name: str | Path) -> Path:
    """Return a lock's file. A name is a lock in the cache, and a path is one that lies beside what it guards."""
    return name if isinstance(name, Path) else settings.cache_dir() / "locks" / f"{name}.lock"


def is_locked(name: str | Path) -> bool:
    from filelock import FileLock, Timeout

    if not _path(name).exists():
        return False
    try:
        with FileLock(_path(name), blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def locked(name: str | Path, activity: str, progress: Progress = SILENT) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path = _path(name)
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
