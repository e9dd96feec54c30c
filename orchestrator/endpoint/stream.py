"""Bytes of a chat reply, streamed or plain, turned into a Reply. No I/O: the caller gives the clock."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from orchestrator.endpoint.reply import CLOCK_SLACK, ErrorKind, Reply, ToolCall
from orchestrator.units import MIB

MAX_REPLY_BYTES = 256 * MIB  # room for a million tokens, each in a chunk of its own
MAX_EVENT_BYTES = 16 * MIB
_BYTES_A_TOKEN = 2048  # several times what a chunk takes
_MAX_RAW_BYTES = MIB

_Count = Annotated[int, Meta(ge=-(2**53), le=2**53)]  # beyond these, arithmetic on it would overflow


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _CallPart(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Text(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallPart] | None = None


class _Choice(Struct, gc=False):
    delta: _Text | None = None
    message: _Text | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None


class _Usage(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_cache_hit_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Timings(Struct):
    cache_n: _Count | None = None
    draft_n: _Count | None = None
    draft_n_accepted: _Count | None = None
    prompt_per_second: float | None = None
    predicted_per_second: float | None = None


class Prefill(Struct):
    """How far llama.cpp has read a prompt, which it tells a request that has `return_progress`."""

    total: _Count = 0
    cache: _Count = 0
    processed: _Count = 0
    time_ms: float = 0


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    model: str | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    prompt_progress: Prefill | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


def error_text(body: bytes) -> str:
    """The message in an error body, however deep the server nested it."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        found = body.decode(errors="replace")
    while isinstance(found, dict) and (inner := found.get("error") or found.get("message")):
        found = inner
    return " ".join(str(found).split())[:400]


