"""The loads that a trial would make, and how long they should take. Nothing is installed, downloaded or started."""

from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.experiments.contest import LOADS_FOR_A_SETTING, Variant, values_to_try
from orchestrator.app.experiments.several import require_no_mistake
from orchestrator.app.experiments.trial import UNCHANGED, grid_of, same_as_the_control, variants_of
from orchestrator.app.experiments.upgrade import is_timed, new_default
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Budget, Plan, Trial
from orchestrator.app.run.record import read_entry
from orchestrator.app.run.resolving import loads_of
from orchestrator.app.verdicts import Verdicts
from orchestrator.engines.target import Target
from orchestrator.errors import OrchestratorError
from orchestrator.fit.sized import size_target
from orchestrator.measure.fidelity_script import default_depth
from orchestrator.measure.grid import Grid
from orchestrator.measure.tuning import Goal
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import GateSettings
from orchestrator.serving.prepare import box_for, require_fit

_SCREENING_SHARE_OF_A_GATE = 0.6  # it reads the longer of the two documents, and makes the short checks
_FIDELITY_POSITIONS = 200  # each is scored in a request of its own
_READINGS_TO_RECORD = 3


class PlannedLoad(Struct, frozen=True):
    purpose: str
    set: Overrides = {}
    expected_s: float | None = None


class Forecast(Struct, frozen=True, kw_only=True):
    """A Forecast is the answer of `trial --dry-run`."""

    goal: Goal
    grid: Grid
    loads: list[PlannedLoad]
    not_loaded: dict[str, str]  # the reason, by the variant's label
    expected_s: float | None  # None until the entry has been gated here
    budget: Budget | None


class _Pace(Struct, frozen=True):
    """This is how long each part of a load should take, going by the entry's last gate."""

    load_s: float = 0
    timing_s: float = 0  # the load itself, and the timed requests
    checks_s: float = 0
    fidelity_s: float = 0
    full_gate_s: float = 0


def forecast_each(project: Project, plan: Plan) -> dict[str, Forecast]:
    """Return the forecast for each entry of a trial of several, by its name."""
    require_no_mistake(project, plan)
    is_an_upgrade = new_default(project.registry, plan) is not None
    forecasts = {}
    for name in plan.names:
        alone = replace(plan, names=[name])
        if not is_an_upgrade:
            forecasts[name] = forecast(project, alone)
            continue
        expected = forecast(project, replace(alone, apply=False))
        target = project.target(name, plan.overrides)
        loads = expected.loads
        pace = _pace_of(project, target, target.entry.gate, expected.grid)
        if loads and not is_timed(project.registry, plan, name):
            loads = [PlannedLoad("the full gate", {}, round(pace.full_gate_s) if pace else None)]
        elif loads and plan.apply and expected.goal is Goal.MEMORY:
            loads = [*loads, PlannedLoad("the full gate", {}, round(pace.full_gate_s) if pace else None)]
        elif loads and plan.apply:
            both_s = round(pace.timing_s + pace.full_gate_s - pace.load_s) if pace else None
            loads = [*loads[:-1], PlannedLoad("the leader again, with the full gate", {}, both_s)]
        expected_s = sum(load.expected_s or 0 for load in loads) if pace else None
        forecasts[name] = replace(expected, loads=loads, expected_s=expected_s)
    return forecasts


def forecast(project: Project, plan: Plan) -> Forecast:
    (load,) = loads_of(project, plan)
    wanted = cast(Trial, plan.trial)
    target = cast(Target, load.target)
    variants = variants_of(project, plan, target)
    grid = grid_of(wanted, target, variants, load.settings)

    unchanged = same_as_the_control(Variant({}, target), variants)
    not_loaded = {}
    tried = []
    for variant in variants:
        reason = UNCHANGED if variant in unchanged else _obstacle_to(project, variant)
        if reason:
            not_loaded[variant.label] = reason
        else:
            tried.append(variant.changes)
    repeats = ["the control again", "the leader again"]
    if wanted.workload.goal is Goal.MEMORY:
        repeats = []
    if wanted.budget:
        tried = _first_values(project, target, wanted.workload.goal)
        if wanted.budget.loads:
            tried = tried[: wanted.budget.loads - 1 - len(repeats)]

    pace = _pace_of(project, target, load.settings, grid)
    loads = _planned_loads(tried, repeats, pace or _Pace(), load.settings, applies=plan.apply)
    if pace is None:
        loads = [replace(load, expected_s=None) for load in loads]
    return Forecast(
        goal=wanted.workload.goal,
        grid=grid,
        loads=loads,
        not_loaded=not_loaded,
        expected_s=sum(load.expected_s or 0 for load in loads) if pace else None,
        budget=wanted.budget,
    )


def _planned_loads(
    tried: list[Overrides], repeats: list[str], pace: _Pace, settings: GateSettings, *, applies: bool
) -> list[PlannedLoad]:
    if not tried:
        return []
    screening_s = pace.timing_s + pace.checks_s
    readings = 1 if settings.baseline else _READINGS_TO_RECORD
    loads = [PlannedLoad("the control", {}, round(screening_s + readings * pace.fidelity_s))]
    loads += [PlannedLoad("a variant", changes, round(screening_s + pace.fidelity_s)) for changes in tried]
    loads += [PlannedLoad(purpose, {}, round(pace.timing_s)) for purpose in repeats]
    if applies:
        loads.append(PlannedLoad("the winner's full gate", {}, round(pace.full_gate_s)))
    return loads


def _obstacle_to(project: Project, variant: Variant) -> str | None:
    """Return why a variant would not be loaded, or None if it would."""
    if variant.target is None:
        return variant.refusal
    try:
        box = box_for(variant.target, project.state)
        require_fit(size_target(variant.target, box), box, force=False)
    except OrchestratorError as error:
        return error.message
    return None


def _first_values(project: Project, target: Target, goal: Goal) -> list[Overrides]:
    """Return the values that --auto would try if none were better than the entry's own."""
    sizing = size_target(target, box_for(target, project.state)).sizing
    first_values = []
    for values in values_to_try(target, sizing, goal).values():
        first_values += values[:LOADS_FOR_A_SETTING]
    return first_values


def _pace_of(project: Project, target: Target, settings: GateSettings, grid: Grid) -> _Pace | None:
    """Return the entry's pace, or None if its newest verdict is not a pass that was timed on this box."""
    verdict = Verdicts(project).newest_on(target.name)
    last = read_entry(project.state.run(verdict.run_id).entry(target.name)) if verdict else None
    if last is None or last.gate is None or last.launch is None:
        return None
    gate = last.gate
    if not (gate.passed and gate.decode_tps and gate.cold_prefill_tps):
        return None

    load_s = last.launch.load_s or 0
    round_s = sum(length / gate.cold_prefill_tps + grid.output_tokens / gate.decode_tps for length in grid.lengths)
    depth = default_depth(last.launch.sizing.span_tokens, settings.prompt_tokens)
    fidelity_s = depth / gate.cold_prefill_tps + _FIDELITY_POSITIONS * 2 / gate.decode_tps
    other_checks_s = max(gate.wall_s - fidelity_s, 0) if gate.fidelity else gate.wall_s
    return _Pace(
        load_s=load_s,
        timing_s=load_s + grid.repeats * grid.streams[0] * round_s,
        checks_s=_SCREENING_SHARE_OF_A_GATE * other_checks_s,
        fidelity_s=fidelity_s,
        full_gate_s=load_s + gate.wall_s,
    )
