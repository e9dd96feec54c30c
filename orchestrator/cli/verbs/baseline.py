"""The verb `baseline`: record a trusted server's predictions."""

from pathlib import Path
from typing import Annotated

from orchestrator.cli.options import (
    Assignments,
    CommonOptions,
    GateOptions,
    LaunchOptions,
    ServerOptions,
    build_request,
    only,
    option,
    optional_count,
)
from orchestrator.cli.output import show_progress


def baseline(
    *,
    server: ServerOptions,
    out: Annotated[Path | None, option("--out", "Write it here, in place of baselines/NAME.json.", "FILE")] = None,
    depth: Annotated[str | None, option("--depth", "How far into the context to sample, such as 128K.", "N")] = None,
    overwrite: Annotated[bool, option("--replace", "Write over the baseline that is there.")] = False,
    gate: Annotated[GateOptions, only("prompt_tokens", "advisory", "timeout", "regate")],
    force: Annotated[bool, option("--force", "Go on even if it does not fit. This can freeze the box.")] = False,
    assignments: Assignments = None,
    common: CommonOptions,
) -> int:
    """Record what a trusted server predicts, for later gates to match.

    \b
      orchestrator baseline qwen3-8b
      orchestrator baseline --url http://spark:8080/v1 --out trusted.json
    """
    from orchestrator.app import measuring
    from orchestrator.cli.results import report_result

    launch = LaunchOptions(force=force, assignments=assignments)
    request = build_request(server.name, remote=server.remote(), launch=launch, gate=gate)
    depth_tokens = optional_count("--depth", depth)
    with show_progress() as progress:
        result = measuring.baseline(common.open_project(), request, progress, out, depth_tokens, overwrite)
    return report_result(result, common.as_json)
