"""The set-ups in a trial, and what their loads say of each against the control.

A trial under way: the control, each variant once, and then the control and the leader again.

--auto: one setting at a time, each tried on the best set-up so far.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from msgspec.structs import asdict, replace

from orchestrator.app.experiments.loads import Exam, Load, Loader, for_the_trusted, held_to
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Budget
from orchestrator.causes import Cause
from orchestrator.engines.base import SPEED, Aspect
from orchestrator.engines.sizing import Sizing
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError, Refused
from orchestrator.measure.bench_rows import CellSpeeds, speeds_of
from orchestrator.measure.fidelity import FAILS_AT
from orchestrator.measure.gate.result import SCREENING
from orchestrator.measure.grid import Grid
from orchestrator.measure.tuning import Contrast, Goal, Side, Variant, contrast, label_of, typical
from orchestrator.registry.overrides import Overrides, dotted, overridden
from orchestrator.registry.schema import EntrySettings, GateSettings, configuration_of
from orchestrator.runs.records import fingerprint
from orchestrator.serving.launch import Launch
from orchestrator.units import listed

_NAME_LENGTH = 60


@dataclass(eq=False)
class Entrant:
    changes: Overrides
    target: Target | None  # None if its kind of engine has no such settings
    name: str = "control"  # of its first load's folder
    refusal: str | None = None  # a fault that is in none of its loads
    loads: list[Load] = field(default_factory=list)

    @classmethod
    def of(cls, project: Project, entry: str, overrides: Overrides, changes: Overrides, place: int) -> "Entrant":
        """A key or a value that no entry could have is the user's mistake, and is raised."""
        name = f"{label_of(changes)[:_NAME_LENGTH]}-{fingerprint(changes, place)[:4]}"
        try:
            model = overridden(project.registry, project.registry.entry(entry), overrides | changes)
        except BadInput as error:
            raise BadInput(error.cause, error.message.replace("--set", "--vary", 1), error.hint) from None
        try:
            return cls(changes, Target(model, dotted(overrides | changes)), name)
        except BadInput as error:
            return cls(changes, None, name, refusal=error.message)

    @property
    def label(self) -> str:
        return label_of(self.changes)

    @property
    def weights(self) -> tuple[str | None, ...]:
        """As its entry names them."""
        model = self.target.entry if self.target else EntrySettings()
        return model.repo, model.revision, (model.quant or "").lower(), model.file

    @property
    def other_changes(self) -> Overrides:
        """Those that are not of its weights."""
        return {key: value for key, value in self.changes.items() if key not in ("repo", "revision", "quant", "file")}

    @property
    def failed_load(self) -> Load | None:
        return next((load for load in self.loads if load.problem), None)

    @property
    def problem(self) -> str | None:
        return self.failed_load.problem if self.failed_load else self.refusal

    def is_same_as(self, other: "Entrant") -> bool:
        if self.target is None or other.target is None:
            return False
        return _essence(self.target) == _essence(other.target)

    def figures(self, goal: Goal) -> list[list[float]]:
        return list(filter(None, (load.rounds(goal) for load in self.loads)))

    def against(self, other: "Entrant", goal: Goal) -> Contrast | None:
        ours, theirs = self.figures(goal), other.figures(goal)
        return contrast(theirs, ours, goal) if ours and theirs and not self.problem else None


def _essence(target: Target) -> object:
    """Which of two keys wins shows in the flags, and is otherwise no difference."""
    flags = target.engine.invocation(None, None, None).tuning
    return configuration_of(replace(target.entry, reasoning_beats_args=False)), flags


