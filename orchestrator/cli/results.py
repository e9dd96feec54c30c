"""Views of each step's result, which the verb that makes it shares with `smoke` and `runs`.

A `show_` function prints for people, and a `_json` function returns what `--json` prints. This module is slow to
import, so verbs import it only when they run.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.app.run.plan import Verb
from orchestrator.app.run.record import EntryResult, RunResult
from orchestrator.app.run.steps import BaselineResult, products
from orchestrator.cli.output import Styled, coloured, print_json, say, show_error, show_table
from orchestrator.cli.views import JsonObject, show_overrides, with_fix
from orchestrator.errors import Refused
from orchestrator.measure.bench import BenchResult
from orchestrator.measure.fidelity import FAILS_AT, WARNS_AT
from orchestrator.measure.gate.result import Check, GateResult
from orchestrator.measure.probe import Dimension, ProbeResult
from orchestrator.measure.suites.own_cases import OwnCases
from orchestrator.measure.suites.suite import EvalResult, Speeds
from orchestrator.measure.tuning import BisectResult, BisectStep, JudgedVariant, MeasuredSetup, TrialResult
from orchestrator.reports import bench_report, experiment_report
from orchestrator.reports.cards.material import NOTHING
from orchestrator.reports.document import Table
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import to_plain
from orchestrator.units import format_figure, format_mib, format_seconds

_GATE_HEADINGS = ("Name", "Gate", "Longest prompt proven", "Cache reuse", "Answered", "Right", "KV cache", "Headroom")
_VERDICTS = {0: "PASS", Refused.exit_code: "FAIL"}  # by exit code; any other is an error
_MISSES_SHOWN = 4
_WIDEST_LABEL = 18  # what fits beside all of a trial's figures, in 80 columns
_MOST_COLUMNS_BESIDE_ANY_LABEL = 4


def report_result(run: RunResult, as_json: bool) -> int:
    """Print the result of a verb that measures one server, and return the exit code.

    If a failed gate kept the verb from starting, that gate is printed instead.
    """
    (entry,) = run.entries
    if as_json:
        print_json(_result_json(run, entry))
    else:
        _show_result(run, entry)
    return run.exit_code


def several_json(run: RunResult, more_keys: Callable[[EntryResult], JsonObject] = lambda _: {}) -> JsonObject:
    """Return the results of a verb that measured several entries. Each has the keys that it would have alone."""
    models = []
    for entry in run.entries:
        model: JsonObject = {"name": entry.name, **steps_json(entry).get(run.plan.verb, {})}
        model.update(more_keys(entry), passed=entry.passed, error=error_json(entry))
        models.append(model)
    data: JsonObject = {"passed": run.passed, "models": models, "run_dir": run.run_dir, "set": run.plan.overrides}
    data["cards"] = run.cards
    errors = [model["error"] for model in models if model["error"]]
    if errors:  # a program finds the error where every other verb puts it
        data["error"] = errors[0]
    return data


def show_several_ending(run: RunResult) -> None:
    """Print what follows the table of several entries: each one's error, and where the run is."""
    for entry in run.entries:
        if entry.outcome.exception:
            say(f"\n{entry.name}:", stderr=True)
            show_error(entry.outcome.exception)
    if not all(entry.outcome.is_final for entry in run.entries):
        say(f"`orchestrator {run.plan.verb} --resume` tries again those that ended in an error.")
    show_run_overrides(run)
    say((f"Run: {run.run_dir}", "dim"))
    show_cards(run)


def show_cards(run: RunResult) -> None:
    for card in run.cards:
        say((f"Card: {from_here(card)}", "dim"))


