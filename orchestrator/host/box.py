"""A box as the fit sees it: the host's memory, and a pool for each GPU that has a limit of its own.

The drivers say which GPUs there are, and whose memory they use. An engine's own list says which of them it uses, and
how much of each it can have.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.host import amd, nvidia
from orchestrator.host.amd import HALO, HaloMemory, amd_gpus
from orchestrator.host.driver_pool import driver_pool_mib
from orchestrator.host.memory import Gpu, Pool, host_pool
from orchestrator.host.nvidia import nvidia_gpus
from orchestrator.units import format_mib

# The short name of each GPU that we know, and the maker's rating of its bandwidth in GB/s.
KNOWN_GPUS = {
    "NVIDIA GB10": ("gb10", 273),
    HALO: ("halo", 256),
    "NVIDIA GeForce RTX 5090": ("rtx5090", 1792),
}

PCI_VENDOR_NVIDIA = "0x10de"
PCI_VENDOR_AMD = "0x1002"
_PCI_CLASSES_OF_GPUS = ("0x03", "0x12")  # displays, and accelerators

_SIZE_TOLERANCE = 0.05  # a driver keeps a little of a card for itself
_MANAGED_MEMORY = "GGML_CUDA_ENABLE_UNIFIED_MEMORY"


class Box(Struct, frozen=True):
    """A Box is a machine, real or planned, described by its pools of memory.

    `host` is None for planned cards whose host is not given.
    """

    name: str
    host: Pool | None
    cards: tuple[Pool, ...] = ()
    gpu: str | None = None
    bandwidth_gb_s: float | None = None
    planned: bool = False
    floor_mib: float = 0  # below this much host memory, a running server's guard would stop it
    notes: tuple[str, ...] = ()  # what the user should know about this reading

    @property
    def main_pool(self) -> Pool:
        """Return the pool where the weights go by default: all the cards together, or else the host."""
        if self.host and not self.cards:
            return self.host
        total_mib = sum(card.total_mib for card in self.cards)
        available_mib = sum(card.available_mib for card in self.cards)
        return Pool("GPU", total_mib, available_mib)

    @property
    def pools(self) -> list[Pool]:
        """Return every pool, with the host's first."""
        if self.host is None:
            return list(self.cards)
        return [self.host, *self.cards]

    @property
    def is_unified(self) -> bool:
        """Return True if no card has memory that is wholly apart from the host's."""
        return all(card.own_mib is not None for card in self.cards)

    @property
    def has_gpu_in_host_pool(self) -> bool:
        """Return True if a GPU is in use and has no pool of its own, as on a GB10."""
        return bool(self.gpu and self.bandwidth_gb_s) and not self.cards

    @property
    def smallest_device_mib(self) -> float:
        """Return the size of the smallest card, or of the host's memory if there is no card."""
        devices = self.cards or [self.main_pool]
        return min(device.total_mib for device in devices)


def this_box(
    env: Mapping[str, str] = os.environ,
    listed: Sequence[Gpu] | None = None,
    root: Path = Path("/"),
    *,
    uses_rocm: bool = False,
    counts_nvidias_pool: bool = True,
) -> Box:
    """Return this machine as an engine with this environment sees it.

    `listed` is the engine's own list of devices. Without one, the engine is taken to use the GPUs that the drivers
    report, and `uses_rocm` says how it uses a Halo. `counts_nvidias_pool` is False for an engine that would refuse to
    start on memory that NVIDIA's driver has yet to give back.
    """
    from_nvidia = nvidia_gpus(env)
    from_amd = amd_gpus(root)
    installed = from_nvidia or from_amd
    in_use = installed
    if listed is not None:
        in_use = [_with_driver_facts(device, from_nvidia, from_amd, env, root) for device in listed]
    elif uses_rocm:
        in_use = [_as_rocm_uses(gpu, root) for gpu in installed]

    descriptions = [gpu.description for gpu in in_use or installed]
    if not descriptions:
        return Box("cpu", host_pool(root))

    full_name = " + ".join(descriptions)
    name, bandwidth_gb_s = KNOWN_GPUS.get(full_name, (full_name, None))
    if not in_use:
        bandwidth_gb_s = None
    cards = tuple(gpu.pool for gpu in in_use if gpu.pool)
    pooled_mib = driver_pool_mib([*from_nvidia, *from_amd], root)
    host, notes = _host_with_driver_pool(pooled_mib, counts_nvidias_pool or not from_nvidia, root)
    return Box(name or "cpu", host, cards, descriptions[0], bandwidth_gb_s, notes=notes)


def available_now_mib(card: Pool) -> float | None:
    """Return a cheap new reading of a card's free memory, or None for a card that only an engine can read."""
    if card.id is None:
        return None
    if card.is_nvidias:
        return nvidia.free_mib(card.id)
    return amd.free_mib(card)


def has_gpu(root: Path = Path("/")) -> bool:
    """Return True if there is a GPU to run models on, even one whose driver does not answer."""
    return PCI_VENDOR_NVIDIA in gpu_vendors_on_the_bus(root) or bool(nvidia_gpus({}) or amd_gpus(root))


