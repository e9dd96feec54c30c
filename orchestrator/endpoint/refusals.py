"""Refusals that a healthy server may give, and that another try gets past."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

# Each field that some API refuses, and what to send in its place. None leaves it out.
_SUBSTITUTES = {"max_tokens": "max_completion_tokens", "temperature": None, "seed": None, "stream_options": None}
_NOT_TAKEN = re.compile(
    r"unsupported|not support|unknown|unrecogni[sz]ed|not permitted|not allowed|deprecated|only|instead|must be",
    re.IGNORECASE,
)
_BAD_REQUEST = (httpx.codes.BAD_REQUEST, httpx.codes.UNPROCESSABLE_ENTITY)


def refused_field(status: int | None, error: str, body: dict[str, Any]) -> str | None:
    """The field of `body` that this error says the server does not take."""
    if status not in _BAD_REQUEST or not _NOT_TAKEN.search(error):
        return None
    for field, substitute in _SUBSTITUTES.items():
        names_it = field in body and re.search(rf"\b{field}\b", error, re.IGNORECASE)
        # An error that names max_tokens alone, or calls it too large, is about the value.
        if names_it and (substitute is None or substitute in error) and "too large" not in error:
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
