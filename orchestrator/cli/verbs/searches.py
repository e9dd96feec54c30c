"""trial and bisect."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from orchestrator.causes import Cause
from orchestrator.cli import options as o
from orchestrator.cli.output import respond
from orchestrator.cli.progress import reporting
from orchestrator.errors import BadInput

if TYPE_CHECKING:
    from orchestrator.app.run.plan import Budget, Workload

_Speed = Literal["request", "decode", "prefill", "throughput"]
_Streams = Annotated[int | None, typer.Option(metavar="N", min=1, max=256, help="Requests in flight at once.")]
_Rounds = Annotated[int | None, typer.Option("--repeats", metavar="N", min=2, help="Rounds of requests in each load.")]
_StopFirst = Annotated[bool, typer.Option("--replace", help="Stop our server that holds the port.")]
_DEFAULT_BUDGET = "10"
_FEWEST_LOADS = 4  # the control and one variant, each twice


def trial(
    name: o.OptionalName = None,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try; repeatable.")] = None,
    auto: Annotated[bool, typer.Option("--auto", help="Choose what to vary, one setting at a time.")] = False,
    budget: Annotated[str | None, typer.Option(metavar="N|TIME", help="For --auto: loads (10), or such as 2h.")] = None,
    goal: Annotated[Literal[_Speed, "memory"] | None, typer.Option(help="The time of a request by default.")] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Gate the winner, and write it to the registry.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the loads and their time; do nothing.")] = False,
    detach: o.Detach = False,
    resume: o.Resume = False,
    lengths: o.Lengths = None,
    streams: _Streams = None,
    repeats: _Rounds = None,
    output_tokens: o.OutputTokens = None,
    prompt_tokens: o.PromptTokens = None,
    suites: o.Suites = None,
    baseline: o.Baseline = None,
    replace: _StopFirst = False,
    carry_on: o.CarryOn = None,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Is another pin, quant or flag as right as this entry, and faster?

    \b
      orchestrator trial qwen3-8b --vary engine=next --apply
      orchestrator trial qwen3-8b --vary quant=Q4_K_M,Q6_K --set gate.max_kl=0.05
      orchestrator trial qwen3-8b --auto --goal decode --budget 2h --detach
    """
    from orchestrator.app.experiments import forecast
    from orchestrator.app.experiments import trial as trying
    from orchestrator.app.run import runner
    from orchestrator.app.run.plan import Trial, Verb
    from orchestrator.cli.requests import request_from, start_from
    from orchestrator.cli.views import launch, searches
    from orchestrator.registry.overrides import parse_variants

    project = o.open_project(registry)
    if carry_on:
        sys.stdin.read()
        run = runner.handed_over(project, carry_on)
    else:
        workload, wanted = _workload(goal, lengths, streams, repeats, output_tokens), None
        if not resume or vary or auto or budget or workload != type(workload)():
            _require_one_way(name, bool(vary), auto, budget)
            limit = _budget(budget or _DEFAULT_BUDGET) if auto else None
            wanted = Trial(variants=parse_variants(vary or []), budget=limit, workload=workload)
        flags = {"prompt_tokens": prompt_tokens, "suites": suites, "baseline": baseline}
        request = request_from([name], None, assignments, start_from(False, replace), flags)
        plan = request.plan(Verb.TRIAL, trial=wanted, apply=apply)
        if dry_run:
            expected = forecast.forecast(project, plan, resume=resume)
            return respond(as_json, expected, lambda: searches.show_forecast(expected))
        run = trying.open_trial(project, plan, resume=resume)
    with reporting() as progress:
        if detach:
            return launch.respond_with_detached(runner.detach(project, run, progress), as_json)
        result = trying.trial(project, run, progress)
    return searches.respond_with_trial(result, run.folder, as_json)


