"""What a trial and a bisection store. They load servers of their own, and so are no steps."""

from orchestrator.app.steps.step import Product
from orchestrator.errors import Refused
from orchestrator.measure.tuning.results import BisectResult, TrialResult
from orchestrator.reports import bisect_report, trial_report
from orchestrator.reports.cards.material import Contribution
from orchestrator.reports.privacy import public


def _describe_trial(trial: TrialResult) -> Contribution:
    if not (trial.applied and trial.best):
        return Contribution(trial_report.headline(trial).rstrip("."))
    best = trial.best
    evidence = "; ".join([trial_report.evidence(trial, best), *best.warnings])
    return Contribution(f"{public(best.label)} applied after a trial found it {best.verdict} ({evidence})")


TRIAL = Product(
    name="trial",
    result_type=TrialResult,
    wanted=lambda plan: plan.trial is not None,
    describe=_describe_trial,
    exit_code=lambda trial: 0 if trial.passed else Refused.exit_code,
)
BISECT = Product(
    name="bisect",
    result_type=BisectResult,
    wanted=lambda plan: plan.bisect is not None,
    describe=lambda found: Contribution(bisect_report.headline(found).rstrip(".")),
)
