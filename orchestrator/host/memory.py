"""Pools of memory, how much of the host's is free, and the files in /dev/shm that take some of it.

The guard polls `host_pool`, so it has to stay cheap. psutil is imported only where it is used, since `list` needs the
types here and should not wait for that import.
"""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import Struct

from orchestrator.units import MIB

HOST = "memory"  # the name of the host's pool

_NO_LIMIT_BYTES = 2**60  # cgroup v1 writes "no limit" as a number above this
_SHARED_MEMORY = Path("/dev/shm")
_MEMINFO_LINE = re.compile(r"^(\S+): +(\d+) kB$", re.MULTILINE)
# The lines of /proc/meminfo that each stand for pages of their own.
_EXPLAINED = (
    "MemFree Buffers Cached SwapCached AnonPages KReclaimable SUnreclaim PageTables SecPageTables VmallocUsed Percpu "
    "Hugetlb Zswap Balloon GPUActive GPUReclaim"
)


class Pool(Struct, frozen=True):
    """A Pool is one store of memory: the host's, or a device's under the engine's name for that device."""

    name: str
    total_mib: float
    available_mib: float
    id: str | None = None  # the same for one physical device, whatever it is called
    own_mib: float | None = None  # what it holds beyond this comes out of the host's memory; None if nothing does
    hint: str | None = None  # how to make it larger

    @property
    def is_nvidias(self) -> bool:
        """Return True if its id is a UUID that NVML knows."""
        return self.id is not None and self.id.startswith(("GPU-", "MIG-"))

    def is_same_as(self, other: "Pool") -> bool:
        """Return True if both are one store of memory, going by their ids or, without those, by their names."""
        if self.id and other.id:
            return self.id == other.id
        return self.name == other.name

    def borrows_mib(self, need_mib: float) -> float:
        """Return how much of this need has to come out of the host's memory."""
        if self.own_mib is None:
            return 0
        return max(need_mib - self.own_mib, 0)


class Gpu(Struct, frozen=True):
    """A Gpu is one graphics device.

    `pool` is None if the host's memory is all that the device has and all that limits it, as on a GB10.
    """

    description: str
    pool: Pool | None


class _CgroupLimit(Struct, frozen=True):
    """This holds the memory limit of one control group, and the file that says how much the group uses."""

    limit_bytes: int
    usage_file: Path

    def available_bytes(self) -> int:
        """Return how much more the group may take.

        Its usage counts page cache, which the kernel gives back before it kills anything, so that counts as free.
        """
        lines = self.usage_file.with_name("memory.stat").read_text().splitlines()
        counters = dict(line.split() for line in lines)
        cached_bytes = 0
        for name in ("active_file", "inactive_file"):
            # Under cgroup v1, only the `total_` counters include the groups beneath this one.
            cached_bytes += int(counters.get(f"total_{name}", counters.get(name, 0)))
        used_bytes = int(self.usage_file.read_text())
        return self.limit_bytes - used_bytes + cached_bytes


def host_pool(root: Path = Path("/"), reclaimable_mib: float = 0) -> Pool:
    """Return the host's memory as it is now, within the limits of this process's control groups.

    `reclaimable_mib` is memory that would be given back, though the kernel does not report it.
    """
    import psutil

    memory = psutil.virtual_memory()
    total_bytes = memory.total
    available_bytes = memory.available + (_reported_gpu_pool_mib(meminfo_mib(root)) + reclaimable_mib) * MIB
    for limit in _cgroup_limits(root):
        total_bytes = min(total_bytes, limit.limit_bytes)
        available_bytes = min(available_bytes, limit.available_bytes())
    return Pool(HOST, total_bytes / MIB, max(available_bytes, 0) / MIB)


