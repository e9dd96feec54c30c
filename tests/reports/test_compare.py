import pytest
from msgspec.structs import replace

from orchestrator.measure.bench.rows import BenchRow
from orchestrator.measure.handover import GateSummary
from orchestrator.reports.comparison import compare
from orchestrator.runs.records import encode, write_rows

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
        return str(compare([ROW], [replace(ROW, **changes)]).pairs[0].decode)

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
