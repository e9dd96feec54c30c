"""Fit a filing into a server's context, ask its questions, and score the answers."""

import secrets
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.tokens import TokenCounter
from orchestrator.endpoint.values import Reply
from orchestrator.extraction import builtin
from orchestrator.extraction.corpus import real_filings
from orchestrator.extraction.items import Filing, Item
from orchestrator.extraction.numbers import Score, read_number, score
from orchestrator.progress import Progress
from orchestrator.registry.values import GateSettings

SEED = 42
ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "pattern": r"^-?[0-9]{1,15}(\.[0-9]{1,2})?$"}},
    "required": ["answer"],
    "additionalProperties": False,
}
_INSTRUCTIONS = (
    "Read this report, then answer the question after it. Give one number, in full: not in thousands or millions."
)
_TEMPLATE_AND_QUESTION_TOKENS = 96

Mode = Literal["full", "section", "too_long"]


class Document(Struct, frozen=True):
    """A filing as it will be sent. Its `opening` is new for each run, so that no earlier run has cached it."""

    filing: Filing
    mode: Mode
    opening: str
    max_tokens: int

    def prompt(self, item: Item) -> str:
        text = self.filing.text if self.mode == "full" else self.filing.statements or self.filing.text
        return f"{self.opening}\n\n{text}\n\n{self.filing.question(item)} Reply with the number only."


class Row(Struct, frozen=True, kw_only=True):
    """`warm` marks a later question on the same document."""

    id: str
    corpus: str
    mode: Mode
    warm: bool
    expected: float
    value: float | None
    score: Score
    reply: Reply

    @property
    def truncated(self) -> bool:
        return self.reply.finish_reason == "length"


def json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The request field that holds a reply to a schema."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def decoding(settings: GateSettings, max_tokens: int) -> dict[str, Any]:
    fields = {"temperature": 0, "seed": SEED, "max_tokens": max_tokens}
    return fields | (json_schema(ANSWER_SCHEMA) if settings.json_schema else {})


def documents(
    client: Client, settings: GateSettings, context: int | None, progress: Progress, *, for_gate: bool
) -> Iterator[Document]:
    counter = TokenCounter(client)
    overhead = _TEMPLATE_AND_QUESTION_TOKENS + counter.count(f"{client.endpoint.system_prompt or ''} {_opening()}")
    # A small context is not all given to the answer.
    room = context - min(settings.max_tokens, context // 4) - overhead if context else None

    def sized(company: builtin.Company) -> Filing:
        wanted = (settings.prompt_tokens or company.real_filing_tokens) - overhead + _TEMPLATE_AND_QUESTION_TOKENS // 2
        filler = counter.longest_within(lambda size: company.filing(size).text, min(wanted, room or wanted))
        return company.filing(filler)

    is_builtin = settings.corpus == "builtin"
    for filing in map(sized, builtin.COMPANIES) if is_builtin else real_filings(settings.corpus, for_gate, progress):
        mode: Mode = "full"
        tokens = counter.count(filing.text)
        if room is not None and tokens > room:
            tokens = counter.count(filing.statements or filing.text)
            mode = "section" if tokens <= room else "too_long"
        max_tokens = min(settings.max_tokens, max(context - tokens - overhead, 1)) if context else settings.max_tokens
        yield Document(filing, mode, _opening(), max_tokens)


def _opening() -> str:
    return f"{secrets.randbelow(10**8):08}\n{_INSTRUCTIONS}"


def ask(client: Client, document: Document, item: Item, settings: GateSettings, *, warm: bool) -> Row:
    reply = client.chat(document.prompt(item), **decoding(settings, document.max_tokens))
    # A reply that broke off may end in half a number.
    value = None if reply.error or reply.finish_reason == "length" else read_number(reply.content)
    return Row(
        id=document.filing.id_of(item),
        corpus=settings.corpus,
        mode=document.mode,
        warm=warm,
        expected=item.value,
        value=value,
        score=score(value, item.value),
        reply=reply,
    )
