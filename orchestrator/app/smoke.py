"""smoke: install, fit, download, serve and gate each twin, then update the card."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app import runs
from orchestrator.app.cards import update_after_a_run
from orchestrator.app.execution import Execution
from orchestrator.app.plan import Plan, Request, Verb
from orchestrator.app.preview import Preview, preview
from orchestrator.app.project import DEFAULT_MODEL, Project
from orchestrator.app.results import RunResult
from orchestrator.app.steps import steps_of
from orchestrator.measure.bench.grid import Grid
from orchestrator.progress import Progress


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
    return _carry_out(project, runs.open_run(project, plan, resume=resume), progress)


def dry_run(project: Project, plan: Plan, *, resume: bool) -> DryRun:
    plan = runs.planned(project, plan, resume=resume)
    steps = ["install", "fit", "download", "fit again", "serve", *(step.name for step in steps_of(plan)), "stop"]
    if not plan.overrides:
        steps.append("card")
    return DryRun(steps, [preview(one.target) for one in runs.subjects_of(project, plan) if one.target])


def detach(project: Project, plan: Plan, progress: Progress, *, resume: bool, junit: Path | None) -> runs.Detached:
    return runs.detach(project, runs.open_run(project, plan, resume=resume), progress, junit)


def carry_on(project: Project, run_dir: Path, progress: Progress) -> RunResult:
    """What the process that `detach` starts does."""
    project.add_default_pair()
    return _carry_out(project, runs.handed_over(project, run_dir), progress)


def _carry_out(project: Project, run: runs.OpenRun, progress: Progress) -> RunResult:
    result = Execution(project.state, run, progress).carry_out()
    if run.plan.overrides:
        return result
    return replace(result, cards=update_after_a_run(project, run.plan.names, progress))
