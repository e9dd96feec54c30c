"""The verb `baseline`: record a trusted server's predictions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from orchestrator.causes import Cause
from orchestrator.cli.options import (
    Assignments,
    CommonOptions,
    GateOptions,
    LaunchOptions,
    SeveralServers,
    build_request,
    only,
    option,
    optional_count,
)
from orchestrator.cli.output import Styled, coloured, print_json, say, show_progress, show_table
from orchestrator.cli.views import JsonObject

if TYPE_CHECKING:
    from orchestrator.app.run.record import EntryResult, RunResult

_HEADINGS = ("Name", "Baseline", "Depth", "Noise floor", "File")


def baseline(
    *,
    servers: SeveralServers,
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
      orchestrator baseline --all
      orchestrator baseline --url http://spark:8080/v1 --out trusted.json
    """
    from orchestrator.app import measuring
    from orchestrator.cli.results import report_result, several_json

    launch = LaunchOptions(force=force, assignments=assignments)
    remote = servers.remote()
    depth_tokens = optional_count("--depth", depth)
    project = common.open_project()
    request = build_request(*servers.entry_names(project, needs_text=True), remote=remote, launch=launch, gate=gate)
    with show_progress() as progress:
        run = measuring.baseline(project, request, progress, out, depth_tokens, overwrite, resume=servers.resume)
    if not servers.gives_a_table(run):
        return report_result(run, common.as_json)

    if common.as_json:
        print_json(several_json(run, _gate_key))
    else:
        _show_baselines(run)
    return run.exit_code


def _gate_key(entry: "EntryResult") -> JsonObject:
    from orchestrator.cli.results import steps_json

    return {"gate": steps_json(entry).get("gate")}


def _show_baselines(run: "RunResult") -> None:
    from orchestrator.cli.results import show_findings, show_several_ending

    say()
    for entry in run.entries:
        if entry.gate and not entry.gate.passed:
            show_findings(entry)
    show_table(_HEADINGS, map(_baseline_row, run.entries))
    show_several_ending(run)


def _baseline_row(entry: "EntryResult") -> list[Styled]:
    from orchestrator.cli.results import from_here
    from orchestrator.reports.cards.material import NOTHING

    if recorded := entry.steps.get("baseline"):
        figures = [f"{recorded.deepest:,}", f"{recorded.floor:.4f}"]
        return [entry.name, ("recorded", "green"), *figures, from_here(recorded.file)]
    error = entry.outcome.error
    word = coloured("ERROR")
    if error is None:
        word = ("gate failed", "red")
    elif error.cause is Cause.BASELINE_EXISTS:
        word = ("has one", "yellow")
    return [entry.name, word, NOTHING, NOTHING, NOTHING]
