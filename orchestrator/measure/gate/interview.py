"""The long part of the gate: each document's items, and then the codes that were planted in it.

Gather the evidence from a live endpoint, cheapest first, and stop once more of it could not change the verdict.
"""

import random
import time
from collections.abc import Callable

from msgspec.structs import asdict, replace

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import (
    TokenCounter,
    read_facts,
    render_prompt,
    require_access,
    require_reachable,
    tokenize,
)
from orchestrator.endpoint.reply import Endpoint, Exchange, Reply
from orchestrator.measure.gate import answers, cache, checks, serving, text
from orchestrator.measure.gate.evidence import Asker, Claims, Evidence, Finding, Reading, user
from orchestrator.measure.gate.result import WHOLE, Check, DocumentResult, GateResult, Scope
from orchestrator.measure.suites import recall, suite_for
from orchestrator.measure.suites.numbers import NumberScorer
from orchestrator.measure.suites.recall import Planted
from orchestrator.measure.suites.suite import ask, show_reading, speeds
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import VECTOR_KINDS, GateSettings
from orchestrator.runs.folders import EntryFolder

_ERRORS_TO_GIVE_UP = 3


def prepare(asker: Asker) -> list[Planted]:
    """The suite's documents, sized so that the codes fit in too."""
    settings, context, scope = asker.evidence.settings, asker.evidence.facts.ctx_per_slot, asker.evidence.scope
    if scope.documents == "none":
        asker.evidence.expected_items = 0
        return []
    room = recall.planted_tokens(TokenCounter(asker.client))
    if settings.prompt_tokens:
        settings = replace(settings, prompt_tokens=max(settings.prompt_tokens - room, 1))
    documents = suite_for(settings).documents(
        asker.client, context and max(context - room, 1), asker.progress, for_gate=True
    )
    documents = scope.cut(documents)
    asker.evidence.expected_items = sum(len(document.cases) for document in documents)
    return [recall.plant(document, asker.chance) for document in documents]


def read(asker: Asker, planted: Planted) -> None:
    evidence, document = asker.evidence, planted.document
    if _documents_stops(evidence):
        return
    sent_tokens = len(tokenize(asker.client, document.text) or ()) or None
    reading = Reading(name=document.name, sent_characters=len(document.text), sent_tokens=sent_tokens)
    evidence.readings.append(reading)
    _ask_items(asker, planted, reading)
    _ask_codes(asker, planted, reading)


def _ask_items(asker: Asker, planted: Planted, reading: Reading) -> None:
    evidence, document = asker.evidence, planted.document
    for position, case in enumerate(document.cases):
        if _documents_stops(evidence):
            return
        on_prefill = None
        if position == 0:
            label, earlier = asker.label(document.name), evidence.replies + evidence.replies_for()
            on_prefill = show_reading(asker.progress, label, evidence.facts, reading.sent_tokens, earlier)
        else:
            asker.working(case.label, len(evidence.rows), evidence.expected_items)
        row = ask(asker.client, document, case, evidence.settings, warm=position > 0, on_prefill=on_prefill)
        reading.rows.append(row)
        reading.question_lengths[row.id] = len(case.question)
        asker.keep_item(row)


def _ask_codes(asker: Asker, planted: Planted, reading: Reading) -> None:
    evidence = asker.evidence
    for depth, code in planted.codes.items():
        asker.working(f"{reading.name} recall, {depth}")
        for case in code.cases():
            if _documents_stops(evidence):
                return
            row = ask(asker.client, planted.document, case, evidence.settings, warm=True)
            reading.recall_rows.append(row)
            reading.question_lengths[row.id] = len(case.question)
            asked = {"document": reading.name, "depth": depth, "question": case.question, "expected": case.expected}
            asker.keep(Exchange("recall", asked, row.reply))
            if row.score == "correct":
                break
        if not row.reply.error:
            reading.found_at[depth] = row.score == "correct"


def _documents_stops(evidence: Evidence) -> bool:
    evidence.stopped_early = _reason_to_stop(evidence)
    return evidence.stopped_early is not None


def _reason_to_stop(evidence: Evidence) -> str | None:
    replies = [row.reply for reading in evidence.readings for row in reading.rows + reading.recall_rows]
    failed = [reply for reply in replies if reply.error]
    if len(failed) >= _ERRORS_TO_GIVE_UP or any(reply.server_is_gone for reply in failed):
        return "the server is failing requests"
    if evidence.settings.keep_going:
        return None
    if not evidence.waives("prompt_cache") and cache.shows_no_reuse(evidence):
        return "the prompt cache is not reused"
    if not evidence.waives("truncation") and answers.truncation(evidence).status == "fail":
        return "too many answers were cut off"
    return None


_DIVISION = user("What is 81 / 9? Reply with the number only.")


def run_gate(
    endpoint: Endpoint,
    claims: Claims,
    settings: GateSettings,
    *,
    folder: EntryFolder | None = None,
    lowest_headroom_mib: Callable[[], float | None] = lambda: None,
    progress: Progress = SILENT,
    seed: int | None = None,
    scope: Scope = WHOLE,
) -> GateResult:
    """A `seed` fixes the codes and the documents' first lines, and so must not be used twice on one server."""
    checks.validate(settings)
    started = time.monotonic()
    if folder:  # from an attempt that was broken off
        folder.gate_rows.unlink(missing_ok=True)
        folder.gate_replies.unlink(missing_ok=True)
    with Client(endpoint, settings.request_timeout_s) as client:
        require_reachable(client)
        facts = read_facts(client)
        evidence = Evidence(model=endpoint.model, claims=claims, settings=settings, scope=scope, facts=facts)
        asker = Asker(client, evidence, random.Random(seed), progress, folder, lowest_headroom_mib)
        if claims.kind in VECTOR_KINDS:
            return _vector_gate(asker, started)
        _interview(asker)
        right = sum(row.score == "correct" for row in evidence.rows)
        return _result(asker, _judge(asker), len(evidence.answered), right, started)


