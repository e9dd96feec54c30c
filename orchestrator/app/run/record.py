"""A run's own record, and how each of its entries ended.

What a run recorded, read back.
"""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from orchestrator.app.run.plan import Plan, Verb
from orchestrator.app.run.steps import products
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure, OrchestratorError, Refused
from orchestrator.host.processes import ProcessId
from orchestrator.measure.gate.result import GateResult
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.records import read_record
from orchestrator.serving.launch import Launch

RunState = Literal["running", "finished", "interrupted"]


class Run(Struct, frozen=True, kw_only=True):
    verb: Verb
    started: str
    names: list[str]  # registry entries; none for a run against a URL
    plan: Plan
    configuration: dict[str, str] = {}  # each entry's fingerprint
    portable: dict[str, str] = {}  # the same, as a card holds it
    owner: tuple[int, str] | None = None  # the pid and start time of the command at work on it
    finished: str | None = None
    times_finished: int = 0  # a run that ended in an error can be resumed and end again
    changed_the_entry: bool = False  # a trial has written its winner to the registry

    @property
    def is_about_its_entries(self) -> bool:
        """Overrides, variants and other builds are something else, and stay off the cards."""
        return self.changed_the_entry or not (self.plan.overrides or self.plan.is_a_search)

    @property
    def is_active(self) -> bool:
        return self.finished is None and self.owner is not None and ProcessId(*self.owner).alive

    @property
    def state(self) -> RunState:
        if self.finished:
            return "finished"
        return "running" if self.is_active else "interrupted"


def read_run(folder: RunFolder) -> Run:
    run = read_record(folder.record, Run)
    if run is None:
        raise BadInput(Cause.NO_RUN, f"{folder.path} is not a run directory.", "`orchestrator runs` lists them.")
    return run


class ErrorRecord(Struct, frozen=True):
    cause: Cause
    message: str
    hint: str | None
    said: str | None
    log: Path | None


class Outcome(Struct, frozen=True, kw_only=True):
    name: str
    exit_code: int
    error: ErrorRecord | None = None
    wall_s: float | None = None  # of one load in a trial or a bisection

    @classmethod
    def of_error(cls, name: str, error: OrchestratorError) -> "Outcome":
        record = ErrorRecord(error.cause, error.message, error.hint, error.said, error.log)
        return cls(name=name, exit_code=error.exit_code, error=record)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def is_final(self) -> bool:
        """A verdict stands. Anything else is tried again when the run is resumed."""
        return self.error is None and self.exit_code != Failure.exit_code

    @property
    def exception(self) -> OrchestratorError | None:
        """The error as it was raised."""
        if self.error is None:
            return None
        kind = {Refused.exit_code: Refused, BadInput.exit_code: BadInput}.get(self.exit_code, Failure)
        return kind(self.error.cause, self.error.message, self.error.hint, said=self.error.said, log=self.error.log)


class EntryResult(Struct, frozen=True):
    """All that one entry left in one run. `steps` has the result of each step that ended, by the step's name."""

    outcome: Outcome
    launch: Launch | None
    steps: dict[str, Any]

    @property
    def name(self) -> str:
        return self.outcome.name

    @property
    def passed(self) -> bool:
        return self.outcome.passed

    @property
    def verdict(self) -> bool | None:
        """Return whether it was shown to be sound, or None if it was only measured. Exit code 0 says less than this."""
        if not self.passed:
            return False
        if self.gate:
            return self.gate.passed
        return True if "trial" in self.steps else None

    @property
    def gate(self) -> GateResult | None:
        return self.steps.get("gate")


class RunResult(Struct, frozen=True):
    run_dir: Path
    plan: Plan
    entries: list[EntryResult]
    cards: list[Path] = []  # those that it brought up to date

    @property
    def exit_code(self) -> int:
        return max(entry.outcome.exit_code for entry in self.entries)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    def folder_of(self, entry: EntryResult) -> EntryFolder:
        return RunFolder(self.run_dir).entry(entry.name)


def read_entries(run: RunFolder, names: list[str]) -> list[EntryResult]:
    """An entry that has not ended is left out."""
    return list(filter(None, (read_entry(run.entry(name)) for name in names)))


def read_entry(folder: EntryFolder) -> EntryResult | None:
    outcome = read_record(folder.outcome, Outcome)
    if outcome is None:
        return None
    stored = {step.name: step.stored(folder) for step in products()}
    steps = {name: result for name, result in stored.items() if result is not None}
    return EntryResult(outcome, read_record(folder.launch, Launch), steps)
