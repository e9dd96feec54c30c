"""An endpoint, and what came back from one request to it."""

from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from orchestrator.errors import BadInput

Message = dict[str, Any]


class Endpoint(Struct, frozen=True):
    """`request_fields` are settings that the engine takes only per request, so every client must send them."""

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
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return [*system, {"role": "user", "content": prompt}]


def endpoint_at(url: str, model: str, api_key_env: str | None = None) -> Endpoint:
    """An endpoint from a URL that a user typed."""
    hint = "Write it like http://127.0.0.1:8080/v1"
    try:
        parts = urlsplit(url.strip().rstrip("/"))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise BadInput("bad_url", f"{url} is not an HTTP address.", hint)
    if parts.username or parts.password or parts.query:
        raise BadInput("bad_url", "The URL holds a login or a query, which would be recorded.", "Use --api-key-env.")
    return Endpoint(parts.geturl() + ("" if parts.path else "/v1"), model, api_key_env)


class ToolCall(Struct):
    name: str = ""
    arguments: str = ""


class Reply(Struct, kw_only=True):
    """Counters are the server's own, and None where it gave none. Times run from sending the request."""

    content: str = ""
    reasoning: str = ""
    reasoning_field: str | None = None
    tool_calls: list[ToolCall] = []
    finish_reason: str | None = None
    model: str | None = None
    error: str | None = None
    error_kind: str | None = None  # http, stream, cut, timeout, connection or too_large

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
    e2e_ms: float | None = None

    @property
    def decode_tps(self) -> float | None:
        return 1000 / self.tpot_ms if self.tpot_ms else None

    @property
    def prefill_tps(self) -> float | None:
        if not (self.prompt_tokens and self.ttft_ms):
            return None
        return (self.prompt_tokens - (self.cached_tokens or 0)) / self.ttft_ms * 1000

    @property
    def leaks_think_tag(self) -> bool:
        # DeepSeek's template puts the opening tag in the prompt, so only the closing one leaks.
        return "<think>" in self.content or "</think>" in self.content
