"""`eval` of several entries, on the real engine with puppets that say different things."""

import json

import pytest

from tests.support.puppet import write_puppet

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
SUITE = ["--suite", "cases.jsonl"]


def add_puppet(project, name, known):
    """It meets the first `known` cases."""
    weights = write_puppet(project.path / f"{name}-F32.gguf", reply=["-".join(WORDS[:known])])
    project.model(name, extends="tiny-nothink", file=weights, primary=False)


@pytest.fixture
def rivals(puppet):
    cases = [{"id": word, "prompt": f"Say {word}.", "expect": {"contains": word}} for word in WORDS]
    (puppet.path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    for name, known in (("weak", 1), ("close", 6), ("strong", 8)):
        add_puppet(puppet, name, known)
    return puppet


def test_a_lead_within_chance_is_a_tie(rivals):
    found = rivals.json("eval", "weak", "close", "strong", "weak", *SUITE)
    scores = [(model["name"], model["correct"], model["items"]) for model in found["models"]]
    assert scores == [("weak", 1, 8), ("close", 6, 8), ("strong", 8, 8)]
    assert (found["best"], found["leader"]) == (None, "strong")
    assert [case["id"] for case in found["differences"]] == WORDS[1:]
    assert found["differences"][0]["met"] == {"weak": False, "close": True, "strong": True}
    assert found["models"][0]["memory_mib"] > 0

    shown = rivals.run("eval", "weak", "close", "strong", *SUITE, "--resume").stdout
    assert "close against strong: gained 0 and lost 2 of 8 cases, within chance (p = 0.5)" in shown
    assert "No entry beats every other beyond chance" in shown
    assert len(list(rivals.state.rglob("server.log"))) == 3


def test_a_failure_does_not_stop_the_rest_and_is_tried_again(rivals):
    (rivals.path / "weak-F32.gguf").rename(rivals.path / "aside")
    found = rivals.json("eval", "weak", "strong", *SUITE, code=(2, 3))
    assert [model["correct"] for model in found["models"]] == [None, 8]
    assert found["models"][0]["error"] == found["error"]
    assert found["best"] is None

    (rivals.path / "aside").rename(rivals.path / "weak-F32.gguf")
    assert rivals.json("eval", "weak", "strong", *SUITE, "--resume")["best"] == "strong"
    assert len(list(rivals.state.rglob("server.log"))) == 2


def test_all_takes_the_entries_that_generate_text(puppet):
    (puppet.path / "cases.jsonl").write_text('{"prompt": "81 / 9?", "expect": {"contains": "9"}}')
    del puppet.tables["models"]["tiny-nothink"]
    puppet.model("vectors", file=puppet.tables["models"]["tiny"]["file"], kind="embedding")
    assert [model["name"] for model in puppet.json("eval", "--all", *SUITE)["models"]] == ["tiny"]


def test_mistakes_are_refused_before_any_load(rivals):
    rivals.model("weak", gate={"suites": ["cases.jsonl"]})
    assert "weak would be scored on cases.jsonl" in rivals.error("eval", "weak", "strong", code=2)["message"]
    assert rivals.error("eval", "weak", "absent", *SUITE, code=2)["cause"] == "unknown_model"
    for arguments in (["--all", "weak"], ["weak", "strong", "--url", "http://127.0.0.1:1/v1"], []):
        assert rivals.error("eval", *arguments, code=2)["cause"] == "usage"
    assert not list(rivals.state.rglob("run.json"))
