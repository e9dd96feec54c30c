"""A verdict belongs to one load: what may be borrowed, what a resume repeats, and what --replace brings back."""

import json
import os
import shutil
import signal
from pathlib import Path

import httpx
import pytest

from orchestrator import settings
from orchestrator.host.processes import wait_until
from tests.support import fake_engine
from tests.support.models import adapter, dense_model, filled


def junk_with_the_same_size_and_time(project):
    path = Path(project.tables["models"]["fake"]["file"])
    before = path.stat()
    os.utime(filled(path, seed=1), ns=(before.st_atime_ns, before.st_mtime_ns))


def rebuild(project):
    with (project.path / "fake-bin/llama-server").open("a") as server:
        server.write("# rebuilt\n")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (junk_with_the_same_size_and_time, "dense-Q8_0.gguf has changed"),
        (lambda project: (project.path / "adapter.gguf").write_text("other"), "adapter.gguf has changed"),
        (rebuild, "llama-server has changed"),
        (lambda project: project.model("fake", ctx_size=4096), "runs with -c 8192, and the entry has -c 4096"),
        (lambda project: project.model("fake", system_prompt="Be brief."), "another system_prompt"),
    ],
    ids=["weights", "adapter", "engine", "flag", "other key"],
)
def test_a_server_that_is_not_what_its_entry_now_is_is_not_borrowed(project, change, named):
    adapter(project.path / "adapter.gguf")
    fake_engine.install(project, extra_args=["--lora", "adapter.gguf"])
    project.run("serve", "fake")
    assert project.json("status")["servers"][0]["changed"] == []
    change(project)
    error = project.error("smoke", "fake", code=3)
    assert named in error["message"]
    assert "--replace" in error["hint"]
    assert named in project.run("status").stdout
    assert "gate" not in (project.path / "cards/fake.md").read_text()


def test_a_pull_of_other_weights_ends_the_borrowing_and_one_of_the_same_does_not(project, hub):
    (weights,), (other,) = (dense_model(project.path / name) for name in ("one", "other"))
    hub.publish("org/m", {"m.gguf": weights})
    fake_engine.install(project, file=None, repo="org/m")
    served = project.json("serve", "fake")
    hub.publish("org/m", {"m.gguf": weights, "README.md": project.registry_path})
    project.run("pull", "fake")
    assert project.json("serve", "fake")["pid"] == served["pid"]
    hub.publish("org/m", {"m.gguf": filled(other, seed=1)})
    project.run("pull", "fake")
    assert "the weights are now org/m@" in project.error("gate", "fake", code=3)["message"]


def test_a_resume_gates_the_new_process_and_keeps_the_old_log(project):
    fake_engine.install(project)
    with fake_engine.hold(project, "fake", after_items=30):  # part-way through its eval
        crashing = project.start("smoke", "fake", "--full")
        assert wait_until(lambda: list(project.state.glob("runs/*/fake/eval-rows.jsonl")), 90)
        (folder,) = project.state.glob("runs/*/fake")
        with (folder / "server.log").open("a") as log:
            log.write("its last words\n")
        os.kill(json.loads((folder / "process.json").read_text())["engine"]["pid"], signal.SIGKILL)
        assert crashing.wait(60) == 3
    assert "gate passed with chat_template waived, then FAILED (engine_died)" in project.run("runs").stdout

    resumed = project.run("smoke", "--resume")
    assert "gate is already done" not in resumed.stderr
    assert (folder / "gate.json").stat().st_mtime > (folder / "load-1/server.log").stat().st_mtime
    assert "its last words" in (folder / "load-1/server.log").read_text()
    assert "its last words" not in (folder / "server.log").read_text()


def test_a_template_that_is_broken_in_place_leaves_the_working_server_serving_with_its_key(real):
    template = Path(shutil.copy(settings.DATA_DIR / "chatml-think.jinja", real.path / "mine.jinja"))
    working = template.read_text()
    real.model("tiny", chat_template_file="mine.jinja", api_key_env="MY_KEY")
    real.env["MY_KEY"] = "first-key"
    url = real.json("serve", "tiny")["base_url"]
    template.write_text("{% broken")
    real.env["MY_KEY"] = "second-key"
    error = real.error("serve", "tiny", "--replace", code=3)
    assert error["cause"] == "bad_template"
    assert "is serving again" in error["message"]
    props = httpx.get(url.replace("/v1", "/props"), headers={"Authorization": "Bearer first-key"}).json()
    assert props["chat_template"].split() == working.split()
    assert httpx.post(f"{url}/chat/completions", json={}).status_code == 401
    assert "mine.jinja has changed" in real.run("status").stdout


def test_a_server_whose_weights_were_overwritten_is_not_passed_off_as_brought_back(project):
    fake_engine.install(project)
    project.run("serve", "fake")
    junk_with_the_same_size_and_time(project)
    error = project.error("serve", "fake", "--replace", "--set", "env.FAULT=crash", code=3)
    assert error["cause"] == "out_of_memory"
    assert "is down too, and could not be brought back: dense-Q8_0.gguf has changed" in error["message"]
    assert project.processes() == []
