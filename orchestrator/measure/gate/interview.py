"""Gather the evidence from a live endpoint, stopping as soon as more of it could not change the verdict."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import asdict

from orchestrator.endpoint.address import Endpoint
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts, render_prompt, require_reachable
from orchestrator.endpoint.reply import ErrorKind
from orchestrator.endpoint.tokens import TokenCounter
from orchestrator.measure.gate import answers, cache, checks, server, thinking, vectors
from orchestrator.measure.gate.evidence import Claims, Evidence
from orchestrator.measure.gate.result import Check, GateResult
from orchestrator.measure.suites import suite_for
from orchestrator.measure.suites.asking import ask, request_fields, short_reply_tokens
from orchestrator.measure.suites.numbers import NumberScorer
from orchestrator.measure.suites.speeds import speeds
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import VECTOR_KINDS, GateSettings
from orchestrator.runs.records import append_row

_DIVISION = "What is 81 / 9? Reply with the number only."
_ERRORS_TO_GIVE_UP = 3


def run_gate(
    endpoint: Endpoint,
    claims: Claims,
    settings: GateSettings,
    *,
    rows_path: Path | None = None,
    lowest_headroom_mib: Callable[[], float | None] = lambda: None,
    progress: Progress = SILENT,
) -> GateResult:
    checks.validate(settings)
    started = time.monotonic()
    with Client(endpoint, settings.request_timeout_s) as client:
        require_reachable(client)
        evidence = Evidence(model=endpoint.model, claims=claims, settings=settings, facts=read_facts(client))
        if claims.kind in VECTOR_KINDS:
            evidence.lowest_headroom_mib = lowest_headroom_mib()
            return _vector_gate(client, evidence, started)
        if rows_path:
            rows_path.unlink(missing_ok=True)
        progress.working(f"{endpoint.model}: gate, template and 81 / 9")
        _ask_short_questions(client, evidence)
        _ask_cases(client, evidence, rows_path, progress)
        _count_reasoning(client, evidence)
    evidence.lowest_headroom_mib = lowest_headroom_mib()
    right = sum(row.score == "correct" for row in evidence.rows)
    return _result(evidence, checks.judge(evidence), len(evidence.answered), right, started)


def _ask_short_questions(client: Client, evidence: Evidence) -> None:
    if client.endpoint.system_prompt:
        evidence.shared_opening_tokens = TokenCounter(client).count(client.endpoint.system_prompt)
    evidence.rendered = render_prompt(client, _DIVISION)
    evidence.rendered_on = render_prompt(client, _DIVISION, chat_template_kwargs={"enable_thinking": True})
    evidence.rendered_off = render_prompt(client, _DIVISION, chat_template_kwargs={"enable_thinking": False})
    max_tokens = short_reply_tokens(evidence.settings, evidence.facts.ctx_per_slot)
    fields = request_fields(evidence.settings, max_tokens, NumberScorer())
    streamed = evidence.division_streamed = client.chat(_DIVISION, **fields)
    if streamed.error_kind is ErrorKind.TIMEOUT:
        return
    evidence.division_plain = client.chat(_DIVISION, stream=False, **fields)
    if not streamed.error and not answers.says_the_same(streamed, evidence.division_plain):
        # The first was read cold and the second from the cache, and that alone can tip a close token.
        evidence.division_streamed = client.chat(_DIVISION, **fields)


def _ask_cases(client: Client, evidence: Evidence, rows_path: Path | None, progress: Progress) -> None:
    documents = suite_for(evidence.settings).documents(client, evidence.facts.ctx_per_slot, progress, for_gate=True)
    evidence.expected_items = sum(len(document.cases) for document in documents)
    for document in documents:
        for position, case in enumerate(document.cases):
            evidence.stopped_early = _reason_to_stop(evidence)
            if evidence.stopped_early:
                return
            warm = position > 0
            doing = case.label if warm else f"{case.label} (cold: reading the document)"
            progress.working(f"{evidence.model}: gate, {doing}", len(evidence.rows), evidence.expected_items)
            evidence.rows.append(ask(client, document, case, evidence.settings, warm=warm))
            if rows_path:
                append_row(rows_path, evidence.rows[-1])


def _reason_to_stop(evidence: Evidence) -> str | None:
    settings, division = evidence.settings, evidence.division_streamed
    if division and division.error_kind is ErrorKind.TIMEOUT:
        return f"a one-line question timed out: {division.error}"
    if "gpu_offload" not in settings.advisory and server.gpu_offload(evidence).status == "fail":
        return "the model is not on the GPU"
    failed = [row.reply for row in evidence.rows if row.reply.error]
    if len(failed) >= _ERRORS_TO_GIVE_UP or any(reply.server_is_gone for reply in failed):
        return "the server is failing requests"
    if "prompt_cache" not in settings.advisory and settings.min_cache_ratio and cache.shows_no_reuse(evidence):
        return "the prompt cache is not reused"
    if "truncation" not in settings.advisory and answers.truncation(evidence).status == "fail":
        return "too many answers were cut off"
    return None


def _count_reasoning(client: Client, evidence: Evidence) -> None:
    if not evidence.answered or evidence.claims.reasoning_budget is None:
        return
    counter = TokenCounter(client)
    replies = [row.reply for row in evidence.answered]
    if all(reply.reasoning_tokens is not None for reply in replies):
        evidence.longest_reasoning_tokens = max(reply.reasoning_tokens or 0 for reply in replies)
    elif counter.exact:
        evidence.longest_reasoning_tokens = max(counter.count(reply.reasoning) for reply in replies)


def _vector_gate(client: Client, evidence: Evidence, started: float) -> GateResult:
    scores, reversed_first = vectors.gather(client, evidence.claims.kind)
    findings = vectors.judge(scores, reversed_first, evidence.settings.min_accuracy)
    findings |= {check.__name__: check(evidence) for check in checks.VECTOR_CHECKS}
    evidence.expected_items = len(scores)
    good = vectors.usable(scores)
    right = sum(related > unrelated for related, unrelated in good)
    return _result(evidence, checks.as_checks(findings, evidence.settings), len(good), right, started)


def _result(evidence: Evidence, judged: list[Check], answered: int, right: int, started: float) -> GateResult:
    return GateResult(
        **asdict(speeds(evidence.rows)),
        passed=not any(check.blocks for check in judged),
        model=evidence.model,
        corpus=evidence.settings.corpus,
        items=answered,
        expected_items=evidence.expected_items,
        correct=right,
        checks=judged,
        settings=evidence.settings,
        template_sha256=thinking.template_sha256(evidence),
        stopped_early=evidence.stopped_early,
        wall_s=round(time.monotonic() - started, 1),
    )
