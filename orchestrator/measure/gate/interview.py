"""Run the gate on a live endpoint.

The cheapest questions come first: 81 / 9, then the exercises, and then the long documents. The gate stops once more
evidence could not change its verdict.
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
    template_shows_tools,
)
from orchestrator.endpoint.reply import Endpoint, Reply
from orchestrator.measure.gate import answers, cache, checks, delivery, long_answer, serving, text
from orchestrator.measure.gate.evidence import Asker, Claims, Evidence, Finding, Reading, user_message
from orchestrator.measure.gate.result import WHOLE_GATE, Check, DocumentResult, GateResult, Scope, longest_of
from orchestrator.measure.suites import recall, suite_for
from orchestrator.measure.suites.numbers import NumberScorer
from orchestrator.measure.suites.recall import PlantedDocument
from orchestrator.measure.suites.suite import Document, ask_case, count_correct, show_reading, speeds_of_rows
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import VECTOR_KINDS, GateSettings
from orchestrator.runs.folders import EntryFolder

_DIVISION_QUESTION = user_message("What is 81 / 9? Reply with the number only.")
_ERRORS_TO_GIVE_UP = 3


def run_gate(
    endpoint: Endpoint,
    claims: Claims,
    settings: GateSettings,
    *,
    folder: EntryFolder | None = None,
    lowest_headroom_mib: Callable[[], float | None] = lambda: None,
    progress: Progress = SILENT,
    seed: int | None = None,
    scope: Scope = WHOLE_GATE,
) -> GateResult:
    """Gate the server at an endpoint, and keep its replies in `folder` if one is given.

    A `seed` fixes the codes and the documents' first lines. Do not use one twice on the same server, which would then
    have the cold prompts in its cache.
    """
    checks.validate(settings)
    started = time.monotonic()
    if folder:  # an interrupted attempt may have left these
        folder.gate_rows.unlink(missing_ok=True)
        folder.gate_replies.unlink(missing_ok=True)

    with Client(endpoint, settings.request_timeout_s) as client:
        require_reachable(client)
        facts = read_facts(client)
        evidence = Evidence(model=endpoint.model, claims=claims, settings=settings, scope=scope, facts=facts)
        asker = Asker(client, evidence, random.Random(seed), progress, folder, lowest_headroom_mib)
        if claims.kind in VECTOR_KINDS:
            return _gate_vector_model(asker, started)
        _interview(asker)
        judged = _judge(asker)
        return _build_result(asker, judged, len(evidence.answered), count_correct(evidence.rows), started)


def with_fidelity_again(
    gate: GateResult, endpoint: Endpoint, claims: Claims, settings: GateSettings, progress: Progress
) -> GateResult:
    """Return a gate of this same server, with its fidelity judged again by settings that name another baseline."""
    with Client(endpoint, settings.request_timeout_s) as client:
        facts = read_facts(client)
        evidence = Evidence(model=endpoint.model, claims=claims, settings=settings, scope=WHOLE_GATE, facts=facts)
        asker = Asker(client, evidence, random.Random(), progress, None, lambda: None)
        evidence.findings["fidelity"] = serving.fidelity(asker)
    (fidelity,) = checks.apply_settings(evidence.findings, evidence)
    judged = [fidelity if check.name == fidelity.name else check for check in gate.checks]
    passed = gate.passed and not fidelity.blocks
    return replace(gate, passed=passed, checks=judged, fidelity=evidence.fidelity, settings=settings)


def _interview(asker: Asker) -> None:
    """Gather the evidence about a model that generates text."""
    evidence = asker.evidence
    _ask_division(asker)
    _read_template(asker)
    # If either of these checks fails, even short questions are slow or get no answer.
    if _stop_if_failed(asker, ["all_answered", "gpu_offload"]):
        return

    documents = _prepare_documents(asker)
    for round_of_exercises in checks.EXERCISES:
        for exercise in round_of_exercises:
            if evidence.scope.has(exercise.__name__) and not _stop_if_failed(asker, ["all_answered"]):
                evidence.findings[exercise.__name__] = exercise(asker)
        if _stop_if_failed(asker, checks.CHECK_NAMES):
            return

    longest = longest_of([planted.document for planted in documents])
    for planted in documents:
        _read_document(asker, planted, is_longest=planted.document is longest)
    evidence.longest_reasoning_tokens = _count_longest_reasoning(asker)
    evidence.is_complete = evidence.stopped_early is None


def _judge(asker: Asker) -> list[Check]:
    """Bring the evidence up to date, and judge it."""
    text.look_up_tags(asker.client, asker.evidence)
    asker.evidence.lowest_headroom_mib = asker.lowest_headroom_mib()
    return checks.judge(asker.evidence)


def _stop_if_failed(asker: Asker, deciding_checks: list[str]) -> bool:
    """Stop the gate if the server is gone or one of these checks has failed. Return True if the gate has stopped."""
    evidence = asker.evidence
    failed = [check.name for check in _judge(asker) if check.status == "fail" and check.name in deciding_checks]
    if any(exchange.reply.server_is_gone for exchange in evidence.exchanges):
        evidence.stopped_early = "the server stopped answering"
    elif failed and not evidence.settings.keep_going:
        evidence.stopped_early = f"{', '.join(failed)} failed before any document was read"
    return evidence.stopped_early is not None


def _ask_division(asker: Asker) -> None:
    """Ask 81 / 9, streamed and plain."""
    client = asker.client
    evidence = asker.evidence
    asker.working("template and 81 / 9")

    def ask_once(stream: bool) -> Reply:
        return asker.ask("dividend_echo", [_DIVISION_QUESTION], NumberScorer(), stream=stream)

    evidence.streamed_divisions.append(ask_once(stream=True))
    require_access(client.endpoint, evidence.division.http_status)
    if evidence.division.server_is_gone:
        return
    if evidence.facts.ctx_per_slot is None:  # a router loads a model for its first request, and knows it only then
        evidence.facts = read_facts(client)

    evidence.plain_divisions.append(ask_once(stream=False))
    while delivery.needs_another_pair(evidence):
        evidence.streamed_divisions.append(ask_once(stream=True))
        evidence.plain_divisions.append(ask_once(stream=False))


def _read_template(asker: Asker) -> None:
    """Have the server show the prompts that its template makes, with thinking on and off, and with a tool."""
    client = asker.client
    evidence = asker.evidence
    if evidence.division.server_is_gone:
        return
    if client.endpoint.system_prompt:
        evidence.shared_opening_tokens = TokenCounter(client).count(client.endpoint.system_prompt)
    messages = client.endpoint.with_system_prompt([_DIVISION_QUESTION])
    evidence.rendered = render_prompt(client, messages)
    evidence.rendered_on = render_prompt(client, messages, chat_template_kwargs={"enable_thinking": True})
    evidence.rendered_off = render_prompt(client, messages, chat_template_kwargs={"enable_thinking": False})
    evidence.template_shows_tools = template_shows_tools(client)
    if evidence.template_shows_tools is False:
        asker.progress.note(f"{evidence.model}: its template drops tools, so it cannot call one")


def _prepare_documents(asker: Asker) -> list[PlantedDocument]:
    """Return the suite's documents with codes planted in them, sized so that the codes fit too."""
    evidence = asker.evidence
    if evidence.scope.documents == "none":
        evidence.expected_items = 0
        return []

    code_tokens = recall.planted_tokens(TokenCounter(asker.client))
    settings = evidence.settings
    if settings.prompt_tokens:
        settings = replace(settings, prompt_tokens=max(settings.prompt_tokens - code_tokens, 1))
    context_tokens = evidence.facts.ctx_per_slot
    if context_tokens:
        context_tokens = max(context_tokens - code_tokens, 1)

    documents = suite_for(settings).documents(asker.client, context_tokens, asker.progress, for_gate=True)
    documents = evidence.scope.select(documents)
    evidence.expected_items = sum(len(document.cases) for document in documents)
    return [recall.plant(document, asker.chance) for document in documents]


