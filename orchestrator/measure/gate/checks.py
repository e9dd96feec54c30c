"""Every check by name, and the verdict over them."""

from collections.abc import Callable

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.measure.gate import agent, answers, cache, isolation, serving, text
from orchestrator.measure.gate.evidence import NOT_REACHED, Asker, Evidence, Finding
from orchestrator.measure.gate.result import Check, Scope
from orchestrator.registry.schema import GateSettings

# These judge whatever has been gathered, and so can fail before any document is read.
SHORT_CHECKS: tuple[Callable[[Evidence], Finding], ...] = (
    answers.all_answered,
    serving.model_identity,
    serving.context,
    serving.gpu_offload,
    serving.headroom,
    text.chat_template,
    text.thinking_switch,
    text.reasoning,
    text.think_tags,
    text.degenerate_text,
    answers.stream_agreement,
    answers.dividend_echo,
    cache.prompt_length,
)
# These ask questions of their own, in rounds from the cheapest. A failure ends the gate after its round.
EXERCISES: tuple[tuple[Callable[[Asker], Finding], ...], ...] = (
    (agent.multi_turn, agent.tool_calls),
    (isolation.isolation,),
    (serving.fidelity,),
    (answers.suite,),
)
DOCUMENT_CHECKS: tuple[Callable[[Evidence], Finding], ...] = (
    serving.decode_speed,
    text.reasoning_budget,
    text.empty_at_budget,
    answers.empty_answers,
    answers.truncation,
    cache.cold_rows,
    cache.prompt_cache,
    answers.recall,
    answers.accuracy,
)
VECTOR_CHECKS = (serving.model_identity, serving.gpu_offload, serving.headroom)
EXERCISE_NAMES = [exercise.__name__ for exercises in EXERCISES for exercise in exercises]
NAMES = [check.__name__ for checks in (SHORT_CHECKS, *EXERCISES, DOCUMENT_CHECKS) for check in checks]


def validate(settings: GateSettings) -> None:
    known = [*NAMES, "repeatable"]
    _require_among(settings.require, known, "required")
    _require_among(settings.advisory, [name for name in known if name != "all_answered"], "advisory")


def _require_among(names: tuple[str, ...], allowed: list[str], role: str) -> None:
    for name in names:
        if name not in allowed:
            raise BadInput(
                Cause.UNKNOWN_CHECK, f"{name} is not a check that can be {role}.", did_you_mean(name, allowed)
            )


def judge(evidence: Evidence) -> list[Check]:
    findings = dict.fromkeys(NAMES, NOT_REACHED) | evidence.findings
    ready = SHORT_CHECKS + DOCUMENT_CHECKS if evidence.readings else SHORT_CHECKS
    findings |= {check.__name__: check(evidence) for check in ready}
    left_out = _left_out_by(evidence.scope)
    return as_checks({name: found for name, found in findings.items() if name not in left_out}, evidence)


def _left_out_by(scope: Scope) -> list[str]:
    # A few items cannot show accuracy.
    for_documents = {"all": (), "longest": (answers.accuracy,), "none": DOCUMENT_CHECKS}[scope.documents]
    return [check.__name__ for check in for_documents] + [name for name in EXERCISE_NAMES if not scope.has(name)]


def as_checks(findings: dict[str, Finding], evidence: Evidence) -> list[Check]:
    return [_as_check(name, found, evidence) for name, found in findings.items()]


def _as_check(name: str, found: Finding, evidence: Evidence) -> Check:
    status, detail, settings = found.status, found.detail, evidence.settings
    advisory = name in settings.advisory and name not in settings.require
    if advisory and status in ("fail", "unknown"):
        status = "warn"
    if name in settings.require and status in ("warn", "skipped") and _had_its_turn(name, evidence):
        status, detail = "fail", f"required, but {detail}"
    return Check(name=name, status=status, detail=detail, fix=found.fix, advisory=advisory)


def _had_its_turn(name: str, evidence: Evidence) -> bool:
    return name in evidence.findings or evidence.is_complete
