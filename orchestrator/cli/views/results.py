"""The results of runs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from orchestrator.app.run.plan import Verb
from orchestrator.app.run.record import EntryResult, RunResult
from orchestrator.app.run.steps import STEPS, BaselineResult, products
from orchestrator.cli.output import Styled, respond, say, show_error, show_overrides, table, verdict, with_fix
from orchestrator.cli.views import searches
from orchestrator.errors import Refused
from orchestrator.measure.bench import BenchResult
from orchestrator.measure.bench_rows import BenchRow
from orchestrator.measure.fidelity import FAILS_AT, WARNS_AT
from orchestrator.measure.gate.result import Check, GateResult
from orchestrator.measure.probe import ProbeResult
from orchestrator.measure.suites.own_cases import OwnCases
from orchestrator.measure.suites.suite import EvalResult
from orchestrator.reports import bench_report
from orchestrator.reports.cards.material import NOTHING
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import encode, to_plain
from orchestrator.units import figure, format_mib, format_seconds

_MISSES_SHOWN = 4
_ABOUT_FILINGS = ("whole filing", "statements only", "misses")


def respond_with(run: RunResult, as_json: bool) -> int:
    """The result of a verb that has one target, or the failed gate that kept it from running."""
    (entry,), verb = run.entries, run.plan.verb
    result = entry.steps.get(verb)
    data = to_plain(result) if result else {"passed": False, "gate": entry.gate}
    data |= {name: other for name, other in entry.steps.items() if name not in (verb, "gate")}
    if "passed" in data:
        data["passed"] = run.passed

    def draw() -> None:
        if entry.gate and (verb is Verb.GATE or result is None):
            show_gate(entry.gate)
        if result is None and verb is Verb.BASELINE:
            say("So no baseline was recorded.")
        elif result is None:
            say(f"So {verb} did not start. --ignore-gate goes on, and the records say so.")
        show_steps(run, entry)
        _show_overrides(run)
        say((f"Run: {run.run_dir}", "dim"))

    return respond(as_json, data | {"run_dir": run.run_dir, "set": run.plan.overrides}, draw, run.exit_code)


def respond_with_placeholders(rows: list[BenchRow], out: Path | None, as_json: bool) -> int:
    say(f"{len(rows)} placeholder rows. Nothing was measured: never quote these as speeds.", stderr=True)
    return respond(as_json, {"rows": rows}, lambda: None if out else typer.echo(b"\n".join(map(encode, rows))))


def _show_overrides(run: RunResult) -> None:
    show_overrides(run.plan.overrides, ", so this run stays off the card." if run.plan.names else "")


def show_steps(run: RunResult, entry: EntryResult) -> None:
    """Every step but the gate. One that has no view of its own gets the sentence that it gives the card."""
    for step in products():
        result = entry.steps.get(step.name)
        if result is None or result is entry.gate:
            continue
        if step.name in _VIEWS:
            _VIEWS[step.name](entry.name, result, run.folder_of(entry))
        else:
            say((f"{entry.name}: ", "bold"), step.describe(result).summary or step.name, "\n")


def _show_checks(checks: list[Check]) -> None:
    def explanation(check: Check) -> str:
        return with_fix(check.detail + " (advisory)" * check.advisory, check.fix if check.blocks else None)

    table(None, [(check.name, verdict(check.status), explanation(check)) for check in checks])


def show_gate(gate: GateResult) -> None:
    _show_checks(gate.checks)
    word = verdict("PASS" if gate.passed else "FAIL")
    say("\n", word, (f"  {gate.model}", "bold"), f", corpus {gate.corpus}, {format_seconds(gate.wall_s)}")
    _show_scope(gate)


def _show_scope(gate: GateResult) -> None:
    """What the verdict covers, and what it does not."""
    stopped = gate.stopped_early or ""
    if stopped and "all_answered" not in gate.blockers:
        stopped += "; `gate --keep-going` goes on"
    lines = {
        "Proven": ", ".join(gate.proven),
        "Waived": ", ".join(gate.waived),
        "Not shown": ", ".join(gate.untested),
        "Stopped": stopped,
        "Not taken": ", ".join(gate.refused_fields),
    }
    for label, text in lines.items():
        if text:
            say((f"  {label}: ", "green" if label == "Proven" else "yellow"), text)


def _show_baseline(name: str, baseline: BaselineResult, _: EntryFolder) -> None:
    depths = ", ".join(f"{depth:,}" for depth in baseline.depths)
    limits = f"a gate warns above {WARNS_AT * baseline.floor:.4f}, and fails above {FAILS_AT * baseline.floor:.4f}"
    say((f"{name}: baseline", "bold"))
    rows = {
        "file": f"{baseline.file} ({baseline.size_bytes / 1000:,.0f} KB)",
        "positions": f"{baseline.positions}, from the depths {depths} to {baseline.deepest:,}",
        "its own noise": "\n".join(f"KL {kl:.4f} with {change}" for change, kl in baseline.noise.items()),
        "floor": f"{baseline.floor:.4f}: {limits}",
    }
    table(None, rows.items())


def _show_eval(name: str, suite: EvalResult, _: EntryFolder) -> None:
    interval = "95% interval {:.2f}–{:.2f}".format(*suite.interval) if suite.interval else ""
    misses = ", ".join(suite.misses[:_MISSES_SHOWN])
    if len(suite.misses) > _MISSES_SHOWN:
        misses += f" and {len(suite.misses) - _MISSES_SHOWN} more"
    say((f"{name}: {suite.suite}, corpus {suite.corpus}", "bold"))
    is_own = suite.suite == OwnCases.name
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
        "misses": misses,
    }
    table(None, [(key, text) for key, text in rows.items() if text and not (is_own and key in _ABOUT_FILINGS)])
    for failure in suite.failures if is_own else ():
        say(f"\n{failure}")
    say()


def _show_bench(name: str, bench: BenchResult, folder: EntryFolder) -> None:
    say((f"{name}: speed", "bold"))
    table(bench_report.HEADINGS, map(bench_report.cells, bench.rows))
    for note in [*bench_report.notes(bench), f"Report: {folder.bench_page}\n"]:
        say((note, "dim"))


def _show_probe(_: str, probe: ProbeResult, __: EntryFolder) -> None:
    rows: list[list[Styled]] = [
        [d.name, ("problem", "bold red") if d.problem else verdict(d.status), str(d.samples or NOTHING), d.detail]
        for d in probe.selected
    ]
    table(("Dimension", "Status", "n", "Finding"), rows)


_VIEWS: dict[str, Callable[[str, Any, EntryFolder], None]] = {
    "baseline": _show_baseline,
    "eval": _show_eval,
    "bench": _show_bench,
    "probe": _show_probe,
    "trial": searches.show_trial,
    "bisect": searches.show_bisection,
}


def respond_with_smoke(run: RunResult, as_json: bool) -> int:
    models = []
    for entry in run.entries:
        launch = entry.launch
        models.append(
            {"name": entry.name, "passed": entry.passed, "error": entry.outcome.error}
            | {step.name: entry.steps.get(step.name) for step in STEPS}
            | {key: launch and getattr(launch, key) for key in ("fit", "kv_mib", "headroom_mib")}
        )
    data = {
        "passed": run.passed,
        "run_dir": run.run_dir,
        "models": models,
        "cards": run.cards,
        "set": run.plan.overrides,
    }
    if errors := [entry.outcome.error for entry in run.entries if entry.outcome.error]:
        data["error"] = errors[0]
    return respond(as_json, data, lambda: _show_smoke(run), run.exit_code)


def _smoke_row(entry: EntryResult) -> list[Styled]:
    word = {0: "PASS", Refused.exit_code: "FAIL"}.get(entry.outcome.exit_code, "ERROR")
    gated, memory = [NOTHING] * 4, [NOTHING] * 2
    if gate := entry.gate:
        recalled = gate.longest_prompt_tokens if gate.documents else None  # older gates planted no codes
        proven = f"{recalled:,}" if recalled else NOTHING, figure(gate.warm_cache_ratio, ".2f")
        gated = [*proven, f"{gate.items}/{gate.expected_items}", str(gate.correct)]
    if entry.launch and entry.launch.observed:
        memory = [format_mib(entry.launch.kv_mib), format_mib(entry.launch.headroom_mib)]
    return [entry.name, verdict(word), *gated, *memory]


def _show_smoke(run: RunResult) -> None:
    say()
    for entry in run.entries:
        show_steps(run, entry)
        if entry.gate:
            say((f"{entry.name}, corpus {entry.gate.corpus}", "bold"))
            _show_scope(entry.gate)
            if entry.gate.notable_checks:
                _show_checks(entry.gate.notable_checks)
            say()
        if error := entry.outcome.exception:
            show_error(error)
            say()
    table(("Model", "Gate", "Recalled", "Warm", "Items", "Right", "KV", "Headroom"), map(_smoke_row, run.entries))
    _show_overrides(run)
    for label, path in [("Run", run.run_dir), *(("Card", card) for card in run.cards)]:
        shortest = str(path).removeprefix(f"{Path.cwd()}{os.sep}")
        say((f"{label}: {shortest}", "dim"))
