import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from orchestrator.app.doctor import earlyoom
from orchestrator.host import box, memory, processes, system
from orchestrator.host.disk import drop_page_cache
from orchestrator.units import GIB


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


@pytest.fixture
def gpus(monkeypatch):
    """NVML's answers, as a name and free GiB for each GPU. None is a memory call that is not supported."""

    def install(*listed):
        def memory_info(index):
            if listed[index][1] is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return SimpleNamespace(total=32 * GIB, free=listed[index][1] * GIB)

        calls = {"Init": lambda: None, "Shutdown": lambda: None, "DeviceGetCount": lambda: len(listed)}
        calls |= {"DeviceGetHandleByIndex": int, "DeviceGetName": lambda index: listed[index][0]}
        calls |= {"DeviceGetUUID": "GPU-{}".format, "DeviceGetMemoryInfo": memory_info}
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", call)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=32 * GIB, available=28 * GIB))
    return install


@pytest.mark.parametrize("free", [None, 2], ids=["call fails", "call misleads"])
def test_a_gb10_is_one_pool_read_from_the_host(tmp_path, gpus, free):
    gpus(("NVIDIA GB10", free))
    found = box.this_box(tmp_path)
    assert found.name == "gb10"
    assert found.cards == ()
    assert found.main_pool.available_mib == 28 * 1024
    assert not found.planned


def test_discrete_cards_are_pools_in_the_order_cuda_sees(tmp_path, gpus, monkeypatch):
    gpus(("A", 30), ("B", 10))
    assert [card.available_mib for card in box.this_box(tmp_path).cards] == [30 * 1024, 10 * 1024]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert box.this_box(tmp_path).cards == (memory.Pool("CUDA0", 32 * 1024, 10 * 1024),)


@pytest.mark.parametrize(("carve_out", "gtt", "available"), [(96, 16, 112), (1, 124, 29)])
def test_a_halo_adds_its_carve_out_to_what_gtt_can_borrow(tmp_path, gpus, carve_out, gtt, available):
    gpus()
    counters = {"vram_total": carve_out * GIB, "vram_used": 0, "gtt_total": gtt * GIB, "gtt_used": 0}
    files = {"vendor": "0x1002\n", "device": "0x1586\n"} | {f"mem_info_{name}": n for name, n in counters.items()}
    write(tmp_path / "sys/class/drm/card1/device", files)
    assert box.this_box(tmp_path).main_pool.available_mib == available * 1024


def test_a_parent_cgroups_limit_caps_the_pool_and_its_page_cache_counts_as_free(tmp_path, gpus):
    write(tmp_path, {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "max\n"})
    stat = f"anon 1\ninactive_file {GIB}\nactive_file {GIB}\n"
    write(tmp_path / "sys/fs/cgroup/a", {"memory.max": 8 * GIB, "memory.current": 5 * GIB, "memory.stat": stat})
    assert memory.host_pool(tmp_path) == memory.Pool("memory", 8 * 1024, 5 * 1024)


def test_a_reused_pid_is_never_signalled():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        assert processes.end(processes.ProcessId(stranger.pid, "some other start"), grace_s=0)
        assert stranger.poll() is None
        assert processes.end(processes.identify(stranger.pid), grace_s=0)
        assert stranger.wait() == -9


def test_without_root_only_the_model_files_are_evicted(tmp_path):
    write(tmp_path, {"m.gguf": "x", "switch": ""})
    assert "evicted 1 model file" in drop_page_cache([tmp_path / "m.gguf"], switch=tmp_path / "not/permitted")
    assert "system's page cache" in drop_page_cache([], switch=tmp_path / "switch")
    assert (tmp_path / "switch").read_text() == "3"


def test_the_ways_that_logging_out_kills_a_server(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "me")
    write(tmp_path, {"proc/self/cgroup": "0::/user.slice/user-1000.slice/session-4.scope"})
    write(tmp_path, {"etc/systemd/logind.conf": "[Login]\n#KillUserProcesses=yes\n"})
    assert system.logout_risk(tmp_path) is None
    write(tmp_path, {"etc/systemd/logind.conf.d/x.conf": "[Login]\nKillUserProcesses=yes\n"})
    assert "orchestrator unit" in system.logout_risk(tmp_path)
    write(tmp_path, {"proc/self/cgroup": "0::/user.slice/user-1000.slice/user@1000.service/app.slice/tmux.scope"})
    assert "enable-linger me" in system.logout_risk(tmp_path)
    write(tmp_path, {"var/lib/systemd/linger/me": ""})
    assert system.logout_risk(tmp_path) is None


def test_earlyooms_swap_trap():
    assert "-s 10" in earlyoom(["earlyoom", "-m", "2", "-s", "100"], has_swap=True).fix
    assert earlyoom(["earlyoom", "-s", "10", "--avoid", "^llama-server$"], has_swap=True).status == "pass"


def test_the_package_imports_without_the_posix_only_modules():
    # Dependencies choose their own code by platform, so they are imported first and only ours is put to the test.
    code = """
import importlib, pkgutil, sys
import filelock, gguf, httpx, huggingface_hub.hf_api, platformdirs, psutil, rich.live, subprocess, tenacity, typer
sys.modules.update(dict.fromkeys(["sh", "fcntl", "pwd", "grp", "resource", "termios", "pty"]))
import os, signal, orchestrator
del signal.SIGHUP, signal.SIGKILL, os.killpg, os.setsid, os.posix_fadvise, os.getuid
names = [m.name for m in pkgutil.walk_packages(orchestrator.__path__, "orchestrator.") if "__main__" not in m.name]
print(len([importlib.import_module(name) for name in names]))
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) > 100
