"""init, add and remove."""

from typing import Annotated, Literal

import typer

from orchestrator.causes import Cause
from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say
from orchestrator.errors import BadInput

Kind = Literal["chat", "multimodal", "embedding", "rerank"]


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
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="What to call it.")] = None,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="A llama-server, vllm or docker command.")
    ] = None,
    repo: Annotated[str | None, typer.Option(metavar="OWNER/REPO[:QUANT]", help="Its hub repository, or page.")] = None,
    quant: Annotated[str | None, typer.Option("--quant", metavar="QUANT", help="Which of its quants.")] = None,
    file: Annotated[
        str | None, typer.Option("--file", metavar="FILE", help="A file in the repository, or a local file or folder.")
    ] = None,
    mmproj: Annotated[str | None, typer.Option(metavar="FILE", help="Its projector, if not the one beside it.")] = None,
    engine: Annotated[str | None, typer.Option(metavar="NAME", help="An engine other than the default.")] = None,
    ctx: Annotated[str | None, typer.Option("--ctx", metavar="N", help="The context; 32K by default.")] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="The first free one by default.")] = None,
    kind: Annotated[
        Kind, typer.Option("--kind", metavar="KIND", help="chat, multimodal, embedding or rerank.")
    ] = "chat",
    twin: Annotated[bool, typer.Option(help="Whether it thinks, and so gets a -nothink twin.")] = True,
    found: Annotated[bool, typer.Option("--found", help="List the GGUFs that other tools have downloaded.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Register a model, by its weights or by the command that you run.

    \b
      orchestrator add qwen3-14b --repo unsloth/Qwen3-14B-GGUF:Q4_K_M
      orchestrator add coder -- llama-server -hf ggml-org/gpt-oss-20b-GGUF -c 0
      orchestrator add --found
    """
    from orchestrator.app import entries
    from orchestrator.cli.views.moving import found_json, show_found

    project = o.open_project(registry)
    keys = {"repo": repo, "quant": quant, "file": file, "mmproj": mmproj}
    if found == bool(name):
        raise BadInput(Cause.USAGE, "Give a NAME, or else --found.", "See `orchestrator add --help`.")
    if not name:
        models = entries.found(project)
        return respond(as_json, found_json(models), lambda: show_found(models))
    if command and any([*keys.values(), ctx, port, kind != "chat"]):
        raise BadInput(Cause.USAGE, "A command brings its own weights and settings.", "Give only --engine before --.")
    if command:
        done = entries.add_command(project, name, command, engine)
    else:
        served = {"ctx_size": o.optional_count("--ctx", ctx), "n_parallel": 1, "port": port}
        done = entries.add(project, name, twin=twin, engine=engine, kind=kind, **keys, **served)

    def draw() -> None:
        where = project.registry.entry(name).where
        say(f"Added {' and '.join(done.added)} on port {done.port} ({where}), and {done.card}.")
        for note in done.notes:
            say((f"Note: {note}.", "yellow"))
        say(f"Next: orchestrator fit {name}")

    return respond(as_json, done, draw)


def remove(names: o.Names = None, registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Take a model and its twin out. Weights and cards stay."""
    from orchestrator.app import entries

    if not names:
        raise BadInput(Cause.USAGE, "Which model?", "Give a NAME from `orchestrator list`.")
    done = entries.remove(o.open_project(registry), names)

    def draw() -> None:
        say((done.toml, "dim"), "\n")
        say(f"Removed {', '.join(done.removed)}. Weights and cards stay: `prune` shows what they take.")

    return respond(as_json, done, draw)
