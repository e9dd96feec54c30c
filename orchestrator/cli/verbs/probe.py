"""The verb `probe`: measure how a server decodes."""

from typing import Annotated

from orchestrator.cli.options import (
    CommonOptions,
    GateOptions,
    LaunchToMeasure,
    ServerOptions,
    build_request,
    only,
    option,
    split_commas,
)
from orchestrator.cli.output import show_progress


def probe(
    *,
    server: ServerOptions,
    dimensions: Annotated[
        str | None,
        option("--only", "Measure only speculation, structured, tools or samplers, or single rows by name.", "A,B"),
    ] = None,
    gate: Annotated[GateOptions, only("prompt_tokens", "max_tokens", "regate")],
    launch: LaunchToMeasure,
    common: CommonOptions,
) -> int:
    """Score speculation, structured output, tool calls and samplers.

    \b
      orchestrator probe qwen3-8b --only tools,samplers
    """
    from orchestrator.app import measuring
    from orchestrator.cli.results import report_result

    request = build_request(server.name, remote=server.remote(), launch=launch, gate=gate)
    with show_progress() as progress:
        result = measuring.probe(common.open_project(), request, progress, split_commas(dimensions))
    return report_result(result, common.as_json)
