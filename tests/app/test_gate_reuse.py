"""A passed gate stands for its own process, weights and settings, and for nothing else."""

import sys

import pytest

from tests.support import fake_engine


@pytest.fixture
def gated(project):
    fake_engine.install(project)
    project.run("serve", "fake")
    project.run("gate", "fake")
    return project


def gates_again(project, *flags, code=0):
    before = len(list(project.state.rglob("gate-rows.jsonl")))
    project.run("run", "fake", *flags, "--", sys.executable, "-c", "pass", code=code)
    return len(list(project.state.rglob("gate-rows.jsonl"))) > before


def test_bench_run_and_probe_take_it_and_the_card_counts_it_once(gated):
    assert not gates_again(gated)
    bench = gated.json("bench", "fake", "--lengths", "256", "--streams", "1", "--repeats", "1", "--output-tokens", "4")
    assert bench["rows"][0]["quality_parity"] == "verified"
    assert "passed its gate in" in gated.run("probe", "fake", "--only", "tools").stderr
    assert len(list(gated.state.rglob("gate-rows.jsonl"))) == 1
    assert len(list(gated.state.rglob("probe-replies.jsonl"))) == 1
    gated.run("card", "fake")
    assert (gated.path / "cards/fake.md").read_text().count("| gate (builtin) |") == 1
    assert gates_again(gated, "--regate")


def test_other_settings_or_another_process_are_gated_again(gated):
    assert gates_again(gated, "--set", "gate.min_accuracy=0.9")
    assert gates_again(gated)
    assert not gates_again(gated)
    gated.run("serve", "fake", "--replace")
    assert gates_again(gated)


def test_a_later_failure_takes_it_back(gated):
    gated.run("gate", "fake", "--require", "thinking_switch", code=1)
    assert gates_again(gated)


def test_require_adds_to_the_entrys_and_advisory_overrules_it(project):
    fake_engine.install(project, n_parallel=2, gate={"prompt_tokens": 900, "require": ["recall", "chat_template"]})
    found = project.json(
        "gate", "fake", "--require", "tool_calls", "--require", "isolation", "--advisory", "chat_template"
    )
    assert found["settings"]["require"] == ["recall", "tool_calls", "isolation"]
    assert "recall?" in project.error("gate", "fake", "--require", "recal", code=2)["hint"]
