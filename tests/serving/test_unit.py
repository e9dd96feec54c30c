"""The text of the unit, and what `serve --foreground` tells systemd. test_systemd.py has them under the real one."""

import os
import re
import shutil
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from orchestrator.host.processes import wait_until
from orchestrator.host.systemd import Systemd, take_link
from orchestrator.progress import Progress
from orchestrator.runs import records
from tests.support import fake_engine
from tests.support.systemd import PATIENCE_S, Listener, complaints_about

SYSTEMDS_VARIABLES = {"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"}


@pytest.fixture
def systemd():
    listener = Listener()
    yield listener
    listener.close()


def start_service(project, systemd, name, watchdog_s=0.4):
    return project.start("serve", name, "--foreground", env=os.environ | project.env | systemd.env(watchdog_s))


def settings_of(project, *arguments):
    return dict(re.findall(r"^(\w+)=(.*)", project.run("unit", *arguments).stdout, re.MULTILINE))


def mounts_of(project, name):
    quoted = re.findall(r'^RequiresMountsFor="(.*)"$', project.run("unit", name).stdout, re.MULTILINE)
    return [Path(text) for text in quoted]


def waits_for(mounts, folder):
    return any(mount.is_relative_to(folder) for mount in mounts)


# The text


def test_the_times_follow_the_entry_and_three_slow_failures_meet_the_bound(project):
    project.model("m", file="m.gguf", health_timeout_s=7200)
    unit = settings_of(project, "m", "--set", "stall_timeout_s=899.5")
    assert (unit["Type"], unit["WatchdogSec"]) == ("notify", "900")
    assert int(unit["TimeoutStartSec"]) > 7200 + 900
    cycle_s = sum(int(unit[key]) for key in ("TimeoutStartSec", "WatchdogSec", "TimeoutStopSec", "RestartSec"))
    assert int(unit["StartLimitIntervalSec"]) >= int(unit["StartLimitBurst"]) * cycle_s


def test_every_entry_gets_a_file_name_of_its_own_that_systemd_accepts(project):
    names = ["qwen3-8b.v2", "a+b", "a_b", "aéb", "模" * 80]
    for name in names:
        project.model(name, file="m.gguf")
    units = [project.json("unit", name) for name in names]
    assert units[0]["name"] == "qwen3-8b.v2.service"
    assert len({unit["name"] for unit in units}) == len(names)
    for unit in units:
        assert re.fullmatch(r"[\w.-]{1,247}\.service", unit["name"], re.ASCII)
        assert f"/etc/systemd/system/{unit['name']}," in unit["unit"].partition("\n")[0]
    if shutil.which("systemd-analyze"):
        path = project.path / units[1]["name"]
        path.write_text(units[1]["unit"])
        assert complaints_about(path) == []


def test_it_waits_for_every_folder_that_a_load_goes_through(project, tmp_path_factory):
    fake_engine.install(project)
    links, weights, templates, engine, cache = (tmp_path_factory.mktemp("disk") for _ in range(5))
    shutil.move(project.entry("fake").file, weights / "w.gguf")
    (links / "folder").symlink_to(os.path.relpath(weights, links))
    (project.path / "w.gguf").symlink_to(links / "folder/w.gguf")
    (templates / "chat.jinja").write_text("{{ messages }}")
    fake_engine.write_server(engine / "bin/llama-server")
    project.engine("fake", bin_dir=engine / "bin", commit="abc1234")
    project.model("fake", file="w.gguf", chat_template_file=templates / "chat.jinja")
    project.env["LOCAL_LLM_CACHE_DIR"] = str(cache)

    mounts = mounts_of(project, "fake")
    pythons = [Path(sys.prefix).resolve(), Path(sys.executable).resolve().parent]
    for folder in (links, weights, templates, engine, cache, project.state, Path.home(), *pythons):
        assert waits_for(mounts, folder), folder
    assert not any(".." in mount.parts for mount in mounts)  # systemd ignores such a path


def test_it_waits_for_a_disk_that_is_not_mounted_now(project):
    project.model("m", file="/mnt/late disk 100%/m.gguf")
    assert waits_for(mounts_of(project, "m"), "/mnt/late disk 100%%")


def test_a_loop_of_links_is_no_obstacle(project):
    (project.path / "m.gguf").symlink_to("m.gguf")
    project.model("m", file="m.gguf")
    assert waits_for(mounts_of(project, "m"), project.path)


# The messages


