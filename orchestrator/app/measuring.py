"""gate, baseline, eval, bench, probe and run: each is a run on one target, whose error is raised."""

from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orchestrator.app import baselines
from orchestrator.app.comparing import are_placeholders
from orchestrator.app.execution import Execution
from orchestrator.app.plan import Plan, Recording, Remote, Request, Verb
from orchestrator.app.project import Project
from orchestrator.app.results import RunResult
from orchestrator.app.runs import open_run
from orchestrator.app.steps.baseline import require_free
from orchestrator.app.tool import Tool
from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.listing import only_model
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.measure.bench.grid import PRESETS, Grid
from orchestrator.measure.probe.dimensions import select
from orchestrator.outputs import Output
from orchestrator.progress import Progress
from orchestrator.runs.records import encode_rows
from orchestrator.serving.server import Server


def gate(project: Project, request: Request, progress: Progress, *, server: Server | None = None) -> RunResult:
    return _run_one(project, request.plan(Verb.GATE, gate=True), progress, server=server)


def baseline(
    project: Project, request: Request, progress: Progress, out: Path | None, depth: int | None, overwrite: bool
) -> RunResult:
    if request.remote and not out:
        raise BadInput(Cause.USAGE, "A server at a URL has no entry to name its baseline after.", "Add --out FILE.")
    path = out.expanduser().absolute() if out else baselines.file_for(project, request.names[0])
    recording = Recording(str(path), depth, overwrite)
    require_free(recording)
    try:
        return _run_one(project, request.plan(Verb.BASELINE, gate=True, recording=recording), progress)
    except OrchestratorError as error:
        if error.cause == Cause.PORT_TAKEN and "--replace" in (error.hint or ""):  # which here is about the file
            error.hint = "Stop that server first, with `orchestrator stop`."
        raise


def evaluate(project: Project, request: Request, progress: Progress, *, resume: bool = False) -> RunResult:
    return _run_one(project, request.plan(Verb.EVAL, eval=True), progress, resume=resume)


def bench(
    project: Project,
    request: Request,
    progress: Progress,
    grid: Grid | None,
    *,
    gate_url: bool = False,
    resume: bool = False,
    out: Path | None = None,
    server: Server | None = None,
) -> RunResult:
    """An entry is always gated first, and a server at a URL only with `gate_url`."""
    if grid is None and not resume:  # a resumed run keeps its own
        grid = PRESETS["quick"]
    asks_for_a_gate = gate_url or request.regate or "baseline" in request.gate_overrides
    plan = request.plan(Verb.BENCH, gate=asks_for_a_gate or not request.remote, grid=grid)
    output = Output(out, "benchmark", partial(_can_be_spared, project)) if out else None
    result = _run_one(project, plan, progress, resume=resume, server=server)
    measured = result.entries[0].steps.get("bench")
    if output and measured:
        output.write(encode_rows(measured.rows))
    return result


def _can_be_spared(project: Project, rows: bytes) -> bool:
    """Return True for placeholders, and for measured rows of which one of the project's runs has a copy."""
    copies = (entry.bench_rows for run in project.state.runs() for entry in run.entries())
    return are_placeholders(rows) or any(path.is_file() and path.read_bytes() == rows for path in copies)


def probe(project: Project, request: Request, progress: Progress, only: list[str]) -> RunResult:
    return _run_one(project, request.plan(Verb.PROBE, gate=request.regate, probe=select(only)), progress)


def run_tool(project: Project, request: Request, progress: Progress, tool: Tool) -> RunResult:
    return _run_one(project, request.plan(Verb.RUN, gate=True), progress, use=tool.run)


def _run_one(project: Project, plan: Plan, progress: Progress, *, resume: bool = False, **options: Any) -> RunResult:
    if plan.remote and not plan.remote.endpoint.model:
        plan = replace(plan, remote=_with_its_only_model(plan.remote))
    result = Execution(project.state, open_run(project, plan, resume=resume), progress, **options).carry_out()
    if error := result.entries[0].outcome.exception:
        raise error
    return result


def _with_its_only_model(remote: Remote) -> Remote:
    with Client(remote.endpoint) as client:
        return replace(remote, endpoint=replace(remote.endpoint, model=only_model(client)))
