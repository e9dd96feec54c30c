"""NVIDIA GPUs, through NVML."""

import os
from contextlib import suppress

from msgspec import Struct

from orchestrator.host.memory import Pool
from orchestrator.units import MIB


class NvidiaGpu(Struct, frozen=True):
    """`pool` is None for a GPU that shares the host's memory."""

    name: str
    pool: Pool | None


def nvidia_gpus() -> list[NvidiaGpu]:
    """The GPUs that an engine started from here would see, in its order."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        gpus: list[NvidiaGpu] = []
        for index in _visible([pynvml.nvmlDeviceGetUUID(handle) for handle in handles]):
            name, pool = pynvml.nvmlDeviceGetName(handles[index]), None
            # Some drivers do answer the memory call on a GB10, with a figure that counts page cache as used.
            if "GB10" not in name:
                with suppress(pynvml.NVMLError_NotSupported):
                    memory = pynvml.nvmlDeviceGetMemoryInfo(handles[index])
                    pool = Pool(f"CUDA{len(gpus)}", memory.total / MIB, memory.free / MIB)
            gpus.append(NvidiaGpu(name, pool))
    except pynvml.NVMLError:
        return []  # a driver that cannot describe its cards cannot run on them either
    finally:
        pynvml.nvmlShutdown()
    return gpus


def _visible(uuids: list[str]) -> list[int]:
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return list(range(len(uuids)))
    indexes = []
    for word in map(str.strip, wanted.split(",")):
        found = [i for i, uuid in enumerate(uuids) if word == str(i) or (word[:4] == "GPU-" and uuid.startswith(word))]
        if not found:
            break  # as CUDA does at the first entry that names nothing
        indexes.append(found[0])
    return indexes
