"""What a run records: its own record, how each entry ended, and each step's result."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from orchestrator.app.run.plan import Plan, Verb
from orchestrator.app.run.steps import products
from orchestrator.causes import Blame, Cause
from orchestrator.errors import BadInput, Failure, OrchestratorError, Refused
from orchestrator.host.processes import ProcessId
from orchestrator.measure.gate.result import GateResult
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.records import read_record
from orchestrator.serving.launch import Launch

RunState = Literal["running", "finished", "interrupted"]


class Run(Struct, frozen=True, kw_only=True):
    """A Run is the record in run.json."""

    verb: Verb
    started: str
    names: list[str]  # the entries; a run against a URL has none
    plan: Plan
    configuration: dict[str, str] = {}  # the fingerprints of all that must stay the same for a resume
    portable: dict[str, str] = {}  # each entry's fingerprint as a verdict holds it
    changed_gate_keys: dict[str, list[str]] | None = None  # for each entry, the gate keys that flags have changed
    unresolved: list[str] = []  # entries that had a mistake, and so have no fingerprints yet
    stores_verdicts: bool = False  # if not, its verdicts are worked out from its other records
    owner: tuple[int, str] | None = None  # the pid and start time of the command that is at work on it
    finished: str | None = None
    times_finished: int = 0  # a run that ended in an error can be resumed, and end again
    changed_the_entry: bool = False  # a trial has written its winner to the registry

    @property
    def is_about_its_entries(self) -> bool:
        """Return True if it belongs on cards. Overrides, variants and other builds do not."""
        return self.changed_the_entry or not (self.plan.overrides or self.plan.is_an_experiment)

    def changed_gate_keys_of(self, name: str) -> list[str]:
        """Return the keys in which this run's gate differs from the entry's own. With any, the gate is no verdict."""
        if self.changed_gate_keys is not None:
            return self.changed_gate_keys.get(name, [])
        # A run without that field did not record the entry's own corpus, and its rows name the one that it read.
        return [key for key in self.plan.gate_overrides if key not in ("keep_going", "corpus")]

    @property
    def is_active(self) -> bool:
        return self.finished is None and self.owner is not None and ProcessId(*self.owner).alive

    @property
    def state(self) -> RunState:
        if self.finished:
            return "finished"
        return "running" if self.is_active else "interrupted"


class ErrorRecord(Struct, frozen=True):
    cause: Cause
    message: str
    hint: str | None
    said: str | None
    log: Path | None


class Outcome(Struct, frozen=True, kw_only=True):
    """An Outcome says how one entry ended in a run, or how one load ended in an experiment."""

    name: str
    exit_code: int
    error: ErrorRecord | None = None
    wall_s: float | None = None  # of one load in an experiment

    @classmethod
    def of_error(cls, name: str, error: OrchestratorError) -> "Outcome":
        record = ErrorRecord(error.cause, error.message, error.hint, error.said, error.log)
        return cls(name=name, exit_code=error.exit_code, error=record)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def is_final(self) -> bool:
        """Return True for a clear yes or no. Anything else is tried again when the run is resumed."""
        return self.error is None and self.exit_code != Failure.exit_code

    @property
    def exception(self) -> OrchestratorError | None:
        """Return the error as it was raised."""
        error = self.error
        if error is None:
            return None
        kind = {Refused.exit_code: Refused, BadInput.exit_code: BadInput}.get(self.exit_code, Failure)
        return kind(error.cause, error.message, error.hint, said=error.said, log=error.log)


class EntryResult(Struct, frozen=True):
    """An EntryResult is all that one entry left in one run. `steps` has each ended step's result, by its name."""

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
    def gate(self) -> GateResult | None:
        return self.steps.get("gate")

    @property
    def failure(self) -> Cause | None:
        """Return why the server did not load or died, if it was started and the fault is the set-up's own."""
        error = self.outcome.error
        if error is None or self.launch is None or self.outcome.exit_code != Failure.exit_code:
            return None
        return None if error.cause.blame is Blame.OUTSIDE else error.cause

    @property
    def verdict(self) -> bool | None:
        """Return whether it was shown to be sound, or None if it was only measured. Exit code 0 says less than this."""
        if not self.passed:
            return False
        if self.gate:
            return self.gate.passed
        return True if "trial" in self.steps else None


class RunResult(Struct, frozen=True):
    """A RunResult is a run's plan, and the results of those of its entries that have ended."""

    run_dir: Path
    plan: Plan
    entries: list[EntryResult]
    cards: list[Path] = []  # the cards that it brought up to date

    @property
    def exit_code(self) -> int:
        return max(entry.outcome.exit_code for entry in self.entries)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    def folder_of(self, entry: EntryResult) -> EntryFolder:
        return RunFolder(self.run_dir).entry(entry.name)


def read_run(folder: RunFolder) -> Run:
    run = read_record(folder.record, Run)
    if run is None:
        raise BadInput(Cause.NO_RUN, f"{folder.path} is not a run directory.", "`orchestrator runs` lists them.")
    return run


def read_entries(run: RunFolder, names: list[str]) -> list[EntryResult]:
    """Return the results of those of the named entries that have ended."""
    results = [read_entry(run.entry(name)) for name in names]
    return [result for result in results if result]


def read_entry(folder: EntryFolder) -> EntryResult | None:
    """Return what a folder holds, or None if its entry has not ended."""
    outcome = read_record(folder.outcome, Outcome)
    if outcome is None:
        return None
    return result_with(folder, outcome)


def result_with(folder: EntryFolder, outcome: Outcome) -> EntryResult:
    """Return what a folder holds, with an outcome that need not be stored there."""
    steps = {}
    for step in products():
        result = step.stored(folder)
        if result is not None:
            steps[step.name] = result
    return EntryResult(outcome, read_record(folder.launch, Launch), steps)
