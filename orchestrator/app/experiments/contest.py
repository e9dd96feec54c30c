"""A trial under way: which of its variants are loaded, in what order, and which one leads.

The control is loaded first, then each variant once, and then the control and the leader again. With --auto the
variants are chosen as the trial goes: one setting at a time, each tried on the best set-up so far.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from msgspec.structs import replace

from orchestrator.app.experiments.loads import Exam, Loader, LoadResult, exam_of_the_trusted, floor_met_by, held_to
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Budget
from orchestrator.causes import Cause
from orchestrator.engines.base import SPEED, Aspect
from orchestrator.engines.sizing import Sizing
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError, Refused
from orchestrator.measure.fidelity import FAILS_AT, Fidelity
from orchestrator.measure.gate.result import SCREENING_GATE, WHOLE_GATE
from orchestrator.measure.grid import Grid
from orchestrator.measure.scores import SuiteScore
from orchestrator.measure.statistics import PairedDifference
from orchestrator.measure.tuning import Contrast, Goal, contrast, label_of_changes
from orchestrator.registry.overrides import Overrides, flatten_overrides, with_overrides
from orchestrator.registry.schema import EntrySettings, GateSettings, entry_fingerprint
from orchestrator.runs.records import fingerprint
from orchestrator.serving.launch import Launch
from orchestrator.serving.setup import Setup
from orchestrator.units import format_list

LOADS_FOR_A_SETTING = 2

_FOLDER_NAME_LENGTH = 60
_WEIGHTS_KEYS = ("repo", "revision", "quant", "file")
_ANY_KL = 10.0  # the most that gate.max_kl can be
_SAME_WEIGHTS_SLACK = 1.5
_RANKS = {"worse": 0, "inconclusive": 1, "level": 2, "better": 3}
_ASPECTS: dict[Goal, tuple[Aspect, ...]] = {
    Goal.DECODE: ("decode",),
    Goal.PREFILL: ("prefill",),
    Goal.MEMORY: ("memory",),
}


@dataclass(eq=False)
class Variant:
    """A Variant is the entry with some settings changed, and its loads so far. The control has no changes."""

    changes: Overrides
    target: Target | None  # None if its kind of engine has no such settings
    name: str = "control"  # of its first load's folder
    refusal: str | None = None  # a fault that none of its loads shows by itself
    loads: list[LoadResult] = field(default_factory=list)

    @classmethod
    def of(cls, project: Project, name: str, overrides: Overrides, changes: Overrides, place: int) -> "Variant":
        """Return a variant of an entry. A key or a value that no entry could have is raised as the user's mistake."""
        folder_name = f"{label_of_changes(changes)[:_FOLDER_NAME_LENGTH]}-{fingerprint(changes, place)[:4]}"
        try:
            entry = with_overrides(project.registry, project.registry.entry(name), overrides | changes)
        except BadInput as error:
            raise BadInput(error.cause, error.message.replace("--set", "--vary", 1), error.hint) from None
        try:
            return cls(changes, Target(entry, flatten_overrides(overrides | changes)), folder_name)
        except BadInput as error:
            return cls(changes, None, folder_name, refusal=error.message)

    @property
    def label(self) -> str:
        return label_of_changes(self.changes)

    @property
    def weights(self) -> tuple[str | None, ...]:
        """Return its weights as its entry names them."""
        entry = self.target.entry if self.target else EntrySettings()
        return entry.repo, entry.revision, (entry.quant or "").lower(), entry.file

    @property
    def changes_beside_weights(self) -> Overrides:
        return {key: value for key, value in self.changes.items() if key not in _WEIGHTS_KEYS}

    @property
    def failed_load(self) -> LoadResult | None:
        for load in self.loads:
            if load.problem:
                return load
        return None

    @property
    def problem(self) -> str | None:
        return self.failed_load.problem if self.failed_load else self.refusal

    @property
    def score(self) -> SuiteScore | None:
        """Return its newest score on the user's own cases, which for a winner may be that of the full gate."""
        for load in reversed(self.loads):
            if load.score:
                return load.score
        return None

    def score_against(self, other: "Variant") -> PairedDifference | None:
        """Return the cases that it gained and lost from another variant, or None unless both have a score."""
        if self.score is None or other.score is None:
            return None
        return self.score.against(other.score)

    def scores_worse_than(self, other: "Variant") -> bool:
        """Return True if its score is worse than another variant's, beyond chance."""
        difference = self.score_against(other)
        return difference is not None and difference.judgement == "worse"

    def is_same_as(self, other: "Variant") -> bool:
        if self.target is None or other.target is None:
            return False
        return not _written_setup(self.target).diff(_written_setup(other.target))

    def figures(self, goal: Goal) -> list[list[float]]:
        """Return the goal's figure in each round, for each load that was timed."""
        rounds = [load.rounds(goal) for load in self.loads]
        return [figures for figures in rounds if figures]

    def against(self, other: "Variant", goal: Goal) -> Contrast | None:
        """Return how it compares with another variant, or None if it has a problem or one of them was not timed."""
        own_figures = self.figures(goal)
        other_figures = other.figures(goal)
        if self.problem or not own_figures or not other_figures:
            return None
        return contrast(other_figures, own_figures, goal)


