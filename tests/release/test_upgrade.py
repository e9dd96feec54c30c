"""The release itself, taken from git, starts work that this code must then carry on."""

import os
import subprocess

import pytest

from orchestrator.host.processes import wait_until
from tests.support import fake_engine
from tests.support.project import ROOT

RELEASE = "e939082"


@pytest.fixture(scope="module")
def as_released(tmp_path_factory):
    """The environment in which a command runs the release's code."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder)}


def test_a_run_that_the_release_left_interrupted_resumes(project, as_released):
    fake_engine.install(project)
    project.model("fake-nothink", extends="fake", reasoning="off", primary=True)
    with fake_engine.hold(project, "fake", after_items=30):  # part-way through its eval
        crashed = project.start("smoke", "fake", "--full", env=os.environ | as_released)
        assert wait_until(lambda: list(project.state.glob("runs/*/fake/eval-rows.jsonl")), 90)
        crashed.kill()
        assert wait_until(lambda: not project.processes(), 20)
    (run,) = project.state.glob("runs/*")
    finished = {path: path.read_bytes() for path in [*run.glob("fake-nothink/*"), run / "fake/gate.json"]}

    resumed = project.json("smoke", "--resume")
    assert resumed["run_dir"] == str(run)
    assert [model["eval"]["correct"] for model in resumed["models"]] == [21, 21]
    assert {path: path.read_bytes() for path in finished} == finished


def test_a_server_that_the_release_started_is_borrowed_and_stopped(project, as_released):
    fake_engine.install(project)
    assert project.start("serve", "fake", env=os.environ | as_released).wait() == 0
    assert "already served" in project.run("gate", "fake").stderr
    assert project.json("stop")["stopped"] == ["fake"]
    assert project.processes() == []
