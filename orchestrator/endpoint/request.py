"""A request in any of the three dialects that coding agents speak, and how its conversation goes on."""

import json
from enum import StrEnum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.endpoint.reply import Message, Reply, ToolCall


class Dialect(StrEnum):
    """These are the APIs in which a client can ask for a reply."""

    CHAT = auto()
    MESSAGES = auto()
    RESPONSES = auto()

    @property
    def api_name(self) -> str:
        return {Dialect.CHAT: "Chat Completions", Dialect.MESSAGES: "Messages", Dialect.RESPONSES: "Responses"}[self]

    @property
    def path(self) -> str:
        """Return its path under an endpoint's base URL."""
        return "/chat/completions" if self is Dialect.CHAT else f"/{self}"

    @property
    def turns_field(self) -> str:
        """Return the name of the request's field that holds the conversation."""
        return "input" if self is Dialect.RESPONSES else "messages"


class Request(Struct, frozen=True):
    """A Request is the fields of one request, written in its dialect. Only Chat Completions may be asked plain."""

    fields: dict[str, Any]
    dialect: Dialect = Dialect.CHAT
    headers: dict[str, str] = {}

    @property
    def limit_field(self) -> str:
        """Return the name of the field that limits the reply's tokens."""
        if self.dialect is Dialect.RESPONSES:
            return "max_output_tokens"
        return "max_completion_tokens" if "max_completion_tokens" in self.fields else "max_tokens"

    def with_fields(self, **fields: Any) -> "Request":
        return replace(self, fields=self.fields | fields)

    def limited_to(self, tokens: int) -> "Request":
        """Return this request with a limit on its reply."""
        return self.with_fields(**{self.limit_field: tokens})

    def followed_by(self, reply: Reply, text: str) -> "Request":
        """Return the next request, as an agent makes it. It passes the reply back, with its reasoning.

        `text` is the result of each tool call in the reply, or the user's next message if there is no call.
        """
        writers = {Dialect.CHAT: _chat_turns, Dialect.MESSAGES: _messages_turns, Dialect.RESPONSES: _responses_turns}
        field = self.dialect.turns_field
        return self.with_fields(**{field: [*self.fields[field], *writers[self.dialect](reply, text)]})


def _chat_turns(reply: Reply, text: str) -> list[Message]:
    results = [{"role": "tool", "tool_call_id": call.id, "content": text} for call in reply.tool_calls]
    return [reply.as_message(), *(results or [{"role": "user", "content": text}])]


def _messages_turns(reply: Reply, text: str) -> list[Message]:
    blocks: list[Message] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": ""})
    if reply.content:
        blocks.append({"type": "text", "text": reply.content})
    results = []
    for call in reply.tool_calls:
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": _arguments_of(call)})
        results.append({"type": "tool_result", "tool_use_id": call.id, "content": text})
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results or text}]


def _responses_turns(reply: Reply, text: str) -> list[Message]:
    items: list[Message] = []
    if reply.reasoning:
        thought = {"type": "reasoning_text", "text": reply.reasoning}
        items.append({"type": "reasoning", "id": "rs_1", "summary": [], "content": [thought], "encrypted_content": ""})
    if reply.content:
        items.append(_responses_message("assistant", "output_text", reply.content))
    results = []
    for call in reply.tool_calls:
        items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments})
        results.append({"type": "function_call_output", "call_id": call.id, "output": text})
    return [*items, *(results or [_responses_message("user", "input_text", text)])]


def _responses_message(role: str, text_type: str, text: str) -> Message:
    return {"type": "message", "role": role, "content": [{"type": text_type, "text": text}]}


def _arguments_of(call: ToolCall) -> Any:
    """Return a call's arguments as JSON. Raise ValueError if they are malformed."""
    return json.loads(call.arguments or "{}")
