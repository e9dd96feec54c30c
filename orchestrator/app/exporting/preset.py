"""An export for llama-server's own router."""

import shlex

from orchestrator.app.exporting.chosen import (
    HEADER,
    Chosen,
    Export,
    bare_command,
    variables_of,
)
from orchestrator.configs import preset
from orchestrator.configs.original import Skipped
from orchestrator.engines.command_line import unusable
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.textfile import printable


def write_preset(chosen: list[Chosen], export: Export) -> None:
    """The router starts every model with its own program and variables, so all must have been gated with those."""
    sections: list[str] = []
    first: Target | None = None
    for one in chosen:
        target = one.target
        try:
            sections.append(preset.section(target.name, _arguments(target, first), [one.mark]))
        except BadInput as error:
            export.skipped.append(Skipped.by(target.name, error))
            continue
        first = first or target
        export.include(one)
        if target.model.system_prompt:
            export.warnings.append(f"{target.name}: a preset cannot carry its system_prompt, so clients must send it")
        if target.model.api_key_env:
            export.warnings.append(f"{target.name}: the router checks keys itself, so give it LLAMA_API_KEY")
    if first:
        header = [HEADER, "The router counts models, not memory, and nothing guards it. Start it with:"]
        header.append(f"  {_router(first)} --models-preset THIS_FILE --models-max 1")
        export.text = "\n".join(["".join(f"; {line}\n" for line in header), *sections])


def _arguments(target: Target, first: Target | None) -> list[str]:
    spec = target.model.engine_spec
    if not isinstance(target.engine, preset.ENGINE) or spec.container_image:
        raise unusable("a preset is for a llama-server outside a container", "Use --to llama-swap.")
    if first and _router(first) != _router(target):
        raise unusable(f"its engine or its env is not that of {first.name}", "Name it in an export of its own.")
    return target.engine.from_anywhere(bare_command(target).argv[1:])


def _router(target: Target) -> str:
    command = bare_command(target)
    variables = (f"{name}={shlex.quote(value)}" for name, value in variables_of(command).items())
    return printable(" ".join([*variables, shlex.quote(command.argv[0])])).replace("\n", " ")
