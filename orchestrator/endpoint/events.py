"""The events of a reply. Those of Messages and Responses are translated into those of Chat Completions."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from orchestrator.endpoint.request import Dialect

# Arithmetic on a server's counts could overflow beyond these bounds.
_BOUNDED = Meta(ge=-(2**53), le=2**53)
_Count = Annotated[int, _BOUNDED]

_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


class Prefill(Struct):
    """A Prefill says how far llama.cpp has read a prompt. It is sent to a request that has `return_progress`."""

    total: _Count = 0
    cache: _Count = 0
    processed: _Count = 0
    time_ms: Annotated[float, _BOUNDED] = 0


class Function(Struct):
    """This is a piece of a tool call's name and arguments."""

    name: str | None = None
    arguments: Any = None


class CallPart(Struct):
    """This is a piece of a tool call. The pieces of one call share an index."""

    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Output(Struct, gc=False):
    """This is what the model wrote: a piece of it in a stream, or all of it in a plain reply."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CallPart] | None = None


class Choice(Struct, gc=False):
    """A choice holds its output in `delta` if it is streamed, and in `message` if it is plain."""

    delta: Output | None = None
    message: Output | None = None
    finish_reason: str | None = None


class TokenDetails(Struct):
    """This breaks down the count of the prompt's tokens, or of the completion's."""

    cached_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None


class Usage(Struct):
    """This holds the token counts of the OpenAI API."""

    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_cache_hit_tokens: _Count | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None


class Timings(Struct):
    """This holds the counts and speeds that llama.cpp adds to a reply."""

    cache_n: _Count | None = None
    draft_n: _Count | None = None
    draft_n_accepted: _Count | None = None
    prompt_per_second: float | None = None
    predicted_per_second: float | None = None


class Event(Struct, gc=False):
    """An event is one `data:` line of a stream, or the whole body of a plain reply."""

    choices: list[Choice] | None = None
    model: str | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    prompt_progress: Prefill | None = None
    error: Any = None


def decoder_for(dialect: Dialect) -> Callable[[bytes], Event]:
    """Return a function that decodes the events of one reply, in their order."""
    if dialect is Dialect.MESSAGES:
        return _MessagesDecoder().decode
    if dialect is Dialect.RESPONSES:
        return _ResponsesDecoder().decode
    return _decode_chat


_decode_chat = msgspec.json.Decoder(Event).decode


class _NativeUsage(Struct):
    """This holds the token counts of Messages and of Responses."""

    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Envelope(Struct):
    """This is what a stream says about the whole reply: a `message` in Messages, or a `response` in Responses."""

    model: str | None = None
    usage: _NativeUsage | None = None
    status: str | None = None
    error: Any = None


class _Piece(Struct):
    """This is a block of content in Messages or a change to one, or an item in Responses."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None


class _MessagesEvent(Struct):
    type: str | None = None
    index: int | None = None
    message: _Envelope | None = None
    content_block: _Piece | None = None
    delta: _Piece | None = None
    usage: _NativeUsage | None = None
    error: Any = None


class _ResponsesEvent(Struct):
    type: str | None = None
    delta: str | None = None
    item: _Piece | None = None
    response: _Envelope | None = None
    message: str | None = None
    error: Any = None


class _MessagesDecoder:
    """This decodes a Messages stream, which gives the prompt's counts at its start and the reply's at its end."""

    def __init__(self) -> None:
        self._usage = Usage()

    def decode(self, payload: bytes) -> Event:
        event = msgspec.json.decode(payload, type=_MessagesEvent)
        message = event.message or _Envelope()
        if usage := event.usage or message.usage:
            self._add(usage)

        piece = event.delta or event.content_block or _Piece()
        output = Output(content=piece.text, reasoning=piece.thinking)
        if piece.type == "tool_use" or piece.partial_json:
            output.tool_calls = [CallPart(event.index, piece.id, Function(piece.name, piece.partial_json))]
        finish_reason = _FINISH_REASONS.get(piece.stop_reason or "", piece.stop_reason)
        return Event([Choice(output, None, finish_reason)], message.model, self._usage, error=event.error)

    def _add(self, usage: _NativeUsage) -> None:
        self._usage.completion_tokens = usage.output_tokens
        cached_tokens = usage.cache_read_input_tokens
        if usage.input_tokens or cached_tokens:  # this dialect counts the cached tokens apart from the others
            new_tokens = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
            self._usage.prompt_tokens = new_tokens + (cached_tokens or 0)
            self._usage.prompt_tokens_details = TokenDetails(cached_tokens=cached_tokens)


class _ResponsesDecoder:
    """This decodes a Responses stream. Like Codex, it takes a tool call only from its finished item."""

    def __init__(self) -> None:
        self._calls = 0

    def decode(self, payload: bytes) -> Event:
        event = msgspec.json.decode(payload, type=_ResponsesEvent)
        match event.type:
            case "response.output_text.delta":
                return _event_of(Output(content=event.delta))
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
                return _event_of(Output(reasoning=event.delta))
            case "response.output_item.done" if event.item and event.item.type == "function_call":
                call = CallPart(self._calls, event.item.call_id, Function(event.item.name, event.item.arguments))
                self._calls += 1
                return _event_of(Output(tool_calls=[call]))
            case "response.completed" | "response.incomplete" | "response.failed":
                return self._ending(event.response or _Envelope(), event.type)
            case "error":
                return Event(error=event.error or event.message or "the server gave no reason")
        return Event(error=event.error)

    def _ending(self, response: _Envelope, event_type: str) -> Event:
        finish_reason = "tool_calls" if self._calls else "stop"
        if event_type == "response.failed":
            finish_reason = "error"
        elif event_type == "response.incomplete" or response.status == "incomplete":
            finish_reason = "length"
        counts = response.usage or _NativeUsage()
        usage = Usage(
            prompt_tokens=counts.input_tokens,
            completion_tokens=counts.output_tokens,
            prompt_tokens_details=counts.input_tokens_details,
            completion_tokens_details=counts.output_tokens_details,
        )
        return Event([Choice(finish_reason=finish_reason)], response.model, usage, error=response.error)


def _event_of(output: Output) -> Event:
    return Event([Choice(delta=output)])
