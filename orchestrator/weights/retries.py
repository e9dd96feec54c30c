"""When a request to the hub is worth another try, and how long to wait for it."""

import ssl
from typing import Any

import httpx
import truststore
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from orchestrator.endpoint.refusals import wait_asked_s

LONGEST_WAIT_S = 3600
_TIMEOUT = httpx.Timeout(60, connect=15)
_BACK_OFF = wait_exponential(0.25, max=30)


def http_client() -> httpx.Client:
    """It trusts the system's certificates, as the hub's own client does for listings."""
    roots = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.Client(follow_redirects=True, timeout=_TIMEOUT, verify=roots)


def asked_to_wait_s(error: BaseException | None) -> float:
    response: Any = getattr(error, "response", None)  # the hub's client has an HTTP library of its own
    return (response is not None and wait_asked_s(response)) or 0


def is_transient(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None:
        return isinstance(error, httpx.TransportError)
    return status in (408, 429, 500, 502, 503, 504) and asked_to_wait_s(error) <= LONGEST_WAIT_S


def _wait_s(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_BACK_OFF(state), asked_to_wait_s(error))


def retrying() -> Retrying:
    return Retrying(retry=retry_if_exception(is_transient), stop=stop_after_attempt(4), wait=_wait_s, reraise=True)
