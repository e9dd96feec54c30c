"""The long part of the gate: each document's items, and then the codes that were planted in it."""

from msgspec.structs import replace

from orchestrator.endpoint.facts import tokenize
from orchestrator.endpoint.reply import Exchange
from orchestrator.endpoint.tokens import TokenCounter
from orchestrator.measure.gate import answers, cache
from orchestrator.measure.gate.asker import Asker
from orchestrator.measure.gate.evidence import Evidence, Reading
from orchestrator.measure.suites import recall, suite_for
from orchestrator.measure.suites.asking import ask
from orchestrator.measure.suites.reading import show_reading
from orchestrator.measure.suites.recall import Planted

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
    if _stops(evidence):
        return
    sent_tokens = len(tokenize(asker.client, document.text) or ()) or None
    reading = Reading(name=document.name, sent_characters=len(document.text), sent_tokens=sent_tokens)
    evidence.readings.append(reading)
    _ask_items(asker, planted, reading)
    _ask_codes(asker, planted, reading)


def _ask_items(asker: Asker, planted: Planted, reading: Reading) -> None:
    evidence, document = asker.evidence, planted.document
    for position, case in enumerate(document.cases):
        if _stops(evidence):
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
            if _stops(evidence):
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


def _stops(evidence: Evidence) -> bool:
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
