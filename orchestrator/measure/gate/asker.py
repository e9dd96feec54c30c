"""The gate's line to the server, which keeps a record of all that is said on it."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.endpoint.address import Message
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import render_prompt
from orchestrator.endpoint.reply import Exchange, Reply
from orchestrator.measure.gate.evidence import Evidence
from orchestrator.measure.suites.asking import Row, request_fields, short_reply_tokens
from orchestrator.measure.suites.suite import Scorer
from orchestrator.progress import Progress
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import append_row


@dataclass(frozen=True)
class Asker:
    client: Client
    evidence: Evidence
    chance: random.Random
    progress: Progress
    folder: EntryFolder | None
    lowest_headroom_mib: Callable[[], float | None]

    def request(self, messages: list[Message], scorer: Scorer | None = None, **fields: Any) -> dict[str, Any]:
        """A short request, with the gate's settings and the entry's system prompt."""
        settings = self.evidence.settings
        usual = request_fields(settings, short_reply_tokens(settings, self.evidence.facts.ctx_per_slot), scorer)
        return usual | fields | {"messages": self.client.endpoint.with_system_prompt(messages)}

    def ask(self, check: str, messages: list[Message], scorer: Scorer | None = None, **fields: Any) -> Reply:
        request = self.request(messages, scorer, **fields)
        reply = self.client.complete(request)
        self.keep(Exchange(check, request, reply))
        return reply

    def rendered(self, messages: list[Message], **fields: Any) -> str | None:
        """The prompt that these messages make. None unless the server shows it, with the user's words in it."""
        prompt = render_prompt(self.client, messages, **fields) or ""
        question = next(message["content"] for message in messages if message["role"] == "user")
        return prompt if question in prompt else None

    def keep(self, exchange: Exchange) -> None:
        self.evidence.exchanges.append(exchange)
        if self.folder:
            append_row(self.folder.gate_replies, exchange)

    def keep_item(self, row: Row) -> None:
        if self.folder:
            append_row(self.folder.gate_rows, row)

    def label(self, doing: str) -> str:
        return f"{self.evidence.model}: gate, {doing}"

    def working(self, doing: str, done: int | None = None, total: int | None = None) -> None:
        self.progress.working(self.label(doing), done, total)


def user(content: str) -> Message:
    return {"role": "user", "content": content}
