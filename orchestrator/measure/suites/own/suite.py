"""The user's files as a suite. Its cases share no document, so each is one of its own."""

import msgspec

from orchestrator.endpoint.address import Endpoint
from orchestrator.endpoint.client import Client
from orchestrator.measure.suites.asking import short_reply_tokens
from orchestrator.measure.suites.own.file import WrittenCase, read_cases
from orchestrator.measure.suites.suite import Case, Document, Suite
from orchestrator.progress import Progress


class OwnCases(Suite):
    name = "own cases"

    @property
    def corpus(self) -> str:
        return ", ".join(path.name for path in self.settings.suites)

    def documents(self, client: Client, context: int | None, progress: Progress, *, for_gate: bool) -> list[Document]:
        max_tokens = short_reply_tokens(self.settings, context)
        return [
            Document(name=case_id, text="", cases=[_case(case_id, written, client.endpoint)], max_tokens=max_tokens)
            for case_id, written in read_cases(self.settings.suites).items()
        ]


def _case(case_id: str, written: WrittenCase, endpoint: Endpoint) -> Case:
    messages = written.messages or [{"role": "user", "content": written.prompt}]
    request = {"messages": endpoint.with_system_prompt(messages)}
    if written.tools:
        request["tools"] = written.tools
    return Case(
        id=case_id,
        label=case_id,
        question=str(messages[-1].get("content") or ""),
        expected=msgspec.json.format(msgspec.json.encode(written.expect).decode(), indent=0),
        scorer=written.expect,
        request=request | written.request,
    )
