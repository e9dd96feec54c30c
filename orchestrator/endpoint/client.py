"""The one HTTP client for a served model.

A failed request is a Reply with an error, never an exception. Every request is limited in time and in size.
"""

import http.client
import json
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Generic, Self, TypeVar, cast

import httpx
import msgspec
from tenacity import RetryCallState, Retrying, retry_if_result, stop_after_attempt

from orchestrator import settings
from orchestrator.endpoint.events import Prefill
from orchestrator.endpoint.reply import Endpoint, ErrorKind, Reply
from orchestrator.endpoint.request import Dialect, Request
from orchestrator.endpoint.stream import MAX_EVENT_BYTES, ReplyReader, error_text
from orchestrator.host.ports import is_private

DEFAULT_TIMEOUT_S = 1800.0  # a cold 110K-token prompt takes five minutes on a GB10
_TIMEOUTS_PER_STREAM = 5  # a stream that keeps moving may last this many times the timeout
_ASK_TIMEOUT_S = 60
_CONNECT_TIMEOUT_S = 10
_READ_BYTES = 2**16

# Each request field that some API refuses, and the field to send in its place. None leaves it out.
_SUBSTITUTES = {"max_tokens": "max_completion_tokens", "temperature": None, "seed": None, "stream_options": None}
_REFUSES_FIELD = re.compile(r"(?i)unsupported|not support|unknown|unrecogni[sz]ed|not permitted|not allowed|deprecated")
_REFUSES_VALUE = re.compile(r"(?i)\bonly\b|must be")
_BAD_REQUEST = (httpx.codes.BAD_REQUEST, httpx.codes.UNPROCESSABLE_ENTITY)
_BUSY = (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE)

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

T = TypeVar("T")


@dataclass(frozen=True)
class _Attempt(Generic[T]):
    """This holds the result of one try of a request, and the wait that the server asked for if it was busy."""

    result: T
    wait_s: float | None = None


