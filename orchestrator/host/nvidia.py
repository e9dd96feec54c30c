"""NVIDIA GPUs, through NVML."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec import Struct

from orchestrator.host.memory import Pool
from orchestrator.units import MIB


class NvidiaGpu(Struct, frozen=True):
    """One GPU. `pool` is None if it shares the host's memory."""

    name: str
    pool: Pool | None


@contextmanager
def nvml() -> Iterator[None]:
    """NVML, started if there is a driver. It counts its users, so an inner use is cheap."""
    import pynvml

    with ExitStack() as stack:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
        yield


def nvidia_gpus() -> list[NvidiaGpu]:
    """The GPUs that an engine started from here would see, in its order."""
    import pynvml

    with nvml(), suppress(pynvml.NVMLError):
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
        return gpus
    return []  # no driver, or one that cannot describe its cards and so cannot run on them either


def _visible(uuids: list[str]) -> list[int]:
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return list(range(len(uuids)))
    indexes = []
    for word in map(str.strip, wanted.split(",")):
        is_uuid = word.startswith("GPU-")
        found = [i for i, uuid in enumerate(uuids) if word == str(i) or (is_uuid and uuid.startswith(word))]
        if not found:
            break  # as CUDA does at the first entry that names nothing
        indexes.append(found[0])
    return indexes
