"""Every check by name, and the verdict over them."""

from collections.abc import Callable

from orchestrator.errors import BadInput, did_you_mean
from orchestrator.measure.gate import answers, cache, server, thinking
from orchestrator.measure.gate.evidence import Evidence, Finding
from orchestrator.measure.gate.result import Check
from orchestrator.registry.schema import GateSettings

CHECKS: tuple[Callable[[Evidence], Finding], ...] = (
    answers.all_answered,
    server.model_identity,
    server.context,
    server.gpu_offload,
    server.headroom,
    server.decode_speed,
    thinking.chat_template,
    thinking.thinking_switch,
    thinking.reasoning,
    thinking.think_tags,
    thinking.reasoning_budget,
    thinking.empty_at_budget,
    answers.empty_answers,
    answers.truncation,
    answers.stream_agreement,
    cache.cold_rows,
    cache.prompt_cache,
    answers.degenerate_text,
    answers.dividend_echo,
    answers.accuracy,
)
VECTOR_CHECKS = (server.model_identity, server.gpu_offload, server.headroom)
_MAY_BE_ADVISORY = [*(check.__name__ for check in CHECKS if check is not answers.all_answered), "repeatable"]


def validate(settings: GateSettings) -> None:
    for name in settings.advisory:
        if name not in _MAY_BE_ADVISORY:
            message = f"{name} is not a check that can be advisory."
            raise BadInput("unknown_check", message, did_you_mean(name, _MAY_BE_ADVISORY))


def as_checks(findings: dict[str, Finding], settings: GateSettings) -> list[Check]:
    checks = []
    for name, found in findings.items():
        advisory = name in settings.advisory
        status = "warn" if advisory and found.status in ("fail", "unknown") else found.status
        checks.append(Check(name=name, status=status, detail=found.detail, fix=found.fix, advisory=advisory))
    return checks


def judge(evidence: Evidence) -> list[Check]:
    return as_checks({check.__name__: check(evidence) for check in CHECKS}, evidence.settings)
