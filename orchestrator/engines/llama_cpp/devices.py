"""llama.cpp's devices, and its names for the places that hold a buffer: CUDA0, CPU_Mapped, Vulkan_Host, RPC0."""

import os
import re
from string import digits

from orchestrator.engines.chosen_cards import CHOOSES_DEVICES, variables_that_choose
from orchestrator.engines.flags import Flags
from orchestrator.engines.launchers.placement import answer_of
from orchestrator.engines.llama_cpp.argv import gpu_layers_of
from orchestrator.engines.llama_cpp.install import asking, build_of, holds_text
from orchestrator.engines.pins.store import Installation
from orchestrator.host.box import has_gpu
from orchestrator.host.memory import HOST, Gpu, Pool
from orchestrator.registry.schema import Model

ALL_CARDS = "Meta()"  # under -sm tensor the cards are one device
_LISTED = re.compile(r"^ +(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_CHOOSES_VULKAN = ("GGML_VK_VISIBLE_DEVICES", "VK_ICD_FILENAMES", "VK_DRIVER_FILES")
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
    env = os.environ | model.env
    output = answer_of(asking("--list-devices", model=model), installation)
    if "Available devices" not in output.text:
        return None
    return [
        Gpu(description, Pool(name, float(total), float(free), id=_unfiltered_name(name, env)))
        for name, description, total, free in _LISTED.findall(output.text)
        if is_gpu(name) and not is_remote(name) and int(total)
    ]


def _unfiltered_name(name: str, env: dict[str, str]) -> str:
    """What a device is called when no variable chooses among them: under "1", Vulkan0 is Vulkan1."""
    back_end = name.rstrip(digits)
    index = name.removeprefix(back_end)
    for variable in CHOOSES_DEVICES.get(back_end, ()):
        chosen = re.findall(r"[\w-]+", env.get(variable, ""))
        if index.isdecimal() and int(index) < len(chosen) == len(set(chosen)):
            index = chosen[int(index)]
    return back_end + index


def expects_gpu(model: Model, flags: Flags, installation: Installation) -> bool:
    if gpu_layers_of(flags) == 0 or flags.get("-dev") == "none":
        return False
    if gpu_layers_of(flags):
        return True
    variables = variables_that_choose(model)
    if variables and all(model.env[name].strip() in ("", "-1") for name in variables):
        return False
    if any(name in model.env for name in _CHOOSES_VULKAN):  # which some CPU builds can use too
        return True
    return (bool(variables) or has_gpu()) and not _is_cpu_build(model, installation)


def _is_cpu_build(model: Model, installation: Installation | None) -> bool:
    if installation is None:
        return bool(re.search(r"[ =]cpu", str(model.engine_spec.conda)))
    if installation.image:  # its files are not ours to read
        return False
    if any(installation.bin_dir.parent.glob("conda-meta/llama.cpp-*-cpu*")):  # it ships a Vulkan back end all the same
        return True
    return not any(holds_text(installation, f"ggml_backend_{name}_reg".encode()) for name in _GPU_BACK_ENDS)
