import subprocess
import sys
from types import SimpleNamespace

import pytest

from orchestrator.app.doctor import earlyoom
from orchestrator.host import memory, processes, system
from orchestrator.host.system import drop_page_cache
from orchestrator.units import GIB


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=32 * GIB, available=28 * GIB))


def test_a_parent_cgroups_limit_caps_the_pool_and_its_page_cache_counts_as_free(tmp_path, small_host):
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


@pytest.mark.parametrize(("flags", "dies"), [(0x2000, True), (0x2800, False), (0x3000, False), (0, False)])
def test_on_windows_no_server_is_said_to_survive_signing_out(monkeypatch, flags, dies):
    """The job's limits are scripted: OpenSSH's are the second."""
    monkeypatch.setattr(system.platform, "system", lambda: "Windows")
    monkeypatch.setattr(system, "limits_of_our_job", lambda: system.JobLimits(flags))
    assert ("when the terminal closes" if dies else "when you sign out") in system.logout_risk()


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
