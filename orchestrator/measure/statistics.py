"""Medians, intervals and ratios. Each is None when the data does not give it."""

import math
import statistics
from collections.abc import Iterable

from msgspec import Struct

NOISE_BAND = 0.08
_Z_95 = 1.959964


def median(values: Iterable[float | None], digits: int = 3) -> float | None:
    known = [value for value in values if value is not None]
    return round(statistics.median(known), digits) if known else None


class Spread(Struct, frozen=True):
    median: float
    low: float
    high: float


def spread_of(values: Iterable[float | None]) -> Spread | None:
    known = [round(value, 3) for value in values if value is not None]
    return Spread(statistics.median(known), min(known), max(known)) if known else None


def wilson_interval(successes: int, trials: int) -> tuple[float, float] | None:
    if not trials:
        return None
    share, spread = successes / trials, _Z_95**2 / trials
    half_width = _Z_95 * math.sqrt(share * (1 - share) / trials + spread / (4 * trials))
    low, high = ((share + spread / 2 + sign * half_width) / (1 + spread) for sign in (-1, 1))
    return round(max(low, 0), 4), round(min(high, 1), 4)


class Ratio(Struct, frozen=True):
    """One figure over another. `level` means that they are too close to tell apart."""

    value: float
    level: bool

    @property
    def is_a_loss(self) -> bool:
        return self.value < 1 and not self.level

    def __str__(self) -> str:
        return f"level ({self.value:.2f}x)" if self.level else f"{self.value:.2f}x"


def ratio(numerator: float | None, denominator: float | None, band: float = NOISE_BAND) -> Ratio | None:
    if not (numerator and denominator):
        return None
    value = numerator / denominator
    return Ratio(round(value, 3), abs(value - 1) <= band)


def not_comparable(reason: str) -> str:
    return f"[NOT COMPARABLE: {reason}]"
