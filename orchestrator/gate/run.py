"""Gather the evidence from a live endpoint, stopping as soon as more of it could not change the verdict."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import asdict

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts, render_prompt, require_reachable
from orchestrator.endpoint.tokens import TokenCounter
from orchestrator.endpoint.values import Endpoint
from orchestrator.extraction.asking import Row, ask, decoding, documents
from orchestrator.extraction.statistics import speeds
from orchestrator.gate import answers, cache, checks, thinking, vectors
from orchestrator.gate.values import Check, Claims, Evidence, GateResult
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.values import GateSettings
from orchestrator.runs.records import append_row

_DIVISION = "What is 81 / 9? Reply with the number only."
_ERRORS_TO_GIVE_UP = 3


def run_gate(
    endpoint: Endpoint,
    claims: Claims,
    settings: GateSettings,
    *,
    rows_path: Path | None = None,
    headroom_mib: Callable[[], float] | None = None,
    progress: Progress = SILENT,
) -> GateResult:
    checks.validate(settings)
    started = time.monotonic()
    with Client(endpoint, settings.request_timeout_s) as client:
        require_reachable(client)
        evidence = Evidence(model=endpoint.model, claims=claims, settings=settings, facts=read_facts(client))
        headrooms = [headroom_mib()] if headroom_mib else []
        if claims.kind in ("embedding", "rerank"):
            evidence.lowest_headroom_mib = min(headrooms, default=None)
            return _vector_gate(client, evidence, started)

        def record(row: Row) -> None:
            if rows_path:
                append_row(rows_path, row)
            if headroom_mib:
                headrooms.append(headroom_mib())

        if rows_path:
            rows_path.unlink(missing_ok=True)
        progress.working(f"{endpoint.model}: gate, template and 81 / 9")
        _ask_short_questions(client, evidence)
        _ask_items(client, evidence, record, progress)
        _count_reasoning(client, evidence)
        evidence.lowest_headroom_mib = min(headrooms, default=None)
    right = sum(row.score == "correct" for row in evidence.rows)
    return _result(evidence, checks.judge(evidence), len(evidence.answered), right, started)


def _ask_short_questions(client: Client, evidence: Evidence) -> None:
    if system_prompt := client.endpoint.system_prompt:
        evidence.shared_opening_tokens = TokenCounter(client).count(system_prompt)
    evidence.rendered = render_prompt(client, _DIVISION)
    evidence.rendered_on, evidence.rendered_off = (
        render_prompt(client, _DIVISION, chat_template_kwargs={"enable_thinking": on}) for on in (True, False)
    )
    context = evidence.facts.ctx_per_slot
    fields = decoding(evidence.settings, min(evidence.settings.max_tokens, context // 2 if context else 2**31))
    streamed = evidence.division_streamed = client.chat(_DIVISION, **fields)
    if streamed.error_kind == "timeout":
        return
    evidence.division_plain = client.chat(_DIVISION, stream=False, **fields)
    if not streamed.error and not answers.says_the_same(streamed, evidence.division_plain):
        # The first was read cold and the second from the cache, and that alone can tip a close token.
        evidence.division_streamed = client.chat(_DIVISION, **fields)


def _ask_items(client: Client, evidence: Evidence, record: Callable[[Row], None], progress: Progress) -> None:
    settings = evidence.settings
    prepared = list(documents(client, settings, evidence.facts.ctx_per_slot, progress, for_gate=True))
    evidence.expected_items = sum(len(document.filing.gate_items) for document in prepared)
    if evidence.division_streamed and evidence.division_streamed.error_kind == "timeout":
        evidence.stopped_early = f"a one-line question timed out: {evidence.division_streamed.error}"
        return
    for document in prepared:
        for position, item in enumerate(document.filing.gate_items):
            doing = f"{document.filing.ticker} {item.figure}{'' if position else ' (cold: reading the document)'}"
            progress.working(f"{evidence.model}: gate, {doing}", len(evidence.rows), evidence.expected_items)
            evidence.rows.append(ask(client, document, item, settings, warm=position > 0))
            record(evidence.rows[-1])
            if len(evidence.rows) < evidence.expected_items and (reason := _reason_to_stop(evidence)):
                evidence.stopped_early = reason
                return


def _reason_to_stop(evidence: Evidence) -> str | None:
    settings, errors = evidence.settings, [row.reply.error_kind for row in evidence.rows if row.reply.error]
    if "timeout" in errors or "connection" in errors or len(errors) >= _ERRORS_TO_GIVE_UP:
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
    evidence.expected_items, good = len(scores), vectors.usable(scores)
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
