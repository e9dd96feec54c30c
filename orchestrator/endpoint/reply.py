"""The values that go with a chat request: the endpoint that it is sent to, and the reply that comes back."""

from enum import StrEnum, auto
from typing import Any
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput

# Our clock may find a server this many times faster than its own timing says. Beyond that, its own figure stands.
CLOCK_SLACK = 1.05

Message = dict[str, Any]


class Endpoint(Struct, frozen=True):
    """An Endpoint is a served model's address.

    `request_fields` are settings that every client must send with each request.
    """

    base_url: str
    model: str
    api_key_env: str | None = None
    system_prompt: str | None = None
    request_fields: dict[str, Any] = {}

    @property
    def root_url(self) -> str:
        """Return the URL under which the server's own paths lie, such as /health."""
        return self.base_url.removesuffix("/v1")

    @property
    def host(self) -> str:
        return urlsplit(self.base_url).hostname or ""

    def messages(self, prompt: str) -> list[Message]:
        """Return the messages that ask this prompt: the system prompt if there is one, and then the user's."""
        return self.with_system_prompt([{"role": "user", "content": prompt}])

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        """Return the messages with the endpoint's system prompt first, unless they open with one of their own."""
        if not self.system_prompt or messages[0]["role"] in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]


class ErrorKind(StrEnum):
    """These are the ways in which a request can fail."""

    HTTP = auto()  # a status other than 200
    STREAM = auto()  # an error, or something unreadable, inside a 200 reply
    CUT = auto()  # the reply ended before a finish_reason
    TIMEOUT = auto()
    CONNECTION = auto()
    TOO_LARGE = auto()


class ToolCall(Struct):
    """A ToolCall is the model's request to run one function."""

    name: str = ""
    arguments: str = ""
    id: str = ""
    arguments_were_text: bool = True  # as the API requires. Some servers send an object, which clients cannot read


class Reply(Struct, kw_only=True):
    """A Reply is all that came back from one chat request, or the error that ended it.

    Token counts are the server's own, or None. Times run from when the request was sent.
    """

    content: str = ""
    reasoning: str = ""
    reasoning_field: str | None = None  # the name under which the reasoning came
    tool_calls: list[ToolCall] = []
    finish_reason: str | None = None
    model: str | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    http_status: int | None = None  # of a request that was refused
    raw: str | None = None  # the body as it came, kept only for a request with tools

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    cached_tokens_field: str | None = None  # where in the reply that count was
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    server_prefill_tps: float | None = None
    server_decode_tps: float | None = None

    ttft_ms: float | None = None  # the time to the first token, which may be reasoning
    first_answer_ms: float | None = None
    tpot_ms: float | None = None  # the time per output token
    stream_tpot_ms: float | None = None  # the same, by our clock alone
    e2e_ms: float | None = None

    @property
    def server_is_gone(self) -> bool:
        """Return True if the server could not be reached, or did not answer in time."""
        return self.error_kind in (ErrorKind.CONNECTION, ErrorKind.TIMEOUT)

    @property
    def is_cut_off(self) -> bool:
        """Return True if the limit on tokens ended the reply."""
        return self.finish_reason == "length"

    @property
    def cached_share(self) -> float | None:
        """Return the share of the prompt that was cached, or None if the counts are missing or cannot be true."""
        if self.cached_tokens is None or not self.prompt_tokens:
            return None
        if not 0 <= self.cached_tokens <= self.prompt_tokens:
            return None
        return self.cached_tokens / self.prompt_tokens

    @property
    def decode_tps(self) -> float | None:
        """Return how many tokens a second the server generated."""
        if not self.tpot_ms:
            return None
        return 1000 / self.tpot_ms

    @property
    def read_tokens(self) -> int:
        """Return how many of the prompt's tokens are not known to have been cached."""
        return (self.prompt_tokens or 0) - (self.cached_tokens or 0)

    @property
    def prefill_tps(self) -> float | None:
        """Return how many prompt tokens a second the server read, but never much more than it says itself."""
        if self.read_tokens <= 0 or not self.ttft_ms:
            return None
        measured_tps = self.read_tokens / self.ttft_ms * 1000
        if self.server_prefill_tps and measured_tps > self.server_prefill_tps * CLOCK_SLACK:
            return self.server_prefill_tps
        return measured_tps

    def as_message(self) -> Message:
        """Return the assistant's turn as an agent passes it back, with its reasoning and its tool calls."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning_field:
            message[self.reasoning_field] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [_call_as_json(call) for call in self.tool_calls]
        return message


class Exchange(Struct, frozen=True):
    """An Exchange is a request and its reply, as a run keeps them. `check` names the check that sent the request."""

    check: str
    request: dict[str, Any]
    reply: Reply


def endpoint_from_url(
    url: str, model: str, api_key_env: str | None = None, *, key_hint: str = "Use --api-key-env."
) -> Endpoint:
    """Return the endpoint at a URL that a user typed, adding /v1 if the URL has no path."""
    parts = _split_http_url(url)
    if parts is None:
        raise BadInput(Cause.BAD_URL, f"{url} is not an HTTP address.", "Write it like http://127.0.0.1:8080/v1")
    if parts.username or parts.password or parts.query:
        message = "The URL holds a login or a query, which would be recorded."
        raise BadInput(Cause.BAD_URL, message, key_hint)
    base_url = parts.geturl()
    if not parts.path:
        base_url += "/v1"
    return Endpoint(base_url, model, api_key_env)


def _split_http_url(url: str) -> SplitResult | None:
    """Return the parts of a URL, or None if it is not a well-formed HTTP or HTTPS address."""
    try:
        parts = urlsplit(url.strip().rstrip("/"))
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in ("http", "https") or not parts.hostname or port == 0 or not url.isprintable():
        return None
    return parts


def _call_as_json(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
