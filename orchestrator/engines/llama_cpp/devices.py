"""llama.cpp's names for the places that hold a buffer, such as CUDA0, CPU_Mapped, Vulkan_Host or RPC0."""

import re


def is_gpu(device: str) -> bool:
    return not re.search("CPU|Host|BLAS|AMX", device)


def is_remote(device: str) -> bool:
    return device.startswith("RPC")
