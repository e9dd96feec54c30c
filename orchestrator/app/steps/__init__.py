"""The steps, in the order in which they run. Resume, --dry-run, status and the card all read this list."""

from typing import Any

from orchestrator.app.plan import Plan
from orchestrator.app.steps import baseline, bench, evaluation, gate, probe
from orchestrator.app.steps.step import Step

STEPS: list[Step[Any]] = [
    gate.STEP,
    baseline.STEP,
    evaluation.STEP,
    bench.STEP,
    probe.STEP,  # last, because it may stop the server
]


def steps_of(plan: Plan) -> list[Step[Any]]:
    return [step for step in STEPS if step.wanted(plan)]