def side_of(entrant: Entrant, goal: Goal, warnings: list[str]) -> Side:
    if not entrant.loads:
        return Side(set=entrant.changes)
    first = entrant.loads[0]
    launch, gate = first.result.launch, first.result.gate

    def figure(of: Goal) -> float | None:
        return round(typical(figures), 3) if (figures := entrant.figures(of)) else None

    return Side(
        set=entrant.changes,
        loads=sum(load.was_started for load in entrant.loads),
        figure=figure(goal),
        decode_tps=figure(Goal.DECODE),
        prefill_tps=figure(Goal.PREFILL),
        memory_mib=launch.memory_mib if launch and launch.observed else None,
        kl=0 if "baseline" in first.result.steps else first.kl,
        recalled_tokens=gate.longest_prompt_tokens if gate else None,
        cells=_cells(entrant.loads),
        setup=first.bench.setup if first.bench else None,
        warnings=warnings + _caveats(first),
        folder=first.folder.path,
    )


def variant_of(entrant: Entrant, control: Entrant, goal: Goal) -> Variant:
    found = entrant.against(control, goal)
    if found is None:
        lacks_room = entrant.failed_load and entrant.failed_load.lacks_room
        side = side_of(entrant, goal, [])
        return Variant(**asdict(side), verdict="no_fit" if lacks_room else "broken", reason=entrant.problem)
    warnings = []
    if found.verdict == "inconclusive":
        warnings.append(f"this box was too noisy to show a difference under {found.noise:.0%}")
    for other in (Goal.DECODE, Goal.PREFILL, Goal.MEMORY):
        cost = entrant.against(control, other)
        if cost and cost.verdict == "worse" and found.verdict != "worse":
            times = 1 / cost.gain if other.is_a_cost else cost.gain
            warnings.append(f"its {other.in_words} is {times:.2f} times the control's")
    return Variant(**asdict(side_of(entrant, goal, warnings)), verdict=found.verdict, contrast=found)


def _caveats(load: Load) -> list[str]:
    gate, bench = load.result.gate, load.bench
    warned = [one for one in gate.checks if one.status == "warn" and one.name == "fidelity"] if gate else []
    caveats = [f"fidelity warned: {check.detail.splitlines()[0]}" for check in warned]
    if bench and (row := bench.rows[0]).speculative != "off":
        caveats.append(f"it speculates, with acceptance {row.accepted_token_ratio} on this text; yours will differ")
    return caveats + list(bench.disputes.values() if bench else ())[:1]


def _cells(loads: list[Load]) -> list[CellSpeeds]:
    batches = defaultdict(list)
    for load in loads:
        for one in load.measured:
            batches[one.prompt_shape].append(one.batch)
    cells = loads[0].bench.grid.cells if loads[0].bench else []
    return [speeds_of(cell, batches[cell.shape]) for cell in cells]


_ANY_KL = 10.0  # the most that gate.max_kl can be
_SAME_WEIGHTS_SLACK = 1.5
_RANKS = {"worse": 0, "inconclusive": 1, "level": 2, "better": 3}


