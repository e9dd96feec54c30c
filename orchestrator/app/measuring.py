"""The verbs that make a run: each turns a request into a plan, and gives it to the runner.

Each then updates the cards of its entries. With several entries, and always for `smoke`, an entry's error is in its
outcome. Otherwise it is raised.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.baselines import recording_for
from orchestrator.app.cards import update_after_a_run
from orchestrator.app.overview import Preview, preview
from orchestrator.app.past_runs import are_placeholders
from orchestrator.app.project import DEFAULT_MODEL, Project
from orchestrator.app.run import runner
from orchestrator.app.run.plan import Plan, Recording, Request, Verb
from orchestrator.app.run.record import RunResult
from orchestrator.app.run.resolving import Load, resolve_each
from orchestrator.app.run.session import Session
from orchestrator.app.run.steps import require_recordable, steps_of, suite_to_evaluate
from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import only_listed_model
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.files import Output
from orchestrator.host import processes
from orchestrator.host.tether import tethered
from orchestrator.measure.grid import PRESETS, Grid
from orchestrator.measure.probe import select_dimensions
from orchestrator.measure.scores import Ranking, SuiteScore, rank
from orchestrator.measure.suites.suite import Row
from orchestrator.progress import Progress
from orchestrator.runs.records import encode_rows, read_rows
from orchestrator.serving.server import Server


class DryRun(Struct, frozen=True):
    """A DryRun is what `smoke` would do: its stages, and each entry's command."""

    steps: list[str]
    previews: list[Preview]
    mistakes: dict[str, OrchestratorError] = {}  # of the entries that would not be loaded, by name


class Tool:
    """A Tool is someone else's program, which `run` starts against a gated endpoint."""

    def __init__(self, argv: list[str], *, stdout_to_stderr: bool = False) -> None:
        if not shutil.which(argv[0]):  # this must show now, and not after the load
            message = f"There is no command {argv[0]}."
            raise BadInput(Cause.TOOL_MISSING, message, "Give a program on PATH, or its path.")
        self._argv = argv
        self._stdout = sys.stderr if stdout_to_stderr else None
        self.exit_code: int | None = None

    def run(self, session: Session) -> None:
        """Run the program to its end. It does not outlive this command."""
        handover = session.handover
        variables = {
            "OPENAI_BASE_URL": handover.base_url,
            "OPENAI_MODEL": handover.model,
            # Clients insist on a key, and the user's real OpenAI key has no business here.
            "OPENAI_API_KEY": settings.api_key(handover.api_key_env) or "none",
            "LOCAL_LLM_ENDPOINT_RECORD": str(session.folder.endpoint),
        }
        child = subprocess.Popen(self._argv, env=os.environ | variables, stdout=self._stdout)
        program = processes.identify(child.pid)
        with tethered(program) if program else nullcontext():
            code = child.wait()
        self.exit_code = code if code >= 0 else 128 - code  # a signal, as a shell reports it


def plan_smoke(
    project: Project,
    request: Request,
    *,
    full: bool,
    grid: Grid | None,
    resume: bool,
    baseline: bool = False,
    with_twins: bool = True,
) -> Plan:
    """Return the plan of `smoke`, in which each name brings its twins unless `with_twins` is off.

    No name means the default pair, or when resuming, whatever was run last.
    """
    project.add_default_pair()
    names = request.names
    if not names and not resume:
        names = [DEFAULT_MODEL]
    if with_twins:
        names = [entry.name for entry in project.registry.with_twins(names)]
    recording = Recording() if baseline else None
    return replace(request, names=names).plan(Verb.SMOKE, gate=True, eval=full, grid=grid, recording=recording)


def smoke(project: Project, plan: Plan, progress: Progress, *, resume: bool) -> RunResult:
    """Install, fit, download, serve and gate each entry, and then update their cards."""
    return _smoke(runner.open_run(project, plan, resume=resume), progress)


def dry_run(project: Project, plan: Plan, *, resume: bool) -> DryRun:
    plan = runner.planned(project, plan, resume=resume)
    steps = [step.name for step in steps_of(plan)]
    stages = ["install", "fit", "download", "fit again", "serve", *steps, "stop"]
    if not plan.overrides:
        stages.append("card")
    loads, mistakes = resolve_each(project, plan)
    return DryRun(stages, [preview(load.target) for load in loads if load.target], mistakes)


def detach(project: Project, plan: Plan, progress: Progress, *, resume: bool, junit: Path | None) -> runner.Detached:
    return runner.detach(runner.open_run(project, plan, resume=resume), progress, junit)


def carry_on(project: Project, run_dir: Path, progress: Progress) -> RunResult:
    """Carry out the run of `smoke` that `detach` has handed to this process."""
    project.add_default_pair()
    return _smoke(runner.handed_over(project, run_dir), progress)


def gate(
    project: Project, request: Request, progress: Progress, *, resume: bool = False, server: Server | None = None
) -> RunResult:
    """Gate each of the request's servers, one after another."""
    return _run(project, request.plan(Verb.GATE, gate=True), progress, resume=resume, server=server)


