"""Put each step's result, and each verdict, into the words of a card."""

import re
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.app.card_serving import engine_of, machine_of
from orchestrator.causes import Cause
from orchestrator.measure.bench import BenchResult
from orchestrator.measure.bench_rows import LIVE, BenchRow
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.probe import ProbeResult
from orchestrator.measure.statistics import median
from orchestrator.measure.suites.own_cases import OwnCases
from orchestrator.measure.suites.suite import EvalResult, Row, Speeds
from orchestrator.measure.tuning import BisectResult, TrialResult
from orchestrator.reports import experiment_report
from orchestrator.reports.cards import regions, status
from orchestrator.reports.cards.material import NOTHING, Contribution, Depth, ResultRow, Speed
from orchestrator.reports.cards.verdict_log import GateVerdict, Verdict
from orchestrator.reports.document import publishable
from orchestrator.runs.folders import now
from orchestrator.serving.launch import Launch
from orchestrator.units import counted, format_figure, format_seconds

if TYPE_CHECKING:
    from orchestrator.app.run.steps import BaselineResult

# How careful each measure of speed is. The benchmark's answers are long and of one length, and a gate's are few.
_GATE_RANK = 1
_EVAL_RANK = 2
_BENCH_RANK = 3
_DISTINCT_LENGTH = 0.9  # a prompt must be shorter than this share of the next to get a row of its own
_WRONG_IN = {"scale_error": " (right digits, wrong scale)", "no_number": " (no answer)"}


def gate_verdict_of(gate: GateResult) -> GateVerdict:
    return GateVerdict(gate.passed, gate.blockers, gate.waived)


def verdict_on(name: str, run: str, launch: Launch | None, gate: GateResult | None, failure: Cause | None) -> Verdict:
    """Return the verdict that a gate, a server's failure, or the one after the other, gives an entry now."""
    findings = {}
    if launch:
        findings[status.PLACE] = f"{machine_of(launch)}, {engine_of(launch)}"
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
        if name in gate.waived + gate.blockers:  # which are said once, with their details
            return ""
        if statuses.get(name, "pass") == "pass":
            return details.get(name, "")
        return f"{details[name]} ({statuses[name]})"

    findings = {
        "Proven": ", ".join(gate.proven),
        "Failed": with_details(gate.blockers),
        status.WAIVED: with_details(gate.waived),
        "Not tested": ", ".join(gate.untested),
        "Fidelity": finding_of("fidelity") if gate.fidelity else "",
        "Served template": finding_of("chat_template"),
        "Reasoning separation": finding_of("reasoning"),
        "Leaked tags": finding_of("think_tags"),
    }
    if gate.warm_cache_ratio is not None:
        findings["Prompt cache"] = f"a later question on a document reused {gate.warm_cache_ratio:.0%} of its prompt"
    return findings


def describe_gate(gate: GateResult) -> Contribution:
    if gate.reused_from:
        return Contribution(f"behind the gate of run {gate.reused_from}")
    verdict = gate_verdict_of(gate)
    summary = f"gate {verdict.in_words}, {_score_of(gate)} on {gate.corpus}"
    if gate.warm_cache_ratio is not None:
        summary += f", warm cache ratio {gate.warm_cache_ratio:.2f}"
    if gate.fidelity:
        summary += f", KL {gate.fidelity.mean_kl:.4f} from the baseline {gate.fidelity.baseline}"

    outcome = replace(verdict, waived=[]).in_words  # a card says its waivers once
    row = ResultRow(
        f"gate ({gate.corpus})",
        f"{outcome}, {_score_of(gate)}",
        cold_prefill=_tps(gate.cold_prefill_tps, ",.0f"),
        wall_clock=format_seconds(gate.wall_s),
        correct=gate.correct,
        misses=[miss.id for miss in gate.suite_failures],
    )
    event = f"gate {outcome}"
    if not gate.passed:
        return Contribution(summary, row, f"gate FAILED ({', '.join(gate.causes)})", gate=verdict)
    speed = _speed_of(gate, "gate", f"the median over the gate's {gate.items} short answers", _GATE_RANK)
    return Contribution(summary, row, event, [_score_of(gate)], speed, verdict)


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
    notes = []
    if result.suite != OwnCases.name and result.section:
        whole = f"{result.full_correct}/{result.full} were right on whole documents"
        notes.append(f"{whole}, and {result.section_correct}/{result.section} on sections of those that did not fit.")
    figures = [score]
    if result.decode_tps:
        figures.append(_tps(result.decode_tps))
    figures.append(format_seconds(result.wall_s))
    if result.overall_cache_ratio is not None:
        figures.append(f"cache reuse {result.overall_cache_ratio:.0%}")
        notes.append(f"The prompt cache supplied {result.overall_cache_ratio:.1%} of all prompt tokens.")

    row = ResultRow(
        f"{result.suite} ({result.corpus})",
        f"{result.accuracy:.1%} ({score})",
        interval="{:.0%}–{:.0%}".format(*result.interval) if result.interval else NOTHING,
        truncated=str(result.truncated),
        decode=_tps(result.decode_tps),
        cold_prefill=_tps(result.cold_prefill_tps, ",.0f"),
        wall_clock=format_seconds(result.wall_s),
        correct=result.correct,
        notes=notes,
        misses=result.misses,
    )
    summary = f"{result.suite} {score} on {result.corpus} in {format_seconds(result.wall_s)}"
    speed = _speed_of(result, result.suite, f"the median over the {result.items} answers of {result.suite}", _EVAL_RANK)
    event = f"{result.suite} recorded"
    if result.errors:
        event += " with errors"
    return Contribution(summary, row, event, figures, speed)


