"""import and export."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond
from orchestrator.cli.progress import reporting


def import_file(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="llama-swap's YAML, a llama.cpp preset or a recipe.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the entries, and write nothing.")] = False,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Put this before every name.", show_default=False)] = "",
    engine: Annotated[str | None, typer.Option(metavar="NAME", help="Use this engine, not the file's own.")] = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Register the models of a llama-swap file, a preset or a recipe.

    Nothing in the file is run, and no entry is overwritten.
    """
    from orchestrator.app import entries
    from orchestrator.cli.views.moving import show_imported

    done = entries.import_file(o.open_project(registry), file, prefix=prefix, engine=engine, dry_run=dry_run)
    return respond(as_json, done, lambda: show_imported(done), int(not (done.imported or done.existing)))


def export(
    to: Annotated[Literal["llama-swap", "preset"], typer.Option(help="The format.", show_default=False)],
    names: o.Names = None,
    everything: Annotated[bool, typer.Option("--all", help="Those that have not passed too, marked.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it here.")] = None,
    guard: Annotated[bool, typer.Option(help="Whether llama-swap launches through `serve`.")] = True,
    box: o.BoxName = None,
    memory: o.Memory = None,
    gpu: o.Gpus = None,
    host_memory: o.HostMemory = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Write the models that have passed the gate for a router.

    \b
      orchestrator export --to llama-swap --output swap.yaml
      orchestrator export --to preset qwen3-8b > models.ini
    """
    from orchestrator.app import export as exporting
    from orchestrator.cli.views.moving import show_export

    project = o.open_project(registry)
    planned = o.planned_box(project, box, memory, gpu, host_memory)
    with reporting() as progress:
        done = exporting.export(
            project, to, names or [], progress, everything=everything, path=output, box=planned, guard=guard
        )

    def draw() -> None:
        if not output:
            sys.stdout.buffer.write(done.text.encode())  # a router reads UTF-8, whatever this console's code page
            sys.stdout.flush()
        show_export(done, output)

    return respond(as_json, done, draw, int(not done.passed))
