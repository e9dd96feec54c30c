"""Commands that run at once: they take turns to load, to measure one server, and to choose a port."""

import json
import os
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from orchestrator.app import entries
from orchestrator.app.project import Project as Opened
from orchestrator.host.processes import wait_until
from orchestrator.progress import Progress
from orchestrator.serving.health import being_measured
from orchestrator.serving.server import running_servers
from tests.support import fake_engine
from tests.support.project import COMMAND

HOLDER = """
import sys
from orchestrator.runs.records import decode
from orchestrator.serving.health import being_measured
from orchestrator.serving.server import Server

with being_measured(decode(open(sys.argv[1]).read(), Server, "its record")):
    print("measuring", flush=True)
    sys.stdin.read()
"""


class Heard(Progress):
    def __init__(self):
        self.texts = []

    def working(self, text, done=None, total=None):
        self.texts.append(text)


@pytest.fixture
def served(project):
    fake_engine.install(project)
    project.run("serve", "fake")
    (server,) = running_servers()
    return server


def test_a_second_measurer_says_that_it_waits_and_goes_on_when_the_first_is_killed(project, served):
    heard = Heard()
    entered = threading.Event()

    def measure():
        with being_measured(served, heard):
            entered.set()

    argv = [sys.executable, "-c", HOLDER, project.state / "servers/fake.json"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "measuring\n"
        threading.Thread(target=measure, daemon=True).start()
        assert wait_until(lambda: heard.texts, 10)
        assert heard.texts == ["waiting for another command that is measuring fake"]
        assert not entered.wait(0.5)
        first.kill()
        assert entered.wait(10)


def test_a_second_gate_sends_nothing_until_the_first_has_ended(project, served):
    with fake_engine.hold(project, "fake", after_items=2):
        first = project.start("gate", "fake")
        assert wait_until(lambda: list(project.state.glob("runs/*/fake/gate-replies.jsonl")), 60)
        second = project.start("gate", "fake")
        assert "already served" in second.stderr.readline()
        time.sleep(2)
        assert len(list(project.state.glob("runs/*/fake/gate-replies.jsonl"))) == 1
    assert [first.wait(60), second.wait(60)] == [0, 0]
    project.run("stop")
    assert "not ours" not in str(project.json("prune")["items"])


def test_the_tool_of_a_run_may_measure_the_server_that_the_run_holds(project, served):
    project.run_apart("run", "fake", "--", *COMMAND, "gate", "fake", timeout_s=120)
    assert len(list(project.state.glob("runs/*-gate/fake/gate.json"))) == 1


def test_loads_take_turns_whatever_their_cache_folders(project, elsewhere):
    for place in (project, elsewhere):
        fake_engine.install(place, "instant")
    fake_engine.behave(project, {"--alias": {"waits_for": "go"}})
    first = project.start("serve", "fake")
    assert wait_until(lambda: (project.path / "loads").exists(), 60)
    second = elsewhere.start("serve", "fake")
    assert any("waiting for another command that is loading a model" in line for line in second.stderr)
    assert not (elsewhere.path / "loads").exists()
    (project.path / "go").touch()
    assert [first.wait(60), second.wait(60)] == [0, 0]
    (lock_folder,) = Path.home().glob(".local/state/*")
    assert stat.S_IMODE(lock_folder.stat().st_mode) == 0o700


def test_an_account_with_no_home_folder_can_load_and_is_warned(project):
    fake_engine.install(project)
    project.env["HOME"] = os.devnull
    assert "only loads that share this cache folder take turns" in project.run("serve", "fake").stderr


def test_entries_that_are_added_at_once_get_a_port_each(project):
    fake_engine.install(project)
    weights = project.tables["models"]["fake"]["file"]
    (project.path / "swap.yaml").write_text(f"models:\n  d:\n    cmd: llama-server -m {weights} --port ${{PORT}}\n")
    racers = [
        project.start("add", "a", "--json", "--engine", "fake", "--file", weights),
        project.start("add", "b", "--json", "--engine", "fake", "--file", weights),
        project.start("add", "c", "--json", "--engine", "fake", "--", "llama-server", "-m", weights),
        project.start("import", "swap.yaml", "--json", "--engine", "fake"),
    ]
    assert not any("error" in json.loads(racer.communicate()[0]) for racer in racers)
    assert len({project.entry(name).port for name in "abcd"}) == 4


def test_a_port_is_chosen_from_the_registry_as_it_is_when_the_entry_is_saved(project):
    fake_engine.install(project)
    weights = str(project.tables["models"]["fake"]["file"])
    opened_earlier = Opened(project.registry_path).remember()
    taken = project.json("add", "a", "--engine", "fake", "--file", weights)["port"]
    added = entries.add(opened_earlier, "b", {}, twin=False, kind="chat", engine="fake", file=weights)
    assert added.port > taken
