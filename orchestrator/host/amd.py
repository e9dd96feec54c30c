"""AMD GPUs, by amdgpu's counters. A Strix Halo has a carve-out that the OS cannot see, and borrows the rest (GTT)."""

import sys
from pathlib import Path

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
