"""The clock of one request, and the end of its time.

Refusals that a healthy server may give, and that another try gets past.

Plain HTTP for httpx, over the standard library's client.

httpx's own transport parses each streamed chunk in several layers of Python. At 16 streams that takes processor time
from the server being measured, and delays the clock's readings. This one also never reuses a connection, because
some llama.cpp builds drop a kept-alive one after a stream.

The one HTTP client for a served model. A failed request is a Reply with an error, never an exception.
"""

import http.client
import json
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Self, cast

import httpx
import msgspec

from orchestrator import settings
from orchestrator.endpoint.reply import Endpoint, ErrorKind, Reply
from orchestrator.endpoint.stream import MAX_EVENT_BYTES, Prefill, ReplyReader, error_text
from orchestrator.host.ports import is_private


class Deadline:
    """Cuts a request's connection once it has lasted `limit_s`, however the server keeps it busy."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self.passed = False
        self._sent = time.perf_counter()
        self._socket: socket.socket | None = None
        self._timer = threading.Timer(min(limit_s, threading.TIMEOUT_MAX), self._cut)
        self._timer.daemon = True

    def __enter__(self) -> Self:
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def trace(self, event: str, details: dict[str, Any]) -> None:
        """For httpx's `trace` extension."""
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = details.get("socket") or details["return_value"].get_extra_info("socket")
        elif event.endswith("send_request_body.started"):
            self._sent = time.perf_counter()

    def elapsed_ms(self) -> float:
        """Since the request left, so that connecting and our own encoding are not charged to the server."""
        return (time.perf_counter() - self._sent) * 1000

    def _cut(self) -> None:
        self.passed = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


# Each field that some API refuses, and what to send in its place. None leaves it out.
_SUBSTITUTES = {"max_tokens": "max_completion_tokens", "temperature": None, "seed": None, "stream_options": None}
_NOT_TAKEN = re.compile(r"(?i)unsupported|not support|unknown|unrecogni[sz]ed|not permitted|not allowed|deprecated")
_OTHER_VALUE = re.compile(r"(?i)\bonly\b|must be")
_BAD_REQUEST = (httpx.codes.BAD_REQUEST, httpx.codes.UNPROCESSABLE_ENTITY)


def refused_field(status: int | None, error: str, body: dict[str, Any]) -> str | None:
    """The field of `body` that this error says the server does not take."""
    if status not in _BAD_REQUEST or "too large" in error:
        return None
    for field, substitute in _SUBSTITUTES.items():
        if field not in body or not re.search(rf"(?i)\b{field}\b", error):
            continue
        # A value that is refused is left out, unless it is a limit, which its substitute would have too.
        mends_it = substitute in error if substitute else _OTHER_VALUE.search(error)
        if mends_it or _NOT_TAKEN.search(error):
            return field
    return None


def without(fields: set[str], body: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in body.items() if key not in fields}
    for field in fields & body.keys():
        if substitute := _SUBSTITUTES[field]:
            kept[substitute] = body[field]
    return kept


def wait_asked_s(response: httpx.Response) -> float | None:
    """How long a busy server asks to be left alone. None if the response says no such thing."""
    if response.status_code not in (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE):
        return None
    asked = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9.]+", asked):
        with suppress(ValueError):
            return float(asked)
    with suppress(ValueError, TypeError, OverflowError):
        return max((parsedate_to_datetime(asked) - datetime.now(UTC)).total_seconds(), 0)
    return 1 if response.status_code == httpx.codes.TOO_MANY_REQUESTS else None


_READ_BYTES = 2**16


@contextmanager
def _as_httpx_errors(timeout: type[httpx.TimeoutException]) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise timeout(str(error)) from error
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        raise httpx.NetworkError(str(error) or type(error).__name__) from error


class _Body(httpx.SyncByteStream):
    def __init__(self, response: http.client.HTTPResponse, connection: http.client.HTTPConnection) -> None:
        self._response, self._connection = response, connection

    def __iter__(self) -> Iterator[bytes]:
        with _as_httpx_errors(httpx.ReadTimeout):
            while data := self._response.read1(_READ_BYTES):
                yield data

    def close(self) -> None:
        self._response.close()
        self._connection.close()


