"""runs and prune."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond


def runs(
    which: Annotated[str | None, typer.Argument(metavar="[NAME|RUN]", help="One model's runs, or one run.")] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", metavar="N", min=1, help="How many to list.")] = 20,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """List past runs with their pins and verdicts, or show one.

    \b
      orchestrator runs
      orchestrator runs qwen3-8b
      orchestrator runs 20261225T093000Z-smoke
    """
    from orchestrator.app import past_runs
    from orchestrator.cli.views.records import run_json, show_run, show_runs

    project = o.find_project(registry)
    if folder := past_runs.find_run(project, which) if which else None:
        results, summary = past_runs.results_of(folder), past_runs.summary_of(folder)
        return respond(as_json, run_json(summary, results), lambda: show_run(summary, results))
    found = past_runs.list_runs(project, which, limit)
    return respond(as_json, {"runs": found}, lambda: show_runs(found))


def prune(
    yes: Annotated[bool, typer.Option("--yes", help="Remove what is listed as spare.")] = False,
    days: Annotated[int, typer.Option("--keep-days", metavar="N", min=0, help="Runs younger than this stay.")] = 30,
    forget: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A registry that is gone for good; repeatable.")
    ] = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Show what takes the disk; with --yes, remove what nothing needs."""
    from orchestrator.app import prune as pruning
    from orchestrator.cli.views.records import show_pruned

    for path in forget or []:
        pruning.forget(path)
    found = pruning.prune(o.find_project(registry), remove=yes, days=days)
    return respond(as_json, found, lambda: show_pruned(found))