def bisect(
    name: o.OptionalName = None,
    good: Annotated[str | None, typer.Option(metavar="X", help="A version, commit, archive or engine.")] = None,
    bad: Annotated[str | None, typer.Option(metavar="Y", help="Another, older or newer.")] = None,
    among: Annotated[
        list[str] | None, typer.Option(metavar="A,B|FILE", help="The builds to search, in order; repeatable.")
    ] = None,
    slower: Annotated[str | None, typer.Option(metavar="PERCENT", help="A build that loses more is bad.")] = None,
    goal: Annotated[_Speed | None, typer.Option(help="What --slower measures; a request by default.")] = None,
    detach: o.Detach = False,
    resume: o.Resume = False,
    lengths: o.Lengths = None,
    streams: _Streams = None,
    repeats: _Rounds = None,
    output_tokens: o.OutputTokens = None,
    prompt_tokens: o.PromptTokens = None,
    suites: o.Suites = None,
    require: o.Require = None,
    baseline: o.Baseline = None,
    replace: _StopFirst = False,
    carry_on: o.CarryOn = None,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Find the engine build at which an entry goes from good to bad.

    \b
      orchestrator bisect qwen3-8b --good b8646 --bad b9222
      orchestrator bisect qwen3-8b --good 82d6bb2 --bad master --slower 10
    """
    from orchestrator.app.experiments import bisect as bisecting
    from orchestrator.app.experiments.loads import open_search
    from orchestrator.app.run import runner
    from orchestrator.app.run.plan import Bisection, Verb
    from orchestrator.cli.requests import request_from, start_from
    from orchestrator.cli.views import launch, searches

    project = o.open_project(registry)
    if carry_on:
        sys.stdin.read()
        run = runner.handed_over(project, carry_on)
    else:
        workload, wanted = _workload(goal, lengths, streams, repeats, output_tokens), None
        if workload != type(workload)() and not slower:
            raise BadInput(Cause.USAGE, "Nothing is timed without --slower.", "Add it, such as --slower 10.")
        if not resume or good or bad or among or slower:
            if not (name and good and bad):
                raise BadInput(
                    Cause.USAGE, "bisect takes a NAME, --good and --bad.", "See `orchestrator bisect --help`."
                )
            share = _share(slower) if slower else None
            wanted = Bisection(good=good, bad=bad, among=_builds(among or []), slower=share, workload=workload)
        flags = {"prompt_tokens": prompt_tokens, "suites": suites, "require": require, "baseline": baseline}
        request = request_from([name], None, assignments, start_from(False, replace), flags)
        run = open_search(project, request.plan(Verb.BISECT, bisect=wanted), resume=resume)
    with reporting() as progress:
        if detach:
            return launch.respond_with_detached(runner.detach(project, run, progress), as_json)
        result = bisecting.bisect(project, run, progress)
    return searches.respond_with_bisection(result, run.folder, as_json)


def _require_one_way(name: str | None, varies: bool, auto: bool, budget: str | None) -> None:
    if not name or varies == auto:
        raise BadInput(
            Cause.USAGE, "trial takes a NAME, and either --vary or --auto.", "See `orchestrator trial --help`."
        )
    if budget and not auto:
        raise BadInput(Cause.USAGE, "--budget is for --auto.", "--dry-run shows how long these variants would take.")


def _workload(
    goal: str | None, lengths: str | None, streams: int | None, repeats: int | None, tokens: int | None
) -> "Workload":
    from orchestrator.app.run.plan import Workload
    from orchestrator.measure.tuning import Goal

    depths = tuple(o.positive_count("--lengths", word) for word in o.words(lengths))
    given: dict[str, Any] = {"lengths": depths, "streams": streams, "repeats": repeats, "output_tokens": tokens}
    return Workload(goal=Goal(goal or Goal.REQUEST), **{key: value for key, value in given.items() if value})


def _budget(text: str) -> "Budget":
    from orchestrator.app.run.plan import Budget
    from orchestrator.units import parse_duration

    count = re.fullmatch(r"\s*(\d{1,6})\s*(?:loads?)?\s*", text.lower())
    if count is None:
        return Budget(seconds=o.parsed("--budget", text, parse_duration))
    if int(count[1]) < _FEWEST_LOADS:
        hint = f"Give at least {_FEWEST_LOADS}, or a time such as {count[1]}h."
        raise BadInput(
            Cause.USAGE, f"A budget of {count[1]} loads cannot measure the control and a variant twice.", hint
        )
    return Budget(loads=int(count[1]))


def _share(text: str) -> float:
    percent = re.fullmatch(r"\s*(\d{1,2}(?:\.\d+)?)\s*%?\s*", text)
    if percent is None or float(percent[1]) < 1:
        raise BadInput(Cause.USAGE, f"--slower cannot be {text}.", "Give a percentage from 1 to 99, such as 10.")
    return float(percent[1]) / 100


def _builds(among: list[str]) -> list[str]:
    """A file has one on each line, and # starts a comment."""
    from orchestrator.files import read_text_file
    from orchestrator.units import MIB

    builds = []
    for text in among:
        if os.path.isfile(text):  # noqa: PTH113 - never raises, however long the list
            text = re.sub(r"(?m)(?:^|\s)#.*", "", read_text_file(Path(text), "list of builds", MIB).unix_text)
        builds += re.findall(r"[^\s,]+", text)
    if among and not builds:
        raise BadInput(Cause.USAGE, "--among names no build.", "List them in order, or leave it out.")
    return builds
