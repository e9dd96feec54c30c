"""What a run recorded, read back."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from orchestrator.app.plan import Plan
from orchestrator.app.run_record import Outcome
from orchestrator.app.steps import products
from orchestrator.measure.gate.result import GateResult
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.records import read_record
from orchestrator.serving.launch import Launch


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
