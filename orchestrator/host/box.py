"""A box as the fit sees it: the host's memory, and a pool for each GPU that has a limit of its own.

NVIDIA GPUs are read through NVML, and AMD GPUs through the amdgpu driver's counters. A Strix Halo has two kinds of
memory: a carve-out that the operating system cannot see, and the GTT, which it borrows from the host.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.host.memory import Gpu, Pool, host_pool
from orchestrator.units import MIB

_HALO = "AMD Strix Halo"

# The short name of each GPU that we know, and the maker's rating of its bandwidth in GB/s.
KNOWN_GPUS = {
    "NVIDIA GB10": ("gb10", 273),
    _HALO: ("halo", 256),
    "NVIDIA GeForce RTX 5090": ("rtx5090", 1792),
}

_PCI_VENDOR_NVIDIA = "0x10de"
_PCI_CLASS_DISPLAY = "0x03"
_PCI_DEVICE_HALO = "0x1586"
_WINDOWS_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"

_SMALLEST_CARD_MIB = 4096  # anything smaller is a processor's own graphics, which an engine passes over
_SIZE_TOLERANCE = 0.05  # a driver keeps a little of a card for itself
_RAISE_GTT = "GTT is its limit: raise ttm.pages_limit (in 4 KiB pages) on the kernel's command line"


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
    def smallest_device_mib(self) -> float:
        """Return the size of the smallest card, or of the host's memory if there is no card."""
        devices = self.cards or [self.main_pool]
        return min(device.total_mib for device in devices)


def this_box(env: Mapping[str, str] = os.environ, listed: Sequence[Gpu] | None = None, root: Path = Path("/")) -> Box:
    """Return this machine as an engine with this environment sees it.

    `listed` is the engine's own list of devices. Without one, the engine is taken to use the GPUs that the drivers
    report.
    """
    nvidia = nvidia_gpus(env)
    amd = _amd_gpus(root)
    installed = nvidia or amd
    in_use = installed
    if listed is not None:
        in_use = [_with_driver_facts(device, nvidia, amd) for device in listed]

    descriptions = [gpu.description for gpu in in_use or installed]
    if not descriptions:
        return Box("cpu", host_pool(root))

    full_name = " + ".join(descriptions)
    name, bandwidth_gb_s = KNOWN_GPUS.get(full_name, (full_name, None))
    if not in_use:
        bandwidth_gb_s = None
    cards = tuple(gpu.pool for gpu in in_use if gpu.pool)
    return Box(name or "cpu", host_pool(root), cards, descriptions[0], bandwidth_gb_s)


def available_now_mib(card: Pool) -> float | None:
    """Return a cheap new reading of a card's free memory, or None for a card that only an engine can read."""
    if card.id is None:
        return None
    if card.id.startswith(("GPU-", "MIG-")):
        return _nvidia_available_mib(card.id)
    for gpu in _amd_gpus():
        if gpu.pool and gpu.pool.id == card.id:
            return gpu.pool.available_mib
    return None


def has_gpu(root: Path = Path("/")) -> bool:
    """Return True if there is a GPU to run models on, even one whose driver does not answer."""
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor = (device / "vendor").read_text().strip()
        device_class = (device / "class").read_text().strip()
        if vendor == _PCI_VENDOR_NVIDIA and device_class.startswith(_PCI_CLASS_DISPLAY):
            return True
    return bool(nvidia_gpus({}) or _amd_gpus(root))


def is_halo() -> bool:
    """Return True if this machine is an AMD Strix Halo."""
    return any(gpu.description == _HALO for gpu in _amd_gpus())


# Matching an engine's devices with the drivers' GPUs


def _with_driver_facts(device: Gpu, nvidia: list[Gpu], amd: list[Gpu]) -> Gpu:
    """Return an engine's device with what the drivers add: which GPU it is, and whether its memory is the host's."""
    pool = device.pool
    if pool is None or "GB10" in device.description:
        return Gpu(device.description, None)

    if re.search("AMD|Radeon", device.description):
        matches = _matching_amd_gpus(device.description, pool, amd)
    else:
        matches = _matching_nvidia_gpus(device.description, pool, nvidia)
    if not matches:
        # Nothing says whose memory it uses, so a load must fit both the device and the host.
        return Gpu(device.description, replace(pool, own_mib=0))

    driver_gpu = matches[0]
    driver_pool = driver_gpu.pool
    if driver_pool is None:
        return driver_gpu
    if driver_gpu.description == _HALO and driver_pool.id:  # ROCm lists only one of its two kinds of memory
        return Gpu(_HALO, replace(driver_pool, name=pool.name))

    pool = replace(pool, own_mib=driver_pool.own_mib)
    if driver_pool.id and len(matches) == 1:
        pool = replace(pool, id=driver_pool.id)
    if driver_gpu.description == _HALO:
        return Gpu(_HALO, pool)
    return Gpu(device.description, pool)


def _matching_nvidia_gpus(description: str, pool: Pool, nvidia: list[Gpu]) -> list[Gpu]:
    """Return the NVIDIA GPUs that an engine's device could be, going by its name and its index."""
    by_index = [gpu for index, gpu in enumerate(nvidia) if pool.name == f"CUDA{index}"]
    by_name = [gpu for gpu in nvidia if gpu.description == description]
    by_both = [gpu for gpu in by_index if gpu in by_name]
    return by_both or by_name or by_index