class _Deadline:
    """A deadline times one request, and cuts its connection after `limit_s` however the server keeps it busy."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self.has_passed = False
        self._sent_at = time.perf_counter()
        self._socket: socket.socket | None = None
        self._timer = threading.Timer(min(limit_s, threading.TIMEOUT_MAX), self._cut_connection)
        self._timer.daemon = True

    def __enter__(self) -> Self:
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def trace(self, event: str, details: dict[str, Any]) -> None:
        """Note the request's socket and the moment that it is sent. This is httpx's `trace` extension."""
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = details.get("socket") or details["return_value"].get_extra_info("socket")
        elif event.endswith("send_request_body.started"):
            self._sent_at = time.perf_counter()

    def elapsed_ms(self) -> float:
        """Return the time since the request was sent, so that connecting and encoding are not charged to the server."""
        return (time.perf_counter() - self._sent_at) * 1000

    def _cut_connection(self) -> None:
        self.has_passed = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


class Client:
    """A Client sends requests to one endpoint. It is safe to share between threads.

    `timeout_s` is the longest that a reply may make no progress. A server that says it is busy is asked again, up to
    `retries` times. `key` takes the place of the key in the endpoint's environment variable.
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
        # Anything beyond our own network may need TLS or a proxy, which are left to httpx's own transport.
        transport = None
        if endpoint.base_url.startswith("http:") and is_private(endpoint.host):
            transport = _PlainTransport()
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(headers=headers, transport=transport, limits=limits)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def chat(self, prompt: str, *, stream: bool = True, **fields: Any) -> Reply:
        """Send one user message, after the endpoint's system prompt, and return the reply."""
        return self.complete({"messages": self.endpoint.messages(prompt), "stream": stream, **fields})

    def complete(self, fields: dict[str, Any], on_prefill: Callable[[Prefill], None] | None = None) -> Reply:
        """Send a chat completion with these fields, `messages` among them, and return the reply.

        The reply is streamed unless the fields say otherwise. Give `on_prefill` for llama.cpp alone, since it adds a
        field that other servers may refuse.
        """
        return self.send(Request(fields), on_prefill)

    def send(self, request: Request, on_prefill: Callable[[Prefill], None] | None = None) -> Reply:
        """Send a request in its own dialect, and return the reply."""
        fields = {"model": self.endpoint.model, "stream": True, **self.endpoint.request_fields, **request.fields}
        if fields["stream"] and request.dialect is Dialect.CHAT:
            fields.setdefault("stream_options", {"include_usage": True})
        if on_prefill:
            fields["return_progress"] = True
        request = request.with_fields(**fields)
        return self._retry_while_busy(lambda: self._try_completion(request, on_prefill))

    def ask(self, path: str, body: object = None, timeout_s: float | None = None) -> httpx.Response | None:
        """GET a path under the server's root, or POST a body to it. Return None if no whole answer came in time."""
        url = self.endpoint.root_url + path
        if path.startswith("/v1/"):  # the API may have been given another prefix
            url = self.endpoint.base_url + path.removeprefix("/v1")
        limit_s = timeout_s or min(self.timeout_s, _ASK_TIMEOUT_S)
        return self._retry_while_busy(lambda: self._try_asking(url, body, limit_s))

    def ask_text(self, path: str, body: object = None, timeout_s: float | None = None) -> str:
        """Return the text at a path, or "" if the server does not have that path."""
        response = self.ask(path, body, timeout_s)
        if response is None or not response.is_success:
            return ""
        return response.text

    def ask_json(self, path: str, body: object = None, timeout_s: float | None = None) -> dict[str, Any]:
        """Return the JSON object at a path, or an empty one if the server has no object there."""
        try:
            value = _parse_json(self.ask_text(path, body, timeout_s))
        except (ValueError, RecursionError):
            return {}
        if not isinstance(value, dict):
            return {}
        return value

    def without_key(self, text: str) -> str:
        """Return the text with the API key hidden, since a server may quote the key in an error."""
        if not self._key:
            return text
        return text.replace(self._key, "[key]")

    def _retry_while_busy(self, try_once: Callable[[], _Attempt[T]]) -> T:
        """Return the result of `try_once`, trying again after each wait that a busy server asks for.

        Once the retries are spent, or the wait would outlast the timeout, the server's refusal is the result.
        """

        def is_worth_waiting(attempt: _Attempt[T]) -> bool:
            return attempt.wait_s is not None and attempt.wait_s <= self.timeout_s

        retrying = Retrying(
            retry=retry_if_result(is_worth_waiting),
            wait=lambda state: _last_attempt(state).wait_s or 0,
            stop=stop_after_attempt(1 + self._retries),
            retry_error_callback=_last_attempt,
        )
        return retrying(try_once).result

    def _try_asking(self, url: str, body: object, limit_s: float) -> _Attempt[httpx.Response | None]:
        try:
            with _Deadline(limit_s) as deadline, self._open(url, body, deadline) as response:
                content = _read_body(response)
        except (httpx.HTTPError, httpx.InvalidURL):
            return _Attempt(None)
        if deadline.has_passed or len(content) > MAX_EVENT_BYTES:
            return _Attempt(None)
        return _Attempt(httpx.Response(response.status_code, content=content), retry_after_s(response))

    def _try_completion(self, request: Request, on_prefill: Callable[[Prefill], None] | None) -> _Attempt[Reply]:
        """Send a request, and send it again without each field of Chat Completions that the server refuses."""
        max_tokens = request.fields.get(request.limit_field)
        keeps_raw = "tools" in request.fields
        while True:
            reader = ReplyReader(max_tokens, dialect=request.dialect, keeps_raw=keeps_raw, on_prefill=on_prefill)
            if request.dialect is not Dialect.CHAT:
                return self._send_completion(request, reader)
            body = _replace_fields(request.fields, self.refused_fields.copy())  # another thread may add to the set
            attempt = self._send_completion(Request(body, headers=request.headers), reader)
            refused = _refused_field(attempt.result, body)
            if refused is None:
                return attempt
            self.refused_fields.add(refused)

    def _send_completion(self, request: Request, reader: ReplyReader) -> _Attempt[Reply]:
        """Send one request, and turn whatever happens into a Reply."""
        body = request.fields
        url = self.endpoint.base_url + request.dialect.path
        limit_s = self.timeout_s
        if body["stream"]:
            limit_s *= _TIMEOUTS_PER_STREAM

        wait_s = None
        with _Deadline(limit_s) as deadline:
            try:
                with self._open(url, body, deadline, request.headers) as response:
                    if response.status_code != httpx.codes.OK:
                        reader.take_refusal(response.status_code, error_text(_read_body(response)))
                        wait_s = retry_after_s(response)
                    elif body["stream"]:
                        self._read_stream(response, reader, deadline)
                    else:
                        reader.take_whole(_read_body(response), deadline.elapsed_ms())
            except httpx.ConnectTimeout:
                reader.fail(ErrorKind.CONNECTION, f"no connection in {_CONNECT_TIMEOUT_S} s")
            except httpx.TimeoutException:
                reader.fail(ErrorKind.TIMEOUT, f"the server was silent for {self.timeout_s:g} s")
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                kind = ErrorKind.CUT if reader.has_begun else ErrorKind.CONNECTION
                reader.fail(kind, _describe(error))

        reply = reader.finish(deadline.elapsed_ms())
        if deadline.has_passed and reply.error:  # the error that was seen came from cutting the connection
            reply.error_kind = ErrorKind.TIMEOUT
            reply.error = f"the reply had not ended after {limit_s:g} s"
        if reply.error:
            reply.error = self.without_key(reply.error)
        if reply.raw:
            reply.raw = self.without_key(reply.raw)
        return _Attempt(reply, wait_s)

    def _open(
        self, url: str, body: object, deadline: _Deadline, headers: dict[str, str] | None = None
    ) -> AbstractContextManager[httpx.Response]:
        """Start a GET, or a POST if there is a body, and leave the response unread."""
        method = "GET"
        content = None
        if body is not None:
            method = "POST"
            content = msgspec.json.encode(body)
        silence_s = min(self.timeout_s, deadline.limit_s)
        return self._http.stream(
            method,
            url,
            content=content,
            headers={"Content-Type": "application/json", **(headers or {})},
            timeout=httpx.Timeout(silence_s, connect=min(_CONNECT_TIMEOUT_S, deadline.limit_s)),
            extensions={"trace": deadline.trace},
        )

    def _read_stream(self, response: httpx.Response, reader: ReplyReader, deadline: _Deadline) -> None:
        """Feed a streamed response to the reader, until the reply ends or stops making progress."""
        chunks = cast(Iterable[bytes], response.stream)  # iter_bytes() would copy and count each chunk again
        if "Content-Encoding" in response.headers:
            chunks = response.iter_bytes()
        for data in chunks:
            now_ms = deadline.elapsed_ms()
            reader.feed(data, now_ms)
            if reader.has_ended:
                return
            if now_ms - reader.last_progress_ms > self.timeout_s * 1000:
                reader.fail(ErrorKind.TIMEOUT, f"the server sent nothing but padding for {self.timeout_s:g} s")
                return


