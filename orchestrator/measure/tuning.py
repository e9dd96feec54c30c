"""What is to be made better, as one figure for each round of requests.

Whether two set-ups differ by more than each differs from itself.

What a trial and a bisection conclude.
"""

import math
import statistics
from collections.abc import Sequence
from enum import StrEnum, auto
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from msgspec import Struct

from orchestrator.measure.bench_rows import Batch, CellSpeeds
from orchestrator.measure.configuration import Description
from orchestrator.measure.grid import Grid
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


Loads = Sequence[Sequence[float]]  # for each load of one set-up, a figure for each round

_LEAST_NOISE = 0.05  # a few loads cannot show that a box is steadier than this
_LEAST_IN_MEMORY = 0.01
_MOST_NOISE_FOR_LEVEL = 0.15
_LEAST_GAIN_FOR_LEVEL = 0.9
_DEVIATIONS = 2


class Contrast(Struct, frozen=True):
    """`gain` is above 1 where the variant is the better. The rest are fractions."""

    gain: float
    spread: float  # between the rounds of a load
    drift: float  # between the loads of a set-up
    noise: float  # what a difference must exceed

    @property
    def verdict(self) -> Literal["better", "level", "inconclusive", "worse"]:
        """Two set-ups within the noise are level only if that noise is too small to hide a loss."""
        if self.gain > 1 + self.noise:
            return "better"
        if 1 / self.gain > 1 + self.noise:
            return "worse"
        if self.noise > _MOST_NOISE_FOR_LEVEL or self.gain < _LEAST_GAIN_FOR_LEVEL:
            return "inconclusive"
        return "level"


def typical(loads: Loads) -> float:
    return statistics.geometric_mean(map(statistics.median, loads))


def contrast(control: Loads, variant: Loads, goal: Goal) -> Contrast:
    ratio = typical(variant) / typical(control)
    spread, drift = _spread([*control, *variant]), max(_drift(control), _drift(variant))
    gain = 1 / ratio if goal.is_a_cost else ratio
    noise = max(spread + drift, _LEAST_IN_MEMORY if goal is Goal.MEMORY else _LEAST_NOISE)
    return Contrast(*(round(figure, 4) for figure in (gain, spread, drift, noise)))


def _spread(loads: Loads) -> float:
    """Two standard deviations of a round, pooled over the loads."""
    variances = [statistics.variance(map(math.log, rounds)) for rounds in loads if len(rounds) > 1]
    return math.expm1(_DEVIATIONS * math.sqrt(statistics.fmean(variances))) if variances else 0


def _drift(loads: Loads) -> float:
    medians = list(map(statistics.median, loads))
    return max(medians) / min(medians) - 1


Verdict = Literal["better", "level", "inconclusive", "worse", "broken", "no_fit"]


def label_of(changes: dict[str, Any]) -> str:
    return ", ".join(f"no {key}" if value is None else f"{key}={value}" for key, value in changes.items()) or "control"


class Side(Struct, frozen=True, kw_only=True):
    """What was measured of one set-up. `figure` is in the unit of the goal."""

    set: dict[str, Any]
    loads: int = 0
    figure: float | None = None
    decode_tps: float | None = None
    prefill_tps: float | None = None
    memory_mib: float | None = None
    kl: float | None = None
    recalled_tokens: int | None = None
    cells: list[CellSpeeds] = []
    setup: Description | None = None
    warnings: list[str] = []
    folder: Path | None = None  # of its first load

    @property
    def label(self) -> str:
        return label_of(self.set)


class Variant(Side, frozen=True, kw_only=True):
    verdict: Verdict
    reason: str | None = None
    contrast: Contrast | None = None
    is_the_control: bool = False  # it changes nothing, and so was not loaded

    @property
    def is_acceptable(self) -> bool:
        return self.verdict in ("better", "level")

    @property
    def is_worth_applying(self) -> bool:
        return self.is_acceptable and not self.reason


class TrialResult(Struct, frozen=True, kw_only=True):
    name: str
    date: str
    goal: Goal
    grid: Grid
    control: Side | None  # None if no variant was worth a load
    variants: list[Variant]
    best: Variant | None
    reference: str | None  # what the KL is from
    loads: int
    wall_s: float
    notes: list[str]
    applied: bool = False
    not_applied: str | None = None  # why --apply wrote nothing

    @property
    def passed(self) -> bool:
        is_shown = any(variant.is_acceptable for variant in self.variants)
        return is_shown and not self.is_inconclusive and not self.not_applied

    @property
    def is_inconclusive(self) -> bool:
        """Return True if noise hid a variant's verdict, and no other one was shown to be at least level."""
        measured = [variant.verdict for variant in self.variants if not variant.is_the_control]
        return "inconclusive" in measured and not {"better", "level"} & set(measured)


class BisectStep(Struct, frozen=True, kw_only=True):
    build: str
    verdict: Literal["good", "bad", "skipped"]
    reason: str | None = None
    pin: str | None = None
    kl: float | None = None
    figure: float | None = None
    command: list[str] = []
    folder: Path | None = None


class BisectResult(Struct, frozen=True, kw_only=True):
    """`last_good` and `first_bad` are neighbours on the way from the good end to the bad one, whichever is newer."""

    name: str
    date: str
    last_good: str
    first_bad: str
    untested: list[str]  # between the two: they could not be installed
    bad_is_newer: bool | None  # None for a list
    test: str  # what was repeated, in words
    goal: Goal | None
    builds: int
    steps: list[BisectStep]
    setup: Description | None
    notes: list[str]

    def step_of(self, build: str) -> BisectStep:
        return next(step for step in self.steps if step.build == build)