def gpu_vendors_on_the_bus(root: Path = Path("/")) -> set[str]:
    """Return the PCI vendor of each GPU that Linux has found, with a driver or without."""
    vendors = set()
    for device in root.glob("sys/bus/pci/devices/*"):
        if (device / "class").read_text().startswith(_PCI_CLASSES_OF_GPUS):
            vendors.add((device / "vendor").read_text().strip())
    return vendors


def is_halo() -> bool:
    """Return True if this machine is an AMD Strix Halo."""
    return any(gpu.description == HALO for gpu in amd_gpus())


def _host_with_driver_pool(pooled_mib: float, is_counted: bool, root: Path) -> tuple[Pool, tuple[str, ...]]:
    """Return the host's memory, and a note on what the GPU's driver has kept of it."""
    if not pooled_mib:
        return host_pool(root), ()
    kept = f"the GPU's driver keeps an estimated {format_mib(pooled_mib)} from earlier loads"
    if is_counted:
        return host_pool(root, pooled_mib), (f"{kept}, which counts as available since it gives that back",)
    fix = "as root, run `echo 2 > /proc/sys/vm/drop_caches`"
    return host_pool(root), (f"{kept}, which this engine does not count as free: {fix}",)


# Matching an engine's devices with the drivers' GPUs


def _with_driver_facts(
    device: Gpu, from_nvidia: list[Gpu], from_amd: list[Gpu], env: Mapping[str, str], root: Path
) -> Gpu:
    """Return an engine's device with what the drivers add: which GPU it is, and whether its memory is the host's.

    The pool is never larger than the engine lists it.
    """
    listed = device.pool
    if listed is None or "GB10" in device.description:
        return Gpu(device.description, None)
    # Some builds list the host's free memory as the device's.
    listed = replace(listed, available_mib=min(listed.available_mib, listed.total_mib))

    if re.search("AMD|Radeon", device.description):
        matches = _matching_amd_gpus(device.description, listed, from_amd)
    else:
        matches = _matching_nvidia_gpus(device.description, listed, from_nvidia)
    if not matches:
        # Nothing says whose memory it uses, so a load must fit both the device and the host.
        return Gpu(device.description, replace(listed, own_mib=0))

    driver_gpu = matches[0]
    driver_pool = driver_gpu.pool
    if driver_pool is None:
        return driver_gpu
    description = HALO if driver_gpu.description == HALO else device.description
    if driver_pool.id is None or len(matches) > 1:
        return Gpu(description, replace(listed, own_mib=driver_pool.own_mib))

    if description == HALO and listed.name.startswith("ROCm"):
        if _MANAGED_MEMORY in env:  # ROCm then takes ordinary pages of the host's
            return Gpu(HALO, replace(listed, own_mib=0))
        driver_pool = HaloMemory.read(Path(driver_pool.id), listed.name, root).for_rocm(listed.total_mib)
        # Builds before August 2026 list the host's free memory here too, however empty the carve-out is.
        used_mib = driver_pool.total_mib - driver_pool.available_mib
        listed = replace(listed, available_mib=max(listed.total_mib - used_mib, 0))
    total_mib = min(listed.total_mib, driver_pool.total_mib)
    available_mib = min(listed.available_mib, driver_pool.available_mib)
    return Gpu(description, replace(driver_pool, name=listed.name, total_mib=total_mib, available_mib=available_mib))


def _as_rocm_uses(gpu: Gpu, root: Path) -> Gpu:
    if gpu.description != HALO or not (gpu.pool and gpu.pool.id):
        return gpu
    return Gpu(HALO, HaloMemory.read(Path(gpu.pool.id), gpu.pool.name, root).for_rocm())


def _matching_nvidia_gpus(description: str, pool: Pool, gpus: list[Gpu]) -> list[Gpu]:
    """Return the NVIDIA GPUs that an engine's device could be, going by its name and its number."""
    by_number = [gpu for gpu in gpus if gpu.pool and gpu.pool.name == pool.name]
    by_name = [gpu for gpu in gpus if gpu.description == description]
    by_both = [gpu for gpu in by_number if gpu in by_name]
    return by_both or by_name or by_number


def _matching_amd_gpus(description: str, pool: Pool, gpus: list[Gpu]) -> list[Gpu]:
    """Return the AMD GPUs that an engine's device could be, going by its size or, for a lone Halo, by its name."""
    tolerance_mib = _SIZE_TOLERANCE * pool.total_mib
    by_size = []
    for gpu in gpus:
        if gpu.pool and abs(gpu.pool.total_mib - pool.total_mib) < tolerance_mib:
            by_size.append(gpu)
    if by_size:
        return by_size
    has_only_a_halo = len(gpus) == 1 and gpus[0].description == HALO
    if has_only_a_halo and re.search(r"Graphics|80\d0S|GFX1151", description):
        return gpus
    return []
