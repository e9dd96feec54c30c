"""What docs/architecture.md says under "How to add". Each definition stands for the new file."""

import json
from pathlib import Path

import pytest
from msgspec import Struct

from orchestrator.app.run import steps
from orchestrator.app.run.steps import Step
from orchestrator.engines.llama_cpp.engine import LlamaCpp
from orchestrator.engines.target import KINDS
from orchestrator.measure.suites import SUITES
from orchestrator.measure.suites.suite import Case, Document, Suite
from orchestrator.reports.cards.material import Contribution, ResultRow
from tests.support import fake_engine
from tests.support.scripted import prompt_of, right_answer


class Greeting(Struct):
    characters: int


def greet(session):
    with session.client() as client:
        reply = client.chat("Hello", max_tokens=2)
    return Greeting(0 if Path("mute").exists() else len(reply.content))


GREET = Step(
    name="greet",
    result_type=Greeting,
    wanted=lambda plan: plan.gate,
    run=greet,
    describe=lambda result: Contribution(f"greeted in {result.characters} characters", ResultRow("greeting", "polite")),
    exit_code=lambda result: 0 if result.characters else 3,
)


@pytest.fixture
def greeting_step():
    steps.STEPS.append(GREET)
    yield
    steps.STEPS.remove(GREET)


def test_a_step_takes_one_file_and_one_line(project, greeting_step):
    fake_engine.install(project)
    assert project.json("smoke", "fake", "--dry-run")["steps"][5:8] == ["gate", "greet", "stop"]

    (project.path / "mute").touch()
    gated = project.json("gate", "fake", code=3)
    assert gated["greet"] == {"characters": 0}
    assert gated["passed"] is False
    run_dir = Path(project.json("smoke", "fake", code=3)["run_dir"])
    assert project.json("status")["runs"][0]["steps"] == {"fake": {"gate": True, "greet": False}}

    (project.path / "mute").unlink()
    resumed = project.run("smoke", "--resume")
    assert "gate passed" in resumed.stderr
    assert "fake: greeted in 8 characters" in resumed.stdout
    assert json.loads((run_dir / "fake/greet.json").read_text()) == {"format": 1, "characters": 8}
    assert project.json("smoke", "--resume")["models"][0]["greet"] == {"characters": 8}
    card = (project.path / "cards/fake.md").read_text()
    assert "| fake | greeting |" in card
    assert "greeted in 8 characters" in card.partition("## Changelog")[2]


CAPITALS = {"France": "Paris", "Peru": "Lima", "Norway": "Oslo", "Kenya": "Nairobi"}


class Word:
    schema = {"type": "string"}

    def read(self, reply):
        return reply.content.strip() or None

    def score(self, reply, expected):
        return "correct" if self.read(reply) == expected else "wrong"


class Capitals(Suite):
    name = "capitals"

    def documents(self, client, context, progress, *, for_gate):
        cases = [
            Case(id=land, label=land, question=f"Capital of {land}?", expected=city, scorer=Word())
            for land, city in CAPITALS.items()
        ]
        return [Document(name="atlas", text="A page of an atlas. " * 200, cases=cases[: 4 - for_gate], max_tokens=8)]


def geographer(body):
    answers = {"France": "Paris", "Peru": "Lima", "Norway": "Bergen", "Kenya": ""}
    return next(
        ({"content": city} for land, city in answers.items() if f"of {land}?" in prompt_of(body)), right_answer(body)
    )


def test_a_suite_takes_one_file_and_one_line(project, scripted, monkeypatch):
    flags = [*scripted(answer=geographer).flags, "--corpus", "atlas"]
    project.run("gate", *flags, code=2)
    monkeypatch.setitem(SUITES, "atlas", f"{__name__}:Capitals")

    gate = project.json("gate", *flags)
    assert [gate[key] for key in ("corpus", "items", "correct")] == ["atlas", 3, 2]
    assert gate["warm_cache_ratio"] > 0.9
    whole = project.json("eval", *flags)
    assert whole["suite"] == "capitals"
    assert [failure["id"] for failure in whole["failures"]] == ["Norway", "Kenya"]
    rows = [json.loads(line) for line in Path(whole["run_dir"], "scripted/eval-rows.jsonl").read_text().splitlines()]
    assert [row["score"] for row in rows] == ["correct", "correct", "wrong", "no_number"]
    project.model("m", file="m.gguf", gate={"corpus": "atlas"})
    assert project.entry("m").gate.corpus == "atlas"


class Spartan(LlamaCpp):
    title = "Spartan"
    keys = {"port": "--port", "ctx_size": "-c"}


def test_an_engine_takes_one_line_and_refuses_every_key_that_it_does_not_list(project, monkeypatch):
    fake_engine.install(project)
    project.engine("fake", kind="spartan", **project.tables["engines"]["fake"])
    assert project.error("list", code=2)["cause"] == "wrong_type"
    monkeypatch.setitem(KINDS, "spartan", Spartan)

    assert project.json("gate", "fake")["passed"]
    for assignment in ("mmap=false", "n_gpu_layers=0", "sampling.temp=0.6"):
        error = project.error("show", "fake", "--set", assignment, code=2)
        assert error["cause"] == "no_equivalent"
        assert f"Spartan has no {assignment.partition('=')[0]}" in error["message"]
