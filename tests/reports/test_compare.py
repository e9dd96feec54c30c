import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from orchestrator.measure.bench_rows import BenchRow
from orchestrator.measure.handover import GateSummary
from orchestrator.reports.comparison import Side, compare
from orchestrator.runs.records import encode, write_rows
from tests.support import fake_engine
from tests.support.gating import gate
from tests.support.scripted import prompt_of, when

GATE = GateSummary(passed=True, corpus="builtin", items=22, correct=21)
ROW = BenchRow(
    model_id="a",
    prompt_shape="1K-prose-x1-out256",
    ttft_ms=100,
    output_toks_per_s=50,
    prompt_tokens=1000,
    speculative="off",
    quality_parity="verified",
    gate=GATE,
    measurement="live",
    speed_provenance="provider-observed",
    configuration={"engine": "b1", "-ub": "-ub 512"},
)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"measurement": "dry-run-fixture"}, "not a live measurement"),
        ({"prompt_shape": "8K-prose-x1-out256"}, "prompt shape missing"),
        ({"speculative": ""}, "missing speculative label"),
        ({"speculative": "turbo"}, "missing speculative label"),
        ({"gate": None}, "quality parity not verified: no gate result"),
        ({"gate": replace(GATE, passed=False)}, "quality parity not verified: a gate failed"),
        ({"gate": replace(GATE, corpus="edgar")}, "quality parity not verified: the gates asked different"),
        ({"gate": replace(GATE, correct=15)}, "quality parity not verified: the gates got 21 and 15"),
        ({"quality_parity": "unverified"}, "quality parity not verified"),
        ({"ttft_ms": None}, "no request succeeded"),
    ],
)
def test_each_refusal(project, changes, reason):
    write_rows(project.path / "a.jsonl", [ROW])
    write_rows(project.path / "b.jsonl", [replace(ROW, output_toks_per_s=100, **changes)])
    shown = project.run("compare", "a.jsonl", "b.jsonl", code=1).stdout
    assert f"[NOT COMPARABLE: {reason}" in shown
    assert "2.00x" not in shown


def test_the_noise_band_widens_with_the_drift():
    def decode(**changes):
        return str(compare(Side.of_rows([ROW]), Side.of_rows([replace(ROW, **changes)])).pairs[0].decode)

    assert [decode(output_toks_per_s=speed) for speed in (53.5, 55, 40)] == ["level (1.07x)", "1.10x", "0.80x"]
    assert decode(output_toks_per_s=55, drift=-0.12) == "level (1.10x)"


def test_a_speculative_ratio_carries_its_mode_and_differences_are_listed(project):
    other = {"speculative": "mtp", "accepted_token_ratio": "0.850", "configuration": {"engine": "b2", "-ub": "-ub 64"}}
    (project.path / "a.jsonl").write_bytes(
        (encode(ROW).decode().replace(":1000,", ":1000.0,") + "\r\n\r\n").encode("utf-16")
    )
    write_rows(project.path / "b.jsonl", [replace(ROW, output_toks_per_s=75, prompt_tokens=1012, **other)])
    shown = project.run("compare", "a.jsonl", "b.jsonl").stdout
    assert "B mtp, acceptance 0.850" in next(line for line in shown.splitlines() if "1.50x" in line)
    assert all(text in shown for text in ("-ub 64", "2 things differ", "prompt token counts differ"))


def test_check_exits_1_on_a_loss_and_without_it_the_code_stays(project):
    write_rows(project.path / "a.jsonl", [ROW])
    write_rows(project.path / "b.jsonl", [replace(ROW, output_toks_per_s=32.5, configuration={"engine": "b2"})])
    shown = project.run("compare", "a.jsonl", "b.jsonl").stdout
    assert re.search(r"A: b1 +B: b2 .*\ndecode tok/s +50.0 +32.5 +0.65x", shown)
    assert project.json("compare", "a.jsonl", "b.jsonl", "--check", code=1)["regressions"] == [
        "1K-prose-x1-out256: decode at 0.65x"
    ]
    project.run("compare", "b.jsonl", "a.jsonl", "--check")
    write_rows(project.path / "c.jsonl", [replace(ROW, ttft_ms=115)])
    project.run("compare", "a.jsonl", "c.jsonl", "--check")


def test_gates_are_compared_by_their_ids_twin_by_twin(project):
    fake_engine.install(project, "instant")
    project.model("fake-nothink", extends="fake", reasoning="off")
    traits = {"--alias": {"times_every_reply": True}, "-c 4096": {"decode": [2]}, "-c 2048": {"forgets": True}}
    fake_engine.behave(project, traits)
    first, slow, broken = (
        Path(project.json(verb, "fake", "--set", f"ctx_size={size}", code=(0, 1))["run_dir"]).name
        for verb, size in (("smoke", 8192), ("smoke", 4096), ("gate", 2048))
    )
    found = project.json("compare", first, slow, "--check", code=1)
    assert [found["a"], *(other["a"] for other in found["others"])] == ["fake", "fake-nothink"]
    assert found["headings"] == ["A: -c 8192", "B: -c 4096"]
    assert "gate: decode at 0.40x" in found["regressions"]
    assert found["memory_mib"][0] > found["memory_mib"][1]
    project.run("compare", first, slow)
    assert re.search(r"recall +pass +fail", project.run("compare", first, broken, code=1).stdout)
    project.run("compare", broken, f"{first}/fake", "--check")


def changed_checks(a, b):
    comparison = compare(Side(name="a", gate=a), Side(name="b", gate=b))
    return [(check.name, check.a, check.b, check.is_regression) for check in comparison.turned]


@pytest.mark.parametrize("wording", [None, "not reached", "any other words"])
def test_the_wording_of_a_check_does_not_decide_whether_it_changed(scripted, wording):
    def reworded(result):
        return replace(result, checks=[replace(check, detail=wording or check.detail) for check in result.checks])

    sound = reworded(gate(scripted()))
    stopped = reworded(gate(scripted(answer=when(lambda body: "81 / 9" in prompt_of(body), content="81"))))
    assert stopped.stopped_early
    assert changed_checks(sound, stopped) == [("dividend_echo", "pass", "fail", True)]
    assert changed_checks(stopped, sound) == [("dividend_echo", "fail", "pass", False)]

    checks = [replace(check, status="skipped") if check.name == "multi_turn" else check for check in sound.checks]
    assert changed_checks(sound, replace(sound, checks=checks)) == [("multi_turn", "pass", "skipped", True)]
