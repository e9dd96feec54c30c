"""What runs recorded, read back."""

from collections.abc import Iterator

from msgspec import Struct

from orchestrator.bench.run import BenchResult
from orchestrator.extraction.suite import EvalResult
from orchestrator.gate.values import GateResult
from orchestrator.probe.values import ProbeResult
from orchestrator.registry.values import NOTHINK
from orchestrator.runs.folders import EntryFolder, RunFolder, StateFolder
from orchestrator.runs.records import read_record
from orchestrator.runs.run import Outcome, Run
from orchestrator.serving.launch import Launch


class Entry(Struct, frozen=True, kw_only=True):
    """All that one model left in one run. A step that did not happen is None."""

    outcome: Outcome
    launch: Launch | None
    gate: GateResult | None
    eval: EvalResult | None
    bench: BenchResult | None
    probe: ProbeResult | None

    @property
    def name(self) -> str:
        return self.outcome.name


def read_entry(folder: EntryFolder) -> Entry | None:
    """None for an entry that has not ended."""
    outcome = read_record(folder.outcome, Outcome)
    if outcome is None:
        return None
    return Entry(
        outcome=outcome,
        launch=read_record(folder.launch, Launch),
        gate=read_record(folder.gate, GateResult),
        eval=read_record(folder.eval, EvalResult),
        bench=read_record(folder.bench, BenchResult),
        probe=read_record(folder.probe, ProbeResult),
    )


class Finished(Struct, frozen=True):
    """A finished run, with the entries that belong on one card."""

    id: str
    run: Run
    entries: list[Entry]

    @property
    def date(self) -> str:
        return (self.run.finished or self.run.started)[:10]

    @property
    def citation(self) -> str:
        """A run that failed, was resumed and ended again is a second event."""
        return self.id if self.run.times_finished <= 1 else f"{self.id}+{self.run.times_finished - 1}"


def history(state: StateFolder, card_name: str) -> list[Finished]:
    """Oldest first."""
    return sorted(_finished(state.runs(), card_name), key=lambda finished: finished.run.finished or "")


def _finished(folders: list[RunFolder], card_name: str) -> Iterator[Finished]:
    for folder in folders:
        run = read_record(folder.record, Run)
        if run and run.finished:
            names = [name for name in run.names if name.removesuffix(NOTHINK) == card_name]
            entries = [entry for name in names if (entry := read_entry(folder.entry(name)))]
            # A mistake in the registry says nothing about the model.
            if entries := [entry for entry in entries if entry.launch or entry.outcome.exit_code != 2]:
                yield Finished(folder.id, run, entries)
