"""Paired differences of scores, and the ranking that rests on them."""

import pytest

from orchestrator.measure.scores import CaseOutcome, SuiteScore, describe_difference, rank
from orchestrator.measure.statistics import paired_difference


def score(marks):
    """Each mark is a case: + is met, - is missed, and ! is a failed request."""
    met = {"+": True, "-": False, "!": None}
    return SuiteScore({f"c{number}": CaseOutcome(met[mark], "4") for number, mark in enumerate(marks)})


@pytest.mark.parametrize(
    ("gained", "lost", "p_value", "judgement"),
    [
        (0, 0, 1, "level"),
        (3, 3, 1, "level"),
        (0, 4, 2 / 16, "level"),
        (0, 5, 2 / 32, "level"),
        (0, 6, 2 / 64, "worse"),
        (6, 0, 2 / 64, "better"),
        (1, 7, 18 / 256, "level"),
        (1, 8, 20 / 512, "worse"),
        (60, 40, 0.05689, "level"),
        (5200, 4800, 6.6e-05, "better"),
    ],
)
def test_only_the_cases_that_changed_decide(gained, lost, p_value, judgement):
    outcomes = [(False, True)] * gained + [(True, False)] * lost + [(True, True), (False, False)] * 20
    found = paired_difference({str(number): pair for number, pair in enumerate(outcomes)})
    assert (len(found.gained), len(found.lost), found.cases) == (gained, lost, len(outcomes))
    assert found.p_value == pytest.approx(p_value, rel=0.01)
    assert found.judgement == judgement


def test_a_failed_request_is_no_miss():
    found = score("!!!!!!!-+").against(score("++++++++!"))
    assert (found.cases, found.gained, found.lost, found.judgement) == (1, [], ["c7"], "level")


@pytest.mark.parametrize(
    ("case_id", "outcome", "paired"),
    [
        ("sum", CaseOutcome(False, "4", "q1"), 1),
        ("sum", CaseOutcome(False, "4"), 1),
        ("sum", CaseOutcome(False, "5", "q1"), 0),
        ("sum", CaseOutcome(False, "4", "q2"), 0),
        ("other", CaseOutcome(False, "4", "q1"), 0),
    ],
)
def test_only_the_same_case_is_paired(case_id, outcome, paired):
    assert SuiteScore({case_id: outcome}).against(SuiteScore({"sum": CaseOutcome(True, "4", "q1")})).cases == paired


def test_a_difference_names_its_first_few_cases():
    assert describe_difference(score("+" + "-" * 15).against(score("-" + "+" * 15))) == (
        "lost 15 cases (c1, c2, c3, c4, c5, c6, c7, c8 and 7 more) and gained 1 case (c0), "
        "which is worse beyond chance (p < 0.001)"
    )


def test_the_best_must_beat_every_other():
    scores = {"weak": score("+-------"), "strong": score("++++++++")}
    assert rank(scores).best == "strong"
    assert rank(scores | {"unscored": None}).best is None
    assert rank({"strong": scores["strong"]}).best is None
    close = rank(scores | {"close": score("++++++-!")})
    assert (close.best, close.leader) == (None, "strong")
    assert list(close.differences) == ["c1", "c2", "c3", "c4", "c5", "c6", "c7"]
    assert close.differences["c7"] == {"weak": False, "strong": True, "close": None}
