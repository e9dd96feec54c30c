"""trial: an entry against its variants."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import cast

from msgspec.structs import asdict, replace

from orchestrator.app.cards import update_after_a_run
from orchestrator.app.plan import Plan, Trial
from orchestrator.app.project import Project
from orchestrator.app.runs import OpenRun, Subject, planned
from orchestrator.app.searching import applying, auto
from orchestrator.app.searching.contest import Contest
from orchestrator.app.searching.entrants import Entrant, side_of, variant_of
from orchestrator.app.searching.loads import Loader
from orchestrator.app.searching.running import carry_out, open_search, require_own_engines
from orchestrator.app.searching.workload import grid_for
from orchestrator.app.steps.searches import TRIAL
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.measure.fidelity.baseline import read_baseline
from orchestrator.measure.tuning.results import TrialResult, Variant
from orchestrator.progress import Progress
from orchestrator.registry.overrides import dotted
from orchestrator.reports import trial_report
from orchestrator.reports.publishing import publish

UNCHANGED = "it is the entry as it stands"


def variants_of(project: Project, plan: Plan, control: Target) -> list[Entrant]:
    """Those that were named. Every mistake that can be seen in them is refused here, before any load."""
    wanted = cast(Trial, plan.trial).variants
    variants = [Entrant.of(project, control.name, plan.overrides, one, place) for place, one in enumerate(wanted)]
    if any("engine" in one for one in wanted):
        require_own_engines()
    if plan.apply:
        if any(not key.startswith("gate.") for key in dotted(plan.overrides)):
            message = "--apply would write a winner that was judged with other settings than the entry has."
            raise BadInput(Cause.USAGE, message, "Give those keys to --vary instead of --set, or drop --apply.")
        for variant in [Entrant({}, control), *variants]:
            applying.require_writable(project, control, variant)
    return variants


def the_same_as(control: Entrant, variants: list[Entrant]) -> list[Entrant]:
    """Those that need no load of their own. If that is all of them, the entry is being held to itself."""
    unchanged = [one for one in variants if one.is_same_as(control)]
    return unchanged if len(unchanged) < len(variants) else []


def open_trial(project: Project, plan: Plan, *, resume: bool) -> OpenRun:
    stored = planned(project, plan, resume=resume)
    variants_of(project, replace(stored, apply=plan.apply), project.target(stored.names[0], stored.overrides))
    return open_search(project, plan, resume=resume)


def trial(project: Project, run: OpenRun, progress: Progress) -> TrialResult:
    result = carry_out(project.state, run, TRIAL, partial(_conduct, project), progress)
    if result.applied:
        update_after_a_run(project, [result.name], progress)
    return result


def _conduct(project: Project, subject: Subject, loader: Loader) -> TrialResult:
    plan, target = loader.run.plan, cast(Target, subject.target)
    wanted, variants = cast(Trial, plan.trial), variants_of(project, plan, target)
    grid = grid_for(wanted.workload, [target, *(one.target for one in variants if one.target)], subject.settings)
    contest = Contest(loader, subject.settings, wanted.workload.goal, grid, Entrant({}, target))
    unchanged = the_same_as(contest.control, variants)
    if wanted.budget:
        winner = auto.search(contest, wanted.budget, partial(Entrant.of, project, target.name, plan.overrides, place=0))
    else:
        winner = _try_each(contest, [one for one in variants if one not in unchanged])

    applied, not_applied = False, None
    if plan.apply and winner and not winner.is_same_as(contest.control):
        not_applied = applying.apply(project, contest, winner)
        applied = not_applied is None
    if winner and winner.problem:
        winner = None
    result = _result(contest, variants or contest.variants, unchanged, winner)
    result = replace(result, applied=applied, not_applied=not_applied)
    publish(trial_report.document(result), loader.folder.report_markdown, loader.folder.report_page)
    return result


def _try_each(contest: Contest, variants: list[Entrant]) -> Entrant | None:
    contest.admit_control()
    admitted = list(filter(contest.admit, variants))
    if admitted:
        contest.screen_control()
    for variant in admitted:
        contest.screen(variant)
    contest.hold_each_quant_to_itself()
    return contest.decide(admitted)


def _result(contest: Contest, entrants: list[Entrant], unchanged: list[Entrant], winner: Entrant | None) -> TrialResult:
    control, reference = contest.control, None
    side = side_of(control, contest.goal, [])
    variants = {}
    for entrant in entrants:
        if entrant in unchanged:
            figures = replace(side, set=entrant.changes, loads=0, warnings=[])
            variants[entrant] = Variant(**asdict(figures), verdict="level", reason=UNCHANGED, is_the_control=True)
        else:
            found = variant_of(entrant, control, contest.goal)
            variants[entrant] = (
                replace(found, reason=found.reason or UNCHANGED) if entrant.is_same_as(control) else found
            )
    if control.loads:
        own = contest.settings.baseline
        reference = f"the baseline {read_baseline(Path(own)).label}" if own else "the control"
    best = winner or next(iter(unchanged), None)
    return TrialResult(
        name=cast(Target, control.target).name,
        date=datetime.now(UTC).date().isoformat(),
        goal=contest.goal,
        grid=contest.grid,
        control=side if control.loads else None,
        variants=list(variants.values()),
        best=variants[best] if best else None,
        reference=reference,
        loads=len(contest.loads),
        wall_s=round(sum(load.wall_s for load in contest.loads), 1),
        notes=contest.notes,
    )
