"""trial --dry-run: the loads, and how long they should take. Nothing is installed, downloaded or started."""

from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.experiments import contest
from orchestrator.app.experiments.contest import Entrant
from orchestrator.app.experiments.loads import grid_for
from orchestrator.app.experiments.trial import UNCHANGED, the_same_as, variants_of
from orchestrator.app.history import run_with_newest_verdict
from orchestrator.app.project import Project
from orchestrator.app.run import runner
from orchestrator.app.run.plan import Budget, Plan, Trial
from orchestrator.app.run.record import read_entry
from orchestrator.engines.target import Target
from orchestrator.errors import OrchestratorError
from orchestrator.fit.sized import size_target
from orchestrator.measure.fidelity_script import default_depth
from orchestrator.measure.grid import Grid
from orchestrator.measure.tuning import Goal
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import GateSettings
from orchestrator.serving.prepare import box_for, require_fit

_SHARE_OF_A_GATE = 0.6  # the longer of its two documents, and the short checks
_POSITIONS = 200  # that fidelity scores, each in a request of its own
_READINGS_TO_RECORD = 3


class PlannedLoad(Struct, frozen=True):
    purpose: str
    set: Overrides = {}
    expected_s: float | None = None


class Forecast(Struct, frozen=True, kw_only=True):
    goal: Goal
    grid: Grid
    loads: list[PlannedLoad]
    not_loaded: dict[str, str]  # why, by label
    expected_s: float | None  # None until the entry has been gated here
    budget: Budget | None


class _Pace(Struct, frozen=True):
    """In seconds, from the entry's last gate."""

    timing: float
    checks: float
    fidelity: float
    gate: float


def forecast(project: Project, plan: Plan, *, resume: bool) -> Forecast:
    plan = replace(runner.planned(project, plan, resume=resume), apply=plan.apply)
    (subject,) = runner.subjects_of(project, plan)
    wanted, target = cast(Trial, plan.trial), cast(Target, subject.target)
    goal, variants = wanted.workload.goal, variants_of(project, plan, target)
    grid = grid_for(wanted.workload, [target, *(one.target for one in variants if one.target)], subject.settings)
    reasons = {one: _obstacle(project, one) for one in variants}
    reasons |= dict.fromkeys(the_same_as(Entrant({}, target), variants), UNCHANGED)
    tried = [one.changes for one in variants if not reasons[one]]
    closing = ["the control again", "the leader again"] * (goal is not Goal.MEMORY)
    if wanted.budget:
        tried = _first_values(project, target, goal)[: (wanted.budget.loads or 2**31) - 1 - len(closing)]

    pace, loads = _pace(project, target, subject.settings, grid), []

    def add(purpose: str, changes: Overrides, **parts: float) -> None:
        seconds = round(sum(times * getattr(pace, part) for part, times in parts.items())) if pace else None
        loads.append(PlannedLoad(purpose, changes, seconds))

    if tried:
        add("the control", {}, timing=1, checks=1, fidelity=1 if subject.settings.baseline else _READINGS_TO_RECORD)
        for changes in tried:
            add("a variant", changes, timing=1, checks=1, fidelity=1)
        for purpose in closing:
            add(purpose, {}, timing=1)
        if plan.apply:
            add("the winner's full gate", {}, gate=1)
    return Forecast(
        goal=goal,
        grid=grid,
        loads=loads,
        not_loaded={one.label: reason for one, reason in reasons.items() if reason},
        expected_s=sum(load.expected_s or 0 for load in loads) if pace else None,
        budget=wanted.budget,
    )


def _obstacle(project: Project, variant: Entrant) -> str | None:
    if variant.target is None:
        return variant.refusal
    try:
        box = box_for(variant.target, project.state)
        require_fit(size_target(variant.target, box), box, force=False)
    except OrchestratorError as error:
        return error.message
    return None


def _first_values(project: Project, target: Target, goal: Goal) -> list[Overrides]:
    """As if no value were better than the entry's own."""
    sizing = size_target(target, box_for(target, project.state)).sizing
    return [
        one
        for values in contest.settings_for(target, sizing, goal).values()
        for one in values[: contest.LOADS_A_SETTING]
    ]


def _pace(project: Project, target: Target, settings: GateSettings, grid: Grid) -> _Pace | None:
    run = run_with_newest_verdict(project, target.name)
    last = run and read_entry(project.state.run(run.id).entry(target.name))
    gate, launch = (last.gate, last.launch) if last else (None, None)
    if not (gate and launch and gate.passed and gate.decode_tps and gate.cold_prefill_tps):
        return None
    load_s, requests = launch.load_s or 0, grid.repeats * grid.streams[0]
    round_s = sum(length / gate.cold_prefill_tps + grid.output_tokens / gate.decode_tps for length in grid.lengths)
    depth = default_depth(launch.sizing.span_tokens, settings.prompt_tokens)
    fidelity_s = depth / gate.cold_prefill_tps + _POSITIONS * 2 / gate.decode_tps
    checks_s = _SHARE_OF_A_GATE * max(gate.wall_s - fidelity_s * bool(gate.fidelity), 0)
    return _Pace(load_s + requests * round_s, checks_s, fidelity_s, load_s + gate.wall_s)
