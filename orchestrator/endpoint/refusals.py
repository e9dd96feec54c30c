"""Refusals that a healthy server may give, and that another try gets past."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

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
