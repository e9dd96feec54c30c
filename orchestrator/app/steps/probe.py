"""The decoding scorecard. To judge speculation it serves the entry a second time, with speculation off."""

from orchestrator.app import last_gate
from orchestrator.app.session import Session
from orchestrator.app.steps import gate
from orchestrator.app.steps.step import Step
from orchestrator.engines.target import Target
from orchestrator.measure.probe import speculation
from orchestrator.measure.probe.arm import Arm, measure_arm
from orchestrator.measure.probe.decoding import probe_decoding
from orchestrator.measure.probe.dimensions import GROUPS, NEED_A_CONTROL, ProbeResult, no_claim, scorecard
from orchestrator.registry.schema import VECTOR_KINDS, Speculative
from orchestrator.reports.cards.material import Contribution


def _run(session: Session) -> ProbeResult:
    model, selected, target = session.remote.endpoint.model, session.plan.probe, session.target
    if session.remote.claims.kind in VECTOR_KINDS:
        return scorecard(model, [no_claim(name, "this model generates no text") for name in selected], selected)
    if not session.plan.gate and last_gate.passed(session):  # it costs nothing, and the records then cite it
        gate.STEP.perform(session)
        session.hand_over()
    obstacle = _obstacle_to_a_control(session)
    paired = obstacle is None and any(name in selected for name in NEED_A_CONTROL)
    found = [no_claim(name, obstacle) for name in GROUPS["speculation"] if obstacle]
    found.append(speculation.methods(_supported_methods(target), session.remote.speculative))
    if paired or ("spec_acceptance" in selected and session.remote.speculative != "off"):
        speculating = _arm(session, paired=paired)
        found.append(speculation.acceptance(speculating))
    with session.client() as client:
        replies_path = session.folder.probe_replies
        found += probe_decoding(client, session.handover, session.settings, selected, session.progress, replies_path)
    if paired and target:
        with session.relaunched(target.varied(speculative=Speculative()), session.folder.control) as control:
            found += speculation.paired(speculating, _arm(control, paired=True, control_of=speculating))
    return scorecard(model, found, selected)


def _obstacle_to_a_control(session: Session) -> str | None:
    if session.server is None:
        return "it takes a relaunch with speculation off, which --url cannot do"
    if session.remote.speculative == "off":
        return "this entry does not speculate"
    if session.server.shared:
        return "it takes a relaunch, and this server is in use: add --replace"
    return None


def _supported_methods(target: Target | None) -> list[str] | None:
    return target.engine.speculation_methods(target.installation) if target and target.installation else None


def _arm(session: Session, *, paired: bool, control_of: Arm | None = None) -> Arm:
    if paired:  # speeds are compared only between two servers whose gates agree
        gate.STEP.perform(session)
        session.hand_over()
    under_load = any(name in session.plan.probe for name in ("spec_concurrency", "spec_break_even"))
    with session.watched(), session.client() as client:
        return measure_arm(
            client, session.handover, session.progress, paired=paired, control_of=control_of, concurrency=under_load
        )


def _describe(probe: ProbeResult) -> Contribution:
    measured = sum(found.status == "measured" for found in probe.dimensions)
    summary = f"{measured} decoding dimensions measured"
    if problems := [found.name for found in probe.selected if found.problem]:
        summary += f", with a PROBLEM in {', '.join(problems)}"
    return Contribution(summary, dimensions=probe.selected)


STEP = Step(
    name="probe",
    result_type=ProbeResult,
    wanted=lambda plan: bool(plan.probe),
    run=_run,
    describe=_describe,
    before_load=gate.STEP.before_load,
)
