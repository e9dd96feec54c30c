"""--auto: one setting at a time, each tried on the best set-up so far."""

from collections.abc import Callable
from typing import cast

from orchestrator.app.plan import Budget
from orchestrator.app.searching.contest import Contest
from orchestrator.app.searching.entrants import Entrant
from orchestrator.app.searching.loads import Load
from orchestrator.engines.sizing import Sizing
from orchestrator.engines.target import Target
from orchestrator.engines.tuning import SPEED, Aspect
from orchestrator.measure.tuning.goals import Goal
from orchestrator.registry.overrides import Overrides
from orchestrator.serving.launch import Launch
from orchestrator.units import listed

LOADS_A_SETTING = 2
_ASPECTS: dict[Goal, tuple[Aspect, ...]] = {
    Goal.DECODE: ("decode",),
    Goal.PREFILL: ("prefill",),
    Goal.MEMORY: ("memory",),
}


def settings_for(target: Target, sizing: Sizing, goal: Goal) -> dict[str, list[Overrides]]:
    """The values to try, by the name of their setting."""
    aspects = set(_ASPECTS.get(goal, SPEED))
    tunables = target.engine.tunables(target.weights, target.installation, sizing)
    return {one.name: one.values for one in tunables if aspects & set(one.improves)}


def search(contest: Contest, budget: Budget, enter: Callable[[Overrides], Entrant]) -> Entrant | None:
    """The best set-up that holds on a second load, if any is better than the control."""
    contest.screen_control()
    holders, untried = [contest.control], []
    for setting in _settings_of(contest.control, contest.goal):
        values, loads_before = _settings_of(holders[-1], contest.goal).get(setting, []), len(contest.loads)
        for changes in values:
            if len(contest.loads) - loads_before == LOADS_A_SETTING:
                break
            if not _affords(contest, budget, screenings=1, repeats=2 * contest.repeats_loads):
                untried.append(setting)
                break
            variant = enter(_beyond_the_control(contest.control, holders[-1].changes | changes))
            if _improves(contest, variant, holders[-1]):
                holders.append(variant)
                break
    if untried:
        contest.notes.append(f"The budget ended before {listed(untried)} had been tried in full.")
    return _best_of(contest, budget, holders[1:])


def _best_of(contest: Contest, budget: Budget, holders: list[Entrant]) -> Entrant | None:
    best = contest.decide(holders, lambda: _affords(contest, budget, screenings=0, repeats=1))
    found = best and best.against(contest.control, contest.goal)
    return best if found and found.verdict == "better" else None


def _settings_of(entrant: Entrant, goal: Goal) -> dict[str, list[Overrides]]:
    target, launch = cast(Target, entrant.target), cast(Launch, entrant.loads[0].result.launch)
    return settings_for(target, launch.sizing, goal)


def _beyond_the_control(control: Entrant, changes: Overrides) -> Overrides:
    """A later setting may put an earlier one back."""
    model = cast(Target, control.target).model
    return {key: value for key, value in changes.items() if getattr(model, key) != value}


def _improves(contest: Contest, variant: Entrant, holder: Entrant) -> bool:
    if any(map(variant.is_same_as, (contest.control, *contest.variants))) or not contest.admit(variant):
        return False
    contest.screen(variant)
    found, fidelity = variant.against(holder, contest.goal), variant.loads[0].fidelity
    is_faithful = fidelity and fidelity.status == "pass"  # nobody asked for a loss that warns
    return bool(found and found.verdict == "better" and is_faithful)


def _affords(contest: Contest, budget: Budget, *, screenings: int, repeats: int) -> bool:
    """It goes by stored times and not by the clock, so that a resumed trial makes the same choices."""
    loads = contest.loads
    if budget.seconds is None:
        return len(loads) + screenings + repeats <= (budget.loads or 0)
    screening_s = max(load.wall_s for load in loads[1:] or loads)
    needed_s = screenings * screening_s + repeats * _timing_s(loads[0])
    return sum(load.wall_s for load in loads) + needed_s <= budget.seconds


def _timing_s(load: Load) -> float:
    """What it takes to load it and time it, with no checks."""
    launch = cast(Launch, load.result.launch)
    return (launch.load_s or 0) + sum(one.batch.wall_s for one in load.measured)
