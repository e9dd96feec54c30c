"""A trial under way: the control, each variant once, and then the control and the leader again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from msgspec.structs import replace

from orchestrator.app.searching.entrants import Entrant
from orchestrator.app.searching.loads import Exam, Load, Loader, for_the_trusted, held_to
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import OrchestratorError, Refused
from orchestrator.measure.bench.grid import Grid
from orchestrator.measure.fidelity.result import FAILS_AT
from orchestrator.measure.gate.scope import SCREENING
from orchestrator.measure.tuning.goals import Goal
from orchestrator.registry.schema import GateSettings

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
