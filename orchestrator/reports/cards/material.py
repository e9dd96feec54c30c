"""What a card is made from: finished runs, and what each of their steps has to say. All of it is plain text."""

from msgspec import Struct

from orchestrator.measure.probe.dimensions import Dimension
from orchestrator.serving.launch import Launch
from orchestrator.units import format_mib

NOTHING = "–"


class ResultRow(Struct, frozen=True):
    """One row of a card's results table."""

    task: str
    result: str
    interval: str = NOTHING
    full_and_section: str = NOTHING
    truncated: str = NOTHING
    decode_tps: str = NOTHING
    cold_prefill_tps: str = NOTHING
    cache_reuse: str = NOTHING
    wall_clock: str = NOTHING


class Contribution(Struct, frozen=True):
    """What one step's result adds to a card."""

    summary: str | None = None  # a clause of the changelog entry
    row: ResultRow | None = None
    verdict: str | None = None  # for the status section
    dimensions: list[Dimension] = []


class CardEntry(Struct, frozen=True):
    """One twin in one run."""

    name: str
    launch: Launch | None
    contributions: list[Contribution]
    error_cause: str | None

    @property
    def failure(self) -> str | None:
        return self.error_cause and f"FAILED ({self.error_cause})"

    @property
    def verdict(self) -> str | None:
        return next((step.verdict for step in self.contributions if step.verdict), self.failure)

    @property
    def summary(self) -> str:
        clauses = [step.summary for step in self.contributions]
        if self.launch and self.launch.observed:
            clauses.append(f"KV {format_mib(self.launch.kv_mib)}, headroom {format_mib(self.launch.headroom_mib)}")
        clauses.append(self.failure)
        return f"{self.name}: {'; '.join(filter(None, clauses)) or 'served'}"


class CardRun(Struct, frozen=True):
    """A finished run, with the entries that belong on one card."""

    id: str
    citation: str  # the id, with a suffix for a run that was resumed and ended again
    date: str
    entries: list[CardEntry]
