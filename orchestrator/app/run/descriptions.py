"""Put each step's result, and each verdict, into the words of a card."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.measure.bench import BenchResult
from orchestrator.measure.bench_rows import LIVE
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.probe import ProbeResult
from orchestrator.measure.suites.own_cases import OwnCases
from orchestrator.measure.suites.suite import EvalResult
from orchestrator.measure.tuning import BisectResult, TrialResult
from orchestrator.reports import experiment_report
from orchestrator.reports.cards import regions, tables
from orchestrator.reports.cards.material import NOTHING, Contribution, ResultRow
from orchestrator.reports.cards.verdict_log import GateVerdict, Verdict
from orchestrator.reports.document import publishable
from orchestrator.runs.folders import now
from orchestrator.serving.launch import Launch
from orchestrator.units import format_figure, format_seconds

if TYPE_CHECKING:
    from orchestrator.app.run.steps import BaselineResult


def gate_verdict_of(gate: GateResult) -> GateVerdict:
    return GateVerdict(gate.passed, gate.blockers, gate.waived)


def verdict_on(name: str, run: str, launch: Launch | None, gate: GateResult | None, failure: Cause | None) -> Verdict:
    """Return the verdict that a gate, a server's failure, or the one after the other, gives an entry now."""
    findings = {}
    if launch:
        findings["Box and pin"] = f"{launch.box.name}, {tables.pin_of(launch)}"
    if gate:
        findings |= _findings_of(gate)
    return Verdict(
        entry=name,
        run=run,
        time=now(),
        gate=gate_verdict_of(gate) if gate else None,
        failure=failure,
        findings={label: regions.card_text_without_secrets(text) for label, text in findings.items() if text},
    )


def _findings_of(gate: GateResult) -> dict[str, str]:
    """Return what a gate's verdict rests on, by label."""
    statuses = {check.name: check.status for check in gate.checks}
    details = {check.name: check.detail.partition("\n")[0] for check in gate.checks}

    def with_details(names: list[str]) -> str:
        return "; ".join(f"{name} ({details[name]})" for name in names)

    def finding_of(name: str) -> str:
        if statuses.get(name, "pass") == "pass":
            return details.get(name, "")
        return f"{details[name]} ({statuses[name]})"

    findings = {
        "Proven": ", ".join(gate.proven),
        "Failed": with_details(gate.blockers),
        "Waived": with_details(gate.waived),
        "Not tested": ", ".join(gate.untested),
        "Fidelity": finding_of("fidelity") if gate.fidelity else "",
        "Served template": finding_of("chat_template"),
        "Reasoning separation": finding_of("reasoning"),
        "Leaked tags": finding_of("think_tags"),
    }
    if gate.warm_cache_ratio is not None:
        findings["Prompt cache"] = (
            f"a later question on the same document reused {gate.warm_cache_ratio:.0%} of its prompt (the warm cache "
            f"ratio); with the first readings counted it is {format_figure(gate.overall_cache_ratio, '.1%')}"
        )
    return findings


def describe_gate(gate: GateResult) -> Contribution:
    if gate.reused_from:
        return Contribution(f"behind the gate of run {gate.reused_from}")
    result = f"{gate_verdict_of(gate).in_words}, {_score_of(gate)}"
    summary = f"gate {result} on {gate.corpus}"
    if gate.warm_cache_ratio is not None:
        summary += f", warm cache ratio {gate.warm_cache_ratio:.2f}"
    if gate.fidelity:
        summary += f", KL {gate.fidelity.mean_kl:.4f} from the baseline {gate.fidelity.baseline}"
    return Contribution(summary, ResultRow.of_speeds(f"gate ({gate.corpus})", result, gate, gate.wall_s))


def _score_of(gate: GateResult) -> str:
    if not gate.items:
        return "no item asked"
    score = f"{gate.correct}/{gate.items} right"
    if gate.items < gate.expected_items:
        score += f", stopped after {gate.items} of {gate.expected_items}"
    return score


def describe_eval(result: EvalResult) -> Contribution:
    score = f"{result.correct}/{result.items}"
    if result.errors:
        score += f", {result.errors} errors"
    task = f"{result.suite} ({result.corpus})"
    row = ResultRow.of_speeds(task, f"{result.accuracy:.1%} ({score})", result, result.wall_s)
    by_mode = f"{result.full_correct}/{result.full} full, {result.section_correct}/{result.section} section"
    row = replace(
        row,
        interval="{:.2f}–{:.2f}".format(*result.interval) if result.interval else NOTHING,
        full_and_section=NOTHING if result.suite == OwnCases.name else by_mode,
        truncated=str(result.truncated),
    )
    return Contribution(f"{result.suite} {score} on {result.corpus} in {format_seconds(result.wall_s)}", row)


def describe_bench(bench: BenchResult) -> Contribution:
    """Describe one cell of the grid: the shortest prompt at the fewest streams."""
    measured = [row for row in bench.rows if row.measurement == LIVE and row.ttft_ms]
    if not measured:
        return Contribution()
    cell = min(measured, key=lambda row: (row.streams, row.length))
    result = f"parity {cell.parity}"
    if cell.speculative != "off":
        result += f", {cell.speculative} (acceptance {cell.accepted_token_ratio})"
    if cell.errors:
        result += f", {cell.errors} errors"
    row = ResultRow(
        f"bench {cell.prompt_shape}",
        result,
        decode_tps=format_figure(cell.output_toks_per_s),
        cold_prefill_tps=format_figure(cell.prefill_toks_per_s, ",.0f"),
        first_token_ms=format_figure(cell.ttft_ms, ",.0f"),
    )
    return Contribution(f"{row.decode_tps} tokens/s at {cell.prompt_shape}", row)


def describe_baseline(result: "BaselineResult") -> Contribution:
    return Contribution(f"baseline recorded to a depth of {result.deepest:,}, with a floor of {result.floor:.4f}")


def describe_probe(probe: ProbeResult) -> Contribution:
    measured = [dimension for dimension in probe.dimensions if dimension.status == "measured"]
    summary = f"{len(measured)} decoding dimensions measured"
    if problems := [dimension.name for dimension in probe.selected if dimension.problem]:
        summary += f", with a PROBLEM in {', '.join(problems)}"
    return Contribution(summary, dimensions=probe.selected)


def describe_trial(trial: TrialResult) -> Contribution:
    best = trial.best
    if not trial.applied or best is None:
        return Contribution(experiment_report.trial_headline(trial).rstrip("."))
    evidence = "; ".join([experiment_report.variant_evidence(trial, best), *best.warnings])
    return Contribution(f"{publishable(best.label)} applied after a trial found it {best.verdict} ({evidence})")


def describe_bisect(result: BisectResult) -> Contribution:
    return Contribution(experiment_report.bisect_headline(result).rstrip("."))
