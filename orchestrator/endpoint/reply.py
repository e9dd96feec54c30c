"""What came back from one chat request."""

from enum import StrEnum, auto

from msgspec import Struct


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
    def server_is_gone(self) -> bool:
        return self.error_kind in (ErrorKind.CONNECTION, ErrorKind.TIMEOUT)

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
