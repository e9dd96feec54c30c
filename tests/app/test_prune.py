"""`prune`, and what `runs` and `list` show."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.engines.pins import packages, store
from orchestrator.runs.records import locked
from orchestrator.weights.store import lock_file
from tests.support import fake_engine
from tests.support.models import dense_model, filled


def spare(project, *flags):
    return sorted(item["name"].split()[-1] for item in project.json("prune", *flags)["items"] if not item["kept"])


def pull(project, *flags):
    return Path(project.json("pull", "fake", *flags)["models"][0]["weights"])


@pytest.fixture
def quants(project, hub):
    """Three quants are downloaded, and the entry names the first."""
    names = ["m-Q8_0.gguf", "m-Q5_0.gguf", "m-Q4_0.gguf"]
    hub.publish("org/m", {name: filled(dense_model(project.path / name)[0], seed=name) for name in names})
    fake_engine.install(project, file=None, repo="org/m", quant="Q8_0")
    return [pull(project, "--set", f"quant={name[2:6]}") for name in names]


def test_only_what_is_ours_unnamed_and_unserved_goes_and_only_with_yes(project, quants):
    mine = [quants[0].with_name("my-own-Q2_K.gguf"), project.path / "cache/models/notes.txt"]
    for path in mine:
        path.write_text("mine")
    project.run("serve", "fake", "--set", "quant=Q5_0")
    assert spare(project) == ["m-Q4_0.gguf"]
    assert quants[2].exists()
    size_bytes = quants[2].stat().st_size
    assert project.json("prune", "--yes")["freed_bytes"] == size_bytes
    assert [path.exists() for path in quants + mine] == [True, True, False, True, True]

    project.run("stop")
    assert spare(project) == ["m-Q5_0.gguf"]
    with subprocess.Popen([sys.executable, "-c", "input()", f"--model={quants[1]}"], stdin=subprocess.PIPE) as by_hand:
        assert spare(project) == []
        by_hand.kill()
    with locked(lock_file("org/m"), "downloading"):
        assert spare(project) == []


def test_what_another_registry_names_stays_and_one_that_cannot_be_read_keeps_everything(project, quants, elsewhere):
    elsewhere.env["LOCAL_LLM_CACHE_DIR"] = str(project.path / "cache")
    (elsewhere.path / "link.gguf").symlink_to(quants[1])
    fake_engine.install(elsewhere, file="link.gguf")
    elsewhere.run("list")
    assert spare(project) == ["m-Q4_0.gguf"]
    elsewhere.registry_path.write_text("[models")
    assert spare(project) == []
    assert str(elsewhere.registry_path) in project.json("prune")["notes"][0]
    elsewhere.registry_path.unlink()
    assert spare(project) == ["m-Q4_0.gguf"]
    assert f"--forget {elsewhere.registry_path}" in project.json("prune")["notes"][0]
    project.run("prune", "--forget", project.registry_path, code=2)
    assert spare(project, "--forget", elsewhere.registry_path) == ["m-Q4_0.gguf", "m-Q5_0.gguf"]


def test_a_moved_projects_weights_stay_when_a_new_project_takes_its_place(project, quants):
    folder = project.path / "inner"
    folder.mkdir()
    (folder / "models.toml").write_text(f'[models.m]\nfile = "{quants[1]}"\n')
    project.run("list", "--registry", folder / "models.toml")
    folder.rename(project.path / "moved")
    folder.mkdir()
    project.run("init", "--registry", folder / "models.toml")
    project.run("list", "--registry", folder / "models.toml")
    assert spare(project) == ["m-Q4_0.gguf"]
    assert spare(project, "--forget", folder / "models.toml") == ["m-Q4_0.gguf", "m-Q5_0.gguf"]


@pytest.mark.parametrize("change", ["another cache", "a cleared cache", "a moved project"])
def test_weights_that_an_entry_names_stay_whoever_prunes(project, hub, elsewhere, change):
    weights = elsewhere.env["LOCAL_LLM_MODELS_DIR"] = project.env["LOCAL_LLM_MODELS_DIR"] = str(
        project.path / "weights"
    )
    for repo in ("org/named", "org/spare"):
        hub.publish(repo, {f"{repo[4:]}.gguf": filled(dense_model(project.path / repo)[0], seed=repo)})
    fake_engine.install(project, file=None, repo="org/named")
    named, spared = pull(project), pull(project, "--set", "repo=org/spare")
    if change != "another cache":
        elsewhere.env["LOCAL_LLM_CACHE_DIR"] = str(project.path / "cache")
    if change == "a cleared cache":
        shutil.rmtree(project.path / "cache")
    if change == "a moved project":
        project.registry_path.rename(project.path / "moved.toml")
    elsewhere.run("prune", "--yes")
    assert named.is_relative_to(weights)
    assert [named.exists(), spared.exists()] == [True, False]


def test_a_file_that_is_mapped_edited_or_has_no_receipt_stays(project, quants):
    mapping = (
        "import mmap, sys; f = open(input(), 'r+b'); mapped = mmap.mmap(f.fileno(), 0); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", mapping], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        os.write(holder.stdin.fileno(), f"{quants[1]}\n".encode())
        holder.stdout.readline()
        assert spare(project) == ["m-Q4_0.gguf"]
        holder.kill()

    moved = (project.path / "cache/models").rename(project.path / "moved")
    project.env["LOCAL_LLM_MODELS_DIR"] = str(moved)
    filled(next(moved.glob("org/m/*/m-Q5_0.gguf")), seed="my own")
    assert spare(project) == ["m-Q4_0.gguf"]
    shutil.rmtree(moved / ".records")
    assert spare(project) == []
    assert "no record shows" in project.run("prune").stdout


def test_two_caches_that_pull_into_one_folder_take_turns(project, hub):
    (file,) = dense_model(project.path / "remote", width=512)
    hub.publish("org/m", {file.name: filled(file, seed=1)})
    hub.bytes_per_s = 2 * 2**20
    fake_engine.install(project, file=None, repo="org/m")
    env = os.environ | project.env | {"LOCAL_LLM_MODELS_DIR": str(project.path / "weights")}
    pulls = [project.start("pull", "fake", env=env | {"LOCAL_LLM_CACHE_DIR": str(project.path / one)}) for one in "ab"]
    assert [one.wait() for one in pulls] == [0, 0]
    assert next(project.path.glob("weights/org/m/*/*.gguf")).read_bytes() == file.read_bytes()


def test_an_old_commit_goes_and_frees_nothing_if_the_new_one_has_its_file(project, hub, quants):
    hub.publish("org/m", dict(hub.repos["org/m"]))
    moved, size_bytes = pull(project), quants[0].stat().st_size
    assert project.json("prune", "--yes")["freed_bytes"] == 2 * size_bytes
    assert not quants[0].parent.exists()
    assert moved.read_bytes() == hub.repos["org/m"][moved.name].read_bytes()
    assert [model["downloaded"] for model in project.json("list")["models"]] == [True]
    moved.unlink()
    assert [model["downloaded"] for model in project.json("list")["models"]] == [False]


def test_an_engine_goes_unless_a_registry_pins_it(project):
    fake_engine.install(project)
    project.engine("unused", conda="llama.cpp==1")
    named, unnamed = (packages.conda_recipe(f"llama.cpp=={version}").folder for version in (1, 2))
    for folder in (named, unnamed):
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/llama-server").write_text("built")
        (folder / "lib").symlink_to(project.path / "fake-bin")
        store.manifest_in(folder).write_text('{"pin": "conda", "bin_dir": "bin", "seals": {}}')
    project.run("prune", "--yes")
    assert (named / "bin/llama-server").exists()
    assert not unnamed.exists()
    assert (project.path / "fake-bin/llama-server").exists()


def test_runs_are_listed_shown_and_pruned_down_to_the_newest_verdict(project):
    fake_engine.install(project)
    project.run("serve", "fake")
    first, noted = (Path(project.json("gate", "fake")["run_dir"]) for _ in range(2))
    project.model("fake", gate=project.tables["models"]["fake"]["gate"] | {"require": ["thinking_switch"]})
    failed = Path(project.json("gate", "fake", code=1)["run_dir"])
    (newest, *_) = listed = project.json("runs")["runs"]
    assert [run["id"] for run in listed] == [failed.name, noted.name, first.name]
    assert newest["models"][0]["pin"] == "bin_dir llama-server 7 (abc1234)"
    assert newest["models"][0]["verdict"] == "gate FAILED (thinking_switch)"
    assert project.json("runs", first.name)["models"][0]["gate"]["passed"]
    assert "thinking_switch" in project.run("runs", failed).stdout
    assert project.error("runs", "fak", code=2)["cause"] == "unknown_model"
    (model,) = project.json("list")["models"]
    assert model["running"]
    assert model["last_gate"]["run"] == failed.name

    (noted / "fake/why.txt").write_text("mine")
    assert spare(project) == []
    assert spare(project, "--keep-days", "0", "--yes") == [first.name]
    assert len(list((project.state / "runs").iterdir())) == 3
    assert not first.exists()
