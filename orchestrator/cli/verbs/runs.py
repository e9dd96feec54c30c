"""The verb `runs`: list past runs, or show one in full."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import CommonOptions
from orchestrator.cli.output import Styled, print_json, say, show_error, show_table
from orchestrator.cli.views import JsonObject, fit_json, show_overrides
from orchestrator.units import format_list

if TYPE_CHECKING:
    from orchestrator.app.past_runs import PastEntry, PastRun
    from orchestrator.app.run.record import RunResult
    from orchestrator.serving.launch import Launch

_VERDICT_COLOURS = {True: "green", False: "red", None: "yellow"}


def runs(
    *,
    which: Annotated[
        str | None, typer.Argument(metavar="[NAME|RUN]", help="An entry whose runs to list, or a run to show.")
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", metavar="N", min=1, help="How many runs to list.")] = 20,
    common: CommonOptions,
) -> int:
    """List past runs with their engine builds and verdicts, or show one.

    \b
      orchestrator runs
      orchestrator runs qwen3-8b
      orchestrator runs 20261225T093000Z-smoke
    """
    from orchestrator.app import past_runs

    project = common.find_project()
    folder = past_runs.find_run(project, which) if which else None
    if folder:
        results = past_runs.results_of(folder)
        run = past_runs.summary_of(folder)
        if common.as_json:
            print_json(_whole_run_json(run, results))
        else:
            _show_whole_run(run, results)
        return 0

    latest = past_runs.list_runs(project, which, limit)
    if common.as_json:
        print_json({"runs": [_run_json(run) for run in latest]})
    else:
        _show_runs(latest)
    return 0


def _show_runs(latest: list["PastRun"]) -> None:
    from orchestrator.reports.cards.tables import short_pin

    if not latest:
        say("There is no run yet.")
    for run in latest:
        pins = list(dict.fromkeys(short_pin(entry.pin) for entry in run.models if entry.pin))
        say((run.id, "bold"), (f"  {format_list(pins)}".rstrip(), "dim"))
        remark = " (with --set)" if run.set else ""
        for entry in run.models:
            say(f"  {entry.name}{remark}: ", _verdict(entry))
        if not run.models:
            say(("  its records are damaged", "yellow"))


def _show_whole_run(run: "PastRun", results: "RunResult") -> None:
    from orchestrator.cli.results import show_gate, show_steps
    from orchestrator.reports.cards.tables import flags_of

    say((run.id, "bold"), f", {run.state}")
    say((str(run.run_dir), "dim"))
    show_overrides(run.set)
    results_by_name = {result.name: result for result in results.entries}
    for entry in run.models:
        result = results_by_name.get(entry.name)  # an entry that has not ended has none
        setup = {"engine": entry.pin, "weights": entry.weights}
        if result and result.launch:
            setup["flags"] = flags_of(result.launch)
        say("\n", (f"{entry.name}: ", "bold"), _verdict(entry))
        show_table(None, [(label, text) for label, text in setup.items() if text])
        say()
        if result is None:
            continue
        if result.gate:
            show_gate(result.gate)
        show_steps(results, result)
        if result.outcome.exception:
            show_error(result.outcome.exception)


def _verdict(entry: "PastEntry") -> Styled:
    return entry.verdict, _VERDICT_COLOURS[entry.passed]


def _run_json(run: "PastRun") -> JsonObject:
    return {
        "id": run.id,
        "started": run.started,
        "state": run.state,
        "run_dir": run.run_dir,
        "models": [_entry_json(entry) for entry in run.models],
        "set": run.set,
    }


def _entry_json(entry: "PastEntry") -> JsonObject:
    return {
        "name": entry.name,
        "pin": entry.pin,
        "weights": entry.weights,
        "passed": entry.passed,
        "verdict": entry.verdict,
    }


def _whole_run_json(run: "PastRun", results: "RunResult") -> JsonObject:
    """Return the run as it is listed, with the error, the launch and the steps of each entry that has ended."""
    from orchestrator.cli.results import error_json, steps_json

    entries = {entry.name: _entry_json(entry) for entry in run.models}
    for result in results.entries:
        entries[result.name].update(error=error_json(result), launch=_launch_json(result.launch), **steps_json(result))
    return {**_run_json(run), "models": list(entries.values())}


def _launch_json(launch: "Launch | None") -> JsonObject | None:
    """Return the main facts of a load. The run's launch.json has the rest."""
    if launch is None:
        return None
    return {
        "engine": launch.engine,
        "pin": launch.pin,
        "argv": launch.argv,
        "env": launch.env,
        "fit": fit_json(launch.fit),
        "load_s": launch.load_s,
        "kv_mib": launch.kv_mib,
        "headroom_mib": launch.headroom_mib,
    }
