"""How far one server's predictions are from another's."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from orchestrator.endpoint.predictions import Prediction
from orchestrator.measure.fidelity.script import Passage

_LEAST_REST = 1e-4  # about what rounding leaves uncertain in the sum of the top tokens
_RESAMPLES = 1000


class Divergence(Struct, frozen=True, kw_only=True):
    """KL is in nats, from the trusted side. Perplexity is over the positions where both sides gave the true token's."""

    positions: int
    mean_kl: float
    interval: tuple[float, float]  # 95%, from resampling whole passages
    by_depth: dict[int, float]
    by_path: dict[str, float]  # prefill and decode
    by_kind: dict[str, float]
    top_token_agreement: float
    perplexity: float | None
    baseline_perplexity: float | None


def kl(trusted: Prediction, tested: Prediction) -> float:
    """Over the trusted side's top tokens and one bucket for the rest, so it errs low.

    A token that the tested side does not list gets the most that it could have. Leaving such tokens out would give 0
    for two servers that agree on nothing.
    """
    expected = {token: math.exp(logprob) for token, logprob in trusted.top.items()}
    seen = {token: math.exp(tested.top[token]) for token in expected if token in tested.top}
    expected_elsewhere = _rest(expected[token] for token in seen)
    scale = _rest(seen.values()) / expected_elsewhere
    least_listed = math.exp(min(tested.top.values()))
    seen |= {token: min(expected[token] * scale, least_listed) for token in expected if token not in seen}
    pairs = [(expected[token], seen[token]) for token in expected] + [(_rest(expected.values()), _rest(seen.values()))]
    # The last two terms cancel in the sum. They keep rounding from making any term negative.
    return sum(p * math.log(p / q) - p + q for p, q in pairs)


def _rest(probabilities: Iterable[float]) -> float:
    return max(1 - math.fsum(probabilities), _LEAST_REST)


def divergence(
    passages: list[Passage], trusted: Mapping[int, Prediction], tested: Mapping[int, Prediction]
) -> Divergence:
    kls = {at: kl(trusted[at], tested[at]) for passage in passages for at in passage.positions}
    by_depth, by_kind = defaultdict[int, list[int]](list), defaultdict[str, list[int]](list)
    for passage in passages:
        by_depth[passage.depth] += passage.positions
        by_kind[passage.kind] += passage.positions
    prefilled = [first for passage in passages for first in passage.pairs]

    def mean_at(positions: Iterable[int]) -> float:
        return round(statistics.fmean(kls[at] for at in positions), 6)

    scored = [at for at in kls if trusted[at].logprob is not None and tested[at].logprob is not None]
    return Divergence(
        positions=len(kls),
        mean_kl=mean_at(kls),
        interval=_interval([[kls[at] for at in passage.positions] for passage in passages]),
        by_depth={depth: mean_at(positions) for depth, positions in by_depth.items()},
        by_path={"prefill": mean_at(prefilled), "decode": mean_at(first + 1 for first in prefilled)},
        by_kind={kind: mean_at(positions) for kind, positions in by_kind.items()},
        top_token_agreement=round(statistics.fmean(trusted[at].likeliest == tested[at].likeliest for at in kls), 4),
        perplexity=_perplexity([tested[at] for at in scored]),
        baseline_perplexity=_perplexity([trusted[at] for at in scored]),
    )


def _interval(passages: list[list[float]]) -> tuple[float, float]:
    """Whole passages are drawn, because neighbouring positions are not independent."""
    chance = random.Random(0)
    draws = (chance.choices(passages, k=len(passages)) for _ in range(_RESAMPLES))
    cuts = statistics.quantiles((sum(map(sum, drawn)) / sum(map(len, drawn)) for drawn in draws), n=40)
    return round(cuts[0], 6), round(cuts[-1], 6)


def _perplexity(predictions: list[Prediction]) -> float | None:
    if not predictions:
        return None
    return round(math.exp(-statistics.fmean(prediction.logprob or 0 for prediction in predictions)), 3)
