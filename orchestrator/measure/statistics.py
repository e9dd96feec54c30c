"""Medians, intervals and ratios, and the rules that say whether B is faster than A, and whether it scores better.

A figure that the data does not give is None.
"""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

NOISE_BAND = 0.08
_Z_95 = 1.959964  # the standard deviations that hold 95% of a normal distribution
_SIGNIFICANCE = 0.05
_LEAST_P_SHOWN = 0.001

Judgement = Literal["better", "level", "worse"]


class Spread(Struct, frozen=True):
    """A Spread is the median of some measurements, with the lowest and the highest of them."""

    median: float
    low: float
    high: float


class Band(Struct, frozen=True):
    """A Band is the range of gains that noise alone could explain. A gain of 1 means no change."""

    low: float
    high: float

    @classmethod
    def plus_or_minus(cls, share: float) -> "Band":
        """Return the band that reaches equally far above and below 1: 0.75 to 1.25 for a share of 0.25."""
        return cls(1 - share, 1 + share)

    @classmethod
    def either_way(cls, share: float) -> "Band":
        """Return the band in which neither figure exceeds the other by this share: 0.8 to 1.25 for 0.25."""
        return cls(1 / (1 + share), 1 + share)


class Ratio(Struct, frozen=True):
    """A Ratio is one figure divided by another. `level` means that the two are too close to tell apart."""

    value: float
    level: bool

    @property
    def is_a_gain(self) -> bool:
        return self.value > 1 and not self.level

    @property
    def is_a_loss(self) -> bool:
        return self.value < 1 and not self.level

    def __str__(self) -> str:
        if self.level:
            return f"level ({self.value:.2f}x)"
        return f"{self.value:.2f}x"


class PairedDifference(Struct, frozen=True, kw_only=True):
    """A PairedDifference is how B's outcomes differ from A's on the same cases. `level` means within chance."""

    cases: int
    gained: list[str]  # the ids of the cases that only B met
    lost: list[str]  # the ids of the cases that only A met
    p_value: float
    judgement: Judgement

    def __str__(self) -> str:
        chance = f"p = {self.p_value:.2g}"
        if self.p_value < _LEAST_P_SHOWN:
            chance = f"p < {_LEAST_P_SHOWN}"
        if self.judgement == "level":
            return f"within chance ({chance})"
        return f"{self.judgement} beyond chance ({chance})"


def paired_difference(pairs: Mapping[str, tuple[bool, bool]]) -> PairedDifference:
    """Return whether B scores better or worse than A beyond chance, given whether A and B met each case.

    This is McNemar's exact test, two-sided. If the two are equally good, a case that only one of them meets is as
    likely to be A's as B's. The cases on which they agree say nothing. Trials, comparisons and `eval` all decide here.
    """
    gained = [case for case, (a_met, b_met) in pairs.items() if b_met and not a_met]
    lost = [case for case, (a_met, b_met) in pairs.items() if a_met and not b_met]
    p_value = _sign_test(len(gained), len(lost))
    judgement: Judgement = "level"
    if p_value < _SIGNIFICANCE:
        judgement = "better" if len(gained) > len(lost) else "worse"
    return PairedDifference(cases=len(pairs), gained=gained, lost=lost, p_value=p_value, judgement=judgement)


def judge_gain(gain: float, band: Band) -> Judgement:
    """Return whether B is better than A, worse, or level with it, given B's gain over A.

    Comparisons, trials, bisections and the probe all decide here. They differ only in their bands.
    """
    if gain > band.high:
        return "better"
    if gain < band.low:
        return "worse"
    return "level"


def ratio(numerator: float | None, denominator: float | None, band: float = NOISE_BAND) -> Ratio | None:
    """Return the ratio of two figures, which is level within ±`band`. Return None if either is unknown or 0."""
    if not numerator or not denominator:
        return None
    value = numerator / denominator
    judgement = judge_gain(value, Band.plus_or_minus(band))
    return Ratio(round(value, 3), level=judgement == "level")


def not_comparable(reason: str) -> str:
    """Return the text that is shown in place of a ratio that would be unfair."""
    return f"[NOT COMPARABLE: {reason}]"


def median(values: Iterable[float | None], digits: int = 3) -> float | None:
    """Return the rounded median of the values that are known."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return round(statistics.median(known), digits)


def spread_of(values: Iterable[float | None]) -> Spread | None:
    """Return the median and the range of the values that are known."""
    known = [round(value, 3) for value in values if value is not None]
    if not known:
        return None
    return Spread(statistics.median(known), min(known), max(known))


def wilson_interval(successes: int, trials: int) -> tuple[float, float] | None:
    """Return the 95% confidence interval of a success rate, by Wilson's method."""
    if not trials:
        return None
    share = successes / trials
    correction = _Z_95**2 / trials
    centre = share + correction / 2
    half_width = _Z_95 * math.sqrt(share * (1 - share) / trials + correction / (4 * trials))
    low = (centre - half_width) / (1 + correction)
    high = (centre + half_width) / (1 + correction)
    return round(max(low, 0), 4), round(min(high, 1), 4)


def _sign_test(heads: int, tails: int) -> float:
    """Return the chance that a fair coin gives a split at least this uneven, either way."""
    tosses = heads + tails
    ways = 1
    ways_as_uneven = 0
    for count in range(min(heads, tails) + 1):
        ways_as_uneven += ways
        ways = ways * (tosses - count) // (count + 1)  # math.comb for each count is slow on a large suite
    return min(2 * ways_as_uneven / (1 << tosses), 1.0)
