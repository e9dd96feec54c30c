"""smoke."""

import sys
from typing import Annotated

import typer

from orchestrator.cli import options as o
from orchestrator.cli.progress import reporting


def smoke(
    names: o.Names = None,
    full: Annotated[bool, typer.Option("--full", help="After a passed gate, run extract-full.")] = False,
    bench: Annotated[bool, typer.Option("--bench", help="After a passed gate, run the speed grid.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and do nothing.")] = False,
    detach: o.Detach = False,
    resume: o.Resume = False,
    corpus: o.CorpusName = None,
    prompt_tokens: o.PromptTokens = None,
    suites: o.Suites = None,
    require: o.Require = None,
    keep_going: o.KeepGoing = False,
    junit: o.Junit = None,
    preset: o.Preset = None,
    lengths: o.Lengths = None,
    contents: o.Contents = None,
    streams: o.Streams = None,
    repeats: o.Repeats = None,
    output_tokens: o.OutputTokens = None,
    replace: o.Replace = False,
    ignore_gate: o.IgnoreGate = False,
    force: o.Force = False,
    health_timeout: o.HealthTimeout = None,
    carry_on: o.CarryOn = None,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Install, fit, download, serve and gate each twin; update the card.

    With no name it runs the tiny default pair, which any CPU can serve.

    \b
      orchestrator smoke
      orchestrator smoke deepseek-v4-flash --full --corpus edgar --detach
      orchestrator smoke --resume
    """
    from orchestrator.app import measuring
    from orchestrator.app.junit import junit_report
    from orchestrator.cli.requests import grid_from, request_from, start_from
    from orchestrator.cli.views import launch, results
    from orchestrator.measure.grid import PRESETS

    if carry_on:
        sys.stdin.read()
        with junit_report(junit, "smoke") as report, reporting() as progress:
            result = measuring.carry_on(o.open_project(registry), carry_on, progress)
            report(result)
        return results.respond_with_smoke(result, as_json)

    flags = {
        "corpus": corpus,
        "prompt_tokens": prompt_tokens,
        "suites": suites,
        "require": require,
        "keep_going": keep_going,
    }
    with junit_report(None if dry_run else junit, "smoke") as report:
        project = o.open_project(registry)
        grid = grid_from(preset, lengths, contents, streams, repeats=repeats, output_tokens=output_tokens)
        if bench and not grid:
            grid = PRESETS["quick"]
        start = start_from(force, replace, health_timeout)
        request = request_from(names or [], None, assignments, start, flags, ignore_gate)
        plan = measuring.plan_smoke(project, request, full=full, grid=grid, resume=resume)
        if dry_run:
            return launch.respond_with_dry_run(measuring.dry_run(project, plan, resume=resume), as_json)
        with reporting() as progress:
            if detach:
                detached = measuring.detach(project, plan, progress, resume=resume, junit=junit)
                return launch.respond_with_detached(detached, as_json)
            result = measuring.smoke(project, plan, progress, resume=resume)
        report(result)
    return results.respond_with_smoke(result, as_json)