def from_here(path: Path) -> str:
    """Return the path relative to the current folder if it lies inside it, and otherwise whole."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


def _show_result(run: RunResult, entry: EntryResult) -> None:
    verb = run.plan.verb
    was_blocked = entry.steps.get(verb) is None
    if entry.gate and (verb is Verb.GATE or was_blocked):
        show_gate(entry.gate)
    if was_blocked and verb is Verb.BASELINE:
        say("So no baseline was recorded.")
    elif was_blocked:
        say(f"So {verb} did not start. With --ignore-gate it runs anyway, and its results are marked.")
    show_steps(run, entry)
    show_run_overrides(run)
    say((f"Run: {run.run_dir}", "dim"))
    show_cards(run)


def _result_json(run: RunResult, entry: EntryResult) -> JsonObject:
    """Return the keys of the verb's own step, with any further step under its name."""
    verb = run.plan.verb
    steps = steps_json(entry)
    data = steps.pop(verb, None)
    gate = steps.pop("gate", None)
    if data is None:
        data = {"passed": False, "gate": gate}
    data.update(steps)
    if "passed" in data:  # a further step may have failed after the gate passed
        data["passed"] = run.passed
    data["run_dir"] = run.run_dir
    data["set"] = run.plan.overrides
    data["cards"] = run.cards
    return data


def show_run_overrides(run: RunResult) -> None:
    """Print what --set changed in a run, and what that means for the entry's card."""
    remark = ""
    if run.plan.names:
        remark = ", so this run stays off the card."
    show_overrides(run.plan.overrides, remark)


def show_steps(run: RunResult, entry: EntryResult) -> None:
    """Print the result of every step but the gate. A step with no view here gets the sentence from its card."""
    folder = run.folder_of(entry)
    for step in products():
        match entry.steps.get(step.name):
            case None | GateResult():
                pass
            case BaselineResult() as baseline:
                _show_baseline(entry.name, baseline)
            case EvalResult() as scores:
                _show_eval(entry.name, scores)
            case BenchResult() as bench:
                _show_bench(entry.name, bench, folder)
            case ProbeResult() as probe:
                _show_probe(probe)
            case TrialResult() as trial:
                show_trial(trial, folder)
            case BisectResult() as bisection:
                show_bisection(bisection, folder)
            case result:
                say((f"{entry.name}: ", "bold"), step.describe(result).summary or step.name, "\n")


def steps_json(entry: EntryResult) -> dict[str, JsonObject]:
    """Return the result of each step that was done, by the step's name. A step with no view here is given whole."""
    views: dict[str, Callable[[Any], JsonObject]] = {
        "gate": _gate_json,
        "baseline": _baseline_json,
        "eval": _eval_json,
        "bench": _bench_json,
        "probe": _probe_json,
        "trial": trial_json,
        "bisect": bisection_json,
    }
    steps: dict[str, JsonObject] = {}
    for name, result in entry.steps.items():
        view: Callable[[Any], JsonObject] = views.get(name, to_plain)
        steps[name] = view(result)
    return steps


def error_json(entry: EntryResult) -> dict[str, str | None] | None:
    """Return the error that ended an entry's part of a run, or None if there was none."""
    error = entry.outcome.exception
    if error is None:
        return None
    return error.as_dict()


# The gate


def show_gate(gate: GateResult) -> None:
    show_checks(gate.checks)
    word = coloured("PASS" if gate.passed else "FAIL")
    say("\n", word, (f"  {gate.model}", "bold"), f", corpus {gate.corpus}, {format_seconds(gate.wall_s)}")
    show_gate_scope(gate)


def show_findings(entry: EntryResult) -> None:
    """Print what a table of gates has no column for: an entry's scope, and its checks that did not simply pass."""
    if entry.gate:
        say((f"{entry.name}, corpus {entry.gate.corpus}", "bold"))
        show_gate_scope(entry.gate)
        show_checks(entry.gate.notable_checks)
        say()


def show_gate_table(run: RunResult) -> None:
    show_table(_GATE_HEADINGS, map(_gate_row, run.entries))


def _gate_row(entry: EntryResult) -> list[Styled]:
    row: list[Styled] = [entry.name, coloured(_VERDICTS.get(entry.outcome.exit_code, "ERROR"))]
    gate = entry.gate
    if gate:
        proven = NOTHING
        if gate.documents and gate.longest_prompt_tokens:  # a stored gate with no documents did not test recall
            proven = f"{gate.longest_prompt_tokens:,}"
        row += [
            proven,
            format_figure(gate.warm_cache_ratio, ".0%"),
            f"{gate.items}/{gate.expected_items}",
            str(gate.correct),
        ]
    else:
        row += [NOTHING] * 4
    if entry.launch and entry.launch.observed:
        row += [format_mib(entry.launch.kv_mib), format_mib(entry.launch.headroom_mib)]
    else:
        row += [NOTHING] * 2
    return row