class PlainTransport(httpx.BaseTransport):
    def handle_request(self, request: httpx.Request) -> httpx.Response:
        timeouts, trace = request.extensions["timeout"], request.extensions["trace"]
        connection = http.client.HTTPConnection(request.url.host, request.url.port or 80, timeouts["connect"])
        try:
            with _as_httpx_errors(httpx.ConnectTimeout):
                connection.connect()
            trace("connection.connect_tcp.complete", {"socket": connection.sock})
            with _as_httpx_errors(httpx.ReadTimeout):
                connection.sock.settimeout(timeouts["read"])
                connection.putrequest(
                    request.method, request.url.raw_path.decode(), skip_host=True, skip_accept_encoding=True
                )
                for name, value in request.headers.raw:
                    connection.putheader(name, value)
                connection.endheaders()
                trace("http11.send_request_body.started", {})
                connection.send(request.read())
                response = connection.getresponse()
        except BaseException:
            connection.close()
            raise
        return httpx.Response(response.status, headers=response.getheaders(), stream=_Body(response, connection))


DEFAULT_TIMEOUT_S = 1800.0  # a cold 110K-token prompt takes five minutes on a GB10
_TIMEOUTS_A_STREAM = 5  # a stream that keeps moving may last this many times the timeout
_SIDE_TIMEOUT_S = 60
_CONNECT_TIMEOUT_S = 10


