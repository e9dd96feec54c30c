"""`compare` of two scores. The server is scripted, so that each run meets as many cases as the test says."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from orchestrator.measure.gate.result import GateResult
from orchestrator.runs.records import read_record, write_record
from tests.support.scripted import prompt_of, right_answer


def write_cases(project, **changed):
    cases = {f"c{number}": {"prompt": f"Case {number}", "expect": {"contains": "yes"}} for number in range(10)}
    lines = [json.dumps({"id": case_id, **case, **changed.get(case_id, {})}) for case_id, case in cases.items()]
    (project.path / "cases.jsonl").write_text("\n".join(lines))


@pytest.fixture
def scored(project, scripted):
    """Return a function that runs a verb on a server that meets its first cases, and returns the run's folder."""
    write_cases(project)

    def run(verb, met, *flags, failing=()):
        def answer(body):
            _, is_a_case, number = prompt_of(body).partition("Case ")
            if not is_a_case:
                return right_answer(body)
            if int(number) in failing:
                return {"content": "", "fault": 400}
            return {"content": "yes" if int(number) < met else "no"}

        arguments = [*scripted(answer=answer).flags, "--suite", "cases.jsonl", "--prompt-tokens", 900, *flags]
        return project.json(verb, *arguments, code=(0, 1, 3))["run_dir"]

    return run


@pytest.mark.parametrize(
    "command",
    [["eval"], ["gate"], ["gate", "--advisory", "suite"], ["gate", "--set", "gate.min_suite_score=0.1"]],
    ids=" ".join,
)
def test_the_exit_code_follows_the_paired_difference(project, scored, command):
    verb, *flags = command
    eight, four, one = (scored(verb, met, *flags) for met in (8, 4, 1))
    assert "from 4/10 to 4/10: no change on 10 cases" in project.run("compare", four, four, "--check").stdout
    shown = project.run("compare", eight, four).stdout
    assert "from 8/10 to 4/10: lost 4 cases (c4, c5, c6, c7), which is within chance" in shown
    assert "NOT COMPARABLE" not in shown
    found = project.json("compare", eight, one, code=1)
    assert found["scores"][0]["difference"]["judgement"] == "worse"
    assert "the score is worse beyond chance (p = 0.016)" in found["regressions"][0]
    assert "better beyond chance" in project.run("compare", one, eight).stdout


@pytest.mark.parametrize("verb", ["eval", "gate"])
def test_failed_requests_are_not_lost_cases(project, scored, verb):
    sound, failing = scored(verb, 9), scored(verb, 9, failing=range(1, 8))
    found = project.json("compare", sound, failing, "--check", code=1)
    assert found["scores"][0]["difference"]["lost"] == []
    assert any("7 more failed requests" in regression for regression in found["regressions"])
    assert any("left out 7 cases whose request failed" in warning for warning in found["warnings"])


def test_an_edited_case_is_not_paired(project, scored):
    first_eval, first_gate = scored("eval", 8), scored("gate", 8)
    write_cases(project, c0={"expect": {"contains": "never"}}, c1={"prompt": "Case 99"})
    found = project.json("compare", first_eval, scored("eval", 8))
    assert (found["scores"][0]["difference"]["cases"], found["scores"][0]["difference"]["lost"]) == (8, [])
    assert "eval: left out 2 cases that the sides do not share" in found["warnings"]
    assert project.json("compare", first_gate, scored("gate", 8), code=1)["scores"][0]["difference"]["cases"] == 0


def test_evals_with_no_case_in_common_are_not_comparable(project, scored):
    assert not project.json("compare", scored("eval", 8), scored("eval", 8, failing=range(10)), code=1)["comparable"]


def test_cases_that_a_dead_server_was_never_asked_are_not_lost(project, scored):
    whole, cut_short = scored("gate", 9), scored("gate", 1)
    path = Path(cut_short, "scripted/gate.json")
    write_record(path, replace(read_record(path, GateResult), suite_failures=[]))  # as when it dies after one case
    found = project.json("compare", whole, cut_short, code=1)
    assert found["scores"][0]["difference"]["lost"] == []
    assert not found["comparable"]