def show_checks(checks: list[Check]) -> None:
    rows = []
    for check in checks:
        explanation = check.detail
        if check.advisory:
            explanation += " (advisory)"
        if check.blocks or (check.status == "warn" and not check.advisory):
            explanation = with_fix(explanation, check.fix)
        rows.append((check.name, coloured(check.status), explanation))
    show_table(None, rows)


def show_gate_scope(gate: GateResult) -> None:
    """Print what a gate's verdict covers, and what it does not."""
    if gate.proven:
        say(("  Proven: ", "green"), ", ".join(gate.proven))
    stopped = gate.stopped_early or ""
    if stopped and "all_answered" not in gate.blockers:
        stopped += "; `gate --keep-going` runs the rest"
    caveats = {
        "Waived": ", ".join(gate.waived),
        "Not tested": ", ".join(gate.untested),
        "Stopped early": stopped,
        "Request fields that the server refused": ", ".join(gate.refused_fields),
    }
    for label, text in caveats.items():
        if text:
            say((f"  {label}: ", "yellow"), text)


def _gate_json(gate: GateResult) -> JsonObject:
    """Return the same keys as the run's gate.json has."""
    return {
        "passed": gate.passed,
        "model": gate.model,
        "corpus": gate.corpus,
        "items": gate.items,
        "expected_items": gate.expected_items,
        "correct": gate.correct,
        "longest_answer_tokens": gate.longest_answer_tokens,
        "checks": gate.checks,
        "documents": gate.documents,
        "suite_cases": gate.suite_cases,
        "suite_failures": gate.suite_failures,
        "clients": gate.clients,
        "fidelity": gate.fidelity,
        "settings": gate.settings,
        "stopped_early": gate.stopped_early,
        "refused_fields": gate.refused_fields,
        "reused_from": gate.reused_from,
        "wall_s": gate.wall_s,
        **_speeds_json(gate),
    }


def _speeds_json(speeds: Speeds) -> JsonObject:
    return {
        "decode_tps": speeds.decode_tps,
        "cold_prefill_tps": speeds.cold_prefill_tps,
        "cold_ttft_ms": speeds.cold_ttft_ms,
        "warm_ttft_ms": speeds.warm_ttft_ms,
        "warm_cache_ratio": speeds.warm_cache_ratio,
        "overall_cache_ratio": speeds.overall_cache_ratio,
        "cache_gap_tokens": speeds.cache_gap_tokens,
        "longest_prompt_tokens": speeds.longest_prompt_tokens,
    }


# A baseline


def _show_baseline(name: str, baseline: BaselineResult) -> None:
    depths = ", ".join(f"{depth:,}" for depth in baseline.depths)
    noise = "\n".join(f"KL {kl:.4f} with {change}" for change, kl in baseline.noise.items())
    limits = f"warns above KL {WARNS_AT * baseline.floor:.4f}, and fails above {FAILS_AT * baseline.floor:.4f}"
    say((f"{name}: baseline", "bold"))
    rows = [
        ("file", f"{baseline.file} ({baseline.size_bytes / 1000:,.0f} KB)"),
        ("tokens sampled", f"{baseline.positions}, at depths of {depths} and up to {baseline.deepest:,}"),
        ("server against itself", noise),
        ("noise floor", f"KL {baseline.floor:.4f}"),
        ("a later gate", limits),
    ]
    show_table(None, rows)


def _baseline_json(baseline: BaselineResult) -> JsonObject:
    return {
        "file": baseline.file,
        "id": baseline.id,
        "positions": baseline.positions,
        "depths": baseline.depths,
        "deepest": baseline.deepest,
        "floor": baseline.floor,
        "noise": baseline.noise,
        "size_bytes": baseline.size_bytes,
    }


# A suite's scores


