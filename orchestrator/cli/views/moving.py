"""What was found, imported and exported."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cli.output import say
from orchestrator.runs.records import to_plain
from orchestrator.units import format_bytes

if TYPE_CHECKING:
    from orchestrator.app.entries import FoundModels, Imported
    from orchestrator.app.export import Export


def found_json(models: "FoundModels") -> object:
    return {"found": [to_plain(one) | {"entries": entries} for one, entries in models]}


def show_found(models: "FoundModels") -> None:
    if not models:
        say("No GGUF is in the caches of Hugging Face, llama.cpp, LM Studio or Ollama.")
        return
    for one, entries in models:
        used = f", in the registry as {', '.join(entries)}" if entries else ""
        say((one.name, "bold"), f"  {format_bytes(one.size_bytes)}, {one.source}{used}")
        say((f"  {shlex.quote(str(one.path))}", "dim"))
    say("\nTo use one where it lies: orchestrator add NAME --file PATH")


def show_imported(done: "Imported") -> None:
    if done.dry_run and done.toml:
        say(done.toml)
    for entry in done.entries:
        names = " and ".join(filter(None, (entry.name, entry.twin)))
        was = f" (was {entry.original})" if entry.original != entry.name else ""
        say(("would add" if done.dry_run else "added", "green"), f" {names}{was}")
        for note in entry.notes:
            say(f"  Note: {note}.")
        if entry.left_out:
            say(f"  Left out: {', '.join(entry.left_out)}.")
    for skipped in done.skipped:
        say(("skipped", "yellow"), f" {skipped.name}\n  {skipped.reason}")
    if done.left_out:
        say(f"Left out of the whole file: {', '.join(done.left_out)}.")
    if done.existing:
        say("No entry is overwritten; --prefix imports under other names.")
    if done.dry_run or not done.imported:
        say("Nothing was written.")
    else:
        say(f"Next: orchestrator smoke {done.imported[0]}")


def show_export(done: "Export", output: Path | None) -> None:
    """On standard error, since standard output may be the file."""
    by_reason: dict[str, list[str]] = {}
    for skipped in done.skipped:
        by_reason.setdefault(skipped.reason, []).append(skipped.name)
    for reason, names in by_reason.items():
        say(("skipped", "yellow"), f" {', '.join(names)}\n  {reason}", stderr=True)
    for warning in done.warnings:
        say((f"Warning: {warning}.", "yellow"), stderr=True)
    if done.not_gated:
        say((f"Marked NOT GATED: {', '.join(done.not_gated)}.", "yellow"), stderr=True)
    if done.exported:
        say(f"Exported {', '.join(done.exported)}{f' to {output}' if output else ''}.", stderr=True)
    if done.missing:
        say((f"Could not export {', '.join(done.missing)}.", "red"), stderr=True)
    if not done.passed:
        say("`orchestrator smoke NAME` gates a model, and --all exports those that have not passed.", stderr=True)
    if output and not done.passed:
        say(f"{output} is left as it was." if output.exists() else "Nothing was written.", stderr=True)
