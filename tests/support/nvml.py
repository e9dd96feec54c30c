"""NVML's answers, scripted: the tests run where there is no NVIDIA GPU."""

from types import SimpleNamespace

import pynvml

from orchestrator.units import GIB


def install(monkeypatch, *listed):
    """A name and free GiB of 32 for each GPU. None is a memory call that is not supported. MIG-N is all of GPU N."""

    def memory_info(index):
        if listed[index][1] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(total=32 * GIB, free=listed[index][1] * GIB)

    calls = {"Init": lambda: None, "Shutdown": lambda: None, "DeviceGetCount": lambda: len(listed)}
    calls |= {"DeviceGetHandleByIndex": int, "DeviceGetName": lambda index: listed[index][0]}
    calls |= {"DeviceGetUUID": "GPU-{}".format, "DeviceGetMemoryInfo": memory_info}
    calls |= {"DeviceGetHandleByUUID": lambda uuid: int(uuid.partition("-")[2])}
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