@dataclass
class Contest:
    loader: Loader
    settings: GateSettings
    goal: Goal
    grid: Grid
    control: Entrant
    variants: list[Entrant] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def loads(self) -> list[Load]:
        return [load for entrant in (self.control, *self.variants) for load in entrant.loads if load.was_started]

    @property
    def repeats_loads(self) -> bool:
        return self.goal is not Goal.MEMORY  # which is the same in every load

    def admit(self, variant: Entrant) -> bool:
        """Whether it is worth a load. An engine that cannot be installed ends the trial."""
        self.variants.append(variant)
        if variant.target:
            variant.target.install(self.loader.progress)
            variant.loads += filter(None, [self.loader.refusal(variant.name, variant.target)])
        if variant.problem:
            self.loader.progress.note(f"{variant.label} is not loaded: {variant.problem}")
        return not variant.problem

    def admit_control(self) -> None:
        """A fault that all variants have from the entry must not be put down to them."""
        if refusal := self.loader.refusal(self.control.name, cast(Target, self.control.target)):
            raise _bad_control(refusal)

    def screen_control(self) -> None:
        self._load(self.control, for_the_trusted(self.settings, SCREENING))

    def screen(self, variant: Entrant) -> None:
        settings = held_to(self.control.loads[0], self.settings)
        if self.may_cost_any_kl(variant):
            settings = replace(settings, max_kl=_ANY_KL)
            self.notes.append(f"{variant.label}: no gate.max_kl is set, so its KL is shown as a cost, with no limit")
        self._load(variant, Exam(settings=settings, scope=SCREENING))

    def hold_each_quant_to_itself(self) -> None:
        """In a grid, a quant's cost must not hide the fault of a flag that is tried along with it."""
        found = {one: one.loads[0].fidelity for one in self.variants if not one.problem and self.may_cost_any_kl(one)}
        measured = {one: fidelity for one, fidelity in found.items() if fidelity}
        failed = (one for one in self.variants if one.loads and one.loads[0].fails_fidelity)
        unfaithful = [one.other_changes for one in failed if not self.may_cost_any_kl(one)]
        for variant, fidelity in measured.items():
            least = min(theirs.mean_kl for other, theirs in measured.items() if other.weights == variant.weights)
            if fidelity.mean_kl > _SAME_WEIGHTS_SLACK * least + FAILS_AT * fidelity.floor:
                variant.refusal = f"fidelity: KL {fidelity.mean_kl:.4f}, where the same weights also gave {least:.4f}"
            elif variant.other_changes in unfaithful:
                variant.refusal = "fidelity: its other changes failed on the control's own weights"

    def decide(self, candidates: list[Entrant], may_load: Callable[[], bool] = lambda: True) -> Entrant | None:
        """The leader that holds on a second load, if it is at least level. One that falls gives way to the next."""
        if self.repeats_loads and self._leader(self.variants):
            self._load(self.control, Exam(settings=self.settings))
            while (leader := self._leader(candidates)) and not self._is_confirmed(leader):
                self._load(leader, Exam(settings=self.settings))
                if not may_load():
                    break
        leader = self._leader([one for one in candidates if self._is_confirmed(one)])
        found = leader and leader.against(self.control, self.goal)
        return leader if found and found.verdict in ("better", "level") else None

    def _is_confirmed(self, variant: Entrant) -> bool:
        return len(variant.loads) > 1 or not self.repeats_loads

    def _leader(self, candidates: list[Entrant]) -> Entrant | None:
        contrasts = {one: found for one in candidates if (found := one.against(self.control, self.goal))}
        ranks = {one: (_RANKS[found.verdict], self._is_confirmed(one), found.gain) for one, found in contrasts.items()}
        return max(ranks, key=ranks.__getitem__, default=None)

    def may_cost_any_kl(self, variant: Entrant) -> bool:
        if self.settings.max_kl or variant.weights == self.control.weights:
            return False
        ours, theirs = (cast(Target, one.target).weights.main.path.resolve() for one in (variant, self.control))
        return ours != theirs

    def _load(self, entrant: Entrant, exam: Exam) -> None:
        name, title = entrant.name, entrant.label
        if entrant.loads:
            name, title = f"{name}-again", f"{title}, again"
        self.loader.progress.note(f"Load {len(self.loads) + 1}: {title}")
        load = self.loader.load(name, cast(Target, entrant.target), replace(exam, grid=self.grid))
        entrant.loads.append(load)
        if load.problem and entrant is self.control:
            raise _bad_control(load)
        figures = load.rounds(self.goal)
        self.loader.progress.note(f"{title}: {load.problem or ', '.join(map(self.goal.show, figures))}")


def _bad_control(load: Load) -> OrchestratorError:
    load.forget()
    if error := load.result.outcome.exception:
        return error
    message = f"The entry as it stands is the control, and it does not hold: {load.problem}"
    return Refused(
        Cause.BAD_CONTROL, message, "Mend it first: `orchestrator gate NAME --set KEY=VALUE` tries a change."
    )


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
    model = cast(Target, control.target).entry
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
