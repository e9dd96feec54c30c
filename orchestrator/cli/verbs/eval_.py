"""The verb `eval`: score a model on a whole suite."""

from typing import Annotated

from orchestrator.causes import Cause
from orchestrator.cli.options import (
    CommonOptions,
    GateOptions,
    LaunchToMeasure,
    Resume,
    ServerOptions,
    build_request,
    only,
)
from orchestrator.cli.output import show_progress
from orchestrator.errors import BadInput


def eval_(
    *,
    server: ServerOptions,
    gate: Annotated[GateOptions, only("corpus", "prompt_tokens", "max_tokens", "json_schema", "suites", "timeout")],
    resume: Resume = False,
    launch: LaunchToMeasure,
    common: CommonOptions,
) -> int:
    """Score a model on your own cases, or on figures in annual reports.

    \b
      orchestrator eval qwen3-8b-nothink --corpus edgar
      orchestrator eval qwen3-8b-nothink --suite cases.jsonl
    """
    from orchestrator.app import measuring
    from orchestrator.cli.results import report_result

    remote = server.remote()
    if gate.corpus and gate.suites:
        raise BadInput(Cause.USAGE, "eval scores one suite at a time.", "Give either --corpus or --suite.")
    request = build_request(server.name, remote=remote, launch=launch, gate=gate)
    with show_progress() as progress:
        result = measuring.evaluate(common.open_project(), request, progress, resume=resume)
    return report_result(result, common.as_json)
