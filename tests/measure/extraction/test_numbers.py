import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.measure.statistics import wilson_interval
from orchestrator.measure.suites.numbers import read_number, score_number
from tests.support.project import reference


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ("$391.0 billion", 391e9),
        ("(1,234)", -1234),
        ("$(45,154) million", -45_154e6),
        ("\u221245154", -45154),
        ("-$5.2B", -5.2e9),
        ("As of December 31, 2025, total assets were 448,980,000,000.", 448_980e6),
        ("For fiscal 2025 (ended 2025-09-27), revenue rose 6% to $416,161 million, from $391,035 million.", 416_161e6),
        ("In 2025 it was 7.46", 7.46),
        ("On 31 December 2025 the 10-K shows 4179000000 shares", 4179e6),
        ("Sales were 323,905 and other income 8,333, so the answer is **332,238 million**.", 332_238e6),
        ("The table is in millions: 35,934.\n\n35934000000", 35_934e6),
        ('{"answer": "6.70"}', 6.7),
        ("4.16161e11", 416_161e6),
        ("416 161 000 000", 416_161e6),
        ("2025", 2025),
        ("The filing for December 31, 2025 does not say.", None),
        ("", None),
    ],
)
def test_reading(answer, value):
    assert read_number(answer) == (value and pytest.approx(value))


@given(
    st.integers(-(10**14), 10**14), st.sampled_from(["{}", "{:,}", "It was {:,} on March 3, 2025.", '{{"answer": {}}}'])
)
def test_any_whole_number_is_read_back(number, form):
    assert read_number(form.format(number)) == number


@given(st.text() | st.text("0123456789,.$()-e %"))
def test_any_text_gives_a_finite_number_or_none(text):
    value = read_number(text)
    assert value is None or abs(value) < float("inf")


def test_scoring():
    scores = {1004.9: "correct", 1005.1: "wrong", 1.0: "scale_error", 1e9: "scale_error", -1000: "wrong"}
    assert {value: score_number(value, 1000) for value in scores} == scores


def test_the_real_answers_get_their_listed_verdicts():
    answers = json.loads(reference("answers/answers.json").read_text())["answers"]
    assert len(answers) == 39
    for listed in answers:
        value = read_number(listed["answer"])
        verdict = None if value is None else score_number(value, listed["expected"])
        assert (verdict == "correct") == listed["correct"], listed["id"]
        assert (verdict == "scale_error") == listed["off_by_scale"], listed["id"]
        # The one difference: the prose answer names no figure, and the 31 that was once read from it is a date.
        assert value == (None if listed["kind"].startswith("prose") else listed["upstream_parsed"])


def test_wilson():
    assert wilson_interval(119, 121) == pytest.approx((0.942, 0.995), abs=0.001)
    assert wilson_interval(0, 22)[0] == 0
