"""Trials with a suite, on a scripted engine: only it can be both faster and wrong on the cases that a test chooses."""

import json
import re
from pathlib import Path

import pytest

from tests.support import fake_engine
from tests.support.scripted import true_figures

pytestmark = pytest.mark.usefixtures("short_fidelity")

TRIAL = ["trial", "fake", "--lengths", "256", "--output-tokens", "8", "--repeats", "2", "--goal", "decode"]
SUITE = ["--suite", "cases.jsonl"]


def write_cases(project, *, fragile, hard):
    """A server that miscounts loses the fragile cases, and no server meets the hard ones."""
    question = next(iter(true_figures()))
    cases = [{"id": f"f{n}", "prompt": question, "expect": {"not_contains": "17"}} for n in range(fragile)]
    cases += [{"id": f"h{n}", "prompt": "Hello", "expect": {"contains": "never said"}} for n in range(hard)]
    (project.path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))


@pytest.fixture
def fake(project):
    fake_engine.install(project, "instant")
    fake_engine.behave(project, {"-ub 64": {"decode": [20], "miscounts": True}, "-ub 128": {"decode": [9]}})
    return project


def test_a_faster_variant_that_scores_worse_is_neither_best_nor_applied(fake):
    write_cases(fake, fragile=6, hard=4)
    found = fake.json(*TRIAL, *SUITE, "--vary", "ubatch_size=64,128", "--apply")
    worse, better = found["variants"]
    assert found["control"]["score"] == {"correct": 6, "items": 10}
    assert "--set gate.min_suite_score=0.6" in found["notes"][0]
    assert (worse["verdict"], worse["loads"], worse["score"]["correct"]) == ("worse", 1, 0)
    assert worse["reason"].startswith("it lost 6 cases (f0, ")
    assert worse["score_difference"]["judgement"] == "worse"
    assert found["best"] == better
    assert fake.entry("fake").ubatch_size == 128
    report = Path(found["report"]).with_suffix(".md").read_text()
    assert "| 0/10 | 0 | 6 | worse beyond chance (p = 0.031) |" in report


def test_cases_that_are_lost_within_chance_are_named_though_the_check_is_advisory(fake):
    write_cases(fake, fragile=2, hard=1)
    shown = fake.run(*TRIAL, *SUITE, "--vary", "ubatch_size=64", "--set", "gate.advisory=suite,chat_template").stdout
    assert re.search(r"ubatch_size=64 +0/3 +0 +2 +within chance", shown)
    assert "ubatch_size=64: it lost 2 cases (f0, f1), which is within chance" in shown
    assert "ubatch_size=64 is better" in shown
    assert "min_suite_score" not in shown


def test_a_floor_that_the_control_reaches_holds_the_variants(fake):
    write_cases(fake, fragile=2, hard=1)
    found = fake.json(*TRIAL, *SUITE, "--vary", "ubatch_size=64", "--set", "gate.min_suite_score=0.66", code=1)
    (variant,) = found["variants"]
    assert (variant["verdict"], variant["score_difference"]["lost"]) == ("broken", ["f0", "f1"])


def test_the_entrys_own_suite_keeps_its_floor_in_the_full_gate(fake):
    write_cases(fake, fragile=2, hard=1)
    fake.model("fake", gate=fake.tables["models"]["fake"]["gate"] | {"suites": ["cases.jsonl"]})
    found = fake.json(*TRIAL, "--vary", "ubatch_size=128", "--apply", code=1)
    assert "keeps that floor; `--set gate.min_suite_score=0.66` lowers it" in found["notes"][0]
    assert fake.entry("fake").ubatch_size is None


def test_auto_does_not_build_on_a_value_that_scores_worse(fake):
    write_cases(fake, fragile=6, hard=1)
    fake_engine.behave(fake, {"q8_0": {"decode": [20], "miscounts": True}})
    found = fake.json(*TRIAL, *SUITE, "--auto", "--budget", "5", code=(0, 1))
    first, second = found["variants"]
    assert (first["verdict"], first["contrast"]["gain"]) == ("worse", 4)
    assert not set(first["set"]) & set(second["set"])
    assert found["best"] is None


def test_a_bisection_names_the_floor_that_its_good_end_would_reach(fake):
    write_cases(fake, fragile=2, hard=3)
    fake_engine.write_server(fake.path / "next-bin/llama-server")
    fake.engine("next", bin_dir=fake.path / "next-bin", commit="abc1234")
    error = fake.error("bisect", "fake", "--good", "fake", "--bad", "next", "--among", "fake,next", *SUITE, code=1)
    assert "--set gate.min_suite_score=0.4" in error["hint"]
