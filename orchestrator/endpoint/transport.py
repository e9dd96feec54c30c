"""Plain HTTP for httpx, over the standard library's client.

httpx's own transport parses each streamed chunk in several layers of Python. At 16 streams that takes processor time
from the server being measured, and delays the clock's readings. This one also never reuses a connection, because
some llama.cpp builds drop a kept-alive one after a stream.
"""

import http.client
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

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
