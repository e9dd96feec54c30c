"""llama.cpp's devices, and its names for the places that hold a buffer: CUDA0, CPU_Mapped, Vulkan_Host, RPC0."""

import re

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.argv import gpu_layers_of
from orchestrator.engines.llama_cpp.install import binary, build_of, environment_of, holds_text
from orchestrator.engines.pins.store import Installation
from orchestrator.host import tools
from orchestrator.host.box import has_gpu
from orchestrator.host.memory import HOST, Gpu, Pool
from orchestrator.registry.schema import Model

_LISTED = re.compile(r"^ +(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_CHOOSES_GPUS = re.compile(r"(?:CUDA|HIP|ROCR|GGML_VK)_VISIBLE_DEVICES")
_CHOOSES_DRIVER = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES")
_GPU_BACK_ENDS = ("cuda", "vk", "metal", "sycl", "opencl")  # HIP and MUSA builds have CUDA's names


def is_gpu(device: str) -> bool:
    return not re.search("CPU|Host|BLAS|AMX", device)


def is_remote(device: str) -> bool:
    return device.startswith("RPC")


def pool_of(buffer: str) -> str:
    return buffer.partition("_")[0] if is_gpu(buffer) else HOST


def listed(model: Model, installation: Installation | None) -> list[Gpu] | None:
    """The GPUs that this entry's server would see, or None if its engine cannot be asked."""
    if installation is None:
        return [] if _is_cpu_build(model, None) else None
    if not build_of(installation).takes("--list-devices"):
        return None
    output = tools.capture([binary(installation), "--list-devices"], environment_of(model), cwd=model.folder)
    if "Available devices" not in output.text:
        return None
    return [
        Gpu(description, Pool(name, float(total), float(free)))
        for name, description, total, free in _LISTED.findall(output.text)
        if is_gpu(name) and not is_remote(name) and int(total)
    ]


def expects_gpu(model: Model, flags: Flags, installation: Installation) -> bool:
    if gpu_layers_of(flags) == 0 or flags.get("-dev") == "none":
        return False
    if gpu_layers_of(flags):
        return True
    chosen = [value for name, value in model.env.items() if _CHOOSES_GPUS.fullmatch(name)]
    if chosen:
        return any(value.strip() not in ("", "-1") for value in chosen)
    if any(name in model.env for name in _CHOOSES_DRIVER):
        return True
    return has_gpu() and not _is_cpu_build(model, installation)


def _is_cpu_build(model: Model, installation: Installation | None) -> bool:
    if installation is None:
        return bool(re.search(r"[ =]cpu", str(model.engine_spec.conda)))
    if any(installation.bin_dir.parent.glob("conda-meta/llama.cpp-*-cpu*")):  # it ships a Vulkan back end all the same
        return True
    return not any(holds_text(installation, f"ggml_backend_{name}_reg".encode()) for name in _GPU_BACK_ENDS)