def _matching_amd_gpus(description: str, pool: Pool, amd: list[Gpu]) -> list[Gpu]:
    """Return the AMD GPUs that an engine's device could be, going by its size or, for a lone Halo, by its name."""
    tolerance_mib = _SIZE_TOLERANCE * pool.total_mib
    by_size = []
    for gpu in amd:
        if gpu.pool and abs(gpu.pool.total_mib - pool.total_mib) < tolerance_mib:
            by_size.append(gpu)
    if by_size:
        return by_size
    has_only_a_halo = len(amd) == 1 and amd[0].description == _HALO
    if has_only_a_halo and re.search(r"Graphics|80\d0S|GFX1151", description):
        return amd
    return []


# NVIDIA


@contextmanager
def nvml() -> Iterator[None]:
    """Keep NVML started for the length of a block, if there is a driver.

    NVML counts its users, so a use inside another is cheap.
    """
    import pynvml

    with ExitStack() as stack:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
        yield


def nvidia_gpus(env: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that CUDA shows to an engine with this environment, in CUDA's order."""
    import pynvml

    with nvml(), suppress(pynvml.NVMLError):
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        if "CUDA_VISIBLE_DEVICES" in env:
            handles = _visible_handles(handles, env["CUDA_VISIBLE_DEVICES"])
        return [_nvidia_gpu(handle, f"CUDA{index}") for index, handle in enumerate(handles)]
    return []  # no driver, or one that cannot describe its cards and so cannot run on them either


def _nvidia_gpu(handle: Any, pool_name: str) -> Gpu:
    import pynvml

    description = pynvml.nvmlDeviceGetName(handle)
    if "GB10" in description:
        # Some drivers do answer the memory call on a GB10, but with a figure that counts page cache as used.
        return Gpu(description, None)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError_NotSupported:
        return Gpu(description, None)
    return Gpu(description, Pool(pool_name, memory.total / MIB, memory.free / MIB, id=uuid))


def _nvidia_available_mib(uuid: str) -> float | None:
    import pynvml

    with nvml(), suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        return float(pynvml.nvmlDeviceGetMemoryInfo(handle).free / MIB)
    return None


def _visible_handles(handles: list[Any], visible_devices: str) -> list[Any]:
    """Return the handles that a value of CUDA_VISIBLE_DEVICES selects, in its order."""
    visible = []
    for word in visible_devices.split(","):
        handle = _handle_named(handles, word.strip())
        if handle is None:
            break  # CUDA also stops at the first word that names nothing
        visible.append(handle)
    return visible


def _handle_named(handles: list[Any], word: str) -> Any:
    """Return the handle that an index, the start of a UUID or a MIG instance's UUID names, or None."""
    import pynvml

    if word.startswith("MIG-"):
        with suppress(pynvml.NVMLError):
            return pynvml.nvmlDeviceGetHandleByUUID(word)
    for index, handle in enumerate(handles):
        if word == str(index):
            return handle
        if word.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(handle).startswith(word):
            return handle
    return None


# AMD


def windows_halo(carve_out_mib: float, host_mib: float) -> Gpu:
    """Return a Strix Halo as Windows offers it: its carve-out, plus the half of the host's memory that it may share.

    The Windows registry does not say how much of either is in use, so all of it counts as available.
    """
    total_mib = carve_out_mib + host_mib / 2
    return Gpu(_HALO, Pool("GPU0", total_mib, total_mib, own_mib=carve_out_mib))


def _amd_gpus(root: Path = Path("/")) -> list[Gpu]:
    if sys.platform == "win32":
        return _amd_gpus_from_windows_registry()
    else:  # noqa: RET505 - mypy skips the other platform's code only in this form
        return _amd_gpus_from_sysfs(root)


def _amd_gpus_from_sysfs(root: Path) -> list[Gpu]:
    gpus: list[Gpu] = []
    for counter in sorted(root.glob("sys/class/drm/card*/device/mem_info_gtt_total")):
        device = counter.parent
        pool_name = f"GPU{len(gpus)}"
        vram_mib, vram_free_mib = _total_and_free_mib(device, "vram")
        if (device / "device").read_text().strip() == _PCI_DEVICE_HALO:
            gtt_mib, gtt_free_mib = _total_and_free_mib(device, "gtt")
            pool = Pool(
                pool_name, vram_mib + gtt_mib, vram_free_mib + gtt_free_mib, id=str(device), own_mib=vram_free_mib
            )
            if gtt_free_mib < host_pool(root).available_mib:
                pool = replace(pool, hint=_RAISE_GTT)
            gpus.append(Gpu(_HALO, pool))
        elif vram_mib >= _SMALLEST_CARD_MIB:
            gpus.append(Gpu("AMD GPU", Pool(pool_name, vram_mib, vram_free_mib, id=str(device))))
    return gpus


def _total_and_free_mib(device: Path, kind: str) -> tuple[float, float]:
    """Read amdgpu's counters for one kind of memory, "vram" or "gtt"."""
    total_mib = int((device / f"mem_info_{kind}_total").read_text()) / MIB
    used_mib = int((device / f"mem_info_{kind}_used").read_text()) / MIB
    return total_mib, total_mib - used_mib


if sys.platform == "win32":
    import winreg

    def _amd_gpus_from_windows_registry() -> list[Gpu]:
        """Return the Strix Halo, if one is among the display adapters. Other AMD GPUs are not read on Windows."""
        for index in range(16):
            try:
                with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{_WINDOWS_DISPLAY_ADAPTERS}\{index:04}") as key:
                    device = winreg.QueryValueEx(key, "MatchingDeviceId")[0]
                    carve_out_mib = winreg.QueryValueEx(key, "HardwareInformation.qwMemorySize")[0] / MIB
            except OSError:
                continue
            if "ven_1002&dev_1586" in device.lower():
                return [windows_halo(carve_out_mib, host_pool().total_mib)]
        return []
