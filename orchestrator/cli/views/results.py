"""The results of runs."""

from pathlib import Path
from typing import Any

from orchestrator.bench import report as bench_report
from orchestrator.bench.compare import Comparison
from orchestrator.bench.run import BenchResult
from orchestrator.cards.history import Entry
from orchestrator.cli.output import Cell, respond, say, show_error, table, verdict
from orchestrator.cli.planning import error_of
from orchestrator.extraction.suite import EvalResult
from orchestrator.gate.values import Check, GateResult
from orchestrator.probe.values import ProbeResult
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import to_plain
from orchestrator.smoke.pipeline import Report
from orchestrator.units import figure, format_mib, format_seconds

_NOTHING = "–"


def respond_with(verb: str, report: Report, as_json: bool) -> int:
    """The result of a single-model verb, or the failed gate that kept it from running."""
    entry = report.entries[0]
    result = getattr(entry, verb, None)
    blocked = {"passed": False, "gate": entry.gate}
    data = (to_plain(result) if result else blocked) | {"run_dir": report.folder.path}

    def draw() -> None:
        if entry.gate and (verb == "gate" or result is None):
            show_gate(entry.gate)
        if result is None:
            say(f"So {verb} did not start. --ignore-gate goes on, and the records say so.")
        _show_later_steps(entry, report.folder.entry(entry.name))
        say((f"Run: {report.folder.path}", "dim"))

    return respond(as_json, data, draw, report.exit_code)


def _show_later_steps(entry: Entry, folder: EntryFolder) -> None:
    if entry.eval:
        show_eval(entry.name, entry.eval)
    if entry.bench:
        show_bench(entry.name, entry.bench, folder.bench_page)
    if entry.probe:
        show_probe(entry.probe)


def _show_checks(checks: list[Check]) -> None:
    def explanation(check: Check) -> str:
        fix = f"\nFix: {check.fix}" if check.blocks and check.fix else ""
        return f"{check.detail}{' (advisory)' * check.advisory}{fix}"

    table(None, [(check.name, verdict(check.status), explanation(check)) for check in checks])


def show_gate(gate: GateResult) -> None:
    _show_checks(gate.checks)
    say(
        "\n",
        verdict("PASS" if gate.passed else "FAIL"),
        (f"  {gate.model}", "bold"),
        f", corpus {gate.corpus}, {format_seconds(gate.wall_s)}",
    )


def show_eval(name: str, suite: EvalResult) -> None:
    interval = "95% interval {:.2f}–{:.2f}".format(*suite.interval) if suite.interval else ""
    say((f"{name}: extract-full, corpus {suite.corpus}", "bold"))
    rows = {
        "accuracy": f"{suite.accuracy:.1%} ({suite.correct}/{suite.items}), {interval}",
        "whole filing": f"{suite.full_correct}/{suite.full}",
        "statements only": f"{suite.section_correct}/{suite.section}",
        "left out": ", ".join(suite.too_long),
        "faults": f"{suite.truncated} truncated, {suite.scale_errors} off by scale, {suite.errors} errors",
        "tokens/s": f"decode {figure(suite.decode_tps)}, cold prefill {figure(suite.cold_prefill_tps, ',.0f')}",
        "first token ms": f"cold {figure(suite.cold_ttft_ms, ',.0f')}, warm {figure(suite.warm_ttft_ms, ',.0f')}",
        "cache reuse": figure(suite.overall_cache_ratio, ".1%"),
        "wall clock": format_seconds(suite.wall_s),
        "misses": ", ".join(suite.misses[:4]) + (f" and {len(suite.misses) - 4} more" if suite.misses[4:] else ""),
    }
    table(None, [row for row in rows.items() if row[1]])
    say()


def show_bench(name: str, bench: BenchResult, page: Path) -> None:
    say((f"{name}: speed", "bold"))
    table(bench_report.HEADINGS, map(bench_report.cells, bench.rows))
    for note in [*bench_report.notes(bench), f"Charts: {page}\n"]:
        say((note, "dim"))


def show_probe(probe: ProbeResult) -> None:
    rows: list[list[Cell]] = [
        [d.name, ("problem", "bold red") if d.problem else verdict(d.status), str(d.samples or _NOTHING), d.detail]
        for d in probe.dimensions
    ]
    table(("Dimension", "Status", "n", "Finding"), rows)


def show_comparison(found: Comparison) -> None:
    say((f"A {found.a}, B {found.b}.", "bold"), f" Above 1x, B is faster; within ±{found.band:.0%} is level.")
    fair = [pair for pair in found.pairs if not pair.refusal]
    spec = any(pair.speculation for pair in fair)
    rows = [
        [
            pair.prompt_shape,
            *(str(r or "unknown") for r in (pair.decode, pair.first_token, pair.aggregate)),
            *[pair.speculation or ""] * spec,
        ]
        for pair in fair
    ]
    table(("Cell", "Decode", "First token", "All streams", *["Speculation"] * spec), rows)
    for pair in found.pairs:
        if pair.refusal:
            say(f"{pair.prompt_shape}  ", (pair.refusal, "red"))
    if found.differences:
        say()
        table(("Differs", "A", "B"), [(key, a or _NOTHING, b or _NOTHING) for key, (a, b) in found.differences.items()])
    for warning in found.warnings:
        say(("warning: ", "bold yellow"), warning)


def smoke_json(report: Report, cards: list[Path]) -> dict[str, Any]:
    models = [
        {"name": entry.name, "passed": entry.outcome.passed, "gate": entry.gate, "error": entry.outcome.error}
        | {"eval": entry.eval, "bench": entry.bench, "fit": entry.launch and entry.launch.fit}
        | {"kv_mib": _kv_mib(entry), "headroom_mib": entry.launch and entry.launch.headroom_mib}
        for entry in report.entries
    ]
    error = next(({"error": entry.outcome.error} for entry in report.entries if entry.outcome.error), {})
    return {"passed": report.exit_code == 0, "run_dir": report.folder.path, "models": models, "cards": cards} | error


def _kv_mib(entry: Entry) -> float | None:
    return entry.launch.observed.kv_mib if entry.launch and entry.launch.observed else None


def _smoke_row(entry: Entry) -> list[Cell]:
    gate, loaded = entry.gate, entry.launch and entry.launch.observed
    word = "PASS" if entry.outcome.passed else "FAIL" if entry.outcome.exit_code == 1 else "ERROR"
    memory = (
        [format_mib(_kv_mib(entry)), format_mib(entry.launch.headroom_mib)]
        if entry.launch and loaded
        else [_NOTHING] * 2
    )
    gated = [_NOTHING] * 4
    if gate:
        proven = figure(gate.warm_cache_ratio, ".2f"), figure(gate.longest_prompt_tokens, ",")
        gated = [f"{gate.items}/{gate.expected_items}", str(gate.correct), *proven]
    return [entry.name, verdict(word), *gated, *memory]


def show_smoke(report: Report, cards: list[Path]) -> None:
    say()
    for entry in report.entries:
        _show_later_steps(entry, report.folder.entry(entry.name))
        if entry.gate and (notable := [check for check in entry.gate.checks if check.blocks or check.status == "warn"]):
            say((f"{entry.name}, corpus {entry.gate.corpus}", "bold"))
            _show_checks(notable)
            say()
        if error := error_of(entry):
            show_error(error)
            say()
    table(("Model", "Gate", "Items", "Right", "Warm", "Prompt", "KV", "Headroom"), map(_smoke_row, report.entries))
    for label, path in [("Run", report.folder.path), *(("Card", card) for card in cards)]:
        say((f"{label}: {path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}", "dim"))
