"""Medians, intervals and ratios, and the one rule that says whether B is faster than A.

A figure that the data does not give is None.
"""

import math
import statistics
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

NOISE_BAND = 0.08
_Z_95 = 1.959964  # the standard deviations that hold 95% of a normal distribution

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
