"""The facts of this machine that decide which builds of an engine can run on it."""

import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator.errors import Failure
from orchestrator.host import amd, nvidia, processes
from orchestrator.host.box import PCI_VENDOR_AMD, PCI_VENDOR_NVIDIA, gpu_vendors_on_the_bus

# Each shows an NVIDIA GPU that may be on no PCI bus: with a driver, under WSL, or in a Jetson.
_SIGNS_OF_NVIDIA = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1", "etc/nv_tegra_release")
_SIGNS_OF_AMD = ("dev/kfd", "dev/dxg")  # under WSL every maker's GPU is behind the second


class Hardware(Struct, frozen=True, kw_only=True):
    """This holds what a build has to suit. A fact that is not known is None or empty."""

    glibc: tuple[int, ...] = ()

    has_nvidia: bool = False  # with a driver or without
    capabilities: tuple[int, ...] = ()  # of each GPU that CUDA shows, as 89 for 8.9
    cuda_version: tuple[int, int] | None = None  # the newest that the driver supports

    has_amd_card: bool = False  # one that is large enough to run models on
    may_have_amd: bool = False  # False only if there surely is no AMD GPU of any size
    gfx_targets: tuple[str, ...] = ()


def this_hardware(env: Mapping[str, str], root: Path = Path("/")) -> Hardware:
    """Return this machine's hardware, as an engine with this environment would find it."""
    vendors = gpu_vendors_on_the_bus(root)
    with nvidia.nvml():
        capabilities = nvidia.compute_capabilities(env)
        cuda_version = nvidia.driver_cuda_version()
        has_nvidia = bool(capabilities or nvidia.nvidia_gpus({}))
    has_amd_card = bool(amd.amd_gpus(root))
    shows_amd = has_amd_card or PCI_VENDOR_AMD in vendors or _any_exists(root, _SIGNS_OF_AMD)
    gfx_targets = amd.gfx_targets(root)
    if any(name.startswith("HSA_OVERRIDE_GFX_VERSION") for name in env):  # a GPU then passes for another
        gfx_targets = ()
    return Hardware(
        glibc=_glibc_version(),
        has_nvidia=has_nvidia or PCI_VENDOR_NVIDIA in vendors or _any_exists(root, _SIGNS_OF_NVIDIA),
        capabilities=capabilities,
        cuda_version=cuda_version,
        has_amd_card=has_amd_card,
        may_have_amd=shows_amd or sys.platform == "win32",  # where only a Halo is read
        gfx_targets=gfx_targets,
    )


def processor_name(root: Path = Path("/")) -> str | None:
    """Return the processor's name without its trade marks and its clock, or None if the system gives none."""
    name = ""
    with suppress(OSError, Failure):
        if sys.platform == "darwin":
            name = processes.capture(["sysctl", "-n", "machdep.cpu.brand_string"]).stdout
        elif line := re.search(r"^(?:model name|Model)\s*:(.*)", (root / "proc/cpuinfo").read_text(), re.MULTILINE):
            name = line[1]
    return " ".join(re.sub(r"\((?:R|TM)\)| CPU\b|@.*", "", name).split()) or None


def _any_exists(root: Path, names: tuple[str, ...]) -> bool:
    return any((root / name).exists() for name in names)


def _glibc_version() -> tuple[int, ...]:
    if platform.system() != "Linux":
        return ()
    library, version = platform.libc_ver()
    if library != "glibc":
        return ()
    return tuple(int(part) for part in version.split(".")[:2])