def with_its_answers(described: Contribution, rows: list[Row]) -> Contribution:
    """Return a gate's or a suite's contribution with what only its answers show: each miss, and the speed at depth."""
    if described.row and rows:
        scores = {row.id: row.score for row in rows if row.score != "correct"}
        names = []
        for case_id in dict.fromkeys([*described.row.misses, *scores]):
            name = re.sub(r":10-K:[\d-]+:", " ", case_id)  # a company and a figure
            names.append(name + _WRONG_IN.get(scores.get(case_id, ""), ""))
        described = replace(described, row=replace(described.row, misses=names))
    if described.speed:
        described = replace(described, speed=replace(described.speed, depths=_depths_in(rows)))
    return described


def _depths_in(rows: list[Row]) -> list[Depth]:
    """Return the speeds on the shortest, the middle and the longest document, where those differ enough."""
    documents: list[list[Row]] = []
    for row in rows:
        if not row.warm:
            documents.append([])
        if documents:
            documents[-1].append(row)
    depths = {}
    for answers in documents:
        cold = answers[0].reply
        if cold.prompt_tokens and cold.ttft_ms and not cold.error:
            decode_tps = median(row.reply.decode_tps for row in answers)
            depths[cold.prompt_tokens] = Depth(cold.prompt_tokens, cold.ttft_ms, cold.prefill_tps, decode_tps)
    lengths = sorted(depths)
    if not lengths:
        return []
    shown = [lengths[-1]]
    for length in (lengths[len(lengths) // 2], lengths[0]):
        if length < _DISTINCT_LENGTH * shown[0]:
            shown.insert(0, length)
    return [depths[length] for length in shown]


def _speed_of(speeds: Speeds, source: str, method: str, rank: int) -> Speed | None:
    return Speed(speeds.decode_tps, source, method, rank) if speeds.decode_tps else None


def _tps(tokens_per_s: float | None, spec: str = ",.1f") -> str:
    return f"{tokens_per_s:{spec}} t/s" if tokens_per_s else NOTHING


def describe_bench(bench: BenchResult) -> Contribution:
    """Describe the cell with the shortest prompt and the fewest streams, and how the speed changes from there."""
    measured = [row for row in bench.rows if row.measurement == LIVE and row.ttft_ms]
    if not measured:
        return Contribution()
    cell = min(measured, key=lambda row: (row.streams, row.length))
    summary = f"{format_figure(cell.output_toks_per_s)} tokens/s at {cell.prompt_shape}"
    if not cell.output_toks_per_s:
        return Contribution(summary, event="benchmark recorded")

    method = f"the benchmark's median over {counted(cell.requests - cell.errors, 'answer')}"
    method += f" of {cell.completion_tokens or bench.grid.output_tokens:,} tokens"
    method += f" to a prompt of {cell.prompt_tokens or cell.length:,}, {counted(cell.streams, 'request')} at a time"
    depths = []
    for row in measured:
        if (row.content, row.streams) == (cell.content, cell.streams):
            length = row.prompt_tokens or row.length
            depths.append(Depth(length, row.ttft_ms, row.prefill_toks_per_s, row.output_toks_per_s))
    speed = Speed(
        cell.output_toks_per_s, "benchmark", method, _BENCH_RANK, bench.drift, _remarks_on(cell, bench), depths
    )
    figures = [_tps(cell.output_toks_per_s)]
    if bench.drift is not None:
        figures.append(f"drift {bench.drift:+.0%}")
    return Contribution(summary, event="benchmark recorded", figures=figures, speed=speed)


def _remarks_on(cell: BenchRow, bench: BenchResult) -> list[str]:
    """Return what a reader must know before quoting a cell's speed."""
    remarks = []
    if cell.speculative != "off":
        remarks.append(f"It speculates by {cell.speculative}, with an acceptance of {cell.accepted_token_ratio}.")
    if bench.errors:
        remarks.append(f"{counted(bench.errors, 'request')} of this benchmark failed.")
    if cell.prompt_shape in bench.disputes:
        remarks.append(f"The figure is in doubt: {bench.disputes[cell.prompt_shape].rstrip('.')}.")
    return remarks


def describe_baseline(result: "BaselineResult") -> Contribution:
    summary = f"baseline recorded to a depth of {result.deepest:,}, with a floor of {result.floor:.4f}"
    return Contribution(summary, event="baseline recorded", figures=["the output that later gates must match"])


def describe_probe(probe: ProbeResult) -> Contribution:
    measured = [dimension for dimension in probe.dimensions if dimension.status == "measured"]
    summary = f"{len(measured)} decoding dimensions measured"
    event = "decoding scorecard recorded"
    if problems := [dimension.name for dimension in probe.selected if dimension.problem]:
        summary += f", with a PROBLEM in {', '.join(problems)}"
        event += f", with a PROBLEM in {', '.join(problems)}"
    dimensions: list[tuple[str, str, str, str]] = []
    for dimension in probe.selected:
        outcome = "PROBLEM" if dimension.problem else dimension.status
        detail = regions.card_text_without_secrets(dimension.detail)
        dimensions.append((dimension.name, outcome, detail, str(dimension.samples or NOTHING)))
    return Contribution(summary, event=event, dimensions=dimensions)


def describe_trial(trial: TrialResult) -> Contribution:
    best = trial.best
    if not trial.applied or best is None:
        return Contribution(experiment_report.trial_headline(trial).rstrip("."))
    evidence = "; ".join([experiment_report.variant_evidence(trial, best), *best.warnings])
    event = f"{publishable(best.label)} applied after a trial found it {best.verdict}"
    figures = [f"{best.contrast.gain:.2f}x"] if best.contrast else []
    return Contribution(f"{event} ({evidence})", event=event, figures=figures)


def describe_bisect(result: BisectResult) -> Contribution:
    return Contribution(experiment_report.bisect_headline(result).rstrip("."))
