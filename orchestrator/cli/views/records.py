"""Past runs, and what takes the disk."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from orchestrator.app.past_runs import PastEntry, PastRun
from orchestrator.app.prune import Pruned, Usage
from orchestrator.app.run.record import RunResult
from orchestrator.cli.output import Styled, say, show_error, show_overrides, table
from orchestrator.cli.views.results import show_gate, show_steps
from orchestrator.reports.cards.tables import flags_of, short_pin
from orchestrator.runs.records import to_plain
from orchestrator.units import counted, format_bytes, listed


def _verdict(model: PastEntry) -> Styled:
    return model.verdict, {True: "green", False: "red", None: "yellow"}[model.passed]


def show_runs(runs: list[PastRun]) -> None:
    for run in runs:
        pins = dict.fromkeys(short_pin(model.pin) for model in run.models if model.pin)
        say((run.id, "bold"), (f"  {listed(list(pins))}".rstrip(), "dim"))
        for model in run.models:
            say(f"  {model.name}{' (with --set)' if run.set else ''}: ", _verdict(model))
        if not run.models:
            say(("  its records are damaged", "yellow"))
    if not runs:
        say("There is no run yet.")


def run_json(run: PastRun, results: RunResult) -> dict[str, Any]:
    models = {model.name: to_plain(model) for model in run.models}
    for entry in results.entries:
        models[entry.name] |= {"error": entry.outcome.error, "launch": entry.launch} | entry.steps
    return {**to_plain(run), "models": list(models.values())}


def show_run(run: PastRun, results: RunResult) -> None:
    say((run.id, "bold"), f", {run.state}\n", (str(run.run_dir), "dim"))
    show_overrides(run.set)
    ended = {entry.name: entry for entry in results.entries}
    for model in run.models:
        say("\n", (f"{model.name}: ", "bold"), _verdict(model))
        entry = ended.get(model.name)
        facts = {"pin": model.pin, "weights": model.weights, "flags": entry and entry.launch and flags_of(entry.launch)}
        table(None, [(label, text) for label, text in facts.items() if text])
        say()
        if entry and entry.gate:
            show_gate(entry.gate)
        if entry:
            show_steps(results, entry)
        if entry and entry.outcome.exception:
            show_error(entry.outcome.exception)


def _runs_together(items: list[Usage]) -> list[Usage]:
    """One line for all the runs that stay for one reason, and one for those that may go."""
    runs: dict[str | None, list[Usage]] = defaultdict(list)
    lines = [item for item in items if item.kind != "runs"]
    for item in items:
        if item.kind == "runs":
            runs[item.kept].append(item)
    for alike in runs.values():
        name = alike[0].name if len(alike) == 1 else counted(len(alike), "run")
        lines.append(replace(alike[0], name=name, size_bytes=sum(item.size_bytes for item in alike)))
    return lines


def show_pruned(found: Pruned) -> None:
    rows: list[list[Styled]] = []
    for item in _runs_together(found.items):
        fate = (f"stays: {item.kept}", "dim") if item.kept else ("removed" if found.removed else "spare", "yellow")
        name = short_pin(item.name) if item.kind == "engines" else item.name
        rows.append([item.kind, name, format_bytes(item.size_bytes), fate])
    table(("Kind", "What", "Size", ""), rows)
    for note in found.notes:
        say(("warning: ", "bold yellow"), note)
    if all(item.kept for item in found.items):
        say("Nothing is spare.")
    elif found.removed:
        say(f"Freed {format_bytes(found.freed_bytes)}.")
    else:
        say(f"`orchestrator prune --yes` removes what is spare, and frees {format_bytes(found.freed_bytes)}.")
