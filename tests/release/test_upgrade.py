"""The release itself, taken from git, starts work that this code must then carry on."""

import os
import subprocess
from pathlib import Path

import pytest

from orchestrator.host.processes import wait_until
from tests.support import fake_engine
from tests.support.models import dense_model, filled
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
    finished = {path: path.read_bytes() for path in run.glob("fake-nothink/*")}
    first_gate = (run / "fake/gate.json").read_bytes()

    resumed = project.json("smoke", "--resume")
    assert resumed["run_dir"] == str(run)
    assert [model["eval"]["correct"] for model in resumed["models"]] == [21, 21]
    assert {path: path.read_bytes() for path in finished} == finished
    assert (run / "fake/load-1/gate.json").read_bytes() == first_gate


def test_what_the_release_downloaded_or_began_is_not_fetched_again(project, hub, as_released):
    shards = [filled(shard, seed=1) for shard in dense_model(project.path / "remote", width=512, shards=2)]
    files = {shard.name: shard for shard in shards}
    hub.publish("org/m", files)
    fake_engine.install(project, file=None, repo="org/m")
    assert project.start("pull", "fake", env=os.environ | project.env | as_released).wait() == 0
    first, second = sorted(project.path.glob("cache/models/org/m/*/*.gguf"))
    hub.publish("org/m", files | {"README.md": project.registry_path})
    assert str(first) in project.json("show", "fake")["argv"]

    os.truncate(second.rename(f"{second}.partial"), shards[1].stat().st_size - 1000)
    project.run("fit", "fake")
    hub.sent_bytes = 0
    moved = Path(project.json("pull", "fake")["models"][0]["weights"])
    assert moved.samefile(first)
    assert moved.with_name(second.name).read_bytes() == shards[1].read_bytes()
    assert hub.sent_bytes == 1000
