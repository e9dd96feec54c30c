import random

import pytest

from orchestrator.measure.tuning import Goal, contrast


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
