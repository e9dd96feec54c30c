"""The verb `export`: write entries as a router's configuration."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.cli.options import BoxOptions, CommonOptions, Names, option
from orchestrator.cli.output import exit_code_for, print_json, say, show_progress
from orchestrator.cli.views import JsonObject

if TYPE_CHECKING:
    from orchestrator.app.export import Export


def export(
    *,
    names: Names = None,
    to: Annotated[Literal["llama-swap", "preset"], option("--to", "The format: preset is llama-server's own.")],
    everything: Annotated[bool, option("--all", "Also export entries that have not passed, marked NOT GATED.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it here, in place of stdout.")
    ] = None,
    guard: Annotated[
        bool,
        option("--guard/--no-guard", "Whether llama-swap loads through `serve`, which guards memory; yes by default."),
    ] = True,
    box: BoxOptions,
    common: CommonOptions,
) -> int:
    """Write a router configuration of the models that passed the gate.

    \b
      orchestrator export --to llama-swap --output swap.yaml
      orchestrator export --to preset qwen3-8b > models.ini
    """
    from orchestrator.app.export import export_entries

    project = common.open_project()
    planned_box = box.planned_box(project)
    with show_progress() as progress:
        result = export_entries(
            project, to, names or [], progress, everything=everything, path=output, box=planned_box, guard=guard
        )

    if common.as_json:
        print_json(_export_json(result))
    else:
        if not output:
            sys.stdout.buffer.write(result.text.encode())  # a router reads UTF-8, whatever this console's code page
            sys.stdout.flush()
        _show_summary(result, output)
    return exit_code_for(result.passed)


def _show_summary(result: "Export", output: Path | None) -> None:
    """Say what was and was not exported. It goes to stderr, since stdout may be the exported file."""
    skipped_by_reason: dict[str, list[str]] = {}
    for skipped in result.skipped:
        skipped_by_reason.setdefault(skipped.reason, []).append(skipped.name)
    for reason, names in skipped_by_reason.items():
        say(("skipped", "yellow"), f" {', '.join(names)}\n  {reason}", stderr=True)
    for warning in result.warnings:
        say((f"Warning: {warning}.", "yellow"), stderr=True)
    if result.not_gated:
        say((f"Marked NOT GATED: {', '.join(result.not_gated)}.", "yellow"), stderr=True)
    if result.exported:
        destination = f" to {output}" if output else ""
        say(f"Exported {', '.join(result.exported)}{destination}.", stderr=True)
    if result.missing:
        say((f"Could not export {', '.join(result.missing)}.", "red"), stderr=True)
    if result.passed:
        return

    say("`orchestrator smoke NAME` gates a model, and --all exports those that have not passed.", stderr=True)
    if output and output.exists():
        say(f"{output} is left as it was.", stderr=True)
    elif output:
        say("Nothing was written.", stderr=True)


def _export_json(result: "Export") -> JsonObject:
    return {
        "format": result.format,
        "exported": result.exported,
        "not_gated": result.not_gated,
        "skipped": [{"name": skipped.name, "reason": skipped.reason} for skipped in result.skipped],
        "missing": result.missing,
        "warnings": result.warnings,
        "sets": result.sets,
        "text": result.text,
    }
