"""An entry whose `needs` are not met is refused before anything is fetched, and is taken once they are."""

import pytest

from orchestrator.registry.schema import entry_fingerprint, portable_fingerprint

STEP = "Patch the engine"


@pytest.fixture
def waiting(project, hub):
    project.engine("cpu", conda="llama.cpp ==9222 cpu*")
    project.model("m", engine="cpu", repo="o/m", quant="Q4_K_M", port=project.port, needs={"steps": [STEP]})
    return project


def steps(project):
    return project.json("list")["models"][0]["needs"]


@pytest.mark.parametrize(
    "command",
    ["fit m", "pull m", "pull m --engine-only", "serve m --force", "smoke m", "unit m", "export --to llama-swap m"],
)
def test_a_verb_refuses_with_the_step_and_fetches_nothing(waiting, hub, command):
    done = waiting.call(*command.split())
    assert done.returncode != 0
    assert STEP in " ".join((done.stdout + done.stderr).split())
    assert not hub.requests
    assert waiting.target("m").installation is None
    assert waiting.json("list")["models"][0]["last_gate"] is None


def test_doctor_show_and_list_say_it(waiting):
    assert STEP in waiting.run("doctor", code=1).stdout
    assert STEP in waiting.run("show", "m").stderr
    assert "not ready" in waiting.run("list").stdout


def test_set_puts_the_needs_aside_for_one_command(waiting):
    assert STEP not in waiting.run("show", "m", "--set", "needs=").stderr


def test_a_file_is_seen_to_arrive(waiting):
    waiting.model("m", needs={"files": {"a.jinja": "from its author"}})
    assert steps(waiting) == [f"Provide {waiting.path / 'a.jinja'} (from its author)."]
    (waiting.path / "a.jinja").touch()
    assert steps(waiting) == []


@pytest.mark.parametrize(("kind", "key", "enough"), [("vllm", "nodes", 3), ("llama.cpp", "rpc", 2)])
def test_boxes_are_seen_to_be_named(project, kind, key, enough):
    boxes = [f"127.0.0.{number}" for number in range(1, enough + 1)]
    project.engine("e", kind=kind)
    project.model("m", engine="e", repo="o/m", needs={"nodes": 3}, **{key: boxes[:-1]})
    (step,) = steps(project)
    assert "3 boxes" in step
    assert key in step
    project.model("m", **{key: boxes})
    assert steps(project) == []


@pytest.mark.containers
def test_an_image_is_seen_to_be_built(project, podman):
    project.engine("e", kind="vllm", image="built-here", runtime="podman")
    project.model("m", engine="e", repo="o/m", needs={"image": "built-here", "build": "make"})
    assert steps(project) == ["Build the image built-here with make, or set image to one that is published."]
    podman.image("built-here")
    assert steps(project) == []


def test_another_image_needs_no_build(project):
    project.engine("e", kind="vllm", image="built-here")
    project.model("m", engine="e", repo="o/m", image="example.invalid/vllm:1", needs={"image": "built-here"})
    assert steps(project) == []


def test_deleting_a_step_outdates_no_verdict(waiting):
    before = waiting.entry("m")
    waiting.model("m", needs=None)
    assert entry_fingerprint(before) == entry_fingerprint(waiting.entry("m"))
    assert portable_fingerprint(before) == portable_fingerprint(waiting.entry("m"))
