"""Host memory, within the limits of this process's control group. The guard polls this, so it stays cheap.

Files in /dev/shm that a killed engine leaves behind. They hold RAM until someone removes them.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
from msgspec import Struct

from orchestrator.units import MIB

HOST = "memory"  # the name of the host's pool
_NO_LIMIT = 2**60


class Pool(Struct, frozen=True):
    """The host's memory, or a device's under the engine's name for it."""

    name: str
    total_mib: float
    available_mib: float
    id: str | None = None  # the same for one physical device, whatever it is called
    own_mib: float | None = None  # what it holds beyond this comes out of the host's memory; None if nothing does
    hint: str | None = None  # how to make it larger

    def is_same_as(self, other: "Pool") -> bool:
        if self.id and other.id:
            return self.id == other.id
        return self.name == other.name

    def borrows_mib(self, need_mib: float) -> float:
        """How much of this need the host has to give."""
        return 0 if self.own_mib is None else max(need_mib - self.own_mib, 0)


class Gpu(Struct, frozen=True):
    """One GPU. `pool` is None if the host's memory is all that it has and all that limits it, as on a GB10."""

    description: str
    pool: Pool | None


class CgroupLimit(Struct, frozen=True):
    limit_bytes: int
    usage_file: Path

    def available_bytes(self) -> int:
        stat = dict(line.split() for line in self.usage_file.with_name("memory.stat").read_text().splitlines())
        # The group's usage counts page cache, which the kernel gives back before it kills anything.
        cached = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
        return self.limit_bytes - int(self.usage_file.read_text()) + cached


@cache
def cgroup_limits(root: Path = Path("/")) -> tuple[CgroupLimit, ...]:
    """The limit of our own group and of every group above it, under cgroup v2 or v1."""
    membership = root / "proc/self/cgroup"
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit_name, usage_name = "sys/fs/cgroup", "memory.max", "memory.current"
        elif "memory" in controllers.split(","):
            mount, limit_name, usage_name = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (relative, *relative.parents)):
            limit = (folder / limit_name).read_text().strip() if (folder / limit_name).exists() else ""
            if limit.isdigit() and int(limit) < _NO_LIMIT:
                limits.append(CgroupLimit(int(limit), folder / usage_name))
    return tuple(limits)


def host_pool(root: Path = Path("/")) -> Pool:
    import psutil  # here, since `list` needs this module's types and not the time that this takes

    memory, limits = psutil.virtual_memory(), cgroup_limits(root)
    total = min([memory.total, *(limit.limit_bytes for limit in limits)])
    available = min([memory.available, *(limit.available_bytes() for limit in limits)])
    return Pool(HOST, total / MIB, max(available, 0) / MIB)


_SHM = Path("/dev/shm")


def existing_shared_memory() -> dict[int, Path]:
    """The files in /dev/shm, by inode: a semaphore is mapped under one name and then linked to another."""
    files = {}
    for path in _SHM.glob("*"):
        with suppress(OSError):
            files[path.stat().st_ino] = path
    return files


def shared_memory_of(pids: Iterable[int]) -> set[int]:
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


def remove_abandoned_shared_memory(ours: set[int]) -> None:
    """Remove those of our files that no living process has mapped."""
    if not ours:
        return
    files = existing_shared_memory()
    for inode in (ours & files.keys()) - shared_memory_of(psutil.pids()):
        with suppress(OSError):
            files[inode].unlink()
