"""A machine as the fit sees it: one pool of unified memory, or host memory with cards beside it."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.errors import BadInput, did_you_mean
from orchestrator.host.halo import halo_memory
from orchestrator.host.memory import Pool, host_pool
from orchestrator.host.nvidia import nvidia_gpus
from orchestrator.units import MIB, MIB_PER_GIB


class Box(Struct, frozen=True):
    """A machine's memory pools. `host` is None for a planned card. Bandwidth is the maker's rating."""

    name: str
    host: Pool | None
    cards: tuple[Pool, ...] = ()
    gpu: str | None = None
    bandwidth_gb_s: float | None = None
    planned: bool = False

    @property
    def main_pool(self) -> Pool:
        """Where the weights go by default."""
        if self.host and not self.cards:
            return self.host
        total, available = sum(c.total_mib for c in self.cards), sum(c.available_mib for c in self.cards)
        return Pool("GPU", total, available)

    @property
    def smallest_device_mib(self) -> float:
        return min(pool.total_mib for pool in self.cards or [self.main_pool])


_HALO_CAP_MIB = 96 * 10**9 / MIB
PLANNED_BOXES = {
    "gb10": Box("gb10", Pool("memory", 121.7 * MIB_PER_GIB, 113 * MIB_PER_GIB), (), "NVIDIA GB10", 273, True),
    "halo": Box("halo", Pool("memory", _HALO_CAP_MIB, _HALO_CAP_MIB), (), "AMD Strix Halo", 256, True),
    "rtx5090": Box("rtx5090", None, (Pool("CUDA0", 32607, 32000),), "NVIDIA GeForce RTX 5090", 1792, True),
}


def this_box(root: Path = Path("/")) -> Box:
    host = host_pool(root)
    if gpus := nvidia_gpus():
        cards = tuple(gpu.pool for gpu in gpus if gpu.pool)
        known = next((box for box in PLANNED_BOXES.values() if box.gpu == gpus[0].name and len(gpus) == 1), None)
        if known:
            return replace(known, host=host, cards=cards, planned=False)
        return Box(" + ".join(gpu.name for gpu in gpus), host, cards, gpus[0].name)
    if halo := halo_memory(root):
        available = halo.carve_out_free_mib + min(halo.gtt_free_mib, host.available_mib)
        pool = Pool("memory", halo.carve_out_mib + host.total_mib, available)
        return replace(PLANNED_BOXES["halo"], host=pool, planned=False)
    return Box("cpu", host)


def choose_box(name: str | None = None, memory_bytes: int | None = None) -> Box:
    """This machine or a planned one, with `memory_bytes` in place of what its main pool has available."""
    if name and name.lower() not in PLANNED_BOXES:
        raise BadInput("unknown_box", f"There is no box called {name}.", did_you_mean(name, PLANNED_BOXES))
    box = PLANNED_BOXES[name.lower()] if name else this_box()
    if memory_bytes is None:
        return box
    mib = memory_bytes / MIB
    if name and box.cards:
        return replace(box, cards=(Pool("CUDA0", mib, mib),))
    return replace(box, name=name or "planned box", host=Pool("memory", mib, mib), cards=())