def _interview(asker: Asker) -> None:
    evidence = asker.evidence
    _ask_division(asker)
    if _stops(asker, ["all_answered", "gpu_offload"]):  # with these even short questions are slow, or get no answer
        return
    planted = prepare(asker)
    for exercises in checks.EXERCISES:
        for exercise in exercises:
            if evidence.scope.has(exercise.__name__) and not _stops(asker, ["all_answered"]):
                evidence.findings[exercise.__name__] = exercise(asker)
        if _stops(asker, checks.NAMES):
            return
    for document in planted:
        read(asker, document)
    _count_reasoning(asker.client, evidence)
    evidence.is_complete = evidence.stopped_early is None


def _judge(asker: Asker) -> list[Check]:
    text.look_up_tags(asker.client, asker.evidence)
    asker.evidence.lowest_headroom_mib = asker.lowest_headroom_mib()
    return checks.judge(asker.evidence)


def _stops(asker: Asker, deciding_checks: list[str]) -> bool:
    evidence = asker.evidence
    failed = [check.name for check in _judge(asker) if check.status == "fail" and check.name in deciding_checks]
    if any(exchange.reply.server_is_gone for exchange in evidence.exchanges):
        evidence.stopped_early = "the server stopped answering"
    elif failed and not evidence.settings.keep_going:
        evidence.stopped_early = f"{', '.join(failed)} failed before any document was read"
    return evidence.stopped_early is not None


def _ask_division(asker: Asker) -> None:
    client, evidence = asker.client, asker.evidence
    asker.working("template and 81 / 9")

    def ask(stream: bool) -> Reply:
        return asker.ask("dividend_echo", [_DIVISION], NumberScorer(), stream=stream)

    streamed = evidence.division_streamed = ask(stream=True)
    require_access(client.endpoint, streamed.http_status)
    if streamed.server_is_gone:
        return
    if evidence.facts.ctx_per_slot is None:  # a router loads a model for its first request, and knows it only then
        evidence.facts = read_facts(client)
    evidence.division_plain = ask(stream=False)
    if not streamed.error and not answers.says_the_same(streamed, evidence.division_plain):
        # The first was read cold and the second from the cache, and that alone can tip a close token.
        evidence.division_streamed = ask(stream=True)
    if client.endpoint.system_prompt:
        evidence.shared_opening_tokens = TokenCounter(client).count(client.endpoint.system_prompt)
    messages = client.endpoint.with_system_prompt([_DIVISION])
    evidence.rendered = render_prompt(client, messages)
    evidence.rendered_on = render_prompt(client, messages, chat_template_kwargs={"enable_thinking": True})
    evidence.rendered_off = render_prompt(client, messages, chat_template_kwargs={"enable_thinking": False})


def _count_reasoning(client: Client, evidence: Evidence) -> None:
    if not evidence.answered or evidence.claims.reasoning_budget is None:
        return
    counter = TokenCounter(client)
    replies = [row.reply for row in evidence.answered]
    if all(reply.reasoning_tokens is not None for reply in replies):
        evidence.longest_reasoning_tokens = max(reply.reasoning_tokens or 0 for reply in replies)
    elif counter.exact:
        evidence.longest_reasoning_tokens = max(counter.count(reply.reasoning) for reply in replies)


def _vector_gate(asker: Asker, started: float) -> GateResult:
    evidence = asker.evidence
    scores, reversed_first = serving.gather(asker.client, evidence.claims.kind)
    evidence.lowest_headroom_mib = asker.lowest_headroom_mib()
    findings = serving.judge(scores, reversed_first, evidence.settings.min_accuracy)
    findings |= {check.__name__: check(evidence) for check in checks.VECTOR_CHECKS}
    for name in evidence.settings.require:
        findings.setdefault(name, Finding("skipped", "this model generates no text"))
    if evidence.settings.suites:
        findings["suite"] = Finding("unknown", "this model generates no text", "Take the suite away.")
    if evidence.settings.baseline:
        findings["fidelity"] = Finding("unknown", "this model generates no text", "Take the baseline away.")
    evidence.expected_items, evidence.is_complete = len(scores), True
    good = serving.usable(scores)
    right = sum(related > unrelated for related, unrelated in good)
    return _result(asker, checks.as_checks(findings, evidence), len(good), right, started)


def _result(asker: Asker, judged: list[Check], answered: int, right: int, started: float) -> GateResult:
    evidence = asker.evidence
    proven = replace(speeds(evidence.rows), longest_prompt_tokens=evidence.longest_proven_tokens)
    return GateResult(
        **asdict(proven),
        passed=evidence.is_complete and not any(check.blocks for check in judged),
        model=evidence.model,
        corpus=evidence.settings.corpus,
        items=answered,
        expected_items=evidence.expected_items,
        correct=right,
        checks=judged,
        documents=list(map(_document_result, evidence.readings)),
        suite_failures=evidence.suite_failures,
        fidelity=evidence.fidelity,
        settings=evidence.settings,
        template_sha256=text.template_sha256(evidence),
        stopped_early=evidence.stopped_early,
        refused_fields=sorted(asker.client.refused_fields),
        wall_s=round(time.monotonic() - started, 1),
    )


def _document_result(reading: Reading) -> DocumentResult:
    return DocumentResult(
        name=reading.name,
        sent_tokens=reading.sent_tokens,
        prompt_tokens=reading.prompt_tokens,
        items=len(reading.rows),
        correct=sum(row.score == "correct" for row in reading.rows),
        recalled=reading.found_at,
    )
