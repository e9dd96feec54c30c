"""Turn the bytes of a reply, in any dialect, into a Reply.

This module does no I/O and reads no clock: the caller says when each piece arrived.
"""

from collections.abc import Callable

import msgspec

from orchestrator.endpoint.events import (
    CallPart,
    Choice,
    Function,
    Output,
    Prefill,
    Timings,
    TokenDetails,
    Usage,
    decoder_for,
)
from orchestrator.endpoint.reply import CLOCK_SLACK, ErrorKind, Reply, ToolCall
from orchestrator.endpoint.request import Dialect
from orchestrator.units import MIB

MAX_EVENT_BYTES = 16 * MIB
_MAX_REPLY_BYTES = 256 * MIB  # room for a million tokens, each in a chunk of its own
_BYTES_PER_TOKEN = 2048  # several times what a chunk takes
_MAX_RAW_BYTES = MIB
_MAX_ERROR_CHARACTERS = 400
_DECODING_ERRORS = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)

# Arithmetic on a server's speeds could overflow beyond these bounds.
_MIN_TPS = 1e-6
_MAX_TPS = 1e12


class ReplyReader:
    """A ReplyReader builds one Reply. Give it the response's bytes as they arrive, and then call `finish`.

    `max_tokens` sets how large the reply may grow, and `keeps_raw` keeps the start of the body in `Reply.raw`.
    """

    def __init__(
        self,
        max_tokens: int | None = None,
        *,
        dialect: Dialect = Dialect.CHAT,
        keeps_raw: bool = False,
        on_prefill: Callable[[Prefill], None] | None = None,
    ) -> None:
        self.has_begun = False
        self.has_ended = False
        self.last_progress_ms = 0.0  # when something last came that was not padding

        self._limit_bytes = _MAX_REPLY_BYTES
        if max_tokens and max_tokens > 0:
            self._limit_bytes = min(MAX_EVENT_BYTES + max_tokens * _BYTES_PER_TOKEN, _MAX_REPLY_BYTES)
        self._dialect = dialect
        self._decode_event = decoder_for(dialect)
        self._keeps_raw = keeps_raw
        self._on_prefill = on_prefill

        self._size_bytes = 0
        self._raw = bytearray()
        self._unfinished_line = bytearray()

        self._reply = Reply()
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, ToolCall] = {}
        self._usage = Usage()
        self._timings = Timings()
        self._prefilled_tokens = 0

        # A chunk is an event that holds output. The time per token is worked out from these.
        self._chunks = 0
        self._characters = 0
        self._first_chunk_characters = 0
        self._last_chunk_ms = 0.0
        self._finished_ms = 0.0

    def feed(self, data: bytes, at_ms: float) -> None:
        """Take the next bytes of a server-sent event stream."""
        self._size_bytes += len(data)
        self._keep_raw(data)
        *lines, rest = data.split(b"\n")
        if lines and self._unfinished_line:
            lines[0] = bytes(self._unfinished_line) + lines[0]
            self._unfinished_line.clear()
        self._unfinished_line += rest

        for line in lines:
            if line.startswith(b"data:"):
                payload = line.removeprefix(b"data:").strip()
                if payload == b"[DONE]":
                    self.has_ended = True
                elif payload:
                    self._take_event(payload, at_ms)
            elif line.startswith(b"error:"):  # older llama.cpp builds fail like this after they have sent HTTP 200
                self.fail(ErrorKind.STREAM, error_text(line.removeprefix(b"error:")))

        if self._size_bytes > self._limit_bytes or len(self._unfinished_line) > MAX_EVENT_BYTES:
            self._fail_as_too_large(self._size_bytes)

    def take_whole(self, body: bytes, at_ms: float) -> None:
        """Take the body of a reply that is not streamed."""
        self._keep_raw(body)
        if len(body) > MAX_EVENT_BYTES:
            self._fail_as_too_large(len(body))
        else:
            self._take_event(body, at_ms)

    def take_refusal(self, status: int, message: str) -> None:
        """Take a response whose status is not 200."""
        self._reply.http_status = status
        self.fail(ErrorKind.HTTP, f"HTTP {status}: {message}")

    def fail(self, kind: ErrorKind, message: str) -> None:
        """End the reply with an error. Only the first error is kept."""
        self.has_ended = True
        if self._reply.error is None:
            self._reply.error_kind = kind
            self._reply.error = message or "the server gave no reason"

    def finish(self, at_ms: float) -> Reply:
        """Return the reply, which has an error unless the server finished it properly."""
        if self._unfinished_line and not self.has_ended:
            self.feed(b"\n", at_ms)
        reply = self._reply
        if reply.finish_reason is None:
            self.fail(ErrorKind.CUT, "the stream ended before a finish_reason")
        elif reply.finish_reason in ("error", "abort"):
            self.fail(ErrorKind.STREAM, f"the server ended the reply with finish_reason {reply.finish_reason}")

        reply.content = "".join(self._content)
        reply.reasoning = "".join(self._reasoning)
        reply.tool_calls = list(self._calls.values())
        reply.raw = self._raw.decode(errors="replace") or None
        _copy_server_figures(reply, self._usage, self._timings)
        reply.stream_tpot_ms = self._measure_tpot_ms()
        reply.tpot_ms = _believable_tpot_ms(reply)
        reply.e2e_ms = at_ms
        return reply

    def _keep_raw(self, data: bytes) -> None:
        if self._keeps_raw and len(self._raw) < _MAX_RAW_BYTES:
            self._raw += data[:_MAX_RAW_BYTES]

    def _fail_as_too_large(self, size_bytes: int) -> None:
        self.fail(ErrorKind.TOO_LARGE, f"the reply had not ended after {size_bytes // MIB} MiB")

    def _take_event(self, payload: bytes, at_ms: float) -> None:
        self.has_begun = True
        try:
            event = self._decode_event(payload)
        except _DECODING_ERRORS as error:
            self.fail(ErrorKind.STREAM, f"the reply is not of the {self._dialect.api_name} API: {error}")
            return
        if event.error:
            self.fail(ErrorKind.STREAM, error_text(msgspec.json.encode(event.error)))
        if event.model:
            self._reply.model = event.model
        if event.usage:
            self._usage = event.usage
        if event.timings:
            self._timings = event.timings
        if event.prompt_progress:
            self._take_prefill(event.prompt_progress, at_ms)
        if event.choices:
            self._take_choice(event.choices[0], at_ms)

    def _take_prefill(self, prefill: Prefill, at_ms: float) -> None:
        if prefill.processed <= self._prefilled_tokens:
            return
        self._prefilled_tokens = prefill.processed
        self.last_progress_ms = at_ms
        if self._on_prefill:
            self._on_prefill(prefill)

    def _take_choice(self, choice: Choice, at_ms: float) -> None:
        if choice.finish_reason and not self._reply.finish_reason:
            self._reply.finish_reason = choice.finish_reason
            self._finished_ms = at_ms
            self.last_progress_ms = at_ms
        if output := choice.delta or choice.message:
            self._take_output(output, at_ms)

    def _take_output(self, output: Output, at_ms: float) -> None:
        reasoning = output.reasoning_content or output.reasoning or ""
        content = output.content or ""
        call_parts = output.tool_calls or ()

        if reasoning:
            self._reply.reasoning_field = "reasoning_content" if output.reasoning_content else "reasoning"
            self._reasoning.append(reasoning)
        if content:
            if not self._content:
                self._reply.first_answer_ms = at_ms
            self._content.append(content)
        for position, part in enumerate(call_parts):
            self._take_call_part(part, position)

        if call_parts or reasoning.strip() or content.strip():
            self.last_progress_ms = at_ms
        characters = len(reasoning) + len(content) + len(call_parts)  # a piece of a call counts as one
        if characters:
            self._count_chunk(characters, at_ms)

    def _take_call_part(self, part: CallPart, position: int) -> None:
        """Add a piece to its tool call. A piece with no index belongs to the call at its position in the event."""
        index = position if part.index is None else part.index
        call = self._calls.setdefault(index, ToolCall())
        if part.id and not call.id:
            call.id = part.id
        function = part.function or Function()
        call.name += function.name or ""
        if isinstance(function.arguments, str):
            call.arguments += function.arguments
        elif function.arguments is not None:
            call.arguments += msgspec.json.encode(function.arguments).decode()
            call.arguments_were_text = False

    def _count_chunk(self, characters: int, at_ms: float) -> None:
        if not self._chunks:
            self._reply.ttft_ms = at_ms
            self._first_chunk_characters = characters
        self._chunks += 1
        self._characters += characters
        self._last_chunk_ms = at_ms

    def _measure_tpot_ms(self) -> float | None:
        """Return the time after the first chunk, divided by the tokens that came after that chunk."""
        tokens = self._reply.completion_tokens
        first_ms = self._reply.ttft_ms
        if not tokens or first_ms is None or self._chunks < 2:
            return None
        later_tokens = tokens - self._tokens_in_first_chunk(tokens)
        if later_tokens <= 0:
            return None
        last_ms = self._last_chunk_ms
        # Some tokens make no text, such as the end of text and all that gpt-oss writes after it.
        # Their time ends with the finish_reason.
        if self._chunks < tokens:
            last_ms = max(last_ms, self._finished_ms)
        return (last_ms - first_ms) / later_tokens

    def _tokens_in_first_chunk(self, tokens: int) -> int:
        """Estimate how many of the reply's tokens the first chunk held.

        A batching server's first chunk is as full as the rest, while a speculating server's holds a single token.
        The chunk's share of the text tells which kind this is.
        """
        usual_tokens = max(1, round((tokens - 1) / self._chunks))  # the last token may have made no text
        tokens_by_length = tokens * self._first_chunk_characters / self._characters
        if tokens_by_length > (1 + usual_tokens) / 2:
            return usual_tokens
        return 1


