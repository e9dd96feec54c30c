"""Do two sets of short texts come from one distribution? Seeded, so the same texts always give the same answer."""

import math

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.01
SHIFT = 0.5  # power is stated against a server that returns the greedy text this often
_SHUFFLES, _TRIALS = 999, 100

Counts = NDArray[np.float64]


def _character_counts(texts: list[str]) -> Counts:
    alphabet = sorted(set("".join(texts))) or [""]
    return np.array([[text.count(character) for character in alphabet] for text in texts], dtype=np.float64)


def _p_value(first: Counts, second: Counts, chance: np.random.Generator) -> float:
    """A permutation test. Whole texts are shuffled, because the characters within one are not independent."""
    pooled = np.vstack([first, second])
    sides = np.array([1 / len(first)] * len(first) + [-1 / len(second)] * len(second))
    shuffled = chance.permuted(np.tile(sides, (_SHUFFLES, 1)), axis=1)
    distances = ((np.vstack([sides, shuffled]) @ pooled) ** 2 / (pooled.mean(axis=0) + 1e-9)).sum(axis=1)
    return float(np.mean(distances >= distances[0] - 1e-12))


def same_distribution(plain: list[str], other: list[str], greedy: str) -> tuple[float, float]:
    """The p-value, and the test's power at ALPHA, simulated from the plain samples."""
    chance, counts = np.random.default_rng(42), _character_counts([*plain, *other, greedy])
    plain_counts = counts[: len(plain)]

    def detects_the_shift() -> bool:
        first, second = (plain_counts[chance.integers(len(plain), size=len(plain))] for _ in range(2))
        second[chance.random(len(second)) < SHIFT] = counts[-1]
        return _p_value(first, second, chance) <= ALPHA

    p_value = _p_value(plain_counts, counts[len(plain) : -1], chance)
    return p_value, sum(detects_the_shift() for _ in range(_TRIALS)) / _TRIALS


def more_often(count: int, control_count: int, trials: int) -> float:
    """Fisher's one-sided p-value for `count` of `trials` being more than `control_count` of as many."""
    total = count + control_count
    as_extreme = sum(math.comb(trials, k) * math.comb(trials, total - k) for k in range(count, min(trials, total) + 1))
    return as_extreme / math.comb(2 * trials, total)
