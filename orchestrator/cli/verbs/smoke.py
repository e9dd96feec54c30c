"""The verb `smoke`: take entries all the way from nothing to a verdict and a card."""

import sys
from typing import TYPE_CHECKING, Annotated

from orchestrator.causes import Cause
from orchestrator.cli.options import (
    CommonOptions,
    GateOptions,
    GridOptions,
    Junit,
    LaunchOptions,
    LongRunOptions,
    Names,
    SeveralServerOptions,
    build_request,
    only,
    option,
)
from orchestrator.cli.output import print_json, say, show_error, show_progress
from orchestrator.cli.views import JsonObject, command_json, fit_json, report_detached, show_command
from orchestrator.errors import BadInput, Refused
from orchestrator.units import format_bytes

if TYPE_CHECKING:
    from orchestrator.app.measuring import DryRun
    from orchestrator.app.run.record import EntryResult, RunResult
    from orchestrator.app.stale import Survey


def smoke(
    *,
    names: Names = None,
    every_entry: Annotated[bool, option("--all", "In place of NAME: every entry, one after another.")] = False,
    stale: Annotated[bool, option("--stale", "Take only the entries that have changed since their verdict.")] = False,
    full: Annotated[bool, option("--full", "If the gate passes, also score the model as `eval` does.")] = False,
    bench: Annotated[bool, option("--bench", "If the gate passes, also measure speed as `bench` does.")] = False,
    baseline: Annotated[bool, option("--baseline", "If the gate passes, also record a first baseline.")] = False,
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
      orchestrator smoke --stale
      orchestrator smoke --resume
    """
    from orchestrator.app import measuring
    from orchestrator.app.junit import junit_report
    from orchestrator.app.stale import survey_entries
    from orchestrator.measure.grid import PRESETS

    if long_run.carry_on:
        sys.stdin.read()  # the command that detached us closes this pipe when the run is ours
        with junit_report(junit, "smoke") as write_junit, show_progress() as progress:
            result = measuring.carry_on(common.open_project(), long_run.carry_on, progress)
            write_junit(result, {})
        return _report_smoke(result, None, common.as_json)

    resume = long_run.resume
    if stale and resume:
        hint = "`smoke --resume` goes on with the last run, and `smoke --stale` starts with what is left."
        raise BadInput(Cause.USAGE, "Give either --stale or --resume.", hint)
    if every_entry and names:
        raise BadInput(Cause.USAGE, "--all takes no NAME.", "Give only one of the two.")
    with junit_report(None if dry_run else junit, "smoke") as write_junit:
        project = common.open_project()
        grid = speeds.grid()
        if bench and not grid:
            grid = PRESETS["quick"]
        names = SeveralServerOptions(names=names, every_entry=every_entry).entry_names(project, needs_text=False)
        survey = survey_entries(project, names) if stale else None
        if survey:
            names = list(survey.stale)
        request = build_request(*names, launch=launch, gate=gate)
        if survey and not survey.stale:
            write_junit(None, survey.failing)
            return _report_nothing_stale(survey, dry_run, common.as_json)
        plan = measuring.plan_smoke(
            project, request, full=full, grid=grid, resume=resume, baseline=baseline, with_twins=not stale
        )
        if survey:
            for name, reason in survey.stale.items():
                say((f"{name}: {reason}", "dim"), stderr=True)
        if dry_run:
            return _report_dry_run(measuring.dry_run(project, plan, resume=resume), survey, common.as_json)
        with show_progress() as progress:
            if long_run.detach:
                detached = measuring.detach(project, plan, progress, resume=resume, junit=junit)
                _show_left_out(survey, stderr=True)
                return report_detached(detached, common.as_json)
            result = measuring.smoke(project, plan, progress, resume=resume)
        write_junit(result, survey.failing if survey else {})
    return _report_smoke(result, survey, common.as_json)


def _report_nothing_stale(survey: "Survey", dry_run: bool, as_json: bool) -> int:
    if as_json:
        data: JsonObject = {"passed": not survey.failing, "run_dir": None, "models": [], "cards": [], "set": {}}
        if dry_run:
            data = {"dry_run": True, "steps": [], "models": []}
        print_json(data | _survey_json(survey))
    else:
        say("Nothing to do: no entry has changed since its verdict.")
        _show_left_out(survey)
    if survey.failing and not dry_run:
        return Refused.exit_code
    return 0


def _show_left_out(survey: "Survey | None", *, stderr: bool = False) -> None:
    """Name the entries that --stale did not gate, although they have no pass."""
    if survey is None:
        return
    for name, verdict in survey.failing.items():
        say((f"{name} is unchanged, and still stands at: {verdict}.", "red"), stderr=stderr)
        say(f"  To try it again: orchestrator smoke {name}", stderr=stderr)
    if survey.absent:
        text = f"Left out, since never gated and not on this machine: {', '.join(survey.absent)}."
        say((text, "dim"), stderr=stderr)


def _survey_json(survey: "Survey | None") -> JsonObject:
    if survey is None:
        return {}
    return {"stale": survey.stale, "still_failing": survey.failing, "not_downloaded": survey.absent}


def _report_dry_run(plan: "DryRun", survey: "Survey | None", as_json: bool) -> int:
    exit_code = max((error.exit_code for error in plan.mistakes.values()), default=0)
    if as_json:
        models = [command_json(preview) for preview in plan.previews]
        models += [{"name": name, "error": error.as_dict()} for name, error in plan.mistakes.items()]
        data: JsonObject = {"dry_run": True, "steps": plan.steps, "models": models}
        if plan.mistakes:
            data["error"] = models[len(plan.previews)]["error"]
        print_json(data | _survey_json(survey))
        return exit_code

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
    for name, error in plan.mistakes.items():
        say(f"\n{name}:", stderr=True)
        show_error(error)
    _show_left_out(survey)
    return exit_code


def _report_smoke(run: "RunResult", survey: "Survey | None", as_json: bool) -> int:
    exit_code = run.exit_code
    if survey and survey.failing:
        exit_code = max(exit_code, Refused.exit_code)
    if as_json:
        print_json(_smoke_json(run) | _survey_json(survey) | {"passed": exit_code == 0})
    else:
        _show_smoke(run)
        _show_left_out(survey)
    return exit_code


def _show_smoke(run: "RunResult") -> None:
    from orchestrator.cli import results

    say()
    for entry in run.entries:
        results.show_steps(run, entry)
        results.show_findings(entry)
        if entry.outcome.exception:
            show_error(entry.outcome.exception)
            say()

    results.show_gate_table(run)
    results.show_run_overrides(run)
    say((f"Run: {results.from_here(run.run_dir)}", "dim"))
    results.show_cards(run)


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
