"""An export for llama-server's own router."""

import shlex

from orchestrator.app.exporting.chosen import (
    HEADER,
    Chosen,
    Export,
    bare_command,
    secret_variables_of,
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
    if first:
        header = [HEADER, "The router counts models, not memory, and nothing guards it. Start it with:"]
        header.append(f"  {_router(first)} --models-preset THIS_FILE --models-max 1")
        export.text = "\n".join(["".join(f"; {line}\n" for line in header), *sections])


def _arguments(target: Target, first: Target | None) -> list[str]:
    spec = target.model.engine_spec
    if not isinstance(target.engine, preset.ENGINE) or spec.container_image:
        raise unusable("a preset is for a llama-server outside a container", "Use --to llama-swap.")
    if first and _router(first) != _router(target):
        raise unusable(
            f"its engine, env, key or allowed_origins is not that of {first.name}", "Name it in an export of its own."
        )
    return target.engine.from_anywhere(bare_command(target).argv[1:])


def _router(target: Target) -> str:
    """Return the start of the router's command. The router is what checks keys and origins."""
    command = bare_command(target)
    words = [f"{name}={shlex.quote(value)}" for name, value in variables_of(command).items()]
    # With :? a shell refuses to start it if the variable is not set.
    words += [f'{name}="${{{holder}:?}}"' for name, holder in secret_variables_of(target).items()]
    words.append(shlex.join([command.argv[0], *preset.router_flags(command.argv[1:])]))
    return printable(" ".join(words)).replace("\n", " ")
