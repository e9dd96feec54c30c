"""The set-ups in a trial, and what their loads say of each against the control."""

from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from orchestrator.app.project import Project
from orchestrator.app.searching.loads import Load
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.measure.bench.speeds import CellSpeeds, speeds_of
from orchestrator.measure.tuning.contrast import Contrast, contrast, typical
from orchestrator.measure.tuning.goals import Goal
from orchestrator.measure.tuning.results import Side, Variant, label_of
from orchestrator.registry.fingerprint import configuration_of
from orchestrator.registry.overrides import Overrides, dotted, overridden
from orchestrator.registry.schema import ModelSettings
from orchestrator.runs.records import fingerprint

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
            model = overridden(project.registry, project.registry.model(entry), overrides | changes)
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
        model = self.target.model if self.target else ModelSettings()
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
    return configuration_of(replace(target.model, reasoning_beats_args=False)), flags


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
