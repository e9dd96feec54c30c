"""The release itself, taken from git, starts work that this code must then carry on."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from orchestrator.host.processes import wait_until
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions, tables, verdict_log
from tests.support import fake_engine
from tests.support.models import dense_model, filled
from tests.support.project import ROOT, statuses

RELEASES = ["e939082", "d2a4237"]


def environment_of(release, tmp_path_factory):
    """The environment in which a command runs the release's code."""
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def as_released(tmp_path_factory):
    return environment_of(RELEASES[0], tmp_path_factory)


@pytest.fixture(scope="module", params=RELEASES)
def as_any_release(request, tmp_path_factory):
    return environment_of(request.param, tmp_path_factory)


def run_released(project, release, *arguments, code=0):
    command = project.start(*arguments, env=os.environ | release)
    printed = command.communicate(timeout=120)
    assert command.returncode == code, printed


def test_a_released_card_keeps_its_rows_and_verdicts_from_pruned_runs_and_other_boxes(project, as_any_release):
    fake_engine.install(project)
    project.model("fake-nothink", extends="fake", reasoning="off", primary=True)
    run_released(project, as_any_release, "smoke", "fake", "--full")
    card = project.path / "cards/fake.md"
    card.write_text(re.sub(r"\| cpu \|", "| gb10 |", card.read_text()))
    shutil.rmtree(project.state)  # so that run was another box's
    project.model("fake", reasoning="on", primary=False)
    run_released(project, as_any_release, "gate", "fake", code=1)
    run_released(project, as_any_release, "card")
    released = card.read_text()

    def rows_in(text):
        rows = markdown.rows_of(tables.earlier_tables(regions.bodies(text)["results"]))
        return [(row["Run"], row["Entry"], row["Task"], row["Box"], row["Decode tok/s"]) for row in rows]

    for has_its_run in (True, False):
        card.write_text(released)
        if not has_its_run:
            assert [run["models"][0]["passed"] for run in project.json("runs")["runs"]] == [False]
            shutil.rmtree(project.state)
            card.with_suffix(".verdicts.jsonl").unlink()
        listed = {entry["name"]: entry["last_gate"] for entry in project.json("list")["models"]}
        assert {name: verdict["passed"] for name, verdict in listed.items()} == {"fake": False, "fake-nothink": True}
        project.run("card")
        assert rows_in(card.read_text()) == rows_in(released)
        assert {row[3] for row in rows_in(released)} == {"gb10", "cpu"}
        assert regions.outside(released).partition("## Changelog")[2] in card.read_text()
        assert "Kept from an earlier" not in card.read_text() + card.with_name("README.md").read_text()
        assert len(verdict_log.read_log(card)) == 2
        project.run("card", "--check")


def test_a_released_baseline_still_judges_and_a_released_easier_gate_is_no_verdict(project, tmp_path_factory):
    release = environment_of(RELEASES[1], tmp_path_factory)
    fake_engine.install(project, "instant")
    run_released(project, release, "baseline", "fake")
    fake_engine.behave(project, {"--alias": {"noise": 1}})
    run_released(project, release, "gate", "fake", code=1)
    run_released(project, release, "gate", "fake", "--advisory", "fidelity,chat_template")
    run_released(project, release, "card", "fake")
    assert project.json("list")["models"][0]["last_gate"]["verdict"] == "gate FAILED (fidelity)"
    assert statuses(project.json("gate", "fake", code=1))["fidelity"] == "fail"
    fake_engine.behave(project, {})
    assert statuses(project.json("gate", "fake"))["fidelity"] == "pass"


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
