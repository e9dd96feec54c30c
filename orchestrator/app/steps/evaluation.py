"""Every case of the suite."""

from msgspec.structs import replace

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
from orchestrator.units import format_seconds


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
    if result.errors:
        score += f", {result.errors} errors"
    task = f"{result.suite} ({result.corpus})"
    row = replace(
        ResultRow.of_speeds(task, f"{result.accuracy:.1%} ({score})", result, result.wall_s),
        interval="{:.2f}–{:.2f}".format(*result.interval) if result.interval else NOTHING,
        full_and_section=NOTHING if result.suite == OwnCases.name else by_mode,
        truncated=str(result.truncated),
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