@dataclass
class Contest:
    """A Contest is a trial's control and the variants that have been entered against it."""

    loader: Loader
    goal: Goal
    grid: Grid
    control: Variant
    variants: list[Variant] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_an_upgrade: bool = False  # the variant is wanted anyway, so it need only be sound and no slower

    @property
    def loads(self) -> list[LoadResult]:
        """Return every load that was started."""
        started = []
        for variant in (self.control, *self.variants):
            started += [load for load in variant.loads if load.was_started]
        return started

    @property
    def repeats_loads(self) -> bool:
        """Return True if a leader must hold on a second load. Memory is the same in every load, so it need not."""
        return self.goal is not Goal.MEMORY

    @property
    def control_misses_the_floor(self) -> bool:
        """Return True if the control met too few of the user's own cases to pass its gate."""
        settings = self.loader.settings
        score = self.control.score
        is_waived = "suite" in settings.advisory and "suite" not in settings.require
        return score is not None and not is_waived and score.correct / score.items < settings.min_suite_score

    @property
    def full_gate(self) -> Exam:
        """Return the winner's full gate. The entry's own suites keep their floor in it."""
        settings = self.loader.settings
        if self.control_misses_the_floor and not self._asks_the_entrys_suites:
            settings = _without_a_floor(settings)
        return Exam(settings=settings, scope=WHOLE_GATE)

    @property
    def _asks_the_entrys_suites(self) -> bool:
        return set(self.loader.settings.suites) == set(self.loader.target.entry.gate.suites)

    def try_each(self, variants: list[Variant]) -> Variant | None:
        """Try the variants that the user named, and return the winner."""
        # A fault that all variants have from the entry must not be put down to them.
        if refusal := self.loader.refusal(self.control.name, self.loader.target):
            raise _bad_control(refusal)
        admitted = [variant for variant in variants if self._admit(variant)]
        if admitted:
            self._screen_control()
        for variant in admitted:
            self._screen(variant)
        self._hold_each_quant_to_itself()
        return self._decide(admitted, may_load_again=lambda: True)

    def search(self, budget: Budget) -> Variant | None:
        """Choose variants within a budget, and return the best that holds on a second load and beats the control."""
        self._screen_control()
        best_so_far = self.control
        improvements = []
        untried = []
        loads_to_confirm = 2 if self.repeats_loads else 0
        for setting in self._values_to_try(self.control):
            loads_before = len(self.loads)
            for changes in self._values_to_try(best_so_far).get(setting, []):
                if len(self.loads) - loads_before == LOADS_FOR_A_SETTING:
                    break
                if not self._affords(budget, screenings=1, repeats=loads_to_confirm):
                    untried.append(setting)
                    break
                variant = self._variant_with(best_so_far.changes | changes)
                if self._improves_on(best_so_far, variant):
                    best_so_far = variant
                    improvements.append(variant)
                    break
        if untried:
            self.notes.append(f"The budget ended before {format_list(untried)} had been tried in full.")

        best = self._decide(improvements, may_load_again=lambda: self._affords(budget, screenings=0, repeats=1))
        return best if best and self._verdict_on(best) == "better" else None

    def may_cost_any_kl(self, variant: Variant) -> bool:
        """Return True if a variant has other weights than the control, and the entry sets no limit to their cost."""
        if self.loader.settings.max_kl or variant.weights == self.control.weights:
            return False
        own_file = cast(Target, variant.target).weights.main.path
        return own_file.resolve() != self.loader.target.weights.main.path.resolve()

    def _admit(self, variant: Variant) -> bool:
        """Enter a variant, and return whether it is worth a load. An engine that cannot be installed ends the trial."""
        self.variants.append(variant)
        if variant.target:
            variant.target.install(self.loader.progress)
            if refusal := self.loader.refusal(variant.name, variant.target):
                variant.loads.append(refusal)
        if variant.problem:
            self.loader.progress.note(f"{variant.label} is not loaded: {variant.problem}")
        return not variant.problem

    def _screen_control(self) -> None:
        """Screen the control. Whatever it scores on the user's own cases, variants can be held to that."""
        settings = self.loader.settings
        self._load(self.control, exam_of_the_trusted(_without_a_floor(settings), SCREENING_GATE))
        score = self.control.score
        if score is None or not self.control_misses_the_floor:
            return
        note = (
            f"The control meets {score.correct} of {score.items} cases, which is under gate.min_suite_score "
            f"({settings.min_suite_score:g}), so variants are held to the control's score instead."
        )
        if self._asks_the_entrys_suites:
            note += f" The full gate of --apply keeps that floor; `{floor_met_by(score)}` lowers it."
        else:
            note += f" `{floor_met_by(score)}` sets a floor that it meets."
        self.notes.append(note)
        self.loader.progress.note(note)

    def _screen(self, variant: Variant) -> None:
        settings = held_to(self.control.loads[0], self.loader.settings)
        if self.control_misses_the_floor:
            settings = _without_a_floor(settings)
        if self.may_cost_any_kl(variant):
            settings = replace(settings, max_kl=_ANY_KL)
            self.notes.append(f"{variant.label}: no gate.max_kl is set, so its KL is shown as a cost, with no limit")
        self._load(variant, Exam(settings=settings, scope=SCREENING_GATE))

    def _hold_each_quant_to_itself(self) -> None:
        """Refuse each variant in which the cost of another quant hides the fault of a flag that is tried with it."""
        unlimited: dict[Variant, Fidelity] = {}
        unfaithful_changes = []
        for variant in self.variants:
            first = variant.loads[0] if variant.loads else None
            if first is None or first.fidelity is None:
                continue
            if self.may_cost_any_kl(variant):
                if not variant.problem:
                    unlimited[variant] = first.fidelity
            elif first.fails_fidelity:
                unfaithful_changes.append(variant.changes_beside_weights)

        for variant, fidelity in unlimited.items():
            least_kl = min(unlimited[other].mean_kl for other in unlimited if other.weights == variant.weights)
            if fidelity.mean_kl > _SAME_WEIGHTS_SLACK * least_kl + FAILS_AT * fidelity.floor:
                variant.refusal = (
                    f"fidelity: KL {fidelity.mean_kl:.4f}, where the same weights also gave {least_kl:.4f}"
                )
            elif variant.changes_beside_weights in unfaithful_changes:
                variant.refusal = "fidelity: its other changes failed on the control's own weights"

    def _decide(self, candidates: list[Variant], may_load_again: Callable[[], bool]) -> Variant | None:
        """Return the leader that holds on a second load, if it is at least level. One that falls gives way."""
        timing_only = Exam(settings=self.loader.settings)
        if self.repeats_loads and self._leader(self.variants):
            self._load(self.control, timing_only)
            while (leader := self._leader(candidates)) and not self._is_confirmed(leader):
                # A second load that also takes the full gate saves an upgrade a load.
                is_worth_gating = (
                    self.is_an_upgrade and self.loader.run.plan.apply and self._verdict_on(leader) != "worse"
                )
                self._load(leader, self.full_gate if is_worth_gating else timing_only)
                if not may_load_again():
                    break
        leader = self._leader([variant for variant in candidates if self._is_confirmed(variant)])
        return leader if leader and self._is_good_enough(leader) else None

    def _is_good_enough(self, variant: Variant) -> bool:
        """Return True if a variant is at least level. Noise alone does not hold an upgrade back."""
        against_control = cast(Contrast, variant.against(self.control, self.goal))
        if self.is_an_upgrade and against_control.verdict == "inconclusive":
            return not against_control.looks_slower
        return against_control.verdict in ("better", "level")

    def _is_confirmed(self, variant: Variant) -> bool:
        return len(variant.loads) > 1 or not self.repeats_loads

    def _verdict_on(self, variant: Variant) -> str | None:
        against_control = variant.against(self.control, self.goal)
        return against_control.verdict if against_control else None

    def _leader(self, candidates: list[Variant]) -> Variant | None:
        ranks = {}
        for variant in candidates:
            against_control = variant.against(self.control, self.goal)
            if against_control and not variant.scores_worse_than(self.control):
                ranks[variant] = (_RANKS[against_control.verdict], self._is_confirmed(variant), against_control.gain)
        return max(ranks, key=lambda variant: ranks[variant], default=None)

    def _load(self, variant: Variant, exam: Exam) -> None:
        name = variant.name
        title = variant.label
        if variant.loads:
            name += "-again"
            title += ", again"
        self.loader.progress.note(f"Load {len(self.loads) + 1}: {title}")
        load = self.loader.load(name, cast(Target, variant.target), replace(exam, grid=self.grid))
        variant.loads.append(load)
        if load.problem and variant is self.control:
            raise _bad_control(load)
        figures = ", ".join(map(self.goal.show, load.rounds(self.goal)))
        self.loader.progress.note(f"{title}: {load.problem or figures}")

    def _values_to_try(self, variant: Variant) -> dict[str, list[Overrides]]:
        launch = cast(Launch, variant.loads[0].result.launch)
        return values_to_try(cast(Target, variant.target), launch.sizing, self.goal)

    def _variant_with(self, changes: Overrides) -> Variant:
        """Return the variant with these changes, less those that a later setting has put back."""
        run = self.loader.run
        entry = self.loader.target.entry
        changes = {key: value for key, value in changes.items() if getattr(entry, key) != value}
        return Variant.of(run.project, entry.name, run.plan.overrides, changes, place=0)

    def _improves_on(self, best_so_far: Variant, variant: Variant) -> bool:
        """Screen a variant that is new, and return True if it is better, passes fidelity and scores no worse."""
        if any(variant.is_same_as(other) for other in (self.control, *self.variants)) or not self._admit(variant):
            return False
        self._screen(variant)
        fidelity = variant.loads[0].fidelity
        if fidelity is None or fidelity.status != "pass":  # nobody asked for a loss that is large enough to warn of
            return False
        if variant.scores_worse_than(self.control):
            return False
        against_best = variant.against(best_so_far, self.goal)
        return against_best is not None and against_best.verdict == "better"

    def _affords(self, budget: Budget, *, screenings: int, repeats: int) -> bool:
        """Return True if the budget covers so many more loads.

        It goes by stored times and not by the clock, so that a resumed trial makes the same choices.
        """
        loads = self.loads
        if budget.seconds is None:
            return len(loads) + screenings + repeats <= (budget.loads or 0)
        control = loads[0]
        screening_s = max(load.wall_s for load in loads[1:] or loads)
        load_s = cast(Launch, control.result.launch).load_s or 0
        timing_s = sum(measured.batch.wall_s for measured in control.measured)
        spent_s = sum(load.wall_s for load in loads)
        return spent_s + screenings * screening_s + repeats * (load_s + timing_s) <= budget.seconds


