"""The verb `add`: write a new entry to the registry, or list weights that could become one."""

import shlex
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.causes import Cause
from orchestrator.cli.options import CommonOptions, option, optional_count, overrides_from
from orchestrator.cli.output import print_json, say
from orchestrator.errors import BadInput
from orchestrator.units import format_bytes

if TYPE_CHECKING:
    from orchestrator.app.entries import Added, FoundModels


def add(
    *,
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="What to call the new entry.")] = None,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="A llama-server, vllm or docker command.")
    ] = None,
    repo: Annotated[
        str | None, option("--repo", "Its Hugging Face repository, or the address of that page.", "OWNER/REPO[:QUANT]")
    ] = None,
    quant: Annotated[str | None, option("--quant", "Which quant to take, such as Q4_K_M.", "QUANT")] = None,
    file: Annotated[
        str | None, option("--file", "A file in the repository, or a local file or folder.", "FILE")
    ] = None,
    mmproj: Annotated[
        str | None, option("--mmproj", "The projector for images, if it is not beside the weights.", "FILE")
    ] = None,
    engine: Annotated[str | None, option("--engine", "An engine other than the registry's default.", "NAME")] = None,
    ctx: Annotated[str | None, option("--ctx", "The context, in tokens; 32K by default.", "N")] = None,
    port: Annotated[int | None, option("--port", "The port to serve on; the first free one by default.", "N")] = None,
    kind: Annotated[
        Literal["chat", "multimodal", "embedding", "rerank"] | None,
        option("--kind", "chat (the default), multimodal, embedding or rerank.", "KIND"),
    ] = None,
    twin: Annotated[
        bool | None,
        option("--twin/--no-twin", "Also add NAME-nothink, with thinking off. On by default, except with a COMMAND."),
    ] = None,
    assignments: Annotated[
        list[str] | None, option("--set", "Write any other registry key; repeatable.", "KEY=VALUE")
    ] = None,
    list_found: Annotated[bool, option("--found", "List the GGUFs that other tools have downloaded.")] = False,
    common: CommonOptions,
) -> int:
    """Register a model by its weights, its command or a shipped name.

    \b
      orchestrator add deepseek-v4-flash
      orchestrator add qwen3-14b --repo unsloth/Qwen3-14B-GGUF:Q4_K_M
      orchestrator add coder -- llama-server -hf ggml-org/gpt-oss-20b-GGUF -c 0
      orchestrator add --found
    """
    from orchestrator.app import entries

    project = common.open_project()
    if list_found and not name:
        _report_found(entries.downloads_of_other_tools(project), common.as_json)
        return 0
    if list_found or not name:
        raise BadInput(Cause.USAGE, "Give a NAME, or else --found.", "See `orchestrator add --help`.")

    if command and any([repo, quant, file, mmproj, ctx, port, kind, assignments]):
        raise BadInput(Cause.USAGE, "A command brings its own weights and settings.", "Give only --engine before --.")
    if command:
        added = entries.add_command(project, name, command, engine, twin=bool(twin))
    else:
        added = entries.add(
            project,
            name,
            overrides_from(assignments),
            twin=twin is not False,
            engine=engine,
            kind=kind,
            repo=repo,
            quant=quant,
            file=file,
            mmproj=mmproj,
            ctx_size=optional_count("--ctx", ctx),
            port=port,
        )

    if common.as_json:
        print_json({"added": added.added, "port": added.port, "card": added.card, "notes": added.notes})
    else:
        _show_added(name, added, project.registry.entry(name).where)
    return 0


def _show_added(name: str, added: "Added", where: str) -> None:
    report = f"Added {' and '.join(added.added)} on port {added.port} ({where})."
    if added.card:
        report += f" Its card is {added.card}."
    say(report)
    for note in added.notes:
        say((f"Note: {note}.", "yellow"))
    say(f"Next: orchestrator fit {name}")


def _report_found(downloads: "FoundModels", as_json: bool) -> None:
    """Print the GGUFs in other tools' caches, each with the entries that already use it."""
    if as_json:
        listing = []
        for gguf, names in downloads:
            listing.append(
                {
                    "source": gguf.source,
                    "name": gguf.name,
                    "path": gguf.path,
                    "size_bytes": gguf.size_bytes,
                    "entries": names,
                }
            )
        print_json({"found": listing})
        return

    if not downloads:
        say("No GGUF is in the caches of Hugging Face, llama.cpp, LM Studio or Ollama.")
        return
    for gguf, names in downloads:
        details = f"{format_bytes(gguf.size_bytes)}, {gguf.source}"
        if names:
            details += f", in the registry as {', '.join(names)}"
        say((gguf.name, "bold"), f"  {details}")
        say((f"  {shlex.quote(str(gguf.path))}", "dim"))
    say("\nTo use one without copying it: orchestrator add NAME --file PATH")
