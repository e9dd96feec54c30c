"""Strix Halo, whose GPU has a BIOS carve-out that the OS cannot see and borrows the rest (GTT) from the host."""

import sys
from pathlib import Path

from msgspec import Struct

from orchestrator.units import MIB

_AMD_VENDOR, _STRIX_HALO_DEVICE = "0x1002", "0x1586"
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


class HaloMemory(Struct, frozen=True):
    carve_out_mib: float
    carve_out_free_mib: float
    gtt_free_mib: float


def halo_memory(root: Path = Path("/")) -> HaloMemory | None:
    if sys.platform == "win32":
        return _from_windows_registry()
    else:  # noqa: RET505 - mypy skips the other platform's code only in this form
        return _from_sysfs(root)


def _from_sysfs(root: Path) -> HaloMemory | None:
    for counter in sorted(root.glob("sys/class/drm/card*/device/mem_info_gtt_total")):
        device = counter.parent
        if [(device / name).read_text().strip() for name in ("vendor", "device")] == [_AMD_VENDOR, _STRIX_HALO_DEVICE]:
            vram, vram_used, gtt, gtt_used = (
                int((device / f"mem_info_{name}").read_text()) / MIB
                for name in ("vram_total", "vram_used", "gtt_total", "gtt_used")
            )
            return HaloMemory(vram, vram - vram_used, gtt - gtt_used)
    return None


if sys.platform == "win32":
    import winreg

    def _from_windows_registry() -> HaloMemory | None:
        for index in range(16):
            try:
                with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{_DISPLAY_ADAPTERS}\{index:04}") as key:
                    device = winreg.QueryValueEx(key, "MatchingDeviceId")[0]
                    size_mib = winreg.QueryValueEx(key, "HardwareInformation.qwMemorySize")[0] / MIB
            except OSError:
                continue
            if "ven_1002&dev_1586" in device.lower():
                # Windows does not say here how much of it is in use, and its shared heap fails unpredictably.
                return HaloMemory(size_mib, size_mib, 0)
        return None
