"""The verb `export`: write entries as a router's configuration, or one entry as a coding agent's settings."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.causes import Cause
from orchestrator.cli.options import BoxOptions, CommonOptions, Names, option
from orchestrator.cli.output import exit_code_for, print_json, say, show_progress
from orchestrator.cli.views import JsonObject
from orchestrator.errors import BadInput

if TYPE_CHECKING:
    from orchestrator.app.client_export import Directions
    from orchestrator.app.export import Export

_ROUTERS: tuple[Literal["llama-swap", "preset"], ...] = ("llama-swap", "preset")


def export(
    *,
    names: Names = None,
    to: Annotated[
        str, option("--to", "llama-swap, preset (llama-server's own), or a client such as claude-code.", "FORMAT")
    ],
    everything: Annotated[bool, option("--all", "Also export entries that have not passed, marked NOT GATED.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it here, in place of stdout.")
    ] = None,
    url: Annotated[
        str | None, option("--url", "Where the client reaches the server, if not at its port.", "URL")
    ] = None,
    guard: Annotated[
        bool,
        option("--guard/--no-guard", "Whether llama-swap loads through `serve`, which guards memory; yes by default."),
    ] = True,
    beside: Annotated[
        Path | None, option("--beside", "Your own llama-swap file, whose names the export keeps clear of.", "FILE")
    ] = None,
    standalone: Annotated[
        bool, option("--standalone", "Write llama-swap's only file, in which models that fit run together.")
    ] = False,
    box: BoxOptions,
    common: CommonOptions,
) -> int:
    """Write a router's or an agent's settings, for models that passed.

    \b
      orchestrator export --to llama-swap --output swap.yaml
      orchestrator export --to preset qwen3-8b > models.ini
      orchestrator export --to claude-code qwen3-8b
    """
    from orchestrator.app.client_export import export_settings
    from orchestrator.app.export import export_entries

    if (beside or standalone) and to != "llama-swap":
        raise BadInput(Cause.USAGE, "--beside and --standalone are for llama-swap's file.", "Leave them out.")
    if beside and standalone:
        raise BadInput(Cause.USAGE, "A --standalone file cannot be loaded --beside another.", "Give one of the two.")
    project = common.open_project()
    planned_box = box.planned_box(project)
    directions = None
    if to in _ROUTERS:
        if url:
            raise BadInput(Cause.USAGE, "--url is for a client's settings.", "Leave it out.")
        with show_progress() as progress:
            result = export_entries(
                project,
                to,
                names or [],
                progress,
                everything=everything,
                path=output,
                box=planned_box,
                guard=guard,
                standalone=standalone,
                beside=beside,
            )
    else:
        _require_client(to)
        if planned_box or not guard:
            raise BadInput(Cause.USAGE, "--no-guard and another box are for a router's file.", "Leave them out.")
        if not names or len(names) > 1:
            raise BadInput(Cause.USAGE, "A client's settings are for one entry.", f"Name it: export --to {to} NAME")
        result, directions = export_settings(project, to, names[0], everything=everything, path=output, url=url)

    if common.as_json:
        print_json(_export_json(result) | _directions_json(directions))
    else:
        if not output:
            sys.stdout.buffer.write(result.text.encode())  # its reader expects UTF-8, whatever this console's code page
            sys.stdout.flush()
        _show_summary(result, output)
        if directions:
            _show_directions(directions, output)
    return exit_code_for(result.passed)


def _require_client(name: str) -> None:
    from orchestrator.measure.clients.profile import client_names

    if name not in client_names():
        formats = ", ".join([*_ROUTERS, *client_names()])
        raise BadInput(Cause.USAGE, f"--to cannot be {name}.", f"Choose one of {formats}.")


def _show_directions(directions: "Directions", output: Path | None) -> None:
    """Say where a client's settings go, and what they rest on."""
    limits = (
        f"The context is {directions.context_tokens:,} tokens, of which a reply may take {directions.output_tokens:,}."
    )
    for note in [limits, *directions.notes]:
        say(note, stderr=True)
    if not output or output.expanduser().absolute() != Path(directions.path).expanduser():
        say(f"These settings go in {directions.path}", stderr=True)
    for path, values in directions.additions.items():
        say(f"Add to {path}: {json.dumps(values)}", stderr=True)
    say("Start the client with: ", (directions.start, "bold"), stderr=True)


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


def _directions_json(directions: "Directions | None") -> JsonObject:
    if directions is None:
        return {}
    return {
        "path": directions.path,
        "start": directions.start,
        "additions": directions.additions,
        "context_tokens": directions.context_tokens,
        "output_tokens": directions.output_tokens,
        "timeout_s": directions.timeout_s,
        "timeout_is_measured": directions.timeout_is_measured,
        "notes": directions.notes,
    }
