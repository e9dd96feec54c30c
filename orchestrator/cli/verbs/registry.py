"""init, add, list and show."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say, table
from orchestrator.errors import BadInput


def init(
    halo: Annotated[bool, typer.Option("--halo", help="The Strix Halo's registry, whatever this box is.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Write a starter registry here."""
    from orchestrator import settings
    from orchestrator.host.halo import halo_memory
    from orchestrator.registry.edit import write_starter

    path = registry or settings.models_toml() or Path("models.toml")
    write_starter(path, halo or halo_memory() is not None)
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
    from orchestrator.cards.update import update_cards
    from orchestrator.registry.edit import add_model
    from orchestrator.registry.load import NAME, load_registry
    from orchestrator.registry.values import NOTHINK

    if not (repo or file):
        raise BadInput("usage", "A model needs weights.", "Give --repo, --file or both.")
    if not NAME.fullmatch(name) or name.endswith(NOTHINK):
        raise BadInput(
            "bad_name", f"{name!r} cannot be a name.", "Use letters, digits and . _ + -; the twin is added for you."
        )
    repo, _, suffix = (repo or "").removeprefix("https://huggingface.co/").partition(":")
    values = {
        "engine": engine,
        "kind": None if kind == "chat" else kind,
        "repo": repo,
        "quant": quant or suffix,
        "file": str(Path(file).absolute()) if file and not repo and Path(file).exists() else file,
        "ctx_size": o.positive_count("--ctx", ctx) if ctx else 32768 if kind == "chat" else None,
        "n_parallel": 1,
        "port": port,
    }
    before = load_registry(registry)
    after = add_model(before, name, {key: value for key, value in values.items() if value}, twin and kind == "chat")
    added, model = [new for new in after.models if new not in before.models], after.model(name)
    card = update_cards(after, [name])[0].file.path

    def draw() -> None:
        say(f"Added {' and '.join(added)} on port {model.port} ({model.where}), and {card}.")
        say(f"Next: orchestrator fit {name}")

    return respond(as_json, {"added": added, "port": model.port, "card": card}, draw)


def list_models(registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """List the registry's models."""
    from orchestrator.engines import knobs_for
    from orchestrator.registry.load import load_registry
    from orchestrator.units import format_count

    loaded = load_registry(registry)
    models = [(model, knobs_for(model)) for model in loaded.models.values()]
    listed = [
        {"name": model.name, "engine": model.engine_spec.name, "port": knobs.port, "ctx_size": knobs.ctx_size}
        | {"reasoning": knobs.reasoning, "kind": model.kind, "primary": model.primary}
        | {"repo": model.repo, "quant": model.quant, "file": model.file}
        for model, knobs in models
    ]

    def draw() -> None:
        rows = [
            (
                model.name + " *" * model.primary,
                model.engine_spec.name,
                str(knobs.port),
                format_count(knobs.ctx_size) if knobs.ctx_size else "its own",
                knobs.thinking,
            )
            for model, knobs in models
        ]
        table(("Model", "Engine", "Port", "Context", "Reasoning"), rows)
        say((f"* runs first. From {'the packaged registry' if loaded.packaged else loaded.path}.", "dim"))

    return respond(as_json, {"registry": loaded.path, "models": listed}, draw)


def show(name: o.Name, registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Print the exact command line that a model is launched with."""
    from orchestrator.cli.views.launch import preview_json, show_command
    from orchestrator.registry.load import load_registry
    from orchestrator.smoke.preview import preview

    found = preview(load_registry(registry).model(name))
    return respond(as_json, preview_json(found), lambda: show_command(found))
