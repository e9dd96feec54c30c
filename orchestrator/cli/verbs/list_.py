"""The verb `list`: show the registry's entries."""

from typing import TYPE_CHECKING

from orchestrator.cli.options import CommonOptions
from orchestrator.cli.output import Styled, print_json, say, show_table
from orchestrator.cli.views import JsonObject
from orchestrator.units import format_count

if TYPE_CHECKING:
    from orchestrator.app.overview import LastVerdict, Overview


def list_(*, common: CommonOptions) -> int:
    """List the registry's entries, with their state and their last gate."""
    from orchestrator.app.overview import overview

    project = common.open_project()
    overviews = overview(project)
    if common.as_json:
        print_json({"registry": project.path, "models": [_entry_json(listed) for listed in overviews]})
        return 0

    show_table(("Name", "Engine", "Port", "Context", "Reasoning", "State", "Last gate"), map(_entry_row, overviews))
    source = "the packaged registry" if project.packaged else project.path
    say((f"* marks the twin that `smoke` runs first. These entries are from {source}.", "dim"))
    return 0


def _entry_row(listed: "Overview") -> list[Styled]:
    entry = listed.target.entry
    knobs = listed.target.knobs
    name = entry.name
    if entry.primary:
        name += " *"
    context = format_count(knobs.ctx_size) if knobs.ctx_size else "model's own"
    state: Styled = ""
    if listed.running:
        state = ("running", "green")
    elif listed.steps_left:
        state = ("not ready", "yellow")
    elif listed.downloaded:
        state = "downloaded"
    return [name, entry.engine_spec.name, str(knobs.port), context, knobs.thinking, state, _gate_cell(listed.last_gate)]


def _gate_cell(gate: "LastVerdict | None") -> Styled:
    if gate is None:
        return ""
    if gate.outdated:
        return f"set-up changed since {gate.date}", "yellow"
    colour = "green" if gate.passed else "red"
    return f"{gate.verdict.removeprefix('gate ')}, {gate.date}", colour


def _entry_json(listed: "Overview") -> JsonObject:
    entry = listed.target.entry
    knobs = listed.target.knobs
    return {
        "name": entry.name,
        "engine": entry.engine_spec.name,
        "port": knobs.port,
        "ctx_size": knobs.ctx_size,
        "reasoning": knobs.reasoning,
        "kind": entry.kind,
        "primary": entry.primary,
        "repo": entry.repo,
        "quant": entry.quant,
        "file": entry.file,
        "downloaded": listed.downloaded,
        "running": listed.running,
        "needs": listed.steps_left,
        "last_gate": _gate_json(listed.last_gate),
    }


def _gate_json(gate: "LastVerdict | None") -> JsonObject | None:
    if gate is None:
        return None
    return {
        "verdict": gate.verdict,
        "passed": gate.passed,
        "date": gate.date,
        "run": gate.run,
        "outdated": gate.outdated,
        "waived": gate.waived,
    }
