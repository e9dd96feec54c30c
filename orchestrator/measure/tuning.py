"""The goal of a trial or a bisection, how two set-ups are held against each other, and the results that are stored.

A *round* is one batch of requests at each prompt length, and gives one figure in the unit of the goal. Two set-ups
differ only if their figures lie further apart than each set-up's own figures do.
"""

import math
from collections.abc import Sequence
from enum import StrEnum, auto
from pathlib import Path
from statistics import fmean, geometric_mean, median, variance
from typing import Any, Literal

from msgspec import Struct

from orchestrator.measure.bench_rows import Batch, CellSpeeds, all_replies
from orchestrator.measure.configuration import Description
from orchestrator.measure.grid import Grid
from orchestrator.measure.statistics import Band, PairedDifference, judge_gain
from orchestrator.units import format_mib

_LEAST_NOISE = 0.05  # a few loads cannot show that a box is steadier than this
_LEAST_MEMORY_NOISE = 0.01
_MOST_NOISE_FOR_LEVEL = 0.15
_LEAST_GAIN_FOR_LEVEL = 0.9
_SPREAD_DEVIATIONS = 2

Loads = Sequence[Sequence[float]]  # for each load of one set-up, the figure of each round
VariantVerdict = Literal["better", "level", "inconclusive", "worse", "broken", "no_fit"]


class Goal(StrEnum):
    """A Goal is the figure that a trial tries to improve."""

    REQUEST = auto()
    DECODE = auto()
    PREFILL = auto()
    THROUGHPUT = auto()
    MEMORY = auto()

    @property
    def is_a_cost(self) -> bool:
        """Return True if a smaller figure is better."""
        return self in (Goal.REQUEST, Goal.MEMORY)

    @property
    def in_words(self) -> str:
        words = {
            Goal.REQUEST: "the time of a typical request",
            Goal.DECODE: "decode speed",
            Goal.PREFILL: "prefill speed",
            Goal.THROUGHPUT: "throughput",
            Goal.MEMORY: "memory",
        }
        return words[self]

    def show(self, value: float | None) -> str:
        """Return a figure of this goal as text, with its unit."""
        if value is None:
            return "unknown"
        if self is Goal.MEMORY:
            return format_mib(value)
        if self is Goal.REQUEST:
            return f"{value:,.2f} s"
        return f"{value:,.1f} tok/s"


class Contrast(Struct, frozen=True):
    """A Contrast is a variant's gain over the control, with the noise that the gain must exceed.

    `gain` is above 1 if the variant is better. The other fields are fractions.
    """

    gain: float
    spread: float  # between the rounds of a load
    drift: float  # between the loads of a set-up
    noise: float

    @property
    def looks_slower(self) -> bool:
        """Return True if the variant measured clearly worse, whether or not the noise could explain that."""
        return self.gain < _LEAST_GAIN_FOR_LEVEL

    @property
    def verdict(self) -> Literal["better", "level", "inconclusive", "worse"]:
        """Return the verdict on the variant. Within the noise it is level only if the noise cannot hide a loss."""
        judgement = judge_gain(self.gain, Band.either_way(self.noise))
        could_hide_a_loss = self.noise > _MOST_NOISE_FOR_LEVEL or self.looks_slower
        if judgement == "level" and could_hide_a_loss:
            return "inconclusive"
        return judgement


class CasesMet(Struct, frozen=True):
    """This is how many of the user's own cases a set-up met."""

    correct: int
    items: int

    def __str__(self) -> str:
        return f"{self.correct}/{self.items}"


class MeasuredSetup(Struct, frozen=True, kw_only=True):
    """This holds what a trial measured of one set-up, which is the control or a variant."""

    set: dict[str, Any]  # the changed settings, which are none for the control
    loads: int = 0
    figure: float | None = None  # in the unit of the goal
    decode_tps: float | None = None
    prefill_tps: float | None = None
    memory_mib: float | None = None
    kl: float | None = None
    recalled_tokens: int | None = None
    score: CasesMet | None = None
    cells: list[CellSpeeds] = []
    setup: Description | None = None
    warnings: list[str] = []
    folder: Path | None = None  # of its first load

    @property
    def label(self) -> str:
        return label_of_changes(self.set)


class JudgedVariant(MeasuredSetup, frozen=True, kw_only=True):
    """This holds what a trial measured of one variant, and its verdict against the control."""

    verdict: VariantVerdict
    reason: str | None = None
    contrast: Contrast | None = None
    score_difference: PairedDifference | None = None  # from the control
    is_the_control: bool = False  # it changes nothing, and so was not loaded

    @property
    def is_acceptable(self) -> bool:
        return self.verdict in ("better", "level")

    @property
    def is_worth_applying(self) -> bool:
        """Return True if the variant is at least level, and no reason is recorded against it."""
        return self.is_acceptable and not self.reason


