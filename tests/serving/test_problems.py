"""The problems that no engine here can be made to have: the sensors and the lines of the log are scripted."""

import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
from msgspec.structs import replace

from orchestrator.host.box import Box
from orchestrator.host.memory import Pool
from orchestrator.host.processes import wait_until
from orchestrator.host.sensors import GpuReading, read_gpus
from orchestrator.serving import health, look, supervisor
from orchestrator.serving.look import Look, MemoryReading
from orchestrator.serving.problems import find_problems
from orchestrator.serving.server import running_servers
from tests.support import fake_engine, nvml
from tests.support.watching import Watched

HOUR = 3600


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("9.00.000.000 E CUDA error: unspecified launch failure", "device_lost"),
        ("9.00.000.000 E srv  update_slots: decode() failed: vk::Queue::submit: ErrorDeviceLost", "device_lost"),
        ("9.00.000.000 E srv    send_error: task id = 77, error: Compute error.", "failing"),
        ('9.00.000.000 W srv    operator(): got exception: {"error":{"message":"DeviceLost","type":"x"}}', None),
        ("9.00.000.000 D srv  prompt: why do I get CUDA error: out of memory?", None),
    ],
)
def test_an_error_stands_until_something_is_computed_again(puppet, line, kind):
    server = Watched(puppet)
    server.status()
    pulse = health.Pulse(*running_servers())
    with server.log.open("a") as log:
        print(line, file=log)
    assert [problem["kind"] for problem in server.check(code=3 if kind else 0)["problems"]] == [kind] * bool(kind)
    assert (pulse.trouble() is not None) == (kind == "device_lost")
    server.ask("Go")
    assert server.problems() == {}


def test_requests_outlast_days_of_polls_and_a_log_that_was_cut_is_not_called_whole(puppet):
    server = Watched(puppet)
    server.ask("Go")
    speed = server.status()["activity"]["decode_tps"]
    poll = b"9.00.000.000 I srv  update_slots: all slots are idle\n"
    with server.log.open("ab") as log:
        log.write(poll * (supervisor.LIMIT_BYTES // 2 // len(poll)))
    assert server.status()["activity"]["decode_tps"] == speed is not None

    with server.log.open("ab") as log:
        log.write(poll * (supervisor.LIMIT_BYTES // 2 // len(poll) + 1000))
    assert wait_until(server.log.with_name("server.log.1").exists, 30)
    server.ask("Go")
    activity = server.status()["activity"]
    assert (activity["requests"], activity["counts_are_partial"]) == (1, True)


@pytest.fixture
def launch(project):
    """A load that held 1,000 MiB, may cache 4,000 more, and has its floor at 500."""
    fake_engine.install(project)
    project.run("serve", "fake")
    (server,) = running_servers()
    sizing = replace(server.launch.sizing, floor_mib=500, prompt_cache_mib=4000, checkpoints_mib=0, compute_mib=0)
    return replace(server.launch, sizing=sizing, private_mib=1000)


def test_memory(launch):
    def detail(*available_and_private):
        readings = [MemoryReading(HOUR * hour, *pair) for hour, pair in enumerate(available_and_private)]
        return "".join(problem.detail for problem in find_problems(Look(memory=readings), launch, None))

    assert "at this rate lasts 3.5 h" in detail((6000, 1000), (5000, 1000), (4000, 1000))
    assert "fell by" in detail((9000, 5100), (7900, 6200), (6800, 7200))  # past all that its fit allows
    assert "has grown by 6.8 GiB" in detail((2000, 8000))
    assert "has grown by 2.0 GiB" in detail((1500, 3000))  # its cache is half full, and the rest does not fit

    assert not detail((6000, 1000), (5000, 2000), (4000, 3000))  # its cache fills, and will stop in time
    assert not detail((9000, 1000), (1000, 1000), (1000, 1000))  # another program started
    assert not detail((6000, 1000), (5000, 1000), (5900, 1000))
    assert not detail((90000, 1000), (89000, 1000), (88000, 1000))
    assert not detail((600, 1000))


def test_a_day_of_watching_keeps_few_readings_and_hours_of_them():
    readings = []
    for second in range(0, 24 * HOUR, 3):
        readings = look._thinned([*readings, MemoryReading(second, 0, 0)])
    assert len(readings) < 120
    assert readings[-1].time - readings[0].time > 4 * HOUR


@pytest.mark.thorough
@pytest.mark.alone
def test_a_real_process_that_keeps_eating_is_seen_before_the_guard_acts(puppet):
    puppet.model("tiny", memory_floor_mib=round(look.host_pool().available_mib) - 3000)
    server = Watched(puppet)
    eats = "held = []\nwhile input():\n    held.append(b'x' * 600 * 2**20)\n    print(flush=True)"
    with subprocess.Popen([sys.executable, "-c", eats], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as eater:
        assert server.problems() == {}
        for _ in range(3):
            eater.stdin.write(b"more\n")
            eater.stdin.flush()
            eater.stdout.readline()
            found = server.problems()
        eater.communicate(b"\n")
    assert "fell by" in found["memory"]


def test_nvidias_sensors_and_a_lost_card(monkeypatch, launch):
    nvml.install(monkeypatch, ("A", 30), ("B", 30))

    def clock(index, _):
        if index:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return 799

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", clock)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=96))
    gpus = read_gpus(Box("two", None, (Pool("CUDA0", 1, 1, "GPU-0"), Pool("CUDA1", 1, 1, "GPU-1"))))
    assert gpus[0] == GpuReading("CUDA0", 799, None, 96)
    assert read_gpus(Box("spark", None, gpu="NVIDIA GB10", bandwidth_gb_s=273)) == [GpuReading("GB10", 799, None, 96)]

    seen = Look(memory=[MemoryReading(0, 9000, 1000)], gpus=gpus)
    assert [problem.detail for problem in find_problems(seen, launch, None)] == ["the driver has lost CUDA1"]
    assert find_problems(replace(seen, gpus=gpus[:1]), launch, None) == []


def test_amds_sensors(tmp_path):
    (tmp_path / "hwmon/hwmon3").mkdir(parents=True)
    (tmp_path / "hwmon/hwmon3/freq1_input").write_text("2900000000\n")
    (tmp_path / "hwmon/hwmon3/power1_input").write_text("85500000\n")
    box = Box("halo", None, (Pool("Vulkan0", 1, 1, str(tmp_path)), Pool("Vulkan1", 1, 1)))
    assert read_gpus(box) == [GpuReading("Vulkan0", 2900, 85.5, None)]
