"""AMD GPUs, by amdgpu's counters. A Strix Halo has a carve-out that the OS cannot see, and borrows the rest (GTT).

NVIDIA GPUs, through NVML.

A machine as the fit sees it: host memory, and a pool for each device that has a limit of its own.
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

HALO = "AMD Strix Halo"
_STRIX_HALO_DEVICE = "0x1586"
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_SMALLEST_CARD_MIB = 4096  # less is a processor's own graphics, which an engine passes over
_RAISE_GTT = "GTT is its limit: raise ttm.pages_limit (in 4 KiB pages) on the kernel's command line"


def amd_gpus(root: Path = Path("/")) -> list[Gpu]:
    if sys.platform == "win32":
        return _from_windows_registry()
    else:  # noqa: RET505 - mypy skips the other platform's code only in this form
        return _from_sysfs(root)


def is_halo() -> bool:
    return any(gpu.description == HALO for gpu in amd_gpus())


def _from_sysfs(root: Path) -> list[Gpu]:
    gpus: list[Gpu] = []
    for counter in sorted(root.glob("sys/class/drm/card*/device/mem_info_gtt_total")):
        device, name = counter.parent, f"GPU{len(gpus)}"
        vram, vram_free = _total_and_free(device, "vram")
        if (device / "device").read_text().strip() == _STRIX_HALO_DEVICE:
            gtt, gtt_free = _total_and_free(device, "gtt")
            hint = _RAISE_GTT if gtt_free < host_pool(root).available_mib else None
            pool = Pool(name, vram + gtt, vram_free + gtt_free, id=str(device), own_mib=vram_free, hint=hint)
            gpus.append(Gpu(HALO, pool))
        elif vram >= _SMALLEST_CARD_MIB:
            gpus.append(Gpu("AMD GPU", Pool(name, vram, vram_free, id=str(device))))
    return gpus


def _total_and_free(device: Path, kind: str) -> tuple[float, float]:
    total, used = (int((device / f"mem_info_{kind}_{counter}").read_text()) / MIB for counter in ("total", "used"))
    return total, total - used


if sys.platform == "win32":
    import winreg

    def _from_windows_registry() -> list[Gpu]:
        for index in range(16):
            try:
                with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{_DISPLAY_ADAPTERS}\{index:04}") as key:
                    device = winreg.QueryValueEx(key, "MatchingDeviceId")[0]
                    carve_out_mib = winreg.QueryValueEx(key, "HardwareInformation.qwMemorySize")[0] / MIB
            except OSError:
                continue
            if "ven_1002&dev_1586" in device.lower():
                return [windows_halo(carve_out_mib, host_pool().total_mib)]
        return []


def windows_halo(carve_out_mib: float, host_mib: float) -> Gpu:
    """Windows lets a GPU share half of the host's memory. It does not say here how much of either is in use."""
    total_mib = carve_out_mib + host_mib / 2
    return Gpu(HALO, Pool("GPU0", total_mib, total_mib, own_mib=carve_out_mib))


@contextmanager
def nvml() -> Iterator[None]:
    """NVML, started if there is a driver. It counts its users, so an inner use is cheap."""
    import pynvml

    with ExitStack() as stack:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
        yield


def nvidia_gpus(env: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that CUDA shows to an engine with this environment, in its order."""
    import pynvml

    with nvml(), suppress(pynvml.NVMLError):
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        if "CUDA_VISIBLE_DEVICES" in env:
            handles = _visible(handles, env["CUDA_VISIBLE_DEVICES"])
        return [_describe(handle, f"CUDA{index}") for index, handle in enumerate(handles)]
    return []  # no driver, or one that cannot describe its cards and so cannot run on them either


def nvidia_available_mib(uuid: str) -> float | None:
    import pynvml

    with nvml(), suppress(pynvml.NVMLError):
        return float(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free / MIB)
    return None


def _describe(handle: Any, name: str) -> Gpu:
    import pynvml

    description = pynvml.nvmlDeviceGetName(handle)
    # Some drivers do answer the memory call on a GB10, with a figure that counts page cache as used.
    if "GB10" not in description:
        with suppress(pynvml.NVMLError_NotSupported):
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            pool = Pool(name, memory.total / MIB, memory.free / MIB, id=pynvml.nvmlDeviceGetUUID(handle))
            return Gpu(description, pool)
    return Gpu(description, None)


def _visible(handles: list[Any], wanted: str) -> list[Any]:
    chosen = []
    for word in wanted.split(","):
        handle = _named(handles, word.strip())
        if handle is None:
            break  # as CUDA does at the first entry that names nothing
        chosen.append(handle)
    return chosen


def _named(handles: list[Any], word: str) -> Any:
    import pynvml

    if word.startswith("MIG-"):
        with suppress(pynvml.NVMLError):
            return pynvml.nvmlDeviceGetHandleByUUID(word)
    for index, handle in enumerate(handles):
        if word == str(index) or (word.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(handle).startswith(word)):
            return handle
    return None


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
