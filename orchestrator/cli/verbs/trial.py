"""The verb `trial`: try variants of an entry against the entry as it is."""

import re
import sys
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import structs

from orchestrator.causes import Cause
from orchestrator.cli.options import (
    Assignments,
    CommonOptions,
    GateOptions,
    LaunchOptions,
    LongRunOptions,
    Names,
    OptionGroup,
    WorkloadOptions,
    build_request,
    only,
    option,
    parse_value,
)
from orchestrator.cli.output import exit_code_for, print_json, say, show_progress, show_table
from orchestrator.cli.views import report_detached
from orchestrator.errors import BadInput
from orchestrator.units import counted, format_seconds, parse_duration

if TYPE_CHECKING:
    from orchestrator.app.experiments.forecast import Forecast
    from orchestrator.app.run.plan import Budget, Trial

_DEFAULT_BUDGET = "10"
_FEWEST_LOADS = 4  # the control and one variant, each twice


class _VariantOptions(OptionGroup, frozen=True):
    """These say which variants to try, and what makes one better."""

    names: Names = None
    every_entry: Annotated[bool, option("--all", "In place of NAME: every entry, one after another.")] = False
    vary: Annotated[
        list[str] | None, option("--vary", "A registry key, and the values to try; repeatable.", "KEY=A,B")
    ] = None
    auto: Annotated[bool, option("--auto", "Choose what to vary automatically, one setting at a time.")] = False
    budget: Annotated[
        str | None, option("--budget", "For --auto: a number of loads (10 by default), or a time such as 2h.", "N|TIME")
    ] = None
    goal: Annotated[
        Literal["request", "decode", "prefill", "throughput", "memory"] | None,
        option("--goal", "What to improve; the time of a whole request by default."),
    ] = None


def trial(
    *,
    variants: _VariantOptions,
    apply: Annotated[bool, option("--apply", "Gate the winner, and write it to the registry.")] = False,
    dry_run: Annotated[bool, option("--dry-run", "Show the loads and how long they would take; do nothing.")] = False,
    long_run: LongRunOptions,
    timing: WorkloadOptions,
    gate: Annotated[GateOptions, only("prompt_tokens", "suites", "baseline")],
    replace: Annotated[
        bool, option("--replace", "Stop your server that holds the port, and start it again at the end.")
    ] = False,
    assignments: Assignments = None,
    common: CommonOptions,
) -> int:
    """Try another engine, quant or flag: is it as correct, and faster?

    \b
      orchestrator trial --all --vary engine=next --apply
      orchestrator trial qwen3-8b --vary quant=Q4_K_M,Q6_K --set gate.max_kl=0.05
      orchestrator trial qwen3-8b --auto --goal decode --budget 2h --detach
    """
    from orchestrator.app.experiments import several
    from orchestrator.app.experiments.forecast import forecast, forecast_each
    from orchestrator.app.experiments.trial import open_trial, run_trial
    from orchestrator.app.run import runner
    from orchestrator.app.run.plan import Verb
    from orchestrator.cli.results import show_trial, trial_json
    from orchestrator.cli.trials import report_forecasts, report_trials

    project = common.open_project()
    if long_run.carry_on:
        sys.stdin.read()  # the command that detached us closes this pipe when the run is ours
        run = runner.handed_over(project, long_run.carry_on)
    else:
        wanted = _wanted_trial(variants, timing, long_run.resume)
        launch = LaunchOptions(replace=replace, assignments=assignments)
        names = dict.fromkeys(variants.names or [])
        plan = build_request(*names, launch=launch, gate=gate).plan(Verb.TRIAL, trial=wanted, apply=apply)
        if variants.every_entry:
            plan = several.for_every_entry(project, plan, resume=long_run.resume)
        stored = structs.replace(runner.planned(project, plan, resume=long_run.resume), apply=apply)
        if dry_run and several.is_of_several(stored):
            return report_forecasts(forecast_each(project, stored), several.left_out(project, stored), common.as_json)
        if dry_run:
            return _report_forecast(forecast(project, stored), common.as_json)
        if several.is_of_several(stored):
            run = several.open_trials(project, plan, resume=long_run.resume)
        else:
            run = open_trial(project, plan, resume=long_run.resume)

    if several.is_of_several(run.plan) and not long_run.detach:
        with show_progress() as progress:
            trials = several.run_trials(run, progress)
        return report_trials(trials, run, common.as_json)

    with show_progress() as progress:
        if long_run.detach:
            return report_detached(runner.detach(run, progress), common.as_json)
        result = run_trial(run, progress)

    folder = run.folder.entry(result.name)
    if common.as_json:
        print_json({**trial_json(result), "run_dir": run.folder.path, "report": folder.report_page})
    else:
        show_trial(result, folder)
    return exit_code_for(result.passed)


