"""Trials and bisections."""

from orchestrator.app.experiments.forecast import Forecast
from orchestrator.cli.output import Styled, respond, say, table, verdict
from orchestrator.measure.tuning import BisectResult, TrialResult, label_of
from orchestrator.reports import experiment_report
from orchestrator.reports.document import Table
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.records import to_plain
from orchestrator.units import counted, format_seconds

_WIDEST_LABEL = 18  # beside all of the figures, in 80 columns


def respond_with_trial(trial: TrialResult, run: RunFolder, as_json: bool) -> int:
    folder = run.entry(trial.name)
    data = to_plain(trial) | {"passed": trial.passed, "run_dir": run.path, "report": folder.report_page}
    return respond(as_json, data, lambda: show_trial(trial.name, trial, folder), int(not trial.passed))


def respond_with_bisection(found: BisectResult, run: RunFolder, as_json: bool) -> int:
    folder = run.entry(found.name)
    data = to_plain(found) | {"run_dir": run.path, "report": folder.report_markdown}
    return respond(as_json, data, lambda: show_bisection(found.name, found, folder))


def _show_table(found: Table) -> None:
    """Its second column is a verdict. Long labels are numbered and set above it, so that the figures stay in line."""
    rows: list[list[Styled]] = [[label, verdict(word), *cells] for label, word, *cells in found.rows]
    say()
    if any(len(label) > _WIDEST_LABEL for label, *_ in found.rows) and len(found.headings) > 4:
        for number, row in enumerate(rows):
            say((f"{number}  ", "bold"), row[0])
            row[0] = str(number)
        say()
    table(found.headings, rows)


def show_trial(_: str, trial: TrialResult, folder: EntryFolder) -> None:
    _show_table(experiment_report.trial_table(trial))
    if trial.control:
        say((experiment_report.legend(trial), "dim"))
    for line in ["", *experiment_report.findings(trial)]:
        say(line)
    say((experiment_report.trial_headline(trial), "bold green" if trial.passed else "bold red"))
    if trial.applied:
        say("It passed the full gate, and is now in the registry and on the card.")
    elif trial.not_applied:
        say(trial.not_applied)
    elif trial.best and trial.best.is_worth_applying:
        say(f"To gate it and write it to the registry: orchestrator trial {trial.name} --resume --apply")
    say((f"Report: {folder.report_page}", "dim"))


def show_bisection(_: str, found: BisectResult, folder: EntryFolder) -> None:
    _show_table(experiment_report.bisect_table(found))
    say("\n", (experiment_report.bisect_headline(found), "bold"))
    for line in [f"{found.first_bad}: {found.step_of(found.first_bad).reason}", *found.notes]:
        say(line)
    say((f"Each build was tested for {found.test}.\nReport: {folder.report_markdown}", "dim"))


def show_forecast(expected: Forecast) -> None:
    rows = [
        [str(number), label_of(load.set) if load.set else load.purpose, _about(load.expected_s)]
        for number, load in enumerate(expected.loads, 1)
    ]
    table(("Load", "Of", "About"), rows)
    for label, reason in expected.not_loaded.items():
        say((f"{label} is not loaded: ", "yellow"), reason)
    if expected.budget:
        say("Each value is tried on the best set-up so far, until one is better or the budget ends.")
    loads = counted(len(expected.loads), "load")
    if expected.expected_s is None:
        say(f"{loads}. Their time is unknown until this entry has passed a gate here.")
    else:
        say(f"{loads}, in about {_about(expected.expected_s)} at the speeds of its last gate, apart from downloads.")


def _about(seconds: float | None) -> str:
    return "unknown" if seconds is None else format_seconds(seconds)
