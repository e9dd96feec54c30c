"""Middleware that vLLM loads, so that its API key guards every route.

By itself vLLM checks the key only under /v1 and a few more prefixes, which leaves /invocations, /pooling and others
open. This runs in vLLM's own Python, so it imports nothing of ours.
"""

import hmac
import os
from typing import Any

_OPEN_ROUTES = ("/health", "/ping", "/version", "/metrics")  # monitors need these, and they compute nothing


class KeyGuard:
    """A KeyGuard is ASGI middleware that refuses every request without the key, except on the open routes."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._key = os.environ["VLLM_API_KEY"].encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if self._may_pass(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})

    def _may_pass(self, scope: Any) -> bool:
        if scope["type"] == "lifespan" or scope["path"] in _OPEN_ROUTES:
            return True
        if scope.get("method") == "OPTIONS":  # a browser's preflight request never has the key
            return True
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        scheme, _, given_key = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given_key, self._key)
