"""Whether two set-ups differ by more than each differs from itself."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from orchestrator.measure.tuning.goals import Goal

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