def test_a_status_is_one_short_field_with_no_secret(systemd, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a-very-secret-token")
    Systemd(systemd.address).show("hf_a-very-secret-token\nREADY=1 " + "模" * 5000)
    systemd.close()
    (field,) = systemd.fields
    assert field.startswith("STATUS=")
    assert "very-secret" not in field


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")
def test_an_abstract_socket_is_reached():
    name = f"notify-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        Systemd(f"@{name}").show("here")
        assert listener.recv(100, socket.MSG_DONTWAIT) == b"STATUS=here"


@pytest.mark.parametrize(("watched_pid", "watchdog_s"), [(os.getpid(), 2.5), (1, None)], ids=["ours", "another's"])
def test_only_a_watchdog_that_is_meant_for_us_is_fed(monkeypatch, watched_pid, watchdog_s):
    monkeypatch.setenv("NOTIFY_SOCKET", "/nowhere")
    monkeypatch.setenv("WATCHDOG_USEC", "2500000")
    monkeypatch.setenv("WATCHDOG_PID", str(watched_pid))
    assert take_link() == Systemd("/nowhere", watchdog_s)
    assert SYSTEMDS_VARIABLES.isdisjoint(os.environ)


def test_a_wait_for_a_lock_is_reported_until_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_REPORT_WAIT_S", 0.01)
    reports = []
    with ExitStack() as holder:

        class ReleasesOnTheThird(Progress):
            def working(self, text, done=None, total=None):
                reports.append(text)
                if len(reports) == 3:
                    holder.close()

        holder.enter_context(records.locked(tmp_path / "lock", "loading"))
        with records.locked(tmp_path / "lock", "loading", ReleasesOnTheThird()):
            assert reports == ["waiting for another command that is loading"] * 3


def test_a_start_is_reported_then_the_watchdog_is_fed_and_no_child_can_speak_for_us(puppet, systemd):
    service = start_service(puppet, systemd, "tiny")
    systemd.wait_for("WATCHDOG=1")
    before_ready = systemd.fields[: systemd.fields.index("READY=1")]
    assert "STATUS=tiny: waiting for its first token" in before_ready
    assert f"EXTEND_TIMEOUT_USEC={settings_of(puppet, 'tiny')['TimeoutStartSec']}000000" in before_ready
    assert "WATCHDOG=1" not in before_ready

    children = psutil.Process(service.pid).children(recursive=True)
    assert len(children) == 2
    for child in children:
        assert SYSTEMDS_VARIABLES.isdisjoint(child.environ())

    service.terminate()
    assert service.wait(PATIENCE_S) == 0
    systemd.wait_for("STOPPING=1")
    assert puppet.processes() == []


def test_a_server_with_no_token_is_never_ready(project, systemd):
    fake_engine.install(project, "no_token")
    assert start_service(project, systemd, "fake").wait(PATIENCE_S) == 3
    systemd.close()
    assert "READY=1" not in systemd.fields
    assert systemd.fields[-1] == "STATUS=fake answers /health but produces nothing."


def test_a_suspended_engine_starves_the_watchdog_and_status_says_why_it_ended(puppet, systemd):
    service = start_service(puppet, systemd, "tiny")
    systemd.wait_for("WATCHDOG=1")
    os.kill(puppet.json("status")["servers"][0]["pid"], signal.SIGSTOP)
    assert wait_until(lambda: sum("suspended" in field for field in systemd.fields) >= 3, PATIENCE_S)
    first_trouble = next(index for index, field in enumerate(systemd.fields) if ", but " in field)
    assert "WATCHDOG=1" not in systemd.fields[first_trouble:]

    service.send_signal(signal.SIGABRT)
    assert service.wait(PATIENCE_S) == 3
    assert "the watchdog stopped it" in service.stderr.read()
    assert puppet.processes() == []
    (ended,) = puppet.json("status")["ended"]
    assert ended["cause"] == "stalled"
    assert "suspended" in ended["message"]


@pytest.mark.thorough
def test_the_watchdog_ends_an_engine_that_ignores_sigterm(project, systemd):
    fake_engine.install(project, "stubborn")
    service = start_service(project, systemd, "fake")
    systemd.wait_for("READY=1")
    service.send_signal(signal.SIGABRT)
    assert service.wait(PATIENCE_S) == 3
    assert project.processes() == []


def test_a_server_from_outside_the_unit_is_refused_and_left_running(puppet, systemd):
    puppet.run("serve", "tiny")
    service = start_service(puppet, systemd, "tiny")
    assert service.wait(PATIENCE_S) == 3
    assert "outside this unit" in service.stderr.read()
    systemd.close()
    assert "READY=1" not in systemd.fields
    assert [server["state"] for server in puppet.json("status")["servers"]] == ["ready"]
