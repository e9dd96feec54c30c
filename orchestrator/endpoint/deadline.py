"""The clock of one request, and the end of its time."""

import socket
import threading
import time
from contextlib import suppress
from typing import Any, Self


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
