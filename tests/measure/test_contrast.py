import random

import pytest

from orchestrator.measure.statistics import Band, judge_gain, ratio
from orchestrator.measure.tuning import Contrast, Goal, contrast


def verdicts(gain, between_loads, between_rounds):
    chance = random.Random(0)

    def loads(speed):
        levels = [speed * chance.lognormvariate(0, between_loads) for _ in range(2)]
        return [[level * chance.lognormvariate(0, between_rounds) for _ in range(3)] for level in levels]

    return [contrast(loads(20), loads(20 * gain), Goal.DECODE).verdict for _ in range(1000)]


@pytest.mark.parametrize("noise", [(0.005, 0.005), (0.02, 0.01), (0.05, 0.05), (0.02, 0.1), (0.08, 0.04)])
def test_one_set_up_does_not_differ_from_itself_nine_times_in_ten_however_noisy_the_box(noise):
    assert sum(verdict in ("level", "inconclusive") for verdict in verdicts(1, *noise)) >= 900


def test_a_quiet_box_shows_level_and_a_noisy_one_does_not_hide_a_loss_as_level():
    assert verdicts(1, 0.02, 0.01).count("level") >= 900
    assert verdicts(0.86, 0.1, 0.1).count("level") < 10


@pytest.mark.parametrize(("gain", "noise", "verdict"), [(1.08, 0.005, "better"), (0.65, 0.05, "worse")])
def test_a_real_difference_is_seen(gain, noise, verdict):
    assert verdicts(gain, noise, noise).count(verdict) >= 950


def test_less_time_is_better():
    assert contrast([[2, 2]], [[1, 1]], Goal.REQUEST).gain == 2


@pytest.mark.parametrize(
    ("gain", "judgement"), [(0.919, "worse"), (0.92, "level"), (1, "level"), (1.08, "level"), (1.081, "better")]
)
def test_a_comparison_is_level_within_eight_per_cent_and_at_its_edges(gain, judgement):
    assert judge_gain(gain, Band.plus_or_minus(0.08)) == judgement
    speed_ratio = ratio(gain, 1)
    assert speed_ratio.is_a_gain == (judgement == "better")
    assert speed_ratio.is_a_loss == (judgement == "worse")


@pytest.mark.parametrize(
    ("gain", "verdict"), [(0.79, "worse"), (0.81, "inconclusive"), (1.24, "inconclusive"), (1.26, "better")]
)
def test_a_trials_band_is_the_same_whichever_set_up_is_the_control(gain, verdict):
    assert Contrast(gain=gain, spread=0.25, drift=0, noise=0.25).verdict == verdict