class _PlainTransport(httpx.BaseTransport):
    """This transport speaks plain HTTP for httpx through the standard library's client.

    httpx's own transport parses each streamed chunk in several layers of Python. At 16 streams that takes processor
    time from the server being measured, and delays the clock's readings. This transport also never reuses a
    connection, because some llama.cpp builds drop a kept-alive connection after a stream.
    """

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        timeouts = request.extensions["timeout"]
        trace = request.extensions["trace"]
        connection = http.client.HTTPConnection(request.url.host, request.url.port or 80, timeouts["connect"])
        try:
            with _as_httpx_errors(httpx.ConnectTimeout):
                connection.connect()
            trace("connection.connect_tcp.complete", {"socket": connection.sock})
            with _as_httpx_errors(httpx.ReadTimeout):
                connection.sock.settimeout(timeouts["read"])
                path = request.url.raw_path.decode()
                connection.putrequest(request.method, path, skip_host=True, skip_accept_encoding=True)
                for name, value in request.headers.raw:
                    connection.putheader(name, value)
                connection.endheaders()
                trace("http11.send_request_body.started", {})
                connection.send(request.read())
                response = connection.getresponse()
        except BaseException:
            connection.close()
            raise
        # httpx raises on a header that is given as text and is not ASCII.
        headers = httpx.Headers(response.getheaders(), encoding="latin-1")
        return httpx.Response(response.status, headers=headers, stream=_PlainBody(response, connection))