def baseline(
    project: Project,
    request: Request,
    progress: Progress,
    out: Path | None,
    depth: int | None,
    overwrite: bool,
    *,
    resume: bool = False,
) -> RunResult:
    """Gate each of the request's servers, and record what it computes."""
    if out and len(request.names) > 1:
        hint = "Leave it out, and each entry gets a file of its own."
        raise BadInput(Cause.USAGE, "--out names the file of one baseline.", hint)
    if request.remote and not out:
        raise BadInput(Cause.USAGE, "A server at a URL has no entry to name its baseline after.", "Add --out FILE.")
    file = str(out.expanduser().absolute()) if out else None
    recording = Recording(file, depth, overwrite)
    plan = request.plan(Verb.BASELINE, gate=True, reuse_gate=not request.regate, recording=recording)
    if len(plan.entry_names) == 1 and not resume:  # so that a refusal leaves no run behind
        require_recordable(recording_for(project, plan, plan.entry_names[0]) or recording)
    return _run(project, plan, progress, resume=resume)


def evaluate(project: Project, request: Request, progress: Progress, *, resume: bool = False) -> RunResult:
    """Score each of the request's servers, one after another."""
    plan = request.plan(Verb.EVAL, eval=True)
    if len(plan.names) > 1 and not resume:
        loads, _mistakes = resolve_each(project, plan)
        _require_the_same_suite(loads)
    return _run(project, plan, progress, resume=resume)


def ranking_of(run: RunResult) -> Ranking:
    """Hold the scores in a run of `eval` against each other."""
    scores: dict[str, SuiteScore | None] = {}
    for entry in run.entries:
        scores[entry.name] = None
        if "eval" in entry.steps:
            scores[entry.name] = SuiteScore.of_rows(read_rows(run.folder_of(entry).eval_rows, Row))
    return rank(scores)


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
    """Measure a grid of speeds. An entry is always gated first, and a server at a URL only if that is asked for."""
    if grid is None and not resume:  # a resumed run keeps its own
        grid = PRESETS["quick"]
    needs_gate = not request.remote or gate_url or request.regate or "baseline" in request.gate_overrides
    plan = request.plan(Verb.BENCH, gate=needs_gate, reuse_gate=not request.regate, grid=grid)
    output = Output(out, "benchmark", partial(_can_be_overwritten, project)) if out else None
    result = _run(project, plan, progress, resume=resume, server=server)
    measured = result.entries[0].steps.get("bench")
    if output and measured:
        output.write(encode_rows(measured.rows))
    return result


def probe(project: Project, request: Request, progress: Progress, only: list[str]) -> RunResult:
    plan = request.plan(Verb.PROBE, gate=request.regate, reuse_gate=not request.regate, probe=select_dimensions(only))
    return _run(project, plan, progress)


def run_tool(project: Project, request: Request, progress: Progress, tool: Tool) -> RunResult:
    plan = request.plan(Verb.RUN, gate=True, reuse_gate=not request.regate)
    return _run(project, plan, progress, afterwards=tool.run)


def _smoke(run: runner.OpenRun, progress: Progress) -> RunResult:
    return _with_cards(run.project, runner.carry_out(run, progress), run.plan.names, progress)


def _with_cards(project: Project, result: RunResult, names: list[str], progress: Progress) -> RunResult:
    """Update these entries' cards, unless the run was about other settings or about a server at a URL."""
    if result.plan.overrides or result.plan.remote or not names:
        return result
    return replace(result, cards=update_after_a_run(project, names, progress))


def _run(
    project: Project,
    plan: Plan,
    progress: Progress,
    *,
    resume: bool = False,
    server: Server | None = None,
    afterwards: Callable[[Session], None] | None = None,
) -> RunResult:
    """Carry out a plan on each of its servers. If it has only one, and that ends in an error, raise the error."""
    remote = plan.remote
    if remote and not remote.endpoint.model:
        with Client(remote.endpoint) as client:
            endpoint = replace(remote.endpoint, model=only_listed_model(client))
        plan = replace(plan, remote=replace(remote, endpoint=endpoint))
    run = runner.open_run(project, plan, resume=resume)
    result = runner.carry_out(run, progress, server=server, afterwards=afterwards)
    recorded = [entry.name for entry in result.entries if entry.steps or entry.failure]
    result = _with_cards(project, result, recorded, progress)
    first, *others = result.entries
    if first.outcome.exception and not others:
        raise first.outcome.exception
    return result


def _require_the_same_suite(loads: list[Load]) -> None:
    """Raise if two entries would be asked different suites, whose scores could not be compared."""
    first, *others = loads
    first_corpus = suite_to_evaluate(first.plan, first.settings).corpus
    for load in others:
        corpus = suite_to_evaluate(load.plan, load.settings).corpus
        if corpus != first_corpus:
            message = f"{first.name} would be scored on {first_corpus}, and {load.name} on {corpus}."
            raise BadInput(Cause.USAGE, message, "Choose one for all of them, with --suite or --corpus.")


def _can_be_overwritten(project: Project, rows: bytes) -> bool:
    """Return True for placeholders, and for measured rows of which one of the project's runs has a copy."""
    if are_placeholders(rows):
        return True
    for run in project.state.runs():
        for entry in run.entries():
            if entry.bench_rows.is_file() and entry.bench_rows.read_bytes() == rows:
                return True
    return False
