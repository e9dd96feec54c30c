"""What a card is made from: finished runs, and what each of their steps has to say. All of it is plain text."""

from collections.abc import Iterator

from msgspec import Struct

from orchestrator.measure.probe import Dimension
from orchestrator.measure.suites.suite import Speeds
from orchestrator.serving.launch import Launch
from orchestrator.units import figure, format_mib, format_seconds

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
    first_token_ms: str = NOTHING
    cache_reuse: str = NOTHING
    wall_clock: str = NOTHING

    @classmethod
    def of_speeds(cls, task: str, result: str, speeds: Speeds, wall_s: float) -> "ResultRow":
        return cls(
            task,
            result,
            decode_tps=figure(speeds.decode_tps),
            cold_prefill_tps=figure(speeds.cold_prefill_tps, ",.0f"),
            first_token_ms=f"{figure(speeds.cold_ttft_ms, ',.0f')} cold, {figure(speeds.warm_ttft_ms, ',.0f')} warm",
            cache_reuse=figure(speeds.overall_cache_ratio, ".1%"),
            wall_clock=format_seconds(wall_s),
        )


class Contribution(Struct, frozen=True):
    """What one step's result adds to a card."""

    summary: str | None = None  # a clause of the changelog entry
    row: ResultRow | None = None
    verdict: str | None = None  # for the status section
    findings: dict[str, str] = {}  # what stands under that verdict, by label
    dimensions: list[Dimension] = []


class CardEntry(Struct, frozen=True, kw_only=True):
    """One twin in one run."""

    name: str
    launch: Launch | None = None
    contributions: list[Contribution] = []
    failure: str | None = None  # an ending that is a verdict, such as "FAILED (out_of_memory)"
    remark: str | None = None  # an ending that is none
    configuration: str = ""  # see `History.configurations`

    @property
    def verdict(self) -> str | None:
        verdicts = [*(step.verdict for step in self.contributions), self.failure]
        return ", then ".join(filter(None, verdicts)) or None

    @property
    def summary(self) -> str:
        clauses = [step.summary for step in self.contributions]
        if self.launch and self.launch.observed:
            clauses.append(f"KV {format_mib(self.launch.kv_mib)}, headroom {format_mib(self.launch.headroom_mib)}")
        clauses += [self.failure, self.remark]
        return f"{self.name}: {'; '.join(filter(None, clauses)) or 'served'}"


class CardRun(Struct, frozen=True):
    """A run, with those of its entries that have ended."""

    id: str
    citation: str  # the id, with a suffix for a run that was resumed and ended again
    ended: str  # as ISO 8601, in UTC
    entries: list[CardEntry]
    is_whole: bool = True  # one that is unfinished or damaged shows in the status, and not in the changelog

    @property
    def date(self) -> str:
        return self.ended[:10]


class History(Struct, frozen=True):
    """`configurations` has each entry's fingerprint as it is now, as REGISTRY:ENTRY, since registries share cards."""

    runs: list[CardRun]  # oldest first
    configurations: dict[str, str]

    def entries(self) -> Iterator[tuple[CardRun, CardEntry]]:
        return ((run, entry) for run in self.runs for entry in run.entries)
