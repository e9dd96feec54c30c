"""The printed unit under a real systemd, with the real llama-server."""

import json
import shutil
import subprocess
import time
from contextlib import suppress
from itertools import pairwise

import httpx
import pytest

from orchestrator.host.processes import wait_until
from tests.support.builds import use_build
from tests.support.podman import Podman
from tests.support.systemd import PATIENCE_S, Listener, Machine, complaints_about

pytestmark = pytest.mark.systemd

UNIT = "tiny.service"
NEVER_READY = "extra_args=--api-prefix /elsewhere"  # the real server loads, and we go on waiting for its /health


@pytest.fixture
def machine(puppet):
    podman = Podman()
    yield Machine(podman, puppet)
    podman.close()


def install(machine, project, *assignments, name="tiny"):
    made = project.json("unit", name, *(f"--set={assignment}" for assignment in assignments))
    machine.install(made["name"], made["unit"])
    assert complaints_about(machine.units / made["name"]) == []
    return made["name"]


def start(machine, project, *assignments):
    install(machine, project, *assignments)
    machine.boot()
    machine.systemctl("start", UNIT)


def start_a_load_that_never_ends(machine, project):
    install(machine, project, NEVER_READY)
    machine.boot()
    machine.systemctl("start", "--no-block", UNIT)
    assert wait_until(lambda: machine.show(UNIT)["StatusText"] == "tiny: ready", PATIENCE_S), machine.journal
    assert machine.show(UNIT)["ActiveState"] == "activating"


def status(machine):
    return json.loads(machine.orchestrator("status", "--json"))


def assert_stopped_cleanly(machine):
    shown = machine.wait_for(UNIT, ActiveState="inactive")
    assert (shown["Result"], shown["NRestarts"]) == ("success", "0")
    assert machine.processes() == {}
    assert machine.alerts == []
    assert status(machine)["ended"] == []


def test_it_is_ready_when_the_start_returns_and_stops_cleanly(machine, puppet):
    start(machine, puppet)
    assert machine.show(UNIT)["StatusText"] == f"tiny is serving at http://127.0.0.1:{puppet.port}/v1"
    assert [server["state"] for server in status(machine)["servers"]] == ["ready"]
    machine.systemctl("stop", UNIT)
    assert_stopped_cleanly(machine)


def test_a_stop_during_the_load_is_no_failure(machine, puppet):
    start_a_load_that_never_ends(machine, puppet)
    machine.systemctl("stop", UNIT)
    assert_stopped_cleanly(machine)


def test_our_own_stop_is_not_undone(machine, puppet):
    start(machine, puppet)
    machine.orchestrator("stop")
    assert_stopped_cleanly(machine)


def test_our_own_stop_during_the_load_fails_the_start_and_is_not_undone(machine, puppet):
    start_a_load_that_never_ends(machine, puppet)
    machine.orchestrator("stop")
    assert machine.wait_for(UNIT, ActiveState="failed")["NRestarts"] == "0"
    assert wait_until(lambda: machine.processes() == {}, PATIENCE_S)


def test_a_killed_engine_is_restarted_until_the_bound_and_then_alerts(machine, puppet):
    start(machine, puppet)
    for restarts in range(3):
        machine.wait_for(UNIT, ActiveState="active", NRestarts=str(restarts))
        machine.signal_engine("KILL")
    assert wait_until(lambda: machine.alerts, PATIENCE_S)
    machine.wait_for(UNIT, ActiveState="failed")
    assert machine.journal.count("is serving at") == 3
    assert wait_until(lambda: machine.processes() == {}, PATIENCE_S)
    assert [ended["cause"] for ended in status(machine)["ended"]] == ["engine_died"]

    machine.systemctl("reset-failed", UNIT)
    machine.systemctl("start", UNIT)
    assert status(machine)["ended"] == []


def test_a_frozen_engine_is_stopped_by_the_watchdog_and_restarted(machine, puppet):
    start(machine, puppet, "stall_timeout_s=6")
    for restarts in range(3):
        machine.wait_for(UNIT, ActiveState="active", NRestarts=str(restarts))
        machine.signal_engine("STOP")
    shown = machine.wait_for(UNIT, ActiveState="failed")
    assert (shown["Result"], shown["ExecMainStatus"]) == ("watchdog", "3")  # it exited, and so dumped no core
    assert "the watchdog stopped it" in shown["StatusText"]
    assert machine.journal.count("the watchdog stopped it") == 3
    assert wait_until(lambda: machine.alerts and machine.processes() == {}, PATIENCE_S)
    (ended,) = status(machine)["ended"]
    assert ended["cause"] == "stalled"
    assert "suspended" in ended["message"]