def _show_eval(name: str, scores: EvalResult) -> None:
    is_own_suite = scores.suite == OwnCases.name
    accuracy = f"{scores.accuracy:.1%} ({scores.correct}/{scores.items})"
    if scores.interval:
        low, high = scores.interval
        accuracy += f", 95% interval {low:.0%} to {high:.0%}"

    rows = {"accuracy": accuracy}
    if not is_own_suite:
        rows["right in whole filings"] = f"{scores.full_correct}/{scores.full}"
        rows["right in shortened filings"] = f"{scores.section_correct}/{scores.section}"
    rows["too long to ask about"] = ", ".join(scores.too_long)
    rows["faults"] = f"{scores.truncated} cut off, {scores.scale_errors} off by scale, {scores.errors} errors"
    rows["tokens/s"] = (
        f"decode {format_figure(scores.decode_tps)}, uncached prefill {format_figure(scores.cold_prefill_tps, ',.0f')}"
    )
    rows["first token, ms"] = (
        f"uncached {format_figure(scores.cold_ttft_ms, ',.0f')}, cached {format_figure(scores.warm_ttft_ms, ',.0f')}"
    )
    rows["cache reuse"] = format_figure(scores.overall_cache_ratio, ".1%")
    rows["time taken"] = format_seconds(scores.wall_s)
    if not is_own_suite:
        rows["wrong answers"] = _first_few(scores.misses)

    say((f"{name}: {scores.suite}, corpus {scores.corpus}", "bold"))
    show_table(None, [(label, text) for label, text in rows.items() if text])
    if is_own_suite:
        for failure in scores.failures:
            say(f"\n{failure}")
    say()


def _first_few(misses: list[str]) -> str:
    text = ", ".join(misses[:_MISSES_SHOWN])
    if len(misses) > _MISSES_SHOWN:
        text += f" and {len(misses) - _MISSES_SHOWN} more"
    return text


def _eval_json(scores: EvalResult) -> JsonObject:
    return {
        "suite": scores.suite,
        "corpus": scores.corpus,
        "items": scores.items,
        "correct": scores.correct,
        "accuracy": scores.accuracy,
        "interval": scores.interval,
        "full": scores.full,
        "full_correct": scores.full_correct,
        "section": scores.section,
        "section_correct": scores.section_correct,
        "too_long": scores.too_long,
        "truncated": scores.truncated,
        "errors": scores.errors,
        "scale_errors": scores.scale_errors,
        "failures": scores.failures,
        "wall_s": scores.wall_s,
        **_speeds_json(scores),
    }


# A benchmark


def _show_bench(name: str, bench: BenchResult, folder: EntryFolder) -> None:
    say((f"{name}: speed", "bold"))
    show_table(bench_report.HEADINGS, map(bench_report.bench_table_cells, bench.rows))
    for note in bench_report.bench_notes(bench):
        say((note, "dim"))
    say((f"Report: {folder.bench_page}\n", "dim"))


def _bench_json(bench: BenchResult) -> JsonObject:
    return {
        "grid": bench.grid,
        "rows": bench.rows,  # as in bench.jsonl, whose fields the manual lists
        "skipped": bench.skipped,
        "drift": bench.drift,
        "errors": bench.errors,
        "first_error": bench.first_error,
        "sized_by_tokenizer": bench.sized_by_tokenizer,
        "disputes": bench.disputes,
    }


# The decoding scorecard


def _show_probe(probe: ProbeResult) -> None:
    rows = []
    for dimension in probe.selected:
        status = coloured(dimension.status)
        if dimension.problem:
            status = ("problem", "bold red")
        rows.append((dimension.name, status, str(dimension.samples or NOTHING), dimension.detail))
    show_table(("Dimension", "Status", "Samples", "Finding"), rows)


def _probe_json(probe: ProbeResult) -> JsonObject:
    return {"model": probe.model, "dimensions": [_dimension_json(dimension) for dimension in probe.dimensions]}


def _dimension_json(dimension: Dimension) -> JsonObject:
    return {
        "name": dimension.name,
        "status": dimension.status,
        "detail": dimension.detail,
        "samples": dimension.samples,
        "problem": dimension.problem,
        "figures": dimension.figures,
    }


# Trials and bisections


