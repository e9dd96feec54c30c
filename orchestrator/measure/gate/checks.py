"""Every check by name, and the verdict over them."""

from collections.abc import Callable

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.measure.gate import (
    answers,
    cache,
    conversation,
    counters,
    fidelity,
    isolation,
    own_cases,
    recall,
    server,
    text,
    thinking,
    tools,
)
from orchestrator.measure.gate.asker import Asker
from orchestrator.measure.gate.evidence import NOT_REACHED, Evidence, Finding
from orchestrator.measure.gate.result import Check
from orchestrator.measure.gate.scope import Scope
from orchestrator.registry.schema import GateSettings

# These judge whatever has been gathered, and so can fail before any document is read.
SHORT_CHECKS: tuple[Callable[[Evidence], Finding], ...] = (
    answers.all_answered,
    server.model_identity,
    server.context,
    server.gpu_offload,
    server.headroom,
    thinking.chat_template,
    thinking.thinking_switch,
    thinking.reasoning,
    text.think_tags,
    text.degenerate_text,
    answers.stream_agreement,
    answers.dividend_echo,
    counters.prompt_length,
)
# These ask questions of their own, in rounds from the cheapest. A failure ends the gate after its round.
EXERCISES: tuple[tuple[Callable[[Asker], Finding], ...], ...] = (
    (conversation.multi_turn, tools.tool_calls),
    (isolation.isolation,),
    (fidelity.fidelity,),
    (own_cases.suite,),
)
DOCUMENT_CHECKS: tuple[Callable[[Evidence], Finding], ...] = (
    server.decode_speed,
    thinking.reasoning_budget,
    thinking.empty_at_budget,
    answers.empty_answers,
    answers.truncation,
    cache.cold_rows,
    cache.prompt_cache,
    recall.recall,
    answers.accuracy,
)
VECTOR_CHECKS = (server.model_identity, server.gpu_offload, server.headroom)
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
