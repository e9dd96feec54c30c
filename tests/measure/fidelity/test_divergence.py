"""The arithmetic, against distributions that are known whole."""

import math
import random

import pytest

from orchestrator.endpoint.predictions import TOP_TOKENS, Prediction
from orchestrator.measure.fidelity_script import Passage, default_depth, divergence, kl


def softmax(logits):
    total = math.log(sum(map(math.exp, logits)))
    return [logit - total for logit in logits]


def seen(logprobs):
    """As a server shows it, where token 0 comes next."""
    return Prediction(logprobs[0], dict(sorted(enumerate(logprobs), key=lambda item: -item[1])[:TOP_TOKENS]))


@pytest.mark.parametrize(("spread", "least_share"), [(0.05, 0.8), (1, 0.8), (3, 0.6)])
def test_the_top_tokens_give_most_of_the_whole_kl_and_no_more(spread, least_share):
    chance, ours, whole = random.Random(0), 0, 0
    for _ in range(100):
        logits = [chance.gauss(0, 4) for _ in range(1000)]
        trusted, tested = softmax(logits), softmax([logit + chance.gauss(0, spread) for logit in logits])
        whole += sum(math.exp(p) * (p - q) for p, q in zip(trusted, tested, strict=True))
        ours += kl(seen(trusted), seen(tested))
    assert least_share < ours / whole <= 1


def test_a_server_agrees_with_itself_and_not_with_one_that_shares_no_token():
    logits = [20 - rank / 2 for rank in range(40)]
    assert kl(seen(softmax(logits)), seen(softmax(logits))) == pytest.approx(0, abs=1e-9)
    assert kl(seen(softmax(logits)), seen(softmax(logits[::-1]))) > 5


def test_figures_by_depth_and_path():
    even, leaning = seen(softmax([0.1, 0])), seen(softmax([0, math.log(3)]))
    passages = [Passage(0, "prose", [1]), Passage(100, "code", [101])]
    trusted = dict.fromkeys([1, 2, 101, 102], even)
    found = divergence(passages, trusted, trusted | {102: leaning})
    one = kl(even, leaning)
    assert one == pytest.approx(0.525 * math.log(0.525 / 0.25) + 0.475 * math.log(0.475 / 0.75), abs=1e-4)
    assert found.by_depth == pytest.approx({0: 0, 100: one / 2}, abs=1e-5)
    assert found.by_path == pytest.approx({"prefill": 0, "decode": one / 2}, abs=1e-5)
    assert found.interval == pytest.approx((0, one / 2), abs=1e-5)
    assert found.top_token_agreement == 0.75
    assert found.perplexity / found.baseline_perplexity == pytest.approx((0.525 / 0.25) ** 0.25, abs=1e-3)


@pytest.mark.parametrize("span", [512, 4096, 32768])
@pytest.mark.parametrize("document", [800, None])
def test_by_default_one_request_is_longer_than_the_ubatch_and_the_window(span, document):
    assert default_depth(span, document) * 3 / 4 > span + 250
