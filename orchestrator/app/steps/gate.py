"""The gate: is this healthy server also right?"""

from contextlib import nullcontext

from msgspec.structs import replace

from orchestrator.app import last_gate
from orchestrator.app.plan import Verb
from orchestrator.app.session import Session
from orchestrator.app.steps.step import Step
from orchestrator.errors import Refused
from orchestrator.measure.gate.interview import run_gate
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.gate.scope import WHOLE
from orchestrator.measure.suites import suite_for
from orchestrator.reports.cards.material import Contribution, ResultRow
from orchestrator.serving.headroom import lowest_headroom
from orchestrator.units import figure, listed

_REUSING = (Verb.BENCH, Verb.RUN, Verb.PROBE, Verb.BASELINE)


def _run(session: Session) -> GateResult:
    may_reuse = session.plan.verb in _REUSING and not session.plan.regate
    result = last_gate.passed(session) if may_reuse else None
    if result:
        session.progress.note(f"{result.model}: passed its gate in {result.reused_from}; --regate repeats it")
        return result
    last_gate.forget(session)
    watching_memory = lowest_headroom(session.server.launch) if session.server else nullcontext(lambda: None)
    with watching_memory as lowest_mib:
        result = run_gate(
            session.remote.endpoint,
            replace(session.remote.claims, hosted=session.remote.hosted),
            session.settings,
            folder=session.folder,
            lowest_headroom_mib=lowest_mib,
            progress=session.progress,
            scope=session.plan.scope,
        )
    # Failed requests may be the first sign of a server that is dying, which is an error and not a verdict.
    session.require_alive(patience_s=0 if result.passed else 1)
    if session.plan.scope != WHOLE:
        return result
    last_gate.remember(session, result)
    note = f"{result.model}: {_verdict(result)}"
    if result.warm_cache_ratio is not None:
        note += f", warm cache ratio {result.warm_cache_ratio:.2f}"
    session.progress.note(note)
    return result


def _verdict(gate: GateResult) -> str:
    if not gate.passed:
        return f"gate FAILED ({', '.join(gate.blockers)})"
    return f"gate passed with {listed(gate.waived)} waived" if gate.waived else "gate passed"


def _score(gate: GateResult) -> str:
    if not gate.items:
        return "no item asked"
    score = f"{gate.correct}/{gate.items} right"
    if gate.items < gate.expected_items:
        score += f", stopped after {gate.items} of {gate.expected_items}"
    return score


def _findings(gate: GateResult) -> dict[str, str]:
    checks = {check.name: replace(check, detail=check.detail.partition("\n")[0]) for check in gate.checks}

    def named(names: list[str]) -> str:
        return "; ".join(f"{name} ({checks[name].detail})" for name in names)

    def said(name: str) -> str:
        check = checks.get(name)
        if check is None:
            return ""
        return check.detail if check.status == "pass" else f"{check.detail} ({check.status})"

    findings = {
        "Proven": ", ".join(gate.proven),
        "Failed": named(gate.blockers),
        "Waived": named(gate.waived),
        "Not shown": ", ".join(gate.untested),
        "Fidelity": said("fidelity") if gate.fidelity else "",
        "Served template": said("chat_template"),
        "Reasoning separation": said("reasoning"),
        "Leaked tags": said("think_tags"),
    }
    if gate.warm_cache_ratio is not None:
        findings["Prompt cache"] = (
            f"a later question on the same document reused {gate.warm_cache_ratio:.0%} of its prompt (the warm cache "
            f"ratio); with the first readings counted it is {figure(gate.overall_cache_ratio, '.1%')}"
        )
    return findings


def _describe(gate: GateResult) -> Contribution:
    if gate.reused_from:
        return Contribution(f"behind the gate of run {gate.reused_from}")
    summary = f"{_verdict(gate)}, {_score(gate)} on {gate.corpus}"
    if gate.warm_cache_ratio is not None:
        summary += f", warm cache ratio {gate.warm_cache_ratio:.2f}"
    if gate.fidelity:
        summary += f", KL {gate.fidelity.mean_kl:.4f} from the baseline {gate.fidelity.baseline}"
    row = ResultRow.of_speeds(
        f"gate ({gate.corpus})", f"{_verdict(gate).removeprefix('gate ')}, {_score(gate)}", gate, gate.wall_s
    )
    return Contribution(summary, row, _verdict(gate), _findings(gate))


STEP = Step(
    name="gate",
    result_type=GateResult,
    wanted=lambda plan: plan.gate,
    run=_run,
    describe=_describe,
    exit_code=lambda gate: 0 if gate.passed else Refused.exit_code,
    before_load=lambda _, settings, progress: suite_for(settings).fetch(progress, for_gate=True),
    is_gate=True,
)