def values_to_try(target: Target, sizing: Sizing, goal: Goal) -> dict[str, list[Overrides]]:
    """Return the values that may serve a goal, by the name of their setting."""
    aspects = set(_ASPECTS.get(goal, SPEED))
    tunables = target.engine.tunables(target.weights, target.installation, sizing)
    return {tunable.name: tunable.values for tunable in tunables if aspects.intersection(tunable.improves)}


def _written_setup(target: Target) -> Setup:
    """Return a target's set-up as its entry gives it, with no look at the disk."""
    # Which of two keys wins shows in the flags, and is otherwise no difference.
    settings = entry_fingerprint(replace(target.entry, reasoning_beats_args=False))
    return Setup(flags=target.engine.invocation(None, None, None).tuning, settings=settings)


def _without_a_floor(settings: GateSettings) -> GateSettings:
    """Return the settings with which any score on the user's own cases passes."""
    if not settings.suites:
        return settings
    return replace(settings, min_suite_score=0)


def _bad_control(load: LoadResult) -> OrchestratorError:
    load.forget()
    if error := load.result.outcome.exception:
        return error
    message = f"The unchanged entry failed, so there is nothing to compare with: {load.problem}"
    hint = "Mend it first: `orchestrator gate NAME --set KEY=VALUE` tries a change."
    return Refused(Cause.BAD_CONTROL, message, hint)
