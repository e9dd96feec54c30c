"""The verb `bisect`: find the engine's build at which an entry broke."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from orchestrator.causes import Cause
from orchestrator.cli.options import (
    Assignments,
    CommonOptions,
    GateOptions,
    LaunchOptions,
    LongRunOptions,
    OptionalName,
    OptionGroup,
    StopFirst,
    WorkloadOptions,
    build_request,
    only,
    option,
)
from orchestrator.cli.output import print_json, show_progress
from orchestrator.cli.views import report_detached
from orchestrator.errors import BadInput
from orchestrator.files import read_text_file
from orchestrator.units import MIB

if TYPE_CHECKING:
    from orchestrator.app.run.plan import Bisection


class _SearchOptions(OptionGroup, frozen=True):
    """These say which builds to search, and what makes one bad."""

    name: OptionalName = None
    good: Annotated[str | None, option("--good", "A build that works: a version, commit, archive or engine.", "X")] = (
        None
    )
    bad: Annotated[str | None, option("--bad", "A build that does not. It may be older or newer.", "Y")] = None
    among: Annotated[list[str] | None, option("--among", "The builds to search, in order; repeatable.", "A,B|FILE")] = (
        None
    )
    slower: Annotated[
        str | None, option("--slower", "Count a build as bad if it is more than this much slower.", "PERCENT")
    ] = None
    goal: Annotated[
        Literal["request", "decode", "prefill", "throughput"] | None,
        option("--goal", "What --slower measures; the time of a whole request by default."),
    ] = None


def bisect(
    *,
    search: _SearchOptions,
    long_run: LongRunOptions,
    timing: WorkloadOptions,
    gate: Annotated[GateOptions, only("prompt_tokens", "suites", "require", "baseline")],
    replace: StopFirst = False,
    assignments: Assignments = None,
    common: CommonOptions,
) -> int:
    """Find the engine build at which an entry goes from good to bad.

    \b
      orchestrator bisect qwen3-8b --good b8646 --bad b9222
      orchestrator bisect qwen3-8b --good 82d6bb2 --bad master --slower 10
    """
    from orchestrator.app.experiments.bisect import run_bisection
    from orchestrator.app.experiments.loads import open_experiment
    from orchestrator.app.run import runner
    from orchestrator.app.run.plan import Verb
    from orchestrator.cli.results import bisection_json, show_bisection

    project = common.open_project()
    if long_run.carry_on:
        sys.stdin.read()  # the command that detached us closes this pipe when the run is ours
        run = runner.handed_over(project, long_run.carry_on)
    else:
        wanted = _wanted_bisection(search, timing, long_run.resume)
        launch = LaunchOptions(replace=replace, assignments=assignments)
        plan = build_request(search.name, launch=launch, gate=gate).plan(Verb.BISECT, bisect=wanted)
        run = open_experiment(project, plan, resume=long_run.resume)

    with show_progress() as progress:
        if long_run.detach:
            return report_detached(runner.detach(run, progress), common.as_json)
        result = run_bisection(run, progress)

    folder = run.folder.entry(result.name)
    if common.as_json:
        print_json({**bisection_json(result), "run_dir": run.folder.path, "report": folder.report_markdown})
    else:
        show_bisection(result, folder)
    return 0


def _wanted_bisection(search: _SearchOptions, timing: WorkloadOptions, resume: bool) -> "Bisection | None":
    """Return the bisection that the options describe, or None if they only ask to resume the latest one."""
    from orchestrator.app.run.plan import Bisection, Workload

    workload = timing.workload(search.goal)
    if workload != Workload() and not search.slower:
        raise BadInput(Cause.USAGE, "Nothing is timed without --slower.", "Add it, such as --slower 10.")
    if resume and not (search.good or search.bad or search.among or search.slower):
        return None
    if not (search.name and search.good and search.bad):
        raise BadInput(Cause.USAGE, "bisect takes a NAME, --good and --bad.", "See `orchestrator bisect --help`.")
    slower = _parse_slower(search.slower) if search.slower else None
    among = _read_builds(search.among or [])
    return Bisection(good=search.good, bad=search.bad, among=among, slower=slower, workload=workload)


def _parse_slower(text: str) -> float:
    """Return a percentage such as "10" or "10%" as a fraction."""
    percent = re.fullmatch(r"\s*(\d{1,2}(?:\.\d+)?)\s*%?\s*", text)
    if percent is None or float(percent[1]) < 1:
        raise BadInput(Cause.USAGE, f"--slower cannot be {text}.", "Give a percentage from 1 to 99, such as 10.")
    return float(percent[1]) / 100


def _read_builds(among: list[str]) -> list[str]:
    """Return the builds that --among names. Each value is a list with commas, or a file in which # starts a comment."""
    builds = []
    for text in among:
        if os.path.isfile(text):  # noqa: PTH113 - unlike Path.is_file, it never raises, however long the list
            contents = read_text_file(Path(text), "list of builds", MIB).unix_text
            text = re.sub(r"(?m)(?:^|\s)#.*", "", contents)
        builds += re.findall(r"[^\s,]+", text)
    if among and not builds:
        raise BadInput(Cause.USAGE, "--among names no build.", "List them in order, or leave it out.")
    return builds
