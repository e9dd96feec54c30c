"""Read how hard a GPU is working, from NVML or from amdgpu's files."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator.host.box import Box
from orchestrator.host.nvidia import nvml


class GpuReading(Struct, frozen=True):
    """This holds one reading of a GPU's sensors. One that cannot be read is None."""

    name: str
    clock_mhz: float | None = None
    power_w: float | None = None  # on a GB10 that of the GPU alone, and on a Halo that of the processor too
    busy_percent: float | None = None
    is_lost: bool = False


def read_gpus(box: Box) -> list[GpuReading]:
    """Return a reading of each of a box's GPUs that a driver knows."""
    if box.has_gpu_in_host_pool and "GB10" in str(box.gpu):
        return [_read_nvidia("GB10", None)]
    readings = []
    for card in box.cards:
        if card.is_nvidias:
            readings.append(_read_nvidia(card.name, card.id))
        elif card.id:
            readings.append(_read_amd(card.name, Path(card.id)))
    return readings


def _read_nvidia(name: str, uuid: str | None) -> GpuReading:
    """Read the card with this UUID, or else the only GPU."""
    import pynvml

    is_lost = False

    def read(sensor: Callable[[object], float]) -> float | None:
        nonlocal is_lost
        try:
            if uuid is None:
                return sensor(pynvml.nvmlDeviceGetHandleByIndex(0))
            return sensor(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        except pynvml.NVMLError as error:
            if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
                is_lost = True
            return None

    with nvml():
        clock_mhz = read(lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM))
        power_w = read(lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000)
        busy_percent = read(lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)
    return GpuReading(name, clock_mhz, power_w, busy_percent, is_lost)


def _read_amd(name: str, device: Path) -> GpuReading:
    return GpuReading(
        name,
        clock_mhz=_number_in(device, "hwmon/hwmon*/freq1_input", 1e6),
        power_w=_number_in(device, "hwmon/hwmon*/power1_[ai]*", 1e6),  # power1_average or power1_input
        busy_percent=_number_in(device, "gpu_busy_percent", 1),
    )


def _number_in(device: Path, pattern: str, per_unit: float) -> float | None:
    for path in sorted(device.glob(pattern)):
        with suppress(OSError, ValueError):
            return round(int(path.read_text()) / per_unit, 1)
    return None