class _PlainBody(httpx.SyncByteStream):
    """This is the body of a response from `_PlainTransport`. Closing it closes the connection too."""

    def __init__(self, response: http.client.HTTPResponse, connection: http.client.HTTPConnection) -> None:
        self._response = response
        self._connection = connection

    def __iter__(self) -> Iterator[bytes]:
        with _as_httpx_errors(httpx.ReadTimeout):
            while data := self._response.read1(_READ_BYTES):
                yield data

    def close(self) -> None:
        self._response.close()
        self._connection.close()


def retry_after_s(response: httpx.Response) -> float | None:
    """Return how long a busy server asks us to wait, or None if the response does not say that it is busy."""
    if response.status_code not in _BUSY:
        return None
    retry_after = response.headers.get("Retry-After", "").strip()  # a number of seconds, or a date
    if re.fullmatch(r"[0-9.]+", retry_after):
        with suppress(ValueError):
            return float(retry_after)
    with suppress(ValueError, TypeError, OverflowError):
        wait = parsedate_to_datetime(retry_after) - datetime.now(UTC)
        return max(wait.total_seconds(), 0)
    if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
        return 1
    return None


def _last_attempt(state: RetryCallState) -> _Attempt[Any]:
    assert state.outcome is not None  # tenacity asks only after a try
    return cast(_Attempt[Any], state.outcome.result())


def _refused_field(reply: Reply, body: dict[str, Any]) -> str | None:
    """Return the field of `body` that the reply's error says the server does not take, if there is one."""
    error = reply.error or ""
    if reply.http_status not in _BAD_REQUEST or "too large" in error:
        return None
    for field, substitute in _SUBSTITUTES.items():
        if field not in body or not re.search(rf"(?i)\b{field}\b", error):
            continue
        if _REFUSES_FIELD.search(error):
            return field
        if substitute and substitute in error:
            return field
        # Leaving a field out mends a refused value. A substitute would only carry the same value again.
        if not substitute and _REFUSES_VALUE.search(error):
            return field
    return None


def _replace_fields(request: dict[str, Any], refused_fields: set[str]) -> dict[str, Any]:
    """Return the request with each refused field renamed to its substitute, or left out if it has none."""
    body = dict(request)
    for field in refused_fields & request.keys():
        value = body.pop(field)
        if substitute := _SUBSTITUTES[field]:
            body[substitute] = value
    return body


def _read_body(response: httpx.Response) -> bytes:
    """Read a response's body, stopping just past the size limit so that the caller can tell that it is too large."""
    body = bytearray()
    for data in response.iter_bytes():
        body += data
        if len(body) > MAX_EVENT_BYTES:
            break
    return bytes(body)


def _parse_json(text: str) -> object:
    """Parse a server's JSON, with "?" in place of each lone surrogate.

    JSON can spell half of a character. A string that holds one cannot be printed, stored or sent back.
    """
    value = json.loads(text.removeprefix("\ufeff"))
    if _ESCAPED_SURROGATE.search(text):
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


@contextmanager
def _as_httpx_errors(timeout_type: type[httpx.TimeoutException]) -> Iterator[None]:
    """Raise the standard library's network errors as httpx's, so that both transports fail alike."""
    try:
        yield
    except TimeoutError as error:
        raise timeout_type(str(error)) from error
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        raise httpx.NetworkError(_describe(error)) from error


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__