def _read_document(asker: Asker, planted: PlantedDocument, *, is_longest: bool) -> None:
    """Ask a document's items and the codes that were planted in it. The longest one also gets a long answer."""
    if _stop_if_hopeless(asker.evidence):
        return
    document = planted.document
    sent_tokens = TokenCounter(asker.client).exact_count(document.text)
    reading = Reading(name=document.name, text=document.text, sent_tokens=sent_tokens)
    asker.evidence.readings.append(reading)
    _ask_items(asker, document, reading)
    _ask_codes(asker, planted, reading)
    if is_longest and not _stop_if_hopeless(asker.evidence):
        long_answer.ask_long_answer(asker, document, reading)


def _ask_items(asker: Asker, document: Document, reading: Reading) -> None:
    evidence = asker.evidence
    for position, case in enumerate(document.cases):
        if _stop_if_hopeless(evidence):
            return
        is_warm = position > 0
        on_prefill = None
        if is_warm:
            asker.working(case.label, len(evidence.rows), evidence.expected_items)
        else:
            label = asker.label(document.name)
            on_prefill = show_reading(asker.progress, label, evidence.facts, reading.sent_tokens, evidence.all_replies)
        row = ask_case(asker.client, document, case, evidence.settings, warm=is_warm, on_prefill=on_prefill)
        reading.rows.append(row)
        reading.question_lengths[row.id] = len(case.question)
        asker.keep_item(row)


