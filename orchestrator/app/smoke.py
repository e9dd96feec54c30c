"""smoke: install, fit, download, serve and gate each twin, then update the card."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app import runs
from orchestrator.app.cards import update_cards
from orchestrator.app.execution import Execution
from orchestrator.app.plan import Plan, Request, Verb
from orchestrator.app.preview import Preview, preview
from orchestrator.app.project import DEFAULT_MODEL, Project
from orchestrator.app.results import RunResult
from orchestrator.app.run_record import read_run
from orchestrator.app.steps import steps_of
from orchestrator.errors import OrchestratorError
from orchestrator.host.system import logout_risk
from orchestrator.measure.bench.grid import Grid
from orchestrator.progress import Progress
from orchestrator.runs.folders import RunFolder


class DryRun(Struct, frozen=True):
    steps: list[str]
    previews: list[Preview]


class Detached(Struct, frozen=True):
    run_dir: Path
    pid: int
    log: Path


def plan_smoke(project: Project, request: Request, *, full: bool, grid: Grid | None, resume: bool) -> Plan:
    """Each name brings its twins. No name means the default pair, or when resuming, whatever was run last."""
    project.add_default_pair()
    names = request.names or ([] if resume else [DEFAULT_MODEL])
    twins = [model.name for model in project.registry.with_twins(names)]
    return replace(request, names=twins).plan(Verb.SMOKE, gate=True, eval=full, grid=grid)


def smoke(project: Project, plan: Plan, progress: Progress, *, resume: bool, junit: Path | None) -> RunResult:
    return _carry_out(project, runs.open_run(project, plan, resume=resume), progress, junit)


def dry_run(project: Project, plan: Plan, *, resume: bool) -> DryRun:
    if resume:
        plan = read_run(runs.latest(project.state, plan)).plan
    steps = ["install", "fit", "download", "fit again", "serve", *(step.name for step in steps_of(plan)), "stop"]
    if not plan.overrides:
        steps.append("card")
    return DryRun(steps, [preview(one.target) for one in runs.subjects_of(project, plan) if one.target])


def detach(project: Project, plan: Plan, progress: Progress, *, resume: bool, junit: Path | None) -> Detached:
    run = runs.open_run(project, plan, resume=resume)
    pid = runs.detach(project, run, junit)
    if risk := logout_risk():
        progress.warn(risk)
    return Detached(run.folder.path, pid, run.folder.console_log)


def carry_on(project: Project, run_dir: Path, progress: Progress, junit: Path | None) -> RunResult:
    """What the process that `detach` starts does."""
    project.add_default_pair()
    folder = RunFolder(run_dir)
    plan = read_run(folder).plan
    return _carry_out(project, runs.OpenRun(folder, plan, runs.subjects_of(project, plan)), progress, junit)


def _carry_out(project: Project, run: runs.OpenRun, progress: Progress, junit: Path | None) -> RunResult:
    result = Execution(project.state, run, progress, junit).carry_out()
    if run.plan.overrides:
        return result
    try:
        *cards, _index = update_cards(project, run.plan.names, progress)
    except (OrchestratorError, OSError) as error:  # the verdict matters more, and `card` can be run again
        progress.warn(f"the card was not updated: {error}")
        return result
    return replace(result, cards=[card.path for card in cards])
