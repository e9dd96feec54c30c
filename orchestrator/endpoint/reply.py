"""Where a served model is, and what every request to it must carry.

What came back from one chat request.
"""

from enum import StrEnum, auto
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput

Message = dict[str, Any]


class Endpoint(Struct, frozen=True):
    """A served model's address. `request_fields` are settings that every client must send with each request."""

    base_url: str
    model: str
    api_key_env: str | None = None
    system_prompt: str | None = None
    request_fields: dict[str, Any] = {}

    @property
    def root_url(self) -> str:
        return self.base_url.removesuffix("/v1")

    @property
    def host(self) -> str:
        return urlsplit(self.base_url).hostname or ""

    def messages(self, prompt: str) -> list[Message]:
        return self.with_system_prompt([{"role": "user", "content": prompt}])

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        """Messages that open with a system message keep their own."""
        if not self.system_prompt or messages[0]["role"] in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]


def endpoint_at(url: str, model: str, api_key_env: str | None = None) -> Endpoint:
    """An endpoint from a URL that a user typed."""
    hint = "Write it like http://127.0.0.1:8080/v1"
    try:
        parts = urlsplit(url.strip().rstrip("/"))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise BadInput(Cause.BAD_URL, f"{url} is not an HTTP address.", hint)
    if parts.username or parts.password or parts.query:
        raise BadInput(
            Cause.BAD_URL, "The URL holds a login or a query, which would be recorded.", "Use --api-key-env."
        )
    return Endpoint(parts.geturl() + ("" if parts.path else "/v1"), model, api_key_env)


CLOCK_SLACK = 1.05  # how much faster than the server's own timing we may find it


class ErrorKind(StrEnum):
    HTTP = auto()  # a status other than 200
    STREAM = auto()  # an error, or something unreadable, inside a 200 reply
    CUT = auto()  # it ended before a finish_reason
    TIMEOUT = auto()
    CONNECTION = auto()
    TOO_LARGE = auto()


class ToolCall(Struct):
    name: str = ""
    arguments: str = ""
    id: str = ""
    arguments_were_text: bool = True  # as the API has it. Some servers send an object, which clients cannot read


class Reply(Struct, kw_only=True):
    """One reply. Token counts are the server's own, or None. Times run from when the request was sent."""

    content: str = ""
    reasoning: str = ""
    reasoning_field: str | None = None
    tool_calls: list[ToolCall] = []
    finish_reason: str | None = None
    model: str | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    http_status: int | None = None  # of a request that was refused
    raw: str | None = None  # as it came, for a request with tools

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    cached_tokens_field: str | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    server_prefill_tps: float | None = None
    server_decode_tps: float | None = None

    ttft_ms: float | None = None
    first_answer_ms: float | None = None
    tpot_ms: float | None = None
    stream_tpot_ms: float | None = None  # by our clock alone
    e2e_ms: float | None = None

    @property
    def server_is_gone(self) -> bool:
        return self.error_kind in (ErrorKind.CONNECTION, ErrorKind.TIMEOUT)

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason == "length"

    @property
    def cached_share(self) -> float | None:
        """None unless the server counted both, and the counts can be true."""
        if self.cached_tokens is None or not self.prompt_tokens or not 0 <= self.cached_tokens <= self.prompt_tokens:
            return None
        return self.cached_tokens / self.prompt_tokens

    @property
    def decode_tps(self) -> float | None:
        return 1000 / self.tpot_ms if self.tpot_ms else None

    @property
    def read_tokens(self) -> int:
        """The part of the prompt that is not known to have been cached."""
        return (self.prompt_tokens or 0) - (self.cached_tokens or 0)

    @property
    def prefill_tps(self) -> float | None:
        if self.read_tokens <= 0 or not self.ttft_ms:
            return None
        ours, servers = self.read_tokens / self.ttft_ms * 1000, self.server_prefill_tps
        return servers if servers and ours > servers * CLOCK_SLACK else ours

    def as_message(self) -> Message:
        """The assistant's turn as an agent passes it back, with its reasoning and its calls."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning_field:
            message[self.reasoning_field] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


class Exchange(Struct, frozen=True):
    """A request and its reply, as a run keeps them. `check` says what it was asked for."""

    check: str
    request: dict[str, Any]
    reply: Reply