def _ask_codes(asker: Asker, planted: PlantedDocument, reading: Reading) -> None:
    """Ask for the code at each depth, with more of a hint each time, until the code comes back."""
    evidence = asker.evidence
    for depth, code in planted.codes.items():
        asker.working(f"{reading.name} recall, {depth}")
        for case in code.cases():
            if _stop_if_hopeless(evidence):
                return
            row = ask_case(asker.client, planted.document, case, evidence.settings, warm=True)
            reading.recall_rows.append(row)
            reading.question_lengths[row.id] = len(case.question)
            asked = {"depth": depth, "question": case.question, "expected": case.expected}
            asker.keep_about("recall", reading, asked, row.reply)
            if row.score == "correct":
                break
        if not row.reply.error:
            reading.found_at[depth] = row.score == "correct"


def _stop_if_hopeless(evidence: Evidence) -> bool:
    """Stop the gate if more questions about the documents could not make it pass. Return True if it has stopped."""
    evidence.stopped_early = _reason_to_stop(evidence)
    return evidence.stopped_early is not None


def _reason_to_stop(evidence: Evidence) -> str | None:
    failed = []
    for reading in evidence.readings:
        failed += [row.reply for row in reading.all_rows if row.reply.error]
        if reading.long_answer and reading.long_answer.reply.error:
            failed.append(reading.long_answer.reply)
    if len(failed) >= _ERRORS_TO_GIVE_UP or any(reply.server_is_gone for reply in failed):
        return "the server is failing requests"
    if evidence.settings.keep_going:
        return None
    if not evidence.waives("prompt_cache") and cache.shows_no_reuse(evidence):
        return "the prompt cache is not reused"
    if not evidence.waives("truncation") and answers.truncation(evidence).status == "fail":
        return "too many answers were cut off"
    return None


def _count_longest_reasoning(asker: Asker) -> int | None:
    """Return the tokens of the longest reasoning about an item, or None if there is no budget or no exact count."""
    replies = [row.reply for row in asker.evidence.answered]
    if not replies or asker.evidence.claims.reasoning_budget is None:
        return None
    if all(reply.reasoning_tokens is not None for reply in replies):
        return max(reply.reasoning_tokens or 0 for reply in replies)
    counter = TokenCounter(asker.client)
    if not counter.exact:
        return None
    return max(counter.count(reply.reasoning) for reply in replies)


def _gate_vector_model(asker: Asker, started: float) -> GateResult:
    """Run the short gate of an embedding or rerank model."""
    evidence = asker.evidence
    settings = evidence.settings
    scores = serving.score_relevance(asker.client, evidence.claims.kind)
    evidence.lowest_headroom_mib = asker.lowest_headroom_mib()
    evidence.expected_items = len(scores.pairs)
    evidence.is_complete = True

    findings = serving.judge_relevance(scores, settings.min_accuracy)
    for check in checks.VECTOR_CHECKS:
        findings[check.__name__] = check(evidence)
    no_text = "this model generates no text"
    for name in settings.require:
        findings.setdefault(name, Finding("skipped", no_text))
    if settings.suites:
        findings["suite"] = Finding("unknown", no_text, "Gate it without a suite.")
    if settings.clients:
        findings["clients"] = Finding("unknown", no_text, "Gate it without a client.")
    if settings.baseline:
        findings["fidelity"] = Finding("unknown", no_text, "Gate it without a baseline.")

    judged = checks.apply_settings(findings, evidence)
    return _build_result(asker, judged, len(scores.usable_pairs), scores.correct, started)


def _build_result(asker: Asker, judged: list[Check], answered: int, correct: int, started: float) -> GateResult:
    evidence = asker.evidence
    figures = replace(speeds_of_rows(evidence.rows), longest_prompt_tokens=evidence.longest_proven_tokens)
    return GateResult(
        **asdict(figures),
        passed=evidence.is_complete and not any(check.blocks for check in judged),
        model=evidence.model,
        corpus=evidence.settings.corpus,
        items=answered,
        expected_items=evidence.expected_items,
        correct=correct,
        longest_answer_tokens=evidence.longest_answer_tokens,
        checks=judged,
        documents=[_document_result(reading) for reading in evidence.readings],
        suite_cases=evidence.suite_cases,
        suite_failures=evidence.suite_failures,
        clients=evidence.clients,
        fidelity=evidence.fidelity,
        settings=evidence.settings,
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
        correct=count_correct(reading.rows),
        recalled=reading.found_at,
        decode_tps=reading.decode_tps,
    )
