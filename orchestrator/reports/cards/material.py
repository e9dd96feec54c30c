"""What a card's tables and changelog are made from: ended runs, and what each step has to say, as plain text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.reports.cards.verdict_log import Standing, verdict_in_words
from orchestrator.serving.launch import Launch
from orchestrator.units import format_figure, format_mib, format_seconds

if TYPE_CHECKING:  # both import the HTTP client, which `list` must not wait for
    from orchestrator.measure.probe import Dimension
    from orchestrator.measure.suites.suite import Speeds

NOTHING = "–"


class ResultRow(Struct, frozen=True):
    """A ResultRow is one step's row in a card's results table."""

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
    def of_speeds(cls, task: str, result: str, speeds: "Speeds", wall_s: float) -> "ResultRow":
        """Return the row of a step that asked questions about documents."""
        cold_ms = format_figure(speeds.cold_ttft_ms, ",.0f")
        warm_ms = format_figure(speeds.warm_ttft_ms, ",.0f")
        return cls(
            task,
            result,
            decode_tps=format_figure(speeds.decode_tps),
            cold_prefill_tps=format_figure(speeds.cold_prefill_tps, ",.0f"),
            first_token_ms=f"{cold_ms} cold, {warm_ms} warm",
            cache_reuse=format_figure(speeds.overall_cache_ratio, ".1%"),
            wall_clock=format_seconds(wall_s),
        )


class Contribution(Struct, frozen=True):
    """A Contribution is what one step's result adds to a card."""

    summary: str | None = None  # a clause of the changelog's line
    row: ResultRow | None = None
    dimensions: "list[Dimension]" = []  # rows of the decoding scorecard


class CardEntry(Struct, frozen=True, kw_only=True):
    """A CardEntry is what one entry did in one run."""

    name: str
    launch: Launch | None = None
    contributions: list[Contribution] = []
    failure: Cause | None = None  # why the server did not load, or died
    remark: str | None = None  # an ending that is no verdict

    @property
    def summary(self) -> str:
        """Return the entry's sentence in the changelog."""
        clauses = [step.summary for step in self.contributions if step.summary]
        if self.launch and self.launch.observed:
            clauses.append(f"KV {format_mib(self.launch.kv_mib)}, headroom {format_mib(self.launch.headroom_mib)}")
        if self.failure:
            clauses.append(verdict_in_words(None, self.failure))
        if self.remark:
            clauses.append(self.remark)
        return f"{self.name}: {'; '.join(clauses) or 'served'}"


class CardRun(Struct, frozen=True):
    """A CardRun is a run, with those of its entries that have ended."""

    id: str
    citation: str  # the id, with a suffix if the run was resumed and ended again
    ended: str  # as ISO 8601, in UTC
    entries: list[CardEntry]
    is_finished: bool = True  # only a finished run gets its line in the changelog

    @property
    def date(self) -> str:
        return self.ended[:10]


class History(Struct, frozen=True):
    """A History is all that one card is drawn from."""

    runs: list[CardRun]  # oldest first
    standings: list[Standing]

    def entries(self) -> Iterator[tuple[CardRun, CardEntry]]:
        for run in self.runs:
            for entry in run.entries:
                yield run, entry
