"""`stop` ends a detached run of any verb, also before that run has a server."""

import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from orchestrator.host.processes import identify, wait_until
from tests.support import fake_engine
from tests.support.models import dense_model, filled
from tests.support.project import free_port


@pytest.mark.parametrize("names", [[], ["fake"]], ids=["bare", "by name"])
def test_a_trial_is_ended_during_a_download(project, hub, names):
    hub.publish("org/m", {"m.gguf": filled(dense_model(project.path / "remote", width=512)[0], seed=1)})
    fake_engine.install(project, "instant", file=None, repo="org/m")
    project.model("other", extends="fake", port=free_port())
    project.run("fit", "fake")
    hub.stall_after = hub.sent_bytes + 2**20
    started = project.json("trial", "fake", "--vary", "ubatch_size=64", "--detach")
    assert wait_until(lambda: list(project.path.glob("cache/models/**/.partial/**/*")), 60)
    assert project.json("stop", "other")["runs"] == []
    assert project.json("stop", *names)["runs"] == [Path(started["run_dir"]).name]
    assert project.processes() == []
    assert project.json("status")["runs"][0]["state"] == "interrupted"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_a_bisection_is_ended_during_a_build_together_with_its_tools(project):
    source = project.path / "source"
    source.mkdir()
    pid_file = project.path / "pid"
    (source / "wait.sh").write_text(f'echo $$ > "{pid_file}.new"; mv "{pid_file}.new" "{pid_file}"; exec sleep 600\n')
    (source / "CMakeLists.txt").write_text(f'execute_process(COMMAND sh "{source}/wait.sh")\n')
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (
        ["init", "-q"],
        ["add", "."],
        ["commit", "-qm", "good"],
        ["commit", "--allow-empty", "-qm", "bad"],
    ):
        subprocess.run([*git, *arguments], check=True)
    bad, good = subprocess.check_output([*git, "rev-list", "HEAD"], text=True).split()
    fake_engine.install(project, "instant", engine="built")
    project.engine("built", git=source, commit=good)

    started = project.json("bisect", "fake", "--good", good, "--bad", bad, "--detach")
    assert wait_until(pid_file.exists, 60), Path(started["log"]).read_text()
    tool = identify(int(pid_file.read_text()))
    assert project.json("stop", "fake")["runs"] == [Path(started["run_dir"]).name]
    assert wait_until(lambda: not tool.alive, 10)
    assert project.processes() == []


def test_a_run_of_several_entries_is_ended_only_by_the_name_that_it_is_at_work_on(project):
    fake_engine.install(project)
    project.model("stuck", extends="fake", port=free_port(), env={"FAULT": "slow"})
    project.model("later", extends="fake", port=free_port())
    started = project.json("smoke", "fake", "stuck", "later", "--detach")
    assert wait_until(Path(started["run_dir"], "stuck/server.log").exists, 90)
    assert project.json("stop", "fake", "later")["runs"] == []
    assert psutil.pid_exists(started["pid"])
    assert project.json("stop", "stuck")["runs"] == [Path(started["run_dir"]).name]
    assert project.processes() == []
