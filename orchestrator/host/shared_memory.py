"""Files in /dev/shm that a killed engine leaves behind. They hold RAM until someone removes them."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_SHM = Path("/dev/shm")


def existing() -> dict[int, Path]:
    """The files in /dev/shm, by inode: a semaphore is mapped under one name and then linked to another."""
    files = {}
    for path in _SHM.glob("*"):
        with suppress(OSError):
            files[path.stat().st_ino] = path
    return files


def mapped_by(pids: Iterable[int]) -> set[int]:
    """A container may have a /dev/shm of its own, whose inodes mean other files here."""
    if sys.platform != "linux":
        return set()
    inodes = set()
    for pid in pids:
        with suppress(OSError), Path(f"/proc/{pid}/maps").open("rb") as maps:
            device = _SHM.stat().st_dev
            ours = f" {os.major(device):02x}:{os.minor(device):02x} ".encode()
            inodes |= {int(line.split()[4]) for line in maps if b" /dev/shm/" in line and ours in line}
    return inodes


def remove_abandoned(ours: set[int]) -> None:
    """Remove those of our files that no living process has mapped."""
    if not ours:
        return
    files = existing()
    for inode in (ours & files.keys()) - mapped_by(psutil.pids()):
        with suppress(OSError):
            files[inode].unlink()
