"""NVIDIA GPUs, through NVML."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from orchestrator.host.memory import Gpu, Pool
from orchestrator.units import MIB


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