def _wanted_trial(variants: _VariantOptions, timing: WorkloadOptions, resume: bool) -> "Trial | None":
    """Return the trial that the options describe, or None if they only ask to resume the latest one."""
    from orchestrator.app.run.plan import Trial, Workload
    from orchestrator.registry.overrides import parse_variants

    workload = timing.workload(variants.goal)
    describes_a_trial = variants.vary or variants.auto or variants.budget or workload != Workload()
    if variants.every_entry and variants.names:
        raise BadInput(Cause.USAGE, "--all takes no NAME.", "Give only one of the two.")
    if resume and not describes_a_trial:
        return None
    if not (variants.names or variants.every_entry) or bool(variants.vary) == variants.auto:
        message = "trial takes a NAME or --all, and either --vary or --auto."
        raise BadInput(Cause.USAGE, message, "See `orchestrator trial --help`.")
    if variants.budget and not variants.auto:
        raise BadInput(Cause.USAGE, "--budget is for --auto.", "--dry-run shows how long these variants would take.")
    if variants.vary:
        return Trial(variants=parse_variants(variants.vary), workload=workload, every_entry=variants.every_entry)
    budget = _parse_budget(variants.budget or _DEFAULT_BUDGET)
    return Trial(budget=budget, workload=workload, every_entry=variants.every_entry)


def _parse_budget(text: str) -> "Budget":
    """Return a number of loads such as "12", or a time such as "2h"."""
    from orchestrator.app.run.plan import Budget

    count = re.fullmatch(r"\s*(\d{1,6})\s*(?:loads?)?\s*", text.lower())
    if count is None:
        return Budget(seconds=parse_value("--budget", text, parse_duration))
    loads = int(count[1])
    if loads < _FEWEST_LOADS:
        message = f"A budget of {loads} loads cannot measure the control and a variant twice."
        raise BadInput(Cause.USAGE, message, f"Give at least {_FEWEST_LOADS}, or a time such as {loads}h.")
    return Budget(loads=loads)


def _report_forecast(expected: "Forecast", as_json: bool) -> int:
    from orchestrator.cli.trials import forecast_json

    if as_json:
        print_json(forecast_json(expected))
    else:
        _show_forecast(expected)
    return 0


def _show_forecast(expected: "Forecast") -> None:
    from orchestrator.measure.tuning import label_of_changes

    rows = []
    for number, load in enumerate(expected.loads, 1):
        label = label_of_changes(load.set) if load.set else load.purpose
        duration = "unknown" if load.expected_s is None else format_seconds(load.expected_s)
        rows.append((str(number), label, duration))
    show_table(("Load", "Set-up", "Expected time"), rows)
    for label, reason in expected.not_loaded.items():
        say((f"{label} is not loaded: ", "yellow"), reason)
    if expected.budget:
        say("Each value is tried on the best set-up so far, until one is better or the budget ends.")

    loads = counted(len(expected.loads), "load")
    if expected.expected_s is None:
        say(f"{loads}. Their time is unknown until this entry has passed a gate here.")
    else:
        duration = format_seconds(expected.expected_s)
        say(f"{loads}, in about {duration} at the speeds of its last gate, apart from downloads.")
