"""A card says no more than was seen, and says what it was seen on."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from orchestrator.app.run import steps
from orchestrator.host.processes import wait_until
from orchestrator.measure.probe import ProbeResult, measured
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions, tables
from orchestrator.reports.cards.material import CardEntry, History
from tests.support import fake_engine
from tests.support.models import filled

SMALL_GRID = ("--lengths", "256", "--streams", "1", "--repeats", "1", "--output-tokens", "4")
OUTDATED = "not gated since"


@pytest.fixture
def passed(project):
    fake_engine.install(project, sampling={"temp": 0.6})
    project.run("smoke", "fake")
    return project


def text_of(project, name="fake"):
    return (project.path / f"cards/{name}.md").read_text()


def region(project, name):
    return regions.bodies(text_of(project))[name]


def verdicts(project):
    """On the card, in the index and in `list`."""
    project.run("card")
    (row,) = (line for line in text_of(project, "README").splitlines() if line.startswith("| [fake]"))
    status = next(line for line in region(project, "status").splitlines() if line.startswith("- fake:"))
    return status, row, project.json("list")["models"][0]["last_gate"]


def newest_entry(project):
    return text_of(project).partition("## Changelog\n\n")[2].partition("\n")[0]


def test_a_pass_names_its_waiver_and_what_it_rests_on(passed):
    status, row, listed = verdicts(passed)
    assert all("passed with chat_template waived" in text for text in (row, listed["verdict"]))
    assert "gate passed" in status
    assert "Checks waived: chat_template (the server does not show its template)." in region(passed, "status")
    assert text_of(passed).count("chat_template") == text_of(passed).count("waived") == 1
    assert "Reasoning separation: thinking is declared auto; 0 of 22" in region(passed, "results")
    assert "| Licence | unknown |" in region(passed, "identity")
    assert "| Sampling | --temp 0.6 |" in region(passed, "serving")
    shown = passed.run("bench", "fake", *SMALL_GRID).stdout
    assert "Quality parity: verified (22/22 right, with chat_template waived)" in shown


def require_thinking_switch(project):
    """Which the scripted engine fails."""
    gate = project.tables["models"]["fake"]["gate"]
    project.model("fake", gate=gate | {"require": ["thinking_switch"], "keep_going": True})


def test_a_failure_stands_when_its_run_is_deleted(passed):
    require_thinking_switch(passed)
    failed = passed.json("smoke", "fake", code=1)["run_dir"]
    shutil.rmtree(failed)
    status, row, listed = verdicts(passed)
    assert not listed["passed"]
    assert "gate FAILED (thinking_switch)" in status
    assert "FAILED (thinking_switch)" in row
    assert Path(failed).name in region(passed, "results")


@pytest.mark.parametrize("record", ["run.json", "fake/gate.json", "fake/outcome.json"])
def test_a_damaged_run_lets_no_older_pass_stand_and_blocks_nothing(passed, record):
    require_thinking_switch(passed)
    failed = Path(passed.json("gate", "fake", code=1)["run_dir"])
    (failed / record).write_text("{")
    status, row, listed = verdicts(passed)
    assert all("FAILED (thinking_switch)" in text for text in (status, row, listed["verdict"]))

    shutil.rmtree(passed.path / "cards")
    (failed / "fake/verdict.json").write_text("{")
    passed.run("card", "fake")
    status, row, listed = verdicts(passed)
    assert all("records are damaged" in text for text in (status, row, listed["verdict"]))
    assert passed.json("status")["damaged"] == [str(failed)]
    assert [run["state"] for run in passed.json("runs")["runs"]] == ["damaged", "finished"]


def test_a_crashed_launch_is_the_newest_verdict(passed):
    passed.model("fake", env=None)
    passed.env["FAULT"] = "crash"
    passed.run("smoke", "fake", code=3)
    status, row, listed = verdicts(passed)
    assert all("FAILED (out_of_memory)" in text for text in (status, row, listed["verdict"]))
    assert "passed" not in row
    assert not listed["passed"]


def test_a_changed_entry_is_not_gated_since_and_the_next_run_says_what_changed(passed):
    passed.model("fake", port=passed.port + 1, health_timeout_s=5)
    passed.run("card", "--check")
    passed.model("fake", port=passed.port, health_timeout_s=None, cache_type_k="q8_0")
    passed.run("card", "--check", code=1)
    status, row, listed = verdicts(passed)
    assert OUTDATED in status
    assert OUTDATED in row
    assert listed["outdated"]

    shutil.rmtree(passed.state)
    server = passed.path / "fake-bin/llama-server"
    server.write_text(server.read_text().replace("abc1234", "def5678"))
    passed.engine("fake", bin_dir=server.parent, commit="def5678")
    passed.run("bench", "fake", *SMALL_GRID)
    assert OUTDATED not in verdicts(passed)[0]
    assert "— engine now llama.cpp 7 (def5678), now -ctk q8_0; gate passed" in newest_entry(passed)
    table = "| Entry |" + region(passed, "results").partition("| Entry |")[2]
    setups = [row["Set-up"] for row in markdown.rows_of(table)]
    assert setups == ["llama.cpp 7 (abc1234)", "llama.cpp 7 (def5678), -ctk q8_0"]


def test_other_weights_under_the_same_entry_are_not_gated_since(passed):
    filled(Path(passed.tables["models"]["fake"]["file"]), seed=1)
    assert OUTDATED in verdicts(passed)[0]
    shutil.rmtree(passed.state)
    passed.run("card", "--check")


def test_a_clone_agrees_with_the_card(passed, elsewhere):
    passed.model("fake", file="dense-Q8_0.gguf")
    passed.engine("fake", bin_dir="fake-bin", commit="abc1234")
    passed.run("smoke", "fake")
    shutil.copytree(passed.path / "cards", elsewhere.path / "cards")
    shutil.copy(passed.registry_path, elsewhere.path)
    elsewhere.run("card", "--check")


def test_a_mistake_or_a_stop_is_no_verdict(passed, scripted):
    before = text_of(passed)
    with fake_engine.hold(passed, "fake", after_items=5):
        stopped = passed.start("smoke", "fake")
        assert wait_until(lambda: len(list(passed.state.glob("runs/*/fake/gate-rows.jsonl"))) == 2, 60)
        passed.run("stop")
        assert stopped.wait(60) == 3
    scripted(port=passed.port)
    assert passed.error("smoke", "fake", code=3)["cause"] == "port_taken"
    assert text_of(passed) == before
    words = [run["models"][0]["verdict"] for run in passed.json("runs", "fake", "-n", "2")["runs"]]
    assert words == ["not completed (port_taken)", "stopped before its end"]


def test_a_resume_that_cannot_start_does_not_undo_a_crash(passed, scripted):
    with fake_engine.hold(passed, "fake", after_items=30):  # part-way through its eval
        crashing = passed.start("smoke", "fake", "--full")
        assert wait_until(lambda: list(passed.state.glob("runs/*/fake/eval-rows.jsonl")), 90)
        next(process for process in passed.processes() if process.has("--alias")).send(signal.SIGKILL)
        assert crashing.wait(60) == 3
    scripted(port=passed.port)
    assert passed.error("smoke", "--resume", code=3)["cause"] == "port_taken"
    assert "then FAILED (engine_died)" in verdicts(passed)[0]


def test_a_twin_that_failed_before_its_run_was_interrupted_counts(passed):
    passed.model("fake-nothink", extends="fake", reasoning="off")
    passed.model("fake", primary=True)
    require_thinking_switch(passed)
    with fake_engine.hold(passed, "fake-nothink", after_items=1):
        killed = passed.start("smoke", "fake")
        assert wait_until(lambda: list(passed.state.glob("runs/*/fake-nothink/gate-rows.jsonl")), 60)
        os.kill(killed.pid, signal.SIGKILL)
        killed.wait()
    assert "gate FAILED (thinking_switch)" in verdicts(passed)[0]


def test_a_gate_that_stopped_early_says_so(passed):
    passed.model(
        "fake", env={"FAULT": "no_cache"}, gate={"prompt_tokens": 900, "advisory": ["chat_template", "multi_turn"]}
    )
    gate = passed.json("gate", "fake", code=1)
    passed.run("card")
    assert 0 < gate["items"] < 22
    assert f"{gate['items']}/{gate['items']} right, stopped after {gate['items']} of 22" in region(passed, "results")


def test_a_probes_problem_is_called_one():
    found = steps.PROBE.describe(ProbeResult("m", [measured("tool_calls", "0 of 12 parsed", 12, problem=True)]))
    entry = CardEntry(name="m", run="20261201T000000Z-probe", contributions=[found])
    assert "PROBLEM in tool_calls" in found.summary
    assert "| tool_calls | PROBLEM |" in tables.decoding(History([entry], []), "")
