"""The verb `run`: run the user's own tool against a server that has passed the gate."""

from typing import Annotated

import typer

from orchestrator.cli.options import CommonOptions, GateOptions, LaunchToMeasure, Name, build_request, only
from orchestrator.cli.output import print_json, show_progress


def run(
    *,
    name: Name,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The tool, and its arguments.")],
    gate: Annotated[GateOptions, only("ignore_gate", "regate")],
    launch: LaunchToMeasure,
    common: CommonOptions,
) -> int:
    """Serve and gate a model, run any tool against it, then clean up.

    The tool gets OPENAI_BASE_URL, OPENAI_MODEL, OPENAI_API_KEY and LOCAL_LLM_ENDPOINT_RECORD. This command ends with
    the tool's exit code.

    \b
      orchestrator run qwen3-8b-nothink -- python my_eval.py
    """
    from orchestrator.app import measuring
    from orchestrator.cli.results import report_result

    tool = measuring.Tool(command, stdout_to_stderr=common.as_json)
    request = build_request(name, launch=launch, gate=gate)
    with show_progress(bar=False) as progress:  # a bar would be drawn over the tool's output
        result = measuring.run_tool(common.open_project(), request, progress, tool)

    if tool.exit_code is None:  # the gate failed, so the tool never started
        return report_result(result, common.as_json)
    if common.as_json:
        print_json({"exit_code": tool.exit_code, "run_dir": result.run_dir})
    return tool.exit_code
