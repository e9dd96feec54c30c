"""Where a served model is, and what every request to it must carry."""

from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput

Message = dict[str, Any]


class Endpoint(Struct, frozen=True):
    """A served model's address. `request_fields` are settings that every client must send with each request."""

    base_url: str
    model: str
    api_key_env: str | None = None
    system_prompt: str | None = None
    request_fields: dict[str, Any] = {}

    @property
    def root_url(self) -> str:
        return self.base_url.removesuffix("/v1")

    @property
    def host(self) -> str:
        return urlsplit(self.base_url).hostname or ""

    def messages(self, prompt: str) -> list[Message]:
        return self.with_system_prompt([{"role": "user", "content": prompt}])

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        """Messages that open with a system message keep their own."""
        if not self.system_prompt or messages[0]["role"] in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]


def endpoint_at(url: str, model: str, api_key_env: str | None = None) -> Endpoint:
    """An endpoint from a URL that a user typed."""
    hint = "Write it like http://127.0.0.1:8080/v1"
    try:
        parts = urlsplit(url.strip().rstrip("/"))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise BadInput(Cause.BAD_URL, f"{url} is not an HTTP address.", hint)
    if parts.username or parts.password or parts.query:
        raise BadInput(
            Cause.BAD_URL, "The URL holds a login or a query, which would be recorded.", "Use --api-key-env."
        )
    return Endpoint(parts.geturl() + ("" if parts.path else "/v1"), model, api_key_env)
