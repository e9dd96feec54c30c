"""Faults that a real llama-server cannot be made to show."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from orchestrator.host import processes
from orchestrator.host.box import Box
from orchestrator.host.memory import Pool
from orchestrator.host.processes import wait_until
from orchestrator.runs.records import write_record
from orchestrator.serving.launch import headroom_mib
from orchestrator.serving.prepare import beside_servers
from orchestrator.serving.server import running_servers
from orchestrator.serving.supervisor import Ending, Job, Supervisor
from tests.support import fake_engine
from tests.support.project import ROOT, detail


@pytest.mark.parametrize(
    ("fault", "keys", "cause"),
    [
        ("stall", {"stall_timeout_s": 2}, "stalled"),
        ("slow", {"stall_timeout_s": 2, "health_timeout_s": 4}, "health_timeout"),
        ("crash", {}, "out_of_memory"),
        ("no_token", {}, "cannot_generate"),
        ("frozen", {"stall_timeout_s": 3}, "cannot_generate"),
    ],
)
def test_a_load_that_goes_wrong_names_its_cause_and_leaves_nothing(project, fault, keys, cause):
    fake_engine.install(project, fault, **keys)
    error = project.error("serve", "fake", code=3)
    assert error["cause"] == cause
    assert Path(error["log"]).exists()
    assert bool(error["hint"])
    assert project.processes() == []


def test_a_server_that_is_ready_somewhere_else_is_not_told_to_wait_longer(puppet):
    puppet.model("tiny", extra_args="--api-prefix /x", health_timeout_s=15)
    assert "--api-prefix" in puppet.error("serve", "tiny", code=3)["hint"]


def test_the_environments_timeout_beats_the_registrys(project):
    fake_engine.install(project, "slow", health_timeout_s=500)
    project.env["LOCAL_LLM_HEALTH_TIMEOUT_S"] = "1"
    assert "after 1.0 s" in project.error("serve", "fake", code=3)["message"]


def test_a_stranger_that_takes_the_port_during_the_load_is_not_taken_for_ours(project, scripted):
    fake_engine.install(project, "stall")
    serving = project.start("serve", "fake", "--json")
    assert wait_until(lambda: list(project.state.rglob("server.log")), 30)
    scripted(port=project.port, name="fake")
    assert '"port_taken"' in serving.communicate()[0]


@pytest.mark.parametrize("victim", [None, "pid", "supervisor_pid"])
def test_a_stubborn_tree_and_its_shared_memory_go_but_a_neighbours_stays(project, victim):
    fake_engine.install(project, "stubborn")
    ours, theirs = (Path(f"/dev/shm/psm_{name}_{project.port}") for name in ("test", "neighbour"))
    served = project.json("serve", "fake")
    theirs.write_text("x")
    try:
        (server,) = running_servers()
        assert wait_until(lambda: ours.exists() and ours.stat().st_ino in server.process.shared_memory, 40)
        if victim:
            os.kill(served[victim], signal.SIGKILL)
        project.run("stop")
        assert project.processes() == []
        assert not ours.exists()
        assert theirs.exists()
    finally:
        theirs.unlink()


def test_shared_memory_that_is_made_while_it_is_being_stopped_goes_too(project):
    fake_engine.install(project, "shares_late")
    late = Path(f"/dev/shm/psm_test_{project.port}")
    project.run("serve", "fake")
    stopping = project.start("stop")
    assert wait_until(late.exists, 30)
    assert stopping.wait(60) == 0
    assert not late.exists()


@pytest.mark.alone
def test_a_twin_that_is_being_replaced_gives_its_memory_back(project):
    fake_engine.install(project, ctx_size=131072)
    project.json("serve", "fake")
    running = running_servers()
    box = Box("half full", Pool("memory", 16000, 8000))
    given_back = beside_servers(box, running).host.available_mib - beside_servers(box).host.available_mib
    assert given_back == pytest.approx(running[0].launch.sizing.need_mib, abs=0.01)


@pytest.mark.thorough
@pytest.mark.slow
def test_a_few_rounds_of_fault_injection(tiny):
    argv = [sys.executable, "-m", "scripts.inject_faults", "--rounds", "7", "--seed", "1", "--puppet"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1] == "7 rounds, 0 with a problem", done.stdout + done.stderr


@pytest.mark.parametrize(("kills_since", "reason"), [(1, "oom_killed"), (0, "exited")])
def test_a_kill_is_put_down_to_the_oom_killer_only_if_the_kernel_counted_one(
    tmp_path, monkeypatch, kills_since, reason
):
    counts = iter([7, 7 + kills_since])
    monkeypatch.setattr(processes, "oom_kill_count", lambda: next(counts))
    supervisor = Supervisor(
        Job(folder=str(tmp_path), cwd=str(tmp_path), argv=[], env={}, floor_mib=0, address=("127.0.0.1", 1))
    )
    supervisor.ranks.append(subprocess.Popen(["sh", "-c", "kill -9 $$"]))
    supervisor._follow_rank(0)
    assert supervisor.endings.get().reason == reason


def test_a_dip_in_memory_between_two_answers_fails_the_headroom_check(project, monkeypatch):
    fake_engine.install(project)
    project.run("serve", "fake")
    samples = []

    def dipping(launch):
        """Low only while the gate waits for a reply, as in a long prefill."""
        if threading.current_thread() is threading.main_thread() or samples:
            return headroom_mib(launch)
        samples.append(launch)
        (project.path / "hold-fake").unlink()
        return 100

    monkeypatch.setattr("orchestrator.serving.launch.headroom_mib", dipping)
    (project.path / "hold-fake").write_text("0")
    assert detail(project.json("gate", "fake", code=1), "headroom").startswith("100 MiB at its lowest")


def test_a_server_has_ended_once_its_supervisor_has_recorded_that(project):
    """The supervisor's process outlives its last record by a moment, in which `status` must not say ready."""
    fake_engine.install(project)
    project.run("serve", "fake")
    (server,) = running_servers()
    write_record(server.folder.process, replace(server.process, ending=Ending("rank_died", "rank 1 on b died")))
    status = project.json("status")
    assert status["servers"] == []
    assert status["ended"][0]["cause"] == "rank_died"
