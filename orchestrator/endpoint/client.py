"""The one HTTP client for a served model. A failed request is a Reply with an error, never an exception."""

import json
import time
from typing import Any, Self, cast

import httpx
import msgspec

from orchestrator import settings
from orchestrator.endpoint.address import Endpoint
from orchestrator.endpoint.reply import ErrorKind, Reply
from orchestrator.endpoint.stream import MAX_EVENT_BYTES, ReplyReader, error_text
from orchestrator.endpoint.transport import PlainTransport
from orchestrator.host.ports import is_private

DEFAULT_TIMEOUT_S = 1800.0  # a cold 110K-token prompt takes five minutes on a GB10


class Client:
    """A client for one endpoint, safe to share between threads. `timeout_s` is the longest silence allowed."""

    def __init__(self, endpoint: Endpoint, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        self.endpoint = endpoint
        self.timeout_s = timeout_s
        self._key = settings.api_key(endpoint.api_key_env)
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
        body = {"model": self.endpoint.model, "messages": self.endpoint.messages(prompt), "stream": stream}
        if stream:
            body["stream_options"] = {"include_usage": True}
        body |= self.endpoint.request_fields | fields
        reader, clock = ReplyReader(), _Clock()
        try:
            with self._http.stream(
                "POST",
                f"{self.endpoint.base_url}/chat/completions",
                content=msgspec.json.encode(body),
                headers={"Content-Type": "application/json"},
                timeout=httpx.Timeout(self.timeout_s, connect=10),
                extensions={"trace": clock.start_on_send},
            ) as response:
                if response.status_code != httpx.codes.OK:
                    reader.fail(ErrorKind.HTTP, f"HTTP {response.status_code}: {error_text(_body(response))}")
                elif stream:
                    self._read_stream(response, reader, clock)
                else:
                    reader.take_event(_body(response), clock.ms())
        except httpx.ConnectTimeout:
            reader.fail(ErrorKind.CONNECTION, "no connection in 10 s")
        except httpx.TimeoutException:
            reader.fail(ErrorKind.TIMEOUT, f"the server was silent for {self.timeout_s:g} s")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            reader.fail(ErrorKind.CUT if reader.events else ErrorKind.CONNECTION, str(error) or type(error).__name__)
        reply = reader.finish(clock.ms())
        if reply.error and self._key:
            reply.error = reply.error.replace(self._key, "[key]")
        return reply

    def _read_stream(self, response: httpx.Response, reader: ReplyReader, clock: "_Clock") -> None:
        events, last_event_ms = 0, 0.0
        for data in cast(httpx.SyncByteStream, response.stream):  # iter_raw() would copy and count each chunk again
            now_ms = clock.ms()
            reader.feed(data, now_ms)
            if reader.events > events:
                events, last_event_ms = reader.events, now_ms
            elif now_ms - last_event_ms > self.timeout_s * 1000:  # keep-alive comments are not progress
                raise httpx.ReadTimeout("only comments")
            if reader.reply.error:
                return

    def ask(self, path: str, body: object = None, timeout_s: float = 60) -> httpx.Response | None:
        """GET, or POST with a body, relative to the server's root. None if it did not answer."""
        url = self.endpoint.root_url + path
        if path.startswith("/v1/"):  # the API may have been given another prefix
            url = self.endpoint.base_url + path.removeprefix("/v1")
        try:
            return self._http.request("GET" if body is None else "POST", url, json=body, timeout=timeout_s)
        except (httpx.HTTPError, httpx.InvalidURL):
            return None

    def ask_text(self, path: str, body: object = None, timeout_s: float = 60) -> str:
        """The text at an optional path, or "" from a server that lacks it."""
        response = self.ask(path, body, timeout_s)
        if response is None or not response.is_success:
            return ""
        return response.text

    def ask_json(self, path: str, body: object = None, timeout_s: float = 60) -> dict[str, Any]:
        """The object at an optional path, or an empty one from a server that lacks it."""
        try:
            found = json.loads(self.ask_text(path, body, timeout_s).removeprefix("\ufeff"))
        except ValueError:
            return {}
        return found if isinstance(found, dict) else {}


class _Clock:
    """Starts when the request leaves, so that connecting and our own encoding are not charged to the server."""

    def __init__(self) -> None:
        self._start = time.perf_counter()

    def start_on_send(self, event: str, _: object) -> None:
        if event.endswith("send_request_body.started"):
            self._start = time.perf_counter()

    def ms(self) -> float:
        return (time.perf_counter() - self._start) * 1000


def _body(response: httpx.Response) -> bytes:
    body = bytearray()
    for data in response.iter_bytes():
        body += data
        if len(body) > MAX_EVENT_BYTES:
            break
    return bytes(body)