def error_text(body: bytes) -> str:
    """Return the message in an error body as one short line, however deeply the server nested it."""
    try:
        message = msgspec.json.decode(body)
    except _DECODING_ERRORS:
        message = body.decode(errors="replace")
    while isinstance(message, dict):
        inner = message.get("error") or message.get("message")
        if not inner:
            break
        message = inner
    return " ".join(str(message).split())[:_MAX_ERROR_CHARACTERS]


def _copy_server_figures(reply: Reply, usage: Usage, timings: Timings) -> None:
    """Copy the server's own counts and speeds into the reply."""
    prompt_details = usage.prompt_tokens_details or TokenDetails()
    completion_details = usage.completion_tokens_details or TokenDetails()
    reply.prompt_tokens = usage.prompt_tokens
    reply.completion_tokens = usage.completion_tokens
    reply.reasoning_tokens = completion_details.reasoning_tokens
    reply.drafted_tokens = timings.draft_n
    reply.accepted_tokens = timings.draft_n_accepted
    reply.server_prefill_tps = _as_speed(timings.prompt_per_second)
    reply.server_decode_tps = _as_speed(timings.predicted_per_second)

    cached_tokens_by_field = {  # the most standard comes first
        "usage.prompt_tokens_details.cached_tokens": prompt_details.cached_tokens,
        "usage.prompt_cache_hit_tokens": usage.prompt_cache_hit_tokens,
        "timings.cache_n": timings.cache_n,
    }
    for field, cached_tokens in cached_tokens_by_field.items():
        if cached_tokens is not None:
            reply.cached_tokens = cached_tokens
            reply.cached_tokens_field = field
            break


def _as_speed(tps: float | None) -> float | None:
    """Return a speed that the server reported, or None if it cannot be true."""
    if tps is None or not _MIN_TPS <= tps <= _MAX_TPS:
        return None
    return tps


def _believable_tpot_ms(reply: Reply) -> float | None:
    """Return the time per token by our clock, or the server's own figure if ours is clearly faster.

    A stream seems faster than it was made if its start was held back or hidden.
    """
    if reply.stream_tpot_ms is None or not reply.server_decode_tps:
        return reply.stream_tpot_ms
    server_tpot_ms = 1000 / reply.server_decode_tps
    if server_tpot_ms > reply.stream_tpot_ms * CLOCK_SLACK:
        return server_tpot_ms
    return reply.stream_tpot_ms
