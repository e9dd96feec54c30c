"""A machine as the fit sees it: host memory, and a pool for each device that has a limit of its own."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.host.amd import HALO, amd_gpus
from orchestrator.host.memory import Gpu, Pool, host_pool
from orchestrator.host.nvidia import nvidia_available_mib, nvidia_gpus

# The short name of each GPU that we know, and the maker's rating of its bandwidth in GB/s.
KNOWN_GPUS = {"NVIDIA GB10": ("gb10", 273), HALO: ("halo", 256), "NVIDIA GeForce RTX 5090": ("rtx5090", 1792)}
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_SAME_SIZE = 0.05  # a driver keeps a little of a card for itself


class Box(Struct, frozen=True):
    """A machine's memory pools. `host` is None for planned cards whose host is not given."""

    name: str
    host: Pool | None
    cards: tuple[Pool, ...] = ()
    gpu: str | None = None
    bandwidth_gb_s: float | None = None
    planned: bool = False
    floor_mib: float = 0  # below this much host memory, a running server's guard would stop it

    @property
    def main_pool(self) -> Pool:
        """Where the weights go by default."""
        if self.host and not self.cards:
            return self.host
        total, available = sum(c.total_mib for c in self.cards), sum(c.available_mib for c in self.cards)
        return Pool("GPU", total, available)

    @property
    def pools(self) -> list[Pool]:
        return [pool for pool in (self.host, *self.cards) if pool]

    @property
    def is_unified(self) -> bool:
        return all(card.own_mib is not None for card in self.cards)

    @property
    def smallest_device_mib(self) -> float:
        return min(pool.total_mib for pool in self.cards or [self.main_pool])


def this_box(env: Mapping[str, str] = os.environ, listed: Sequence[Gpu] | None = None, root: Path = Path("/")) -> Box:
    """This machine, as an engine with this environment sees it.

    `listed` is the engine's own list of devices. Without one, it is taken to use the GPUs that the drivers report.
    """
    nvidia, amd = nvidia_gpus(env), amd_gpus(root)
    gpus = nvidia or amd
    in_use = gpus if listed is None else [_identified(device, nvidia, amd) for device in listed]
    cards = tuple(gpu.pool for gpu in in_use if gpu.pool)
    descriptions = [gpu.description for gpu in in_use or gpus]
    whole = " + ".join(descriptions)
    name, bandwidth = KNOWN_GPUS.get(whole, (whole or "cpu", None))
    return Box(name, host_pool(root), cards, next(iter(descriptions), None), bandwidth if in_use else None)


def _identified(device: Gpu, nvidia: list[Gpu], amd: list[Gpu]) -> Gpu:
    """An engine's device, with what the drivers know of it: which one it is, and whether its memory is the host's."""
    pool = device.pool
    if pool is None or "GB10" in device.description:
        return Gpu(device.description, None)
    matches = _same_device(device.description, pool, nvidia, amd)
    if not matches:
        return Gpu(device.description, replace(pool, own_mib=0))  # nothing says, so it is held to both
    description, known = matches[0].description, matches[0].pool
    if known is None:
        return matches[0]
    if description == HALO and known.id:  # ROCm lists only one of its two kinds of memory
        return Gpu(HALO, replace(known, name=pool.name))
    if known.id and len(matches) == 1:
        pool = replace(pool, id=known.id)
    pool = replace(pool, own_mib=known.own_mib)
    return Gpu(HALO if description == HALO else device.description, pool)


def _same_device(description: str, pool: Pool, nvidia: list[Gpu], amd: list[Gpu]) -> list[Gpu]:
    """The drivers' GPUs that this device could be."""
    if not re.search("AMD|Radeon", description):
        by_index = [gpu for index, gpu in enumerate(nvidia) if pool.name == f"CUDA{index}"]
        by_name = [gpu for gpu in nvidia if gpu.description == description]
        return [gpu for gpu in by_index if gpu in by_name] or by_name or by_index
    halos = [gpu for gpu in amd if gpu.description == HALO]
    cards = [gpu for gpu in amd if gpu.pool and abs(gpu.pool.total_mib - pool.total_mib) < _SAME_SIZE * pool.total_mib]
    if len(amd) == 1 and re.search(r"Graphics|80\d0S|GFX1151", description):
        return cards or halos
    return cards


def available_now_mib(card: Pool) -> float | None:
    """A cheap new reading of a card, or None for one that only an engine can read."""
    if card.id is None:
        return None
    if card.id.startswith(("GPU-", "MIG-")):
        return nvidia_available_mib(card.id)
    return next((gpu.pool.available_mib for gpu in amd_gpus() if gpu.pool and gpu.pool.id == card.id), None)


def has_gpu(root: Path = Path("/")) -> bool:
    """Whether there is a GPU to run models on, even one whose driver does not answer."""
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        if vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS):
            return True
    return bool(nvidia_gpus({}) or amd_gpus(root))
