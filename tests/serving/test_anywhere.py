"""`status`, `stop` and `log`: from any folder, whatever has become of the records."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

import httpx
import pytest

from orchestrator.host.processes import wait_until
from orchestrator.runs import records
from orchestrator.runs.folders import KEPT_LOG_BYTES
from orchestrator.serving import health, supervisor
from tests.support import fake_engine
from tests.support.project import COMMAND, Project


@pytest.fixture
def served(project):
    project.env["LOCAL_LLM_STATE_DIR"] = ""
    fake_engine.install(project)
    return project.json("serve", "fake")


def empty_every_record(project):
    for path in project.state.rglob("*.json"):
        path.write_text("")
    (project.state / "servers/another.json").write_text("")


@pytest.mark.parametrize(
    "damage",
    [
        lambda project: shutil.rmtree(project.state),
        lambda project: project.registry_path.write_text("[models"),
        lambda project: project.registry_path.unlink(),
        empty_every_record,
    ],
    ids=["no state", "typo", "no registry", "empty records"],
)
def test_a_server_is_found_and_stopped_from_a_subfolder_whatever_is_damaged(project, served, damage):
    damage(project)
    below = Project(project.path / "fake-bin")
    below.env = project.env | {"XDG_STATE_HOME": str(project.path / "user-state")}
    (found,) = below.json("status", "--check")["servers"]
    assert (found["name"], found["base_url"]) == ("fake", served["base_url"])
    assert below.json("stop")["stopped"] == ["fake"]
    assert project.processes() == []
    assert below.json("status")["ended"] == []


def test_a_full_disk_does_not_keep_a_server_running(project, served, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(records, "write_atomically", full)
    shutil.rmtree(project.path / "cache")
    assert project.json("status")["servers"][0]["name"] == "fake"
    assert project.json("stop")["stopped"] == ["fake"]
    assert project.processes() == []


def test_a_bare_stop_keeps_to_its_project_and_names_the_others(project, served, elsewhere):
    fake_engine.install(elsewhere)
    elsewhere.run("serve", "fake")
    assert [one["own"] for one in elsewhere.json("status")["servers"]] == [True, False]
    done = elsewhere.json("stop")
    assert done["stopped"] == ["fake"]
    assert done["others"] == [{"name": "fake", "project": str(project.registry_path)}]
    assert httpx.get(f"{served['base_url']}/models").is_success
    elsewhere.model("fake", port=project.port)
    assert str(project.registry_path) in elsewhere.error("serve", "fake", code=3)["message"]
    assert elsewhere.json("stop", "--all")["stopped"] == ["fake"]
    assert project.processes() == []


def test_the_registry_is_found_above_and_named_unless_it_is_another_users(project):
    fake_engine.install(project)
    below = Project(project.path / "fake-bin")
    assert f"Using {project.registry_path}" in below.run("list").stderr
    assert "Using" not in project.run("list").stderr
    if os.getuid() == 0:
        os.chown(project.registry_path, 4242, 4242)
        assert below.json("list")["registry"] != str(project.registry_path)


def test_another_projects_server_of_that_name_does_not_pass_a_check(project, served, elsewhere):
    fake_engine.install(elsewhere)
    assert elsewhere.json("status", "fake", "--check", code=3)["missing"] == ["fake"]
    elsewhere.run("status", "fake", "--check", "--all")


def test_a_check_fails_for_a_server_that_is_suspended_killed_or_not_there(project, served, elsewhere):
    elsewhere.env["LOCAL_LLM_CACHE_DIR"] = str(project.path / "cache")
    project.run("status", "fake", "--check")
    os.kill(served["pid"], signal.SIGSTOP)
    assert wait_until(lambda: "stopped" in [process.status for process in project.processes()], 10)
    assert "suspended" in project.json("status", "--check", code=3)["servers"][0]["problem"]
    assert "stalled: it is suspended" in project.run("status").stdout
    assert project.error("serve", "fake", code=3)["cause"] == "cannot_generate"

    os.kill(served["pid"], signal.SIGKILL)
    project.run("status", "--check", code=3)
    assert wait_until(lambda: not project.processes(), 20)
    assert elsewhere.json("status", "--check", code=3)["ended"][0]["cause"] == "engine_died"
    project.run("status")
    project.run("stop")
    assert project.json("status", "--check", code=3)["ended"] == []
    assert project.json("status", "fake", "--check", code=3)["missing"] == ["fake"]
    assert project.error("status", "fak", "--check", code=2)["cause"] == "unknown_model"


@pytest.mark.parametrize(
    ("logged", "code"),
    [
        ("srv  log_server_r: request: GET /health 127.0.0.1 200\n", 3),
        (
            "0.09.591.803 I slot print_timing: id  0 | task 7 | prompt processing, n_tokens = 2048\n",
            0,
        ),
    ],
    ids=["frozen", "busy"],
)
def test_a_check_tells_a_frozen_server_from_a_busy_one(project, served, monkeypatch, logged, code):
    monkeypatch.setattr(health, "PATIENCE_S", 3)
    (project.path / "stuck").write_text(logged)
    project.run("status", "--check", code=code)


def test_a_check_asks_no_token_of_a_server_that_is_being_measured(project, served):
    monitor = "import pathlib, subprocess, sys; pathlib.Path('stuck').touch(); sys.exit(subprocess.call(sys.argv[1:]))"
    project.run("run", "fake", "--", sys.executable, "-c", monitor, *COMMAND, "status", "fake", "--check")


def test_a_log_stays_bounded_keeps_the_loads_lines_and_can_be_followed(project):
    fake_engine.install(project, env={"MAPPED_MIB": "77"})
    served = project.json("serve", "fake")
    log, followed = Path(served["log"]), project.path / "followed"
    with followed.open("w") as output:
        following = project.start("log", "fake", "--follow", stdout=output)
    assert wait_until(lambda: "CPU_Mapped" in followed.read_text(), 30)
    lines = 20 * 1024
    (project.path / "log-lines").write_text(str(lines))
    for _ in range(2):
        httpx.post(f"{served['base_url']}/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
        assert wait_until(lambda: log.stat().st_size < KEPT_LOG_BYTES + 100, 30)
    assert sum(path.stat().st_size for path in log.parent.glob("server.log*")) < 2 * supervisor.LIMIT_BYTES
    assert project.json("log", "fake")["weights_mib"] == 77
    project.run("stop")
    assert following.wait(30) == 0
    assert f"request {lines - 1}" in followed.read_text()
