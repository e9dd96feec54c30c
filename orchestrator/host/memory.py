"""Host memory, within the limits of this process's control group. The guard polls this, so it stays cheap."""

from functools import cache
from pathlib import Path

import psutil
from msgspec import Struct

from orchestrator.units import MIB

_NO_LIMIT = 2**60


class Pool(Struct, frozen=True):
    name: str
    total_mib: float
    available_mib: float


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
    memory, limits = psutil.virtual_memory(), cgroup_limits(root)
    total = min([memory.total, *(limit.limit_bytes for limit in limits)])
    available = min([memory.available, *(limit.available_bytes() for limit in limits)])
    return Pool("memory", total / MIB, max(available, 0) / MIB)
