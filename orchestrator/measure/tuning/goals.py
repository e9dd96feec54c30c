"""What is to be made better, as one figure for each round of requests."""

from collections.abc import Sequence
from enum import StrEnum, auto
from statistics import fmean

from orchestrator.measure.bench.batch import Batch
from orchestrator.units import format_mib


class Goal(StrEnum):
    REQUEST = auto()
    DECODE = auto()
    PREFILL = auto()
    THROUGHPUT = auto()
    MEMORY = auto()

    @property
    def is_a_cost(self) -> bool:
        """Whether less of it is better."""
        return self in (Goal.REQUEST, Goal.MEMORY)

    @property
    def in_words(self) -> str:
        return _WORDS[self]

    def show(self, value: float | None) -> str:
        if value is None:
            return "unknown"
        if self is Goal.MEMORY:
            return format_mib(value)
        return f"{value:,.2f} s" if self is Goal.REQUEST else f"{value:,.1f} tok/s"


_WORDS = {
    Goal.REQUEST: "the time of a typical request",
    Goal.DECODE: "decode speed",
    Goal.PREFILL: "prefill speed",
    Goal.THROUGHPUT: "throughput",
    Goal.MEMORY: "memory",
}


def figure_of(goal: Goal, batches: Sequence[Batch], output_tokens: int) -> float | None:
    """One round has a batch for each length. None if any reply could not be timed."""
    replies = [reply for batch in batches for reply in batch.replies]
    prefill_s = [reply.read_tokens / reply.prefill_tps for reply in replies if reply.prefill_tps]
    token_s = [reply.tpot_ms / 1000 for reply in replies if reply.tpot_ms]
    if not replies or len(prefill_s) < len(replies) or len(token_s) < len(replies):
        return None
    if goal is Goal.DECODE:
        return 1 / fmean(token_s)
    if goal is Goal.PREFILL:
        return sum(reply.read_tokens for reply in replies) / sum(prefill_s)
    if goal is Goal.THROUGHPUT:
        return sum(reply.completion_tokens or 0 for reply in replies) / sum(batch.wall_s for batch in batches)
    # At the length that was asked for, so that a server gains nothing by stopping early.
    return fmean(prefill_s) + fmean(token_s) * (output_tokens - 1)
