"""`stopped_meanwhile` stops the servers in a target's way, and brings them back however its block ends."""

from contextlib import nullcontext

import psutil
import pytest

from orchestrator.app.project import Project as Opened
from orchestrator.causes import Cause
from orchestrator.errors import Failure
from orchestrator.progress import Progress
from orchestrator.serving.server import running_servers
from orchestrator.serving.start import StartOptions, stopped_meanwhile
from tests.support import fake_engine


class Warned(Progress):
    def __init__(self):
        self.warnings = []

    def warn(self, text):
        self.warnings.append(text)


@pytest.fixture
def old(project):
    """A server whose flags and environment are not its entry's."""
    fake_engine.install(project)
    project.env["FROM_ITS_SHELL"] = "kept"
    return project.json("serve", "fake", "--set", "ctx_size=4096")


def making_way(project, progress, *, replace=True):
    opened = Opened(project.registry_path)
    return stopped_meanwhile(opened.target("fake"), opened.state, StartOptions(replace=replace), progress)


def raise_if_any(error):
    if error:
        raise error


@pytest.mark.parametrize(
    "error",
    [None, Failure(Cause.ENGINE_DIED, "It died."), KeyboardInterrupt(), ValueError("a bug")],
    ids=["well", "failure", "ctrl-c", "bug"],
)
def test_a_server_comes_back_as_it_was(project, old, error):
    argv = psutil.Process(old["pid"]).cmdline()
    progress = Warned()
    with pytest.raises(type(error)) if error else nullcontext(), making_way(project, progress):
        assert running_servers() == []
        raise_if_any(error)
    (back,) = project.json("status", "--check")["servers"]
    assert back["pid"] != old["pid"]
    assert back["set"] == old["set"]
    assert psutil.Process(back["pid"]).cmdline() == argv
    assert psutil.Process(back["pid"]).environ()["FROM_ITS_SHELL"] == "kept"
    assert not [warning for warning in progress.warnings if "brought back" in warning]


def test_nothing_is_stopped_without_replace(project, old):
    with making_way(project, Warned(), replace=False):
        assert project.json("status")["servers"][0]["pid"] == old["pid"]
    assert project.json("status")["servers"][0]["pid"] == old["pid"]


def test_a_server_that_took_the_port_meanwhile_stays_and_the_block_still_ends_well(project, old):
    progress = Warned()
    with making_way(project, progress):
        newcomer = project.json("serve", "fake")
    (warning,) = progress.warnings
    assert warning.endswith(f"could not be brought back: fake has since been started on port {project.port}.")
    assert [server["pid"] for server in project.json("status")["servers"]] == [newcomer["pid"]]


def test_the_blocks_error_says_that_a_server_stays_down(project, old):
    def fail_after_a_rebuild():
        fake_engine.write_server(project.path / "fake-bin/llama-server", build="other")
        raise Failure(Cause.ENGINE_DIED, "It died.")

    with pytest.raises(Failure) as raised, making_way(project, Warned()):
        fail_after_a_rebuild()
    assert raised.value.cause == "engine_died"
    assert raised.value.message.endswith("could not be brought back: llama-server has changed since it was loaded.")
    assert project.processes() == []
