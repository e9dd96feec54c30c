"""The verb `gate`: judge whether a server answers correctly."""

from typing import Annotated, Literal

from orchestrator.cli.options import (
    CommonOptions,
    GateOptions,
    Junit,
    LaunchToMeasure,
    SeveralServers,
    build_request,
    count_option,
    only,
    option,
)
from orchestrator.cli.output import print_json, say, show_progress

_SETTINGS = only(
    "corpus",
    "prompt_tokens",
    "max_tokens",
    "json_schema",
    "suites",
    "clients",
    "baseline",
    "advisory",
    "require",
    "keep_going",
    "timeout",
)


def gate(
    *,
    servers: SeveralServers,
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
    Several entries are loaded one after another.

    \b
      orchestrator gate qwen3-8b-nothink
      orchestrator gate qwen3-8b --require tool_calls --suite cases.jsonl
      orchestrator gate --all --junit gate.xml
      orchestrator gate --url http://spark:8080/v1 --model qwen --reasoning off
    """
    from orchestrator.app import measuring
    from orchestrator.app.junit import junit_report
    from orchestrator.cli.results import (
        report_result,
        several_json,
        show_findings,
        show_gate_table,
        show_several_ending,
    )

    label = ", ".join(servers.names or []) or servers.model or "gate"
    with junit_report(junit, label) as write_junit, show_progress() as progress:
        remote = servers.remote(kind=kind, reasoning=reasoning, reasoning_budget=reasoning_budget)
        project = common.open_project()
        names = servers.entry_names(project, needs_text=False)
        request = build_request(*names, remote=remote, launch=launch, gate=settings)
        run = measuring.gate(project, request, progress, resume=servers.resume)
        write_junit(run, {})
    if not servers.gives_a_table(run):
        return report_result(run, common.as_json)

    if common.as_json:
        print_json(several_json(run))
    else:
        say()
        for entry in run.entries:
            show_findings(entry)
        show_gate_table(run)
        show_several_ending(run)
    return run.exit_code
