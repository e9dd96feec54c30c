"""list and show."""

from typing import TYPE_CHECKING

from orchestrator.cli import options as o
from orchestrator.cli.output import Styled, respond, say, table

if TYPE_CHECKING:
    from orchestrator.app.overview import LastVerdict


def _last_gate(gate: "LastVerdict | None") -> Styled:
    if gate is None:
        return ""
    if gate.outdated:
        return f"changed since {gate.date}", "yellow"
    return f"{gate.verdict.removeprefix('gate ')}, {gate.date}", "green" if gate.passed else "red"


def list_models(registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """List the registry's models: downloaded, running and last gated."""
    from orchestrator.app.overview import overview
    from orchestrator.units import format_count

    project = o.open_project(registry)
    listed, rows = [], []
    for found in overview(project):
        model, knobs, gate = found.target.entry, found.target.knobs, found.last_gate
        listed.append(
            {"name": model.name, "engine": model.engine_spec.name, "port": knobs.port, "ctx_size": knobs.ctx_size}
            | {"reasoning": knobs.reasoning, "kind": model.kind, "primary": model.primary}
            | {"repo": model.repo, "quant": model.quant, "file": model.file}
            | {"downloaded": found.downloaded, "running": found.running, "last_gate": gate}
        )
        context = format_count(knobs.ctx_size) if knobs.ctx_size else "its own"
        name = f"{model.name} *" if model.primary else model.name
        here: Styled = ("running", "green") if found.running else "yes" * found.downloaded
        rows.append((name, model.engine_spec.name, str(knobs.port), context, knobs.thinking, here, _last_gate(gate)))

    def draw() -> None:
        table(("Model", "Engine", "Port", "Context", "Reasoning", "Here", "Last gate"), rows)
        source = "the packaged registry" if project.packaged else project.path
        say((f"* runs first. From {source}.", "dim"))

    return respond(as_json, {"registry": project.path, "models": listed}, draw)


def show(name: o.Name, assignments: o.Set = None, registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Print the exact command line that a model is launched with."""
    from orchestrator.app.overview import preview
    from orchestrator.cli.views.launch import preview_json, show_command

    found = preview(o.open_project(registry).target(name, o.overrides_from(assignments)))
    return respond(as_json, preview_json(found), lambda: show_command(found))
