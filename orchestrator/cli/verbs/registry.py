"""init, add, list and show."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import Styled, respond, say, table

if TYPE_CHECKING:
    from orchestrator.app.overview import LastVerdict


def init(
    halo: Annotated[bool, typer.Option("--halo", help="The Strix Halo's registry, whatever this box is.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Write a starter registry here."""
    from orchestrator.app import entries

    path = entries.init(registry, halo)
    return respond(as_json, {"path": path.absolute()}, lambda: say(f"Wrote {path}. Next: orchestrator list"))


def add(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What to call it.")],
    repo: Annotated[str | None, typer.Option(metavar="OWNER/REPO[:QUANT]", help="Its hub repository.")] = None,
    quant: Annotated[str | None, typer.Option(metavar="QUANT", help="Which of the repository's quants.")] = None,
    file: Annotated[str | None, typer.Option(metavar="FILE", help="A file in the repository, or a local path.")] = None,
    engine: Annotated[str | None, typer.Option(metavar="NAME", help="An engine other than the default.")] = None,
    ctx: Annotated[str | None, typer.Option("--ctx", metavar="N", help="The context; 32K by default.")] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="The first free one by default.")] = None,
    kind: Annotated[Literal["chat", "embedding", "rerank"], typer.Option(help="What it serves.")] = "chat",
    twin: Annotated[bool, typer.Option(help="Whether it thinks, and so gets a -nothink twin.")] = True,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Register a model with its twin, a free port and a card.

    \b
      orchestrator add qwen3-14b --repo unsloth/Qwen3-14B-GGUF:Q4_K_M
    """
    from orchestrator.app import entries

    project = o.open_project(registry)
    keys = {"engine": engine, "kind": kind, "repo": repo, "quant": quant, "file": file}
    ctx_size = o.optional_count("--ctx", ctx)
    done = entries.add(project, name, twin=twin, **keys, ctx_size=ctx_size, n_parallel=1, port=port)

    def draw() -> None:
        where = project.registry.model(name).where
        say(f"Added {' and '.join(done.added)} on port {done.port} ({where}), and {done.card}.")
        say(f"Next: orchestrator fit {name}")

    return respond(as_json, done, draw)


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
        model, knobs, gate = found.target.model, found.target.knobs, found.last_gate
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
    from orchestrator.app.preview import preview
    from orchestrator.cli.views.launch import preview_json, show_command

    found = preview(o.open_project(registry).target(name, o.overrides_from(assignments)))
    return respond(as_json, preview_json(found), lambda: show_command(found))
