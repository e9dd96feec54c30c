"""The verb `gate`: judge whether a server answers correctly."""

from typing import Annotated, Literal

from orchestrator.cli.options import (
    CommonOptions,
    GateOptions,
    Junit,
    LaunchToMeasure,
    ServerOptions,
    build_request,
    count_option,
    only,
    option,
)
from orchestrator.cli.output import show_progress

_SETTINGS = only(
    "corpus",
    "prompt_tokens",
    "max_tokens",
    "json_schema",
    "suites",
    "baseline",
    "advisory",
    "require",
    "keep_going",
    "timeout",
)


def gate(
    *,
    server: ServerOptions,
    reasoning: Annotated[
        Literal["on", "off", "auto"],
        option("--reasoning", "Whether the server at --url should think. With auto, the default, it may do either."),
    ] = "auto",
    reasoning_budget: Annotated[
        int | None,
        count_option("--reasoning-budget", "The limit on thinking tokens that it was started with.", least=0),
    ] = None,
    kind: Annotated[
        Literal["chat", "embedding", "rerank"], option("--kind", "What the server at --url serves; chat by default.")
    ] = "chat",
    settings: Annotated[GateOptions, _SETTINGS],
    junit: Junit = None,
    launch: LaunchToMeasure,
    common: CommonOptions,
) -> int:
    """Check that a server answers correctly, not only that it is up.

    The checks cover long prompts, the prompt cache, conversations, tool calls and parallel requests.

    \b
      orchestrator gate qwen3-8b-nothink
      orchestrator gate qwen3-8b --require tool_calls --suite cases.jsonl
      orchestrator gate --url http://spark:8080/v1 --model qwen --reasoning off
    """
    from orchestrator.app import measuring
    from orchestrator.app.junit import junit_report
    from orchestrator.cli.results import report_result

    with junit_report(junit, server.name or server.model or "gate") as write_junit, show_progress() as progress:
        remote = server.remote(kind=kind, reasoning=reasoning, reasoning_budget=reasoning_budget)
        request = build_request(server.name, remote=remote, launch=launch, gate=settings)
        result = measuring.gate(common.open_project(), request, progress)
        write_junit(result)
    return report_result(result, common.as_json)
