"""The list of every check, and the rules that turn their findings into the checks of a result.

A check is a function that returns a Finding. The function's name is the check's public name. It is given the Evidence,
or an Asker if it has questions of its own. It is listed in SHORT_CHECKS, DOCUMENT_CHECKS or EXERCISES.
"""

from collections.abc import Callable
from itertools import chain

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.measure.clients.profile import load_profile
from orchestrator.measure.gate import (
    agent,
    answers,
    cache,
    coding_clients,
    delivery,
    isolation,
    long_answer,
    own_suite,
    serving,
    text,
)
from orchestrator.measure.gate.advice import advise
from orchestrator.measure.gate.evidence import NOT_REACHED, Asker, Evidence, Finding, Trouble
from orchestrator.measure.gate.result import Check, Scope
from orchestrator.registry.schema import GateSettings

# These judge whatever has been gathered so far, and so can fail before any document is read.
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
    delivery.garbled_text,
    delivery.stream_agreement,
    answers.dividend_echo,
    cache.prompt_length,
)
# An exercise is a check that asks questions of its own. They run in rounds, the cheapest first, and a failure ends the
# gate after its round.
EXERCISES: tuple[tuple[Callable[[Asker], Finding], ...], ...] = (
    (delivery.exact_text, agent.multi_turn, agent.tool_calls),
    (isolation.isolation,),
    (coding_clients.clients,),
    (serving.fidelity,),
    (own_suite.suite,),
)
# These judge the answers about the long documents.
DOCUMENT_CHECKS: tuple[Callable[[Evidence], Finding], ...] = (
    serving.decode_speed,
    text.reasoning_budget,
    text.empty_at_budget,
    answers.empty_answers,
    answers.truncation,
    cache.cold_rows,
    cache.prompt_cache,
    answers.recall,
    long_answer.long_answer,
    answers.accuracy,
)
# These also apply to embedding and rerank models.
VECTOR_CHECKS = (serving.model_identity, serving.gpu_offload, serving.headroom)

EXERCISE_NAMES = [exercise.__name__ for exercise in chain(*EXERCISES)]
CHECK_NAMES = [check.__name__ for check in chain(SHORT_CHECKS, *EXERCISES, DOCUMENT_CHECKS)]


def validate(settings: GateSettings) -> None:
    """Raise if the settings name a check or a client that does not exist, or waive a check that cannot be waived."""
    known = [*CHECK_NAMES, "repeatable"]  # only embedding and rerank models get that check
    waivable = [name for name in known if name != "all_answered"]
    _require_among(settings.require, known, "required")
    _require_among(settings.advisory, waivable, "advisory")
    for name in settings.clients:
        load_profile(name)


def judge(evidence: Evidence) -> list[Check]:
    """Judge the evidence gathered so far, and return every check that is within the gate's scope."""
    findings = dict.fromkeys(CHECK_NAMES, NOT_REACHED)
    findings.update(evidence.findings)
    for check in SHORT_CHECKS:
        findings[check.__name__] = check(evidence)
    if evidence.readings:
        for check in DOCUMENT_CHECKS:
            findings[check.__name__] = check(evidence)
    for name in _names_outside(evidence.scope):
        del findings[name]
    return apply_settings(findings, evidence)


def apply_settings(findings: dict[str, Finding], evidence: Evidence) -> list[Check]:
    """Turn findings into checks. An advisory check only warns, and a required one fails unless it passed."""
    settings = evidence.settings
    passed = {name for name, finding in findings.items() if finding.status == "pass"}
    checks = []
    for name, finding in findings.items():
        is_required = name in settings.require
        is_advisory = name in settings.advisory and not is_required
        had_its_turn = name in evidence.findings or evidence.is_complete
        status = finding.status
        detail = finding.detail
        if is_advisory and status in ("fail", "unknown"):
            status = "warn"
        if is_required and had_its_turn and status in ("warn", "skipped"):
            status = "fail"
            detail = f"required, but {detail}"
        fix = finding.fix
        if isinstance(fix, Trouble):
            fix = advise(fix, evidence, passed)
        checks.append(Check(name=name, status=status, detail=detail, fix=fix, advisory=is_advisory))
    return checks


def _require_among(names: tuple[str, ...], allowed: list[str], role: str) -> None:
    for name in names:
        if name not in allowed:
            message = f"{name} is not a check that can be {role}."
            raise BadInput(Cause.UNKNOWN_CHECK, message, did_you_mean(name, allowed))


def _names_outside(scope: Scope) -> list[str]:
    """Return the names of the checks that a gate of this scope leaves out."""
    names = [name for name in EXERCISE_NAMES if not scope.has(name)]
    if scope.documents == "longest":
        names.append("accuracy")  # a few items cannot show it
    elif scope.documents == "none":
        names += [check.__name__ for check in DOCUMENT_CHECKS]
    return names
