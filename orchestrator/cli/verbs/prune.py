"""The verb `prune`: show what takes the disk, and remove what nothing needs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec.structs import replace

from orchestrator.cli.options import CommonOptions, count_option, option
from orchestrator.cli.output import Styled, print_json, say, show_table, show_warning
from orchestrator.cli.views import JsonObject
from orchestrator.units import counted, format_bytes

if TYPE_CHECKING:
    from orchestrator.app.prune import Pruned, Usage


def prune(
    *,
    yes: Annotated[bool, option("--yes", "Remove what is listed as not needed.")] = False,
    days: Annotated[int, count_option("--keep-days", "Keep runs younger than this; 30 by default.", least=0)] = 30,
    gone: Annotated[
        list[Path] | None,
        option("--forget", "Stop keeping files for this registry, which is gone for good; repeatable.", "FILE"),
    ] = None,
    common: CommonOptions,
) -> int:
    """Show what takes the disk; with --yes, remove what nothing needs."""
    from orchestrator.app.prune import forget, prune_files

    for registry in gone or []:
        forget(registry)
    pruned = prune_files(common.find_project(), remove=yes, days=days)
    if common.as_json:
        items = [_usage_json(usage) for usage in pruned.items]
        print_json(
            {"items": items, "freed_bytes": pruned.freed_bytes, "removed": pruned.removed, "notes": pruned.notes}
        )
    else:
        _show_pruned(pruned)
    return 0


def _show_pruned(pruned: "Pruned") -> None:
    rows = [_usage_row(usage, pruned.removed) for usage in _with_runs_summed(pruned.items)]
    show_table(("Kind", "Name", "Size", "State"), rows)
    for note in pruned.notes:
        show_warning(note)
    freed = format_bytes(pruned.freed_bytes)
    if all(usage.kept for usage in pruned.items):
        say("There is nothing to remove.")
    elif pruned.removed:
        say(f"Freed {freed}.")
    else:
        say(f"`orchestrator prune --yes` removes what is not needed, and frees {freed}.")


def _with_runs_summed(usages: list["Usage"]) -> list["Usage"]:
    """Return the usages with one line for all the runs that stay for the same reason, and one for those that may go."""
    lines = []
    runs_by_reason: dict[str | None, list[Usage]] = {}
    for usage in usages:
        if usage.kind == "runs":
            runs_by_reason.setdefault(usage.kept, []).append(usage)
        else:
            lines.append(usage)
    for runs in runs_by_reason.values():
        if len(runs) == 1:
            lines.append(runs[0])
        else:
            size_bytes = sum(run.size_bytes for run in runs)
            lines.append(replace(runs[0], name=counted(len(runs), "run"), size_bytes=size_bytes))
    return lines


def _usage_row(usage: "Usage", was_removed: bool) -> list[Styled]:
    from orchestrator.reports.cards.tables import short_pin

    name = usage.name
    if usage.kind == "engines":
        name = short_pin(name)
    if usage.kept:
        state = (f"kept: {usage.kept}", "dim")
    elif was_removed:
        state = ("removed", "yellow")
    else:
        state = ("not needed", "yellow")
    return [usage.kind, name, format_bytes(usage.size_bytes), state]


def _usage_json(usage: "Usage") -> JsonObject:
    return {
        "kind": usage.kind,
        "name": usage.name,
        "path": usage.path,
        "size_bytes": usage.size_bytes,
        "kept": usage.kept,
    }