def meminfo_mib(root: Path = Path("/")) -> defaultdict[str, float]:
    """Return the sizes in /proc/meminfo by name. A size that this system does not give is 0."""
    sizes: defaultdict[str, float] = defaultdict(float)
    with suppress(OSError):
        for name, kib in _MEMINFO_LINE.findall((root / "proc/meminfo").read_bytes().decode()):
            sizes[name] = int(kib) / 1024
    return sizes


def unexplained_mib(meminfo: Mapping[str, float]) -> float:
    """Return the memory that no line of /proc/meminfo accounts for, which is what drivers hold."""
    explained_mib = sum(meminfo[name] for name in _EXPLAINED.split())
    # Should a kernel count more as available than these four make, then that part is counted already.
    reclaimable_mib = sum(meminfo[name] for name in ("MemFree", "Active(file)", "Inactive(file)", "KReclaimable"))
    counted_mib = max(meminfo["MemAvailable"] - reclaimable_mib, 0)
    return meminfo["MemTotal"] - explained_mib - counted_mib


def _reported_gpu_pool_mib(meminfo: Mapping[str, float]) -> float:
    """Return the freed pages that a GPU's driver keeps and reports as GPUReclaim, as amdgpu does on newer kernels."""
    reported_mib = meminfo["GPUReclaim"]
    if reported_mib > meminfo["MemTotal"]:  # the counter has drifted
        return 0
    overlap_mib = max(-unexplained_mib(meminfo), 0)
    return max(reported_mib - overlap_mib, 0)


def existing_shared_memory() -> dict[int, Path]:
    """Return the files in /dev/shm by their inodes.

    A name would not identify one, since a semaphore is mapped under one name and then linked to another.
    """
    files = {}
    for path in _SHARED_MEMORY.glob("*"):
        with suppress(OSError):
            files[path.stat().st_ino] = path
    return files


def shared_memory_of(pids: Iterable[int]) -> set[int]:
    """Return the inodes of the files in /dev/shm that these processes have mapped."""
    if sys.platform != "linux":
        return set()
    inodes = set()
    for pid in pids:
        with suppress(OSError), Path(f"/proc/{pid}/maps").open("rb") as maps:
            # A container may have a /dev/shm of its own, whose inodes mean other files here.
            device = _SHARED_MEMORY.stat().st_dev
            our_device = f" {os.major(device):02x}:{os.minor(device):02x} ".encode()
            for line in maps:
                if b" /dev/shm/" in line and our_device in line:
                    inodes.add(int(line.split()[4]))
    return inodes


def remove_abandoned_shared_memory(inodes: set[int]) -> None:
    """Remove the files in /dev/shm that have these inodes, except any that a living process has mapped.

    A killed engine leaves such files behind, and they hold RAM until someone removes them.
    """
    if not inodes:
        return
    import psutil

    files = existing_shared_memory()
    in_use = shared_memory_of(psutil.pids())
    for inode in (inodes & files.keys()) - in_use:
        with suppress(OSError):
            files[inode].unlink()


@cache
def _cgroup_limits(root: Path) -> tuple[_CgroupLimit, ...]:
    """Return the limits of this process's control group and of every group above it, under cgroup v2 or v1."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return ()
    limits = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            limits += _limits_up_from(group, root / "sys/fs/cgroup", "memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup/memory"
            limits += _limits_up_from(group, mount, "memory.limit_in_bytes", "memory.usage_in_bytes")
    return tuple(limits)


def _limits_up_from(group: str, mount: Path, limit_name: str, usage_name: str) -> list[_CgroupLimit]:
    """Return the limits that are set on a group and on its parents, in the hierarchy at `mount`."""
    own_level = Path(group.lstrip("/"))
    limits = []
    for level in (own_level, *own_level.parents):
        limit_file = mount / level / limit_name
        if not limit_file.exists():
            continue
        limit = limit_file.read_text().strip()
        if limit.isdigit() and int(limit) < _NO_LIMIT_BYTES:
            limits.append(_CgroupLimit(int(limit), mount / level / usage_name))
    return limits
