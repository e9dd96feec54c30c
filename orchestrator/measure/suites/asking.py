"""Ask one case, and score the reply."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Reply
from orchestrator.endpoint.stream import Prefill
from orchestrator.measure.suites.suite import Case, Document, Mode, Score, Scorer
from orchestrator.registry.schema import GateSettings
from orchestrator.textfile import quoted

SEED = 42
_SHOWN_CHARACTERS = 200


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
        return self.reply.is_cut_off


class Miss(Struct, frozen=True):
    """A case that was not answered as expected, in words."""

    id: str
    asked: str
    expected: str
    came: str

    @classmethod
    def of(cls, case: Case, row: Row) -> "Miss":
        came = quoted(str(row.value), _SHOWN_CHARACTERS) if row.value is not None else "no answer"
        if row.reply.error:
            came = f"an error: {row.reply.error}"
        elif row.truncated:
            came += ", cut off by max_tokens"
        return cls(case.id, quoted(case.question), str(case.expected), came)

    def __str__(self) -> str:
        return f"{self.id}: {self.asked}\n  expected {self.expected}\n  got {self.came}"


def json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The request field that holds a reply to a schema."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def short_reply_tokens(settings: GateSettings, context: int | None) -> int:
    """The limit on the reply to a one-line prompt, which leaves half of a small context free."""
    return min(settings.max_tokens, context // 2) if context else settings.max_tokens


def request_fields(settings: GateSettings, max_tokens: int, scorer: Scorer | None = None) -> dict[str, Any]:
    fields = {"temperature": 0, "seed": SEED, "max_tokens": max_tokens}
    if settings.json_schema and scorer and scorer.schema:
        return fields | json_schema(scorer.schema)
    return fields


def ask(
    client: Client,
    document: Document,
    case: Case,
    settings: GateSettings,
    *,
    warm: bool,
    on_prefill: Callable[[Prefill], None] | None = None,
) -> Row:
    fields = request_fields(settings, document.max_tokens, case.scorer)
    fields["messages"] = client.endpoint.messages(document.prompt(case))
    reply = client.complete(fields | case.request, on_prefill)
    answer = None if reply.error else case.scorer.read(reply)
    return Row(
        id=case.id,
        corpus=settings.corpus,
        mode=document.mode,
        warm=warm,
        expected=case.expected,
        value=answer,
        score="no_number" if answer is None else case.scorer.score(reply, case.expected),
        reply=reply,
    )