class Client:
    """A client for one endpoint, safe to share between threads.

    `timeout_s` is the longest that a reply may make no progress. A server that says it is busy is asked again, up to
    `retries` times. `key` takes the place of the one in the endpoint's variable.
    """

    def __init__(
        self, endpoint: Endpoint, timeout_s: float = DEFAULT_TIMEOUT_S, retries: int = 3, key: str | None = None
    ) -> None:
        self.endpoint = endpoint
        self.timeout_s = timeout_s
        self.refused_fields: set[str] = set()  # learnt from the server's errors, and then no longer sent
        self._retries = retries
        self._key = key or settings.api_key(endpoint.api_key_env)
        headers = {"Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        # Anything beyond our own network may need TLS or a proxy, which are left to httpx.
        is_plain = endpoint.base_url.startswith("http:") and is_private(endpoint.host)
        self._http = httpx.Client(
            headers=headers,
            transport=PlainTransport() if is_plain else None,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def chat(self, prompt: str, *, stream: bool = True, **fields: Any) -> Reply:
        return self.complete({"messages": self.endpoint.messages(prompt), "stream": stream, **fields})

    def complete(self, fields: dict[str, Any], on_prefill: Callable[[Prefill], None] | None = None) -> Reply:
        """A chat completion with these fields, `messages` among them. It is streamed unless they say otherwise.

        `on_prefill` is for llama.cpp alone, since it adds a field that other servers may refuse.
        """
        wanted = {"model": self.endpoint.model, "stream": True, **self.endpoint.request_fields, **fields}
        if wanted["stream"]:
            wanted.setdefault("stream_options", {"include_usage": True})
        if on_prefill:
            wanted["return_progress"] = True
        retries = 0
        while True:
            body = without(self.refused_fields.copy(), wanted)
            reader = ReplyReader(wanted.get("max_tokens"), keeps_raw="tools" in body, on_prefill=on_prefill)
            reply = self._send(body, reader)
            if field := refused_field(reply.http_status, reply.error or "", body):
                self.refused_fields.add(field)
            elif self._waited(reader.wait_asked_s, retries):
                retries += 1
            else:
                return reply

    def _waited(self, asked_s: float | None, retries: int) -> bool:
        if asked_s is None or asked_s > self.timeout_s or retries >= self._retries:
            return False
        time.sleep(asked_s)
        return True

    def _send(self, body: dict[str, Any], reader: ReplyReader) -> Reply:
        silence = f"the server was silent for {self.timeout_s:g} s"
        with Deadline(self.timeout_s * (_TIMEOUTS_A_STREAM if body["stream"] else 1)) as deadline:
            try:
                with self._open(f"{self.endpoint.base_url}/chat/completions", body, deadline) as response:
                    if response.status_code != httpx.codes.OK:
                        reader.take_refusal(response.status_code, error_text(_body(response)))
                        reader.wait_asked_s = wait_asked_s(response)
                    elif body["stream"]:
                        self._read_stream(response, reader, deadline)
                    else:
                        reader.take_whole(_body(response), deadline.elapsed_ms())
            except httpx.ConnectTimeout:
                reader.fail(ErrorKind.CONNECTION, f"no connection in {_CONNECT_TIMEOUT_S} s")
            except httpx.TimeoutException:
                reader.fail(ErrorKind.TIMEOUT, silence)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                kind = ErrorKind.CUT if reader.events else ErrorKind.CONNECTION
                reader.fail(kind, str(error) or type(error).__name__)
        reply = reader.finish(deadline.elapsed_ms())
        if deadline.passed and reply.error:  # whatever else was seen came of cutting the connection
            reply.error_kind, reply.error = ErrorKind.TIMEOUT, f"the reply had not ended after {deadline.limit_s:g} s"
        reply.error = reply.error and self.without_key(reply.error)
        reply.raw = reply.raw and self.without_key(reply.raw)
        return reply

    def without_key(self, text: str) -> str:
        """A server may quote the key in an error."""
        return text.replace(self._key, "[key]") if self._key else text

    def _open(self, url: str, body: object, deadline: Deadline) -> AbstractContextManager[httpx.Response]:
        silence_s = min(self.timeout_s, deadline.limit_s)
        return self._http.stream(
            "GET" if body is None else "POST",
            url,
            content=None if body is None else msgspec.json.encode(body),
            headers={"Content-Type": "application/json"},
            timeout=httpx.Timeout(silence_s, connect=min(_CONNECT_TIMEOUT_S, deadline.limit_s)),
            extensions={"trace": deadline.trace},
        )

    def _read_stream(self, response: httpx.Response, reader: ReplyReader, deadline: Deadline) -> None:
        chunks = cast(Iterable[bytes], response.stream)  # iter_bytes() would copy and count each chunk again
        if "Content-Encoding" in response.headers:
            chunks = response.iter_bytes()
        for data in chunks:
            now_ms = deadline.elapsed_ms()
            reader.feed(data, now_ms)
            if reader.has_ended:
                return
            if now_ms - reader.moved_ms > self.timeout_s * 1000:
                reader.fail(ErrorKind.TIMEOUT, f"the server sent nothing but padding for {self.timeout_s:g} s")
                return

    def ask(self, path: str, body: object = None, timeout_s: float | None = None) -> httpx.Response | None:
        """GET, or POST with a body, relative to the server's root. None if no whole answer came in time."""
        url = self.endpoint.root_url + path
        if path.startswith("/v1/"):  # the API may have been given another prefix
            url = self.endpoint.base_url + path.removeprefix("/v1")
        retries = 0
        while True:
            try:
                limit_s = timeout_s or min(self.timeout_s, _SIDE_TIMEOUT_S)
                with Deadline(limit_s) as deadline, self._open(url, body, deadline) as response:
                    content = _body(response)
            except (httpx.HTTPError, httpx.InvalidURL):
                return None
            if deadline.passed or len(content) > MAX_EVENT_BYTES:
                return None
            if not self._waited(wait_asked_s(response), retries):
                return httpx.Response(response.status_code, content=content)
            retries += 1

    def ask_text(self, path: str, body: object = None, timeout_s: float | None = None) -> str:
        """The text at an optional path, or "" from a server that lacks it."""
        response = self.ask(path, body, timeout_s)
        if response is None or not response.is_success:
            return ""
        return response.text

    def ask_json(self, path: str, body: object = None, timeout_s: float | None = None) -> dict[str, Any]:
        """The object at an optional path, or an empty one from a server that lacks it."""
        try:
            found = json.loads(self.ask_text(path, body, timeout_s).removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            return {}
        return found if isinstance(found, dict) else {}


def _body(response: httpx.Response) -> bytes:
    """Read up to just past the limit."""
    body = bytearray()
    for data in response.iter_bytes():
        body += data
        if len(body) > MAX_EVENT_BYTES:
            break
    return bytes(body)
