"""The steps, in the order in which they run. Resume, --dry-run, status and the card all read this list."""

from typing import Any

from orchestrator.app.plan import Plan
from orchestrator.app.steps import baseline, bench, evaluation, gate, probe, searches
from orchestrator.app.steps.step import Product, Step

STEPS: list[Step[Any]] = [
    gate.STEP,
    baseline.STEP,
    evaluation.STEP,
    bench.STEP,
    probe.STEP,  # last, because it may stop the server
]


def steps_of(plan: Plan) -> list[Step[Any]]:
    return [step for step in STEPS if step.wanted(plan)]


def products() -> list[Product[Any]]:
    """All that an entry's folder may hold."""
    return [searches.TRIAL, searches.BISECT, *STEPS]
