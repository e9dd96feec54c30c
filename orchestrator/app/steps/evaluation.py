"""Every case of the suite."""

from orchestrator.app.plan import Plan, Verb
from orchestrator.app.session import Session
from orchestrator.app.steps.step import Step
from orchestrator.errors import Failure
from orchestrator.measure.suites import suite_for
from orchestrator.measure.suites.evaluation import EvalResult, run_suite
from orchestrator.measure.suites.own.suite import OwnCases
from orchestrator.measure.suites.suite import Suite
from orchestrator.registry.schema import GateSettings
from orchestrator.reports.cards.material import NOTHING, Contribution, ResultRow
from orchestrator.units import figure, format_seconds


def _suite(plan: Plan, settings: GateSettings) -> Suite:
    """`eval` asks the user's own cases if there are any. In `smoke --full` the gate has already asked them."""
    if settings.suites and plan.verb is Verb.EVAL and "corpus" not in plan.gate_overrides:
        return OwnCases(settings)
    return suite_for(settings)


def _run(session: Session) -> EvalResult:
    with session.client() as client:
        return run_suite(client, _suite(session.plan, session.settings), session.folder.eval_rows, session.progress)


def _describe(result: EvalResult) -> Contribution:
    score, wall_clock = f"{result.correct}/{result.items}", format_seconds(result.wall_s)
    by_mode = f"{result.full_correct}/{result.full} full, {result.section_correct}/{result.section} section"
    row = ResultRow(
        f"{result.suite} ({result.corpus})",
        f"{result.accuracy:.1%} ({score})",
        interval="{:.2f}–{:.2f}".format(*result.interval) if result.interval else NOTHING,
        full_and_section=NOTHING if result.suite == OwnCases.name else by_mode,
        truncated=str(result.truncated),
        decode_tps=figure(result.decode_tps),
        cold_prefill_tps=figure(result.cold_prefill_tps, ",.0f"),
        cache_reuse=figure(result.overall_cache_ratio, ".1%"),
        wall_clock=wall_clock,
    )
    return Contribution(f"{result.suite} {score} on {result.corpus} in {wall_clock}", row)


STEP = Step(
    name="eval",
    result_type=EvalResult,
    wanted=lambda plan: plan.eval,
    run=_run,
    describe=_describe,
    exit_code=lambda result: Failure.exit_code if result.errors else 0,
    before_load=lambda plan, settings, progress: _suite(plan, settings).fetch(progress, for_gate=False),
    needs_text=True,
)
