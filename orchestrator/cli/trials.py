"""The output of a trial of several entries, and of its forecast."""

from orchestrator.app.experiments.forecast import Forecast
from orchestrator.app.experiments.several import EntryTrial, Trials
from orchestrator.app.run.runner import OpenRun
from orchestrator.cli.output import Styled, coloured, print_json, say, show_table
from orchestrator.cli.results import trial_json
from orchestrator.cli.views import JsonObject
from orchestrator.reports.cards.material import NOTHING
from orchestrator.units import counted, format_figure, format_seconds


def report_trials(trials: Trials, run: OpenRun, as_json: bool) -> int:
    """Print what became of each entry, and return the worst of their exit codes."""
    if as_json:
        print_json(
            {
                "passed": trials.exit_code == 0,
                "default_engine": run.project.registry.defaults.get("engine"),
                "models": [_entry_json(entry, run) for entry in trials.entries],
                "loads": trials.loads,
                "notes": trials.notes,
                "run_dir": run.folder.path,
            }
        )
    else:
        _show_trials(trials, run)
    return trials.exit_code


def report_forecasts(forecasts: dict[str, Forecast], left_out: dict[str, str], as_json: bool) -> int:
    """Print the loads that each entry would take, and why the others would take none."""
    loads = sum(len(expected.loads) for expected in forecasts.values())
    times_s = [expected.expected_s for expected in forecasts.values() if expected.loads]
    total_s = None
    if None not in times_s:
        total_s = sum(time_s or 0 for time_s in times_s)
    if as_json:
        models = [{"name": name, **forecast_json(expected)} for name, expected in forecasts.items()]
        print_json({"models": models, "not_tried": left_out, "loads": loads, "expected_s": total_s})
        return 0

    rows = []
    for name, expected in forecasts.items():
        duration = "unknown" if expected.expected_s is None else format_seconds(expected.expected_s)
        rows.append((name, str(len(expected.loads)), duration if expected.loads else NOTHING))
    show_table(("Entry", "Loads", "Expected time"), rows)
    for name, expected in forecasts.items():
        for label, reason in expected.not_loaded.items():
            say((f"{name} is not loaded with {label}: ", "yellow"), reason)
    for name, reason in left_out.items():
        say((f"{name} is not tried: ", "yellow"), reason)
    if total_s is None:
        say(f"{counted(loads, 'load')}. An entry's time is unknown until it has passed a gate here.")
    else:
        say(f"{counted(loads, 'load')}, in about {format_seconds(total_s)} at the speeds of their last gates.")
    return 0


def forecast_json(expected: Forecast) -> JsonObject:
    return {
        "goal": expected.goal,
        "grid": expected.grid,
        "loads": [{"purpose": load.purpose, "set": load.set, "expected_s": load.expected_s} for load in expected.loads],
        "not_loaded": expected.not_loaded,
        "expected_s": expected.expected_s,
        "budget": expected.budget,
    }


def _show_trials(trials: Trials, run: OpenRun) -> None:
    headings = ["Entry", "Variant", "Verdict", "Gain", "Noise", "KL"]
    if run.plan.apply:
        headings.append("Then")
    rows = [_row_of(entry)[: len(headings)] for entry in trials.entries]
    if len({entry.variant.label for entry in trials.entries if entry.variant}) < 2:  # the command line has said it
        del headings[1]
        rows = [[row[0], *row[2:]] for row in rows]
    say()
    show_table(headings, rows)
    if run.plan.trial:
        say((f"Gain is in {run.plan.trial.workload.goal.in_words}; above 1x is better.", "dim"))
    say()
    for entry in trials.entries:
        for remark in entry.remarks:
            say((f"{entry.name}: ", "bold"), remark)
    for note in trials.notes:
        say(note)
    say((trials.headline, "bold green" if trials.exit_code == 0 else "bold yellow"))
    if not run.plan.apply and any(entry.verdict in ("better", "level", "passed") for entry in trials.entries):
        which = "--all" if run.plan.tries_every_entry else " ".join(run.plan.names)
        say(f"To gate and write what passed: orchestrator trial {which} --resume --apply")
    say((f"{counted(trials.loads, 'load')}. Reports: {run.folder.path}", "dim"))


def _row_of(entry: EntryTrial) -> list[Styled]:
    label = NOTHING
    figures = [NOTHING] * 3
    if variant := entry.variant:
        label = variant.label
        if variant.contrast:
            figures[:2] = [f"{variant.contrast.gain:.2f}x", f"{variant.contrast.noise:.0%}"]
        if variant.kl is not None:
            figures[2] = format_figure(variant.kl, ".4f")
    return [entry.name, label, coloured(entry.verdict.replace("not_", "not ")), *figures, entry.action or NOTHING]


def _entry_json(entry: EntryTrial, run: OpenRun) -> JsonObject:
    view: JsonObject = {}
    if entry.result:
        view = {**trial_json(entry.result), "report": run.folder.entry(entry.name).report_page}
    return {
        **view,
        "name": entry.name,
        "passed": entry.exit_code == 0 and entry.verdict != "not_tried",
        "verdict": entry.verdict,
        "reason": entry.reason,
        "action": entry.action,
        "applied": entry.is_applied,
        "loads": entry.loads,
        "error": entry.failure.error if entry.failure else None,
    }