class ReplyReader:
    def __init__(
        self,
        max_tokens: int | None = None,
        *,
        keeps_raw: bool = False,
        on_prefill: Callable[[Prefill], None] | None = None,
    ) -> None:
        self.reply = Reply()
        self.events = 0
        self.moved_ms = 0.0  # when something last came that was not padding
        self.has_ended = False
        self.wait_asked_s: float | None = None
        self._limit_bytes = MAX_REPLY_BYTES
        if max_tokens and max_tokens > 0:
            self._limit_bytes = min(MAX_EVENT_BYTES + max_tokens * _BYTES_A_TOKEN, MAX_REPLY_BYTES)
        self._raw = bytearray() if keeps_raw else None
        self._on_prefill = on_prefill
        self._prefilled = 0
        self._unread = bytearray()
        self._size = 0
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, ToolCall] = {}
        self._usage, self._timings = _Usage(), _Timings()
        self._chunks = 0
        self._characters = 0
        self._first_characters = 0  # those of the first chunk
        self._last_text_ms = self._finished_ms = 0.0

    def feed(self, data: bytes, at_ms: float) -> None:
        """Take the next bytes of a server-sent event stream."""
        self._size += len(data)
        self._keep(data)
        *lines, unfinished = data.split(b"\n")
        if lines and self._unread:
            lines[0] = bytes(self._unread) + lines[0]
            self._unread.clear()
        self._unread += unfinished
        for line in lines:
            if line.startswith(b"data:"):
                payload = line[5:].strip()
                if payload == b"[DONE]":
                    self.has_ended = True
                elif payload:
                    self._take_event(payload, at_ms)
            elif line.startswith(b"error:"):  # older llama.cpp, after it has already sent HTTP 200
                self.fail(ErrorKind.STREAM, error_text(line[6:]))
        if self._size > self._limit_bytes or len(self._unread) > MAX_EVENT_BYTES:
            self._fail_as_too_large(self._size)

    def take_whole(self, body: bytes, at_ms: float) -> None:
        """Take the body of a reply that is not streamed."""
        self._keep(body)
        if len(body) > MAX_EVENT_BYTES:
            self._fail_as_too_large(len(body))
        else:
            self._take_event(body, at_ms)

    def take_refusal(self, status: int, message: str) -> None:
        self.reply.http_status = status
        self.fail(ErrorKind.HTTP, f"HTTP {status}: {message}")

    def _keep(self, data: bytes) -> None:
        if self._raw is not None and len(self._raw) < _MAX_RAW_BYTES:
            self._raw += data[:_MAX_RAW_BYTES]

    def _fail_as_too_large(self, size_bytes: int) -> None:
        self.fail(ErrorKind.TOO_LARGE, f"the reply had not ended after {size_bytes // MIB} MiB")

    def _take_event(self, payload: bytes, at_ms: float) -> None:
        self.events += 1
        try:
            event = _decode_event(payload)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            self.fail(ErrorKind.STREAM, f"the reply is not a chat completion: {error}")
            return
        if event.error:
            self.fail(ErrorKind.STREAM, error_text(payload))
        self.reply.model = event.model or self.reply.model
        self._usage = event.usage or self._usage
        self._timings = event.timings or self._timings
        if event.prompt_progress and event.prompt_progress.processed > self._prefilled:
            self._prefilled, self.moved_ms = event.prompt_progress.processed, at_ms
            if self._on_prefill:
                self._on_prefill(event.prompt_progress)
        if event.choices:
            choice = event.choices[0]
            if choice.finish_reason and not self.reply.finish_reason:
                self.reply.finish_reason = choice.finish_reason
                self._finished_ms = self.moved_ms = at_ms
            if text := choice.delta or choice.message:
                self._take_text(text, at_ms)

    def _take_text(self, text: _Text, at_ms: float) -> None:
        characters = 0
        if thought := text.reasoning_content or text.reasoning:
            self.reply.reasoning_field = "reasoning_content" if text.reasoning_content else "reasoning"
            self._reasoning.append(thought)
            characters += len(thought)
        if text.content:
            if not self._content:
                self.reply.first_answer_ms = at_ms
            self._content.append(text.content)
            characters += len(text.content)
        for position, part in enumerate(text.tool_calls or ()):
            self._take_call(self._calls.setdefault(position if part.index is None else part.index, ToolCall()), part)
            characters += 1
        if text.tool_calls or (thought or "").strip() or (text.content or "").strip():
            self.moved_ms = at_ms
        if characters:
            if not self._chunks:
                self.reply.ttft_ms, self._first_characters = at_ms, characters
            self._chunks += 1
            self._characters += characters
            self._last_text_ms = at_ms

    @staticmethod
    def _take_call(call: ToolCall, part: _CallPart) -> None:
        call.id = call.id or part.id or ""
        function = part.function or _Function()
        call.name += function.name or ""
        if isinstance(function.arguments, str):
            call.arguments += function.arguments
        elif function.arguments is not None:
            call.arguments += msgspec.json.encode(function.arguments).decode()
            call.arguments_were_text = False

    def fail(self, kind: ErrorKind, message: str) -> None:
        self.has_ended = True
        if self.reply.error is None:
            self.reply.error_kind, self.reply.error = kind, message or "the server gave no reason"

    def finish(self, at_ms: float) -> Reply:
        if self._unread and not self.has_ended:
            self.feed(b"\n", at_ms)
        reply, usage, timings = self.reply, self._usage, self._timings
        if reply.finish_reason is None:
            self.fail(ErrorKind.CUT, "the stream ended before a finish_reason")
        elif reply.finish_reason in ("error", "abort"):
            self.fail(ErrorKind.STREAM, f"the server ended the reply with finish_reason {reply.finish_reason}")
        reply.content, reply.reasoning = "".join(self._content), "".join(self._reasoning)
        reply.tool_calls = list(self._calls.values())
        reply.raw = self._raw.decode(errors="replace") if self._raw else None
        reply.prompt_tokens, reply.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        reply.reasoning_tokens = (usage.completion_tokens_details or _Details()).reasoning_tokens
        for field, cached in (
            ("timings.cache_n", timings.cache_n),
            ("usage.prompt_cache_hit_tokens", usage.prompt_cache_hit_tokens),
            ("usage.prompt_tokens_details.cached_tokens", (usage.prompt_tokens_details or _Details()).cached_tokens),
        ):
            if cached is not None:
                reply.cached_tokens_field, reply.cached_tokens = field, cached
        reply.drafted_tokens, reply.accepted_tokens = timings.draft_n, timings.draft_n_accepted
        reply.server_prefill_tps = _if_positive(timings.prompt_per_second)
        reply.server_decode_tps = _if_positive(timings.predicted_per_second)
        reply.stream_tpot_ms, reply.e2e_ms = self._tpot_ms(), at_ms
        reply.tpot_ms = _within_the_servers_timing(reply)
        return reply

    def _tpot_ms(self) -> float | None:
        """The time after the first chunk, over the tokens that came after it."""
        tokens, first_ms = self.reply.completion_tokens, self.reply.ttft_ms
        if not tokens or first_ms is None or self._chunks < 2:
            return None
        # A batching server's first chunk is as full as the rest; a speculating one's holds a single token.
        per_chunk = max(1, round((tokens - 1) / self._chunks))  # one may be the unseen last
        by_length = tokens * self._first_characters / self._characters
        in_first_chunk = per_chunk if by_length > (1 + per_chunk) / 2 else 1
        later = tokens - in_first_chunk
        # Tokens that make no text, such as the end of text and all that gpt-oss writes after it, end with the finish.
        last_ms = self._last_text_ms if self._chunks >= tokens else max(self._last_text_ms, self._finished_ms)
        return (last_ms - first_ms) / later if later > 0 else None


def _if_positive(speed: float | None) -> float | None:
    return speed if speed and speed > 0 else None


def _within_the_servers_timing(reply: Reply) -> float | None:
    """A stream seems faster than it was made if its start was held back or hidden. The server's figure then stands."""
    if reply.stream_tpot_ms is None or not reply.server_decode_tps:
        return reply.stream_tpot_ms
    servers_ms = 1000 / reply.server_decode_tps
    return servers_ms if servers_ms > reply.stream_tpot_ms * CLOCK_SLACK else reply.stream_tpot_ms
