"""The verb `smoke`: take entries all the way from nothing to a verdict and a card."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from orchestrator.cli.options import (
    CommonOptions,
    GateOptions,
    GridOptions,
    Junit,
    LaunchOptions,
    LongRunOptions,
    Names,
    build_request,
    only,
    option,
)
from orchestrator.cli.output import Styled, coloured, print_json, say, show_error, show_progress, show_table
from orchestrator.cli.views import JsonObject, command_json, fit_json, report_detached, show_command
from orchestrator.errors import Refused
from orchestrator.units import format_bytes, format_figure, format_mib

if TYPE_CHECKING:
    from orchestrator.app.measuring import DryRun
    from orchestrator.app.run.record import EntryResult, RunResult

_HEADINGS = ("Name", "Gate", "Prompt proven", "Answer proven", "Cache reuse", "Right", "KV cache", "Headroom")
_VERDICTS = {0: "PASS", Refused.exit_code: "FAIL"}  # by exit code; any other is an error


def smoke(
    *,
    names: Names = None,
    full: Annotated[bool, option("--full", "If the gate passes, also score the model as `eval` does.")] = False,
    bench: Annotated[bool, option("--bench", "If the gate passes, also measure speed as `bench` does.")] = False,
    dry_run: Annotated[bool, option("--dry-run", "Print the plan and do nothing.")] = False,
    long_run: LongRunOptions,
    gate: Annotated[GateOptions, only("corpus", "prompt_tokens", "suites", "require", "keep_going", "ignore_gate")],
    junit: Junit = None,
    speeds: GridOptions,
    launch: LaunchOptions,
    common: CommonOptions,
) -> int:
    """Install, download, serve and gate a model, then update its card.

    A model that does not fit is refused before the download. Each of its twins, with thinking on and off, is gated.
    With no name it runs a tiny model that any CPU can serve.

    \b
      orchestrator smoke
      orchestrator smoke deepseek-v4-flash --full --corpus edgar --detach
      orchestrator smoke --resume
    """
    from orchestrator.app import measuring
    from orchestrator.app.junit import junit_report
    from orchestrator.measure.grid import PRESETS

    if long_run.carry_on:
        sys.stdin.read()  # the command that detached us closes this pipe when the run is ours
        with junit_report(junit, "smoke") as write_junit, show_progress() as progress:
            result = measuring.carry_on(common.open_project(), long_run.carry_on, progress)
            write_junit(result)
        return _report_smoke(result, common.as_json)

    resume = long_run.resume
    with junit_report(None if dry_run else junit, "smoke") as write_junit:
        project = common.open_project()
        grid = speeds.grid()
        if bench and not grid:
            grid = PRESETS["quick"]
        request = build_request(*(names or []), launch=launch, gate=gate)
        plan = measuring.plan_smoke(project, request, full=full, grid=grid, resume=resume)
        if dry_run:
            return _report_dry_run(measuring.dry_run(project, plan, resume=resume), common.as_json)
        with show_progress() as progress:
            if long_run.detach:
                detached = measuring.detach(project, plan, progress, resume=resume, junit=junit)
                return report_detached(detached, common.as_json)
            result = measuring.smoke(project, plan, progress, resume=resume)
        write_junit(result)
    return _report_smoke(result, common.as_json)


def _report_dry_run(plan: "DryRun", as_json: bool) -> int:
    if as_json:
        commands = [command_json(preview) for preview in plan.previews]
        print_json({"dry_run": True, "steps": plan.steps, "models": commands})
        return 0

    say(f"For each model in turn: {', '.join(plan.steps)}.")
    for preview in plan.previews:
        if preview.download_bytes is None:
            download = "download size unknown"
        elif preview.download_bytes:
            download = f"{format_bytes(preview.download_bytes)} to download"
        else:
            download = "downloaded"
        target = preview.target
        say("\n", (target.name, "bold"), f" (engine {target.entry.engine_spec.name}, {download})")
        show_command(preview)
    return 0


def _report_smoke(run: "RunResult", as_json: bool) -> int:
    if as_json:
        print_json(_smoke_json(run))
    else:
        _show_smoke(run)
    return run.exit_code


def _show_smoke(run: "RunResult") -> None:
    from orchestrator.cli.results import show_checks, show_gate_scope, show_run_overrides, show_steps

    say()
    for entry in run.entries:
        show_steps(run, entry)
        if entry.gate:
            say((f"{entry.name}, corpus {entry.gate.corpus}", "bold"))
            show_gate_scope(entry.gate)
            show_checks(entry.gate.notable_checks)
            say()
        if entry.outcome.exception:
            show_error(entry.outcome.exception)
            say()

    show_table(_HEADINGS, map(_summary_row, run.entries))
    show_run_overrides(run)
    say((f"Run: {_from_here(run.run_dir)}", "dim"))
    for card in run.cards:
        say((f"Card: {_from_here(card)}", "dim"))


def _summary_row(entry: "EntryResult") -> list[Styled]:
    from orchestrator.reports.cards.material import NOTHING

    row: list[Styled] = [entry.name, coloured(_VERDICTS.get(entry.outcome.exit_code, "ERROR"))]
    gate = entry.gate
    if gate:
        proven = NOTHING
        if gate.documents and gate.longest_prompt_tokens:  # a stored gate with no documents did not test recall
            proven = f"{gate.longest_prompt_tokens:,}"
        row += [
            proven,
            f"{gate.proven_answer_tokens:,}" if gate.proven_answer_tokens else NOTHING,
            format_figure(gate.warm_cache_ratio, ".0%"),
            f"{gate.correct}/{gate.items}",
        ]
    else:
        row += [NOTHING] * 4
    if entry.launch and entry.launch.observed:
        row += [format_mib(entry.launch.kv_mib), format_mib(entry.launch.headroom_mib)]
    else:
        row += [NOTHING] * 2
    return row


def _from_here(path: Path) -> str:
    """Return the path relative to the current folder if it lies inside it, and otherwise whole."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


def _smoke_json(run: "RunResult") -> JsonObject:
    entries = [_entry_json(entry) for entry in run.entries]
    data: JsonObject = {
        "passed": run.passed,
        "run_dir": run.run_dir,
        "models": entries,
        "cards": run.cards,
        "set": run.plan.overrides,
    }
    errors = [entry["error"] for entry in entries if entry["error"]]
    if errors:  # a program finds the error where every other verb puts it
        data["error"] = errors[0]
    return data


def _entry_json(entry: "EntryResult") -> JsonObject:
    """Return an entry's results. A step that was not done is null, and so are the sizes if nothing was launched."""
    from orchestrator.app.run.steps import STEPS
    from orchestrator.cli.results import error_json, steps_json

    data: JsonObject = {"name": entry.name, "passed": entry.passed, "error": error_json(entry)}
    done = steps_json(entry)
    for step in STEPS:
        data[step.name] = done.get(step.name)
    launch = entry.launch
    if launch:
        data.update(fit=fit_json(launch.fit), kv_mib=launch.kv_mib, headroom_mib=launch.headroom_mib)
    else:
        data.update(fit=None, kv_mib=None, headroom_mib=None)
    return data