def show_trial(trial: TrialResult, folder: EntryFolder) -> None:
    table = experiment_report.trial_table(trial)
    _show_verdict_table(table)
    if trial.control:
        say((experiment_report.trial_legend(trial), "dim"))
    if scores := experiment_report.trial_score_table(trial):
        rows = scores.rows
        if _numbers_its_labels(table):
            rows = [[str(number), *row[1:]] for number, row in enumerate(rows)]
        say()
        show_table(scores.headings, rows)
    say()
    for finding in experiment_report.trial_findings(trial):
        say(finding)
    say((experiment_report.trial_headline(trial), "bold green" if trial.passed else "bold red"))
    if trial.applied:
        say("It passed the full gate, and is now in the registry and on the card.")
    elif trial.not_applied:
        say(trial.not_applied)
    elif trial.best and trial.best.is_worth_applying:
        say(f"To gate it and write it to the registry: orchestrator trial {trial.name} --resume --apply")
    say((f"Report: {folder.report_page}", "dim"))


def show_bisection(bisection: BisectResult, folder: EntryFolder) -> None:
    _show_verdict_table(experiment_report.bisect_table(bisection))
    say("\n", (experiment_report.bisect_headline(bisection), "bold"))
    say(f"{bisection.first_bad}: {bisection.step_of(bisection.first_bad).reason}")
    for note in bisection.notes:
        say(note)
    say((f"Each build was tested for {bisection.test}.", "dim"))
    say((f"Report: {folder.report_markdown}", "dim"))


def _show_verdict_table(table: Table) -> None:
    """Print a table whose rows begin with a label and a verdict.

    In a wide table, long labels are numbered and printed above it, so that the figures stay in line.
    """
    rows: list[list[Styled]] = [[label, coloured(word), *cells] for label, word, *cells in table.rows]
    say()
    if _numbers_its_labels(table):
        for number, row in enumerate(rows):
            say((f"{number}  ", "bold"), row[0])
            row[0] = str(number)
        say()
    show_table(table.headings, rows)


def _numbers_its_labels(table: Table) -> bool:
    has_long_label = any(len(row[0]) > _WIDEST_LABEL for row in table.rows)
    return has_long_label and len(table.headings) > _MOST_COLUMNS_BESIDE_ANY_LABEL


def trial_json(trial: TrialResult) -> JsonObject:
    return {
        "name": trial.name,
        "passed": trial.passed,
        "goal": trial.goal,
        "grid": trial.grid,
        "control": _measured_json(trial.control) if trial.control else None,
        "variants": [_variant_json(variant) for variant in trial.variants],
        "best": _variant_json(trial.best) if trial.best else None,
        "reference": trial.reference,
        "loads": trial.loads,
        "wall_s": trial.wall_s,
        "notes": trial.notes,
        "applied": trial.applied,
        "not_applied": trial.not_applied,
    }


def _variant_json(variant: JudgedVariant) -> JsonObject:
    return {
        **_measured_json(variant),
        "verdict": variant.verdict,
        "reason": variant.reason,
        "contrast": variant.contrast,
        "score_difference": variant.score_difference,
        "is_the_control": variant.is_the_control,
    }


def _measured_json(measured: MeasuredSetup) -> JsonObject:
    """Return the keys that the control shares with the other variants."""
    return {
        "set": measured.set,
        "loads": measured.loads,
        "figure": measured.figure,
        "decode_tps": measured.decode_tps,
        "prefill_tps": measured.prefill_tps,
        "memory_mib": measured.memory_mib,
        "kl": measured.kl,
        "recalled_tokens": measured.recalled_tokens,
        "score": measured.score,
        "setup": measured.setup,
        "warnings": measured.warnings,
        "folder": measured.folder,
    }


def bisection_json(bisection: BisectResult) -> JsonObject:
    return {
        "name": bisection.name,
        "last_good": bisection.last_good,
        "first_bad": bisection.first_bad,
        "untested": bisection.untested,
        "bad_is_newer": bisection.bad_is_newer,
        "test": bisection.test,
        "goal": bisection.goal,
        "builds": bisection.builds,
        "steps": [_build_json(step) for step in bisection.steps],
        "notes": bisection.notes,
    }


def _build_json(step: BisectStep) -> JsonObject:
    return {
        "build": step.build,
        "verdict": step.verdict,
        "reason": step.reason,
        "pin": step.pin,
        "kl": step.kl,
        "figure": step.figure,
        "command": step.command,
        "folder": step.folder,
    }