def test_a_model_that_does_not_fit_is_not_tried_again(machine, puppet):
    install(machine, puppet, "memory_floor_mib=2000000000")
    machine.boot()
    machine.systemctl("start", "--no-block", UNIT)
    shown = machine.wait_for(UNIT, ActiveState="failed")
    assert (shown["ExecMainStatus"], shown["NRestarts"]) == ("1", "0")
    assert "does not fit" in shown["StatusText"]
    assert wait_until(lambda: machine.alerts == ["tiny"], PATIENCE_S)


def test_a_unit_from_before_notify_still_serves_and_stops(machine, puppet):
    newer = ("Type=", "WatchdogSec=", "TimeoutStartSec=", "SuccessExitStatus=", "RequiresMountsFor=")
    lines = puppet.run("unit", "tiny").stdout.splitlines(keepends=True)
    machine.install(UNIT, "".join(line for line in lines if not line.startswith(newer)))
    machine.boot()
    machine.systemctl("start", UNIT)
    assert wait_until(lambda: "is serving at" in machine.journal, PATIENCE_S)
    machine.systemctl("stop", UNIT)
    assert_stopped_cleanly(machine)


def test_it_waits_for_the_disk_behind_a_link_whatever_the_names(machine, puppet):
    disk = puppet.path / "disk"
    mount_point = puppet.path / 'my "models" 100%'
    disk.mkdir()
    mount_point.mkdir()
    shutil.move(puppet.entry("tiny").file, disk / "w.gguf")
    (puppet.path / "link.gguf").symlink_to(mount_point / "w.gguf")
    puppet.model("c++é", extends="tiny", file="link.gguf")
    unit = install(machine, puppet, name="c++é")

    mount = subprocess.check_output(["systemd-escape", "--path", "--suffix=mount", mount_point], text=True).strip()
    where = str(mount_point).replace("%", "%%")
    needs = "DefaultDependencies=no\nRequires=spin-up.service\nAfter=spin-up.service"
    (machine.units / mount).write_text(f"[Unit]\n{needs}\n[Mount]\nWhat={disk}\nWhere={where}\nOptions=bind\n")
    spin_up = f'ExecStart=/bin/sh -c "until [ -e {puppet.path}/spinning ]; do sleep 0.1; done"'
    (machine.units / "spin-up.service").write_text(f"[Service]\nType=oneshot\nRemainAfterExit=yes\n{spin_up}\n")
    machine.boot("--cap-add=SYS_ADMIN")  # to mount, inside the container

    machine.systemctl("start", "--no-block", unit)
    machine.wait_for("spin-up.service", ActiveState="activating")
    assert machine.show(unit)["ActiveState"] == "inactive"
    (puppet.path / "spinning").touch()
    assert machine.wait_for(unit, ActiveState="active")["NRestarts"] == "0"


@pytest.mark.parametrize("build", ["b9222", "current"])
@pytest.mark.parametrize(("prompt_words", "is_answered"), [(30000, False), (1, True)], ids=["read", "answer"])
def test_work_that_outlasts_the_watchdog_keeps_it_fed(real, build, prompt_words, is_answered):
    watchdog_s = 8
    use_build(real, build)
    longer = ["--override-kv", "llama.context_length=int:32768"]
    real.model("tiny", ctx_size=32768, n_parallel=1, threads=1, batch_size=32, ubatch_size=32, extra_args=longer)
    systemd = Listener()
    real.env |= systemd.env(watchdog_s)
    real.start("serve", "tiny", "--foreground")
    systemd.wait_for("READY=1")

    request = {"prompt": " word" * prompt_words, "n_predict": 30000, "ignore_eos": True, "stream": True}
    began = time.monotonic()
    tokens = 0
    with suppress(httpx.ReadTimeout):
        url = f"http://127.0.0.1:{real.port}/completion"
        with httpx.stream("POST", url, json=request, timeout=2.5 * watchdog_s) as reply:
            for line in reply.iter_lines():
                tokens += line.startswith("data:")
                if time.monotonic() - began > 2.5 * watchdog_s:
                    break
    ended = time.monotonic()
    systemd.close()

    assert ended - began > 2 * watchdog_s
    assert bool(tokens) == is_answered
    fed_at = [at for field, at in systemd.heard if field == "WATCHDOG=1" and began < at < ended]
    assert max(later - earlier for earlier, later in pairwise([began, *fed_at, ended])) < watchdog_s, systemd.fields
