"""Ask one case, and score the reply."""

from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Reply
from orchestrator.measure.suites.suite import Case, Document, Mode, Score, Scorer
from orchestrator.registry.schema import GateSettings

SEED = 42


class Row(Struct, frozen=True, kw_only=True):
    """One case, asked and scored. `warm` marks a later question on the same document."""

    id: str
    corpus: str
    mode: Mode
    warm: bool
    expected: float | str
    value: float | str | None
    score: Score
    reply: Reply

    @property
    def truncated(self) -> bool:
        return self.reply.finish_reason == "length"


def json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The request field that holds a reply to a schema."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def short_reply_tokens(settings: GateSettings, context: int | None) -> int:
    """The limit on the reply to a one-line prompt, which leaves half of a small context free."""
    return min(settings.max_tokens, context // 2) if context else settings.max_tokens


def request_fields(settings: GateSettings, max_tokens: int, scorer: Scorer) -> dict[str, Any]:
    fields = {"temperature": 0, "seed": SEED, "max_tokens": max_tokens}
    return fields | json_schema(scorer.schema) if settings.json_schema else fields


def ask(client: Client, document: Document, case: Case, settings: GateSettings, *, warm: bool) -> Row:
    reply = client.chat(document.prompt(case), **request_fields(settings, document.max_tokens, case.scorer))
    broke_off = reply.error or reply.finish_reason == "length"  # it may end in half a number
    answer = None if broke_off else case.scorer.read(reply)
    return Row(
        id=case.id,
        corpus=settings.corpus,
        mode=document.mode,
        warm=warm,
        expected=case.expected,
        value=answer,
        score="no_number" if answer is None else case.scorer.score(answer, case.expected),
        reply=reply,
    )
