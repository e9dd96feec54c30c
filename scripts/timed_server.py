"""A chat server whose timing is known exactly. The model's name sets it: `timed/FIRST_MS-TOKEN_MS-TOKENS_A_CHUNK`."""

import asyncio
import json
import random
import re
import sys
import time
from contextlib import suppress

_BOOK_WORDS = 110_000  # about the size of the book that llama-benchy takes its prompts from


def _chunk(event: object) -> bytes:
    data = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


async def _until(deadline: float) -> None:
    """The loop's timer rounds up to a millisecond, so the last of the wait is spun."""
    await asyncio.sleep(deadline - time.perf_counter() - 0.0012)
    while time.perf_counter() < deadline:
        await asyncio.sleep(0)


async def _stream(writer: asyncio.StreamWriter, model: str, tokens: int, received: float) -> None:
    first_ms, token_ms, per_chunk = map(int, re.findall(r"\d+", model))
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    envelope = {"id": "chatcmpl-timed", "object": "chat.completion.chunk", "created": 0, "model": model}
    text = _chunk(
        envelope | {"choices": [{"index": 0, "delta": {"content": " word" * per_chunk}, "finish_reason": None}]}
    )
    for sent in range(0, tokens, per_chunk):
        deadline = received + (first_ms + sent * token_ms) / 1000
        await (_until(deadline) if sent in (0, tokens - per_chunk) else asyncio.sleep(deadline - time.perf_counter()))
        writer.write(text)
    usage = {"prompt_tokens": 1024, "completion_tokens": tokens}
    writer.write(_chunk(envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}))
    writer.write(_chunk(envelope | {"choices": [], "usage": usage}) + _chunk("[DONE]") + b"0\r\n\r\n")


async def _connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while head := (await reader.readuntil(b"\r\n\r\n")).decode():
            length = re.search(r"(?i)content-length: (\d+)", head)
            data = await reader.readexactly(int(length[1]) if length else 0)
            received, body = time.perf_counter(), json.loads(data or "{}")
            if body.get("stream"):
                await _stream(writer, body["model"], body["max_tokens"], received)
                continue
            reply = b'{"usage": {"prompt_tokens": 30}}'
            if head.startswith("GET /book"):
                reply = " ".join(
                    random.Random(0).choices(["the", "river", "ran", "past", "Baker"], k=_BOOK_WORDS)
                ).encode()
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
                % (len(reply), reply)
            )
    writer.close()


async def _serve(port: int) -> None:
    async with await asyncio.start_server(_connection, "127.0.0.1", port) as server:
        print("listening", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1])))
