"""The verb `import`: turn the models in another tool's file into entries."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import CommonOptions, option
from orchestrator.cli.output import exit_code_for, print_json, say
from orchestrator.cli.views import JsonObject

if TYPE_CHECKING:
    from orchestrator.app.entries import Imported


def import_(
    *,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A compose file, a systemd unit, llama-swap's YAML, a llama.cpp preset, or a recipe."
        ),
    ],
    dry_run: Annotated[bool, option("--dry-run", "Show the entries, and write nothing.")] = False,
    prefix: Annotated[str, option("--prefix", "Put this before every name.", "TEXT")] = "",
    engine: Annotated[str | None, option("--engine", "Use this engine, not the file's own.", "NAME")] = None,
    router_flags: Annotated[
        str | None, option("--router-flags", "For a preset: the flags on its router's command line.", "TEXT")
    ] = None,
    common: CommonOptions,
) -> int:
    """Register the servers in another tool's file.

    Nothing in the file is run, and no entry is overwritten.
    """
    from orchestrator.app import entries

    result = entries.import_file(
        common.open_project(), file, prefix=prefix, engine=engine, dry_run=dry_run, router_flags=router_flags
    )
    if common.as_json:
        print_json(_import_json(result))
    else:
        _show_import(result)
    return exit_code_for(bool(result.imported or result.existing))


def _show_import(result: "Imported") -> None:
    if result.dry_run and result.toml:
        say(result.toml)
    action = "would add" if result.dry_run else "added"
    for entry in result.entries:
        names = entry.name
        if entry.twin:
            names += f" and {entry.twin}"
        if entry.original != entry.name:
            names += f" (was {entry.original})"
        say((action, "green"), f" {names}")
        for note in entry.notes:
            say(f"  Note: {note}.")
        if entry.left_out:
            say(f"  Left out: {', '.join(entry.left_out)}.")
        for step in entry.steps_left:
            say(("  To do:", "yellow"), f" {step}")

    for skipped in result.skipped:
        say(("skipped", "yellow"), f" {skipped.name}\n  {skipped.reason}")
    if result.left_out:
        say(f"Left out of the whole file: {', '.join(result.left_out)}.")
    if result.existing:
        say("No entry is overwritten; --prefix imports under other names.")
    if result.dry_run or not result.imported:
        say("Nothing was written.")
    elif ready := [entry.name for entry in result.entries if entry.can_start]:
        say(f"Next: orchestrator smoke {ready[0]}")
    else:
        say(f"Next: supply what is missing above. `orchestrator show {result.imported[0]}` prints its command.")


def _import_json(result: "Imported") -> JsonObject:
    entries = []
    for entry in result.entries:
        entries.append(
            {
                "name": entry.name,
                "original": entry.original,
                "twin": entry.twin,
                "notes": entry.notes,
                "left_out": entry.left_out,
                "needs": entry.steps_left,
            }
        )
    return {
        "format": result.format,
        "dry_run": result.dry_run,
        "imported": result.imported,
        "entries": entries,
        "skipped": [{"name": skipped.name, "reason": skipped.reason} for skipped in result.skipped],
        "existing": result.existing,
        "left_out": result.left_out,
        "toml": result.toml,
    }
