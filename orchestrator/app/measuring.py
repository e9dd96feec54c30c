"""Someone else's tool, run against a gated endpoint.

gate, baseline, eval, bench, probe and run: each is a run on one target, whose error is raised.

smoke: install, fit, download, serve and gate each twin, then update the card.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app import baselines
from orchestrator.app.cards import update_after_a_run
from orchestrator.app.overview import Preview, preview
from orchestrator.app.past_runs import are_placeholders
from orchestrator.app.project import DEFAULT_MODEL, Project
from orchestrator.app.run import runner
from orchestrator.app.run.plan import Plan, Recording, Remote, Request, Verb
from orchestrator.app.run.record import RunResult
from orchestrator.app.run.runner import Execution, open_run
from orchestrator.app.run.session import Session
from orchestrator.app.run.steps import require_free, steps_of
from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import only_model
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.files import Output
from orchestrator.host import processes
from orchestrator.measure.grid import PRESETS, Grid
from orchestrator.measure.probe import select
from orchestrator.progress import Progress
from orchestrator.runs.records import encode_rows
from orchestrator.serving.server import Server

_GRACE_S = 5


class Tool:
    def __init__(self, argv: list[str], *, stdout_to_stderr: bool = False) -> None:
        if not shutil.which(argv[0]):  # found out now, not after the load
            raise BadInput(
                Cause.TOOL_MISSING, f"There is no command {argv[0]}.", "Give a program on PATH, or its path."
            )
        self._argv = argv
        self._stdout = sys.stderr if stdout_to_stderr else None
        self.exit_code: int | None = None

    def run(self, session: Session) -> None:
        handover = session.handover
        env = {
            **os.environ,
            "OPENAI_BASE_URL": handover.base_url,
            "OPENAI_MODEL": handover.model,
            # Clients insist on one, and the user's real OpenAI key has no business here.
            "OPENAI_API_KEY": settings.api_key(handover.api_key_env) or "none",
            "LOCAL_LLM_ENDPOINT_RECORD": str(session.folder.endpoint),
        }
        child = subprocess.Popen(self._argv, env=env, stdout=self._stdout)
        started = processes.identify(child.pid)
        try:
            code = child.wait()
        except KeyboardInterrupt:
            members = processes.family([started] if started else [])
            processes.end_all(lambda: processes.family(members), _GRACE_S)
            raise
        self.exit_code = code if code >= 0 else 128 - code  # a signal, as a shell reports it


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


class DryRun(Struct, frozen=True):
    steps: list[str]
    previews: list[Preview]


def plan_smoke(project: Project, request: Request, *, full: bool, grid: Grid | None, resume: bool) -> Plan:
    """Each name brings its twins. No name means the default pair, or when resuming, whatever was run last."""
    project.add_default_pair()
    names = request.names or ([] if resume else [DEFAULT_MODEL])
    twins = [model.name for model in project.registry.with_twins(names)]
    return replace(request, names=twins).plan(Verb.SMOKE, gate=True, eval=full, grid=grid)


def smoke(project: Project, plan: Plan, progress: Progress, *, resume: bool) -> RunResult:
    return _carry_out(project, runner.open_run(project, plan, resume=resume), progress)


def dry_run(project: Project, plan: Plan, *, resume: bool) -> DryRun:
    plan = runner.planned(project, plan, resume=resume)
    steps = ["install", "fit", "download", "fit again", "serve", *(step.name for step in steps_of(plan)), "stop"]
    if not plan.overrides:
        steps.append("card")
    return DryRun(steps, [preview(one.target) for one in runner.subjects_of(project, plan) if one.target])


def detach(project: Project, plan: Plan, progress: Progress, *, resume: bool, junit: Path | None) -> runner.Detached:
    return runner.detach(project, runner.open_run(project, plan, resume=resume), progress, junit)


def carry_on(project: Project, run_dir: Path, progress: Progress) -> RunResult:
    """What the process that `detach` starts does."""
    project.add_default_pair()
    return _carry_out(project, runner.handed_over(project, run_dir), progress)


def _carry_out(project: Project, run: runner.OpenRun, progress: Progress) -> RunResult:
    result = Execution(project.state, run, progress).carry_out()
    if run.plan.overrides:
        return result
    return replace(result, cards=update_after_a_run(project, run.plan.names, progress))