class TrialResult(Struct, frozen=True, kw_only=True):
    """This holds a trial's control, its variants with their verdicts, and the best of them."""

    name: str
    date: str
    goal: Goal
    grid: Grid
    control: MeasuredSetup | None  # None if no variant was worth a load
    variants: list[JudgedVariant]
    best: JudgedVariant | None
    reference: str | None  # what the KL is measured from
    loads: int
    wall_s: float
    notes: list[str]
    applied: bool = False
    not_applied: str | None = None  # why --apply wrote nothing
    held: str | None = None  # the engine on which an upgrade has kept the entry, and why

    @property
    def passed(self) -> bool:
        if self.is_inconclusive or self.not_applied:
            return False
        return any(variant.is_acceptable for variant in self.variants)

    @property
    def is_inconclusive(self) -> bool:
        """Return True if noise hid a variant's verdict, and no other variant was shown to be at least level."""
        verdicts = {variant.verdict for variant in self.variants if not variant.is_the_control}
        return "inconclusive" in verdicts and verdicts.isdisjoint({"better", "level"})


class BisectStep(Struct, frozen=True, kw_only=True):
    """This holds what a bisection found on one build."""

    build: str
    verdict: Literal["good", "bad", "skipped"]
    reason: str | None = None
    pin: str | None = None
    kl: float | None = None
    figure: float | None = None
    command: list[str] = []
    folder: Path | None = None


class BisectResult(Struct, frozen=True, kw_only=True):
    """This holds the builds that a bisection tried, and the two between which the behaviour changed.

    `last_good` and `first_bad` are neighbours on the way from the good end to the bad end. Either may be the newer.
    """

    name: str
    date: str
    last_good: str
    first_bad: str
    untested: list[str]  # builds between the two that could not be installed
    bad_is_newer: bool | None  # None if the builds were given as a list
    test: str  # what was repeated on each build, in words
    goal: Goal | None
    builds: int
    steps: list[BisectStep]
    setup: Description | None
    notes: list[str]

    def step_of(self, build: str) -> BisectStep:
        return next(step for step in self.steps if step.build == build)


def figure_of_round(goal: Goal, batches: Sequence[Batch], output_tokens: int) -> float | None:
    """Return the goal's figure for the batches of one round, or None if any reply could not be timed."""
    replies = all_replies(batches)
    if not replies:
        return None
    prefill_s = []
    token_s = []
    for reply in replies:
        if not reply.prefill_tps or not reply.tpot_ms:
            return None
        prefill_s.append(reply.read_tokens / reply.prefill_tps)
        token_s.append(reply.tpot_ms / 1000)

    if goal is Goal.DECODE:
        return 1 / fmean(token_s)
    if goal is Goal.PREFILL:
        return sum(reply.read_tokens for reply in replies) / sum(prefill_s)
    if goal is Goal.THROUGHPUT:
        written_tokens = sum(reply.completion_tokens or 0 for reply in replies)
        return written_tokens / sum(batch.wall_s for batch in batches)
    # A request is timed at the length that was asked for, so that a server gains nothing by stopping early.
    return fmean(prefill_s) + fmean(token_s) * (output_tokens - 1)


def typical_figure(loads: Loads) -> float:
    """Return one figure for a set-up: the geometric mean of the median round of each load."""
    return geometric_mean(map(median, loads))


def contrast(control: Loads, variant: Loads, goal: Goal) -> Contrast:
    """Return the variant's gain over the control, and the noise in their figures."""
    gain = typical_figure(variant) / typical_figure(control)
    if goal.is_a_cost:
        gain = 1 / gain
    spread = _spread([*control, *variant])
    drift = max(_drift(control), _drift(variant))
    least_noise = _LEAST_MEMORY_NOISE if goal is Goal.MEMORY else _LEAST_NOISE
    noise = max(spread + drift, least_noise)
    return Contrast(gain=round(gain, 4), spread=round(spread, 4), drift=round(drift, 4), noise=round(noise, 4))


def label_of_changes(changes: dict[str, Any]) -> str:
    """Return a set-up's name, such as "ubatch_size=2048, no threads". With no changes it is "control"."""
    parts = []
    for key, value in changes.items():
        if value is None:
            parts.append(f"no {key}")
        else:
            parts.append(f"{key}={value}")
    return ", ".join(parts) or "control"


def _spread(loads: Loads) -> float:
    """Return two standard deviations between the rounds of a load, pooled over the loads, as a fraction."""
    variances = [variance(map(math.log, rounds)) for rounds in loads if len(rounds) > 1]
    if not variances:
        return 0
    return math.expm1(_SPREAD_DEVIATIONS * math.sqrt(fmean(variances)))


def _drift(loads: Loads) -> float:
    """Return the widest gap between two loads of one set-up, as a fraction."""
    medians = [median(rounds) for rounds in loads]
    return max(medians) / min(medians) - 1
