"""A stand-in for llama-swap, which no package registry has. It follows the routes and the listing in its source."""

import httpx

from tests.support.http import Loopback


class LlamaSwap(Loopback):
    """This serves one model's table, in front of a server that is already running."""

    def __init__(self, model_id, table, upstream):
        self.model_id = model_id
        self.table = table
        self.upstream = upstream.removesuffix("/v1")
        self.parameters = table.get("filters", {}).get("setParamsByID", {})
        self.aliases = [*table.get("aliases", []), *self.parameters]
        super().__init__()

    def handle(self, request):
        body = request.body() if request.command == "POST" else None
        if request.path == "/v1/models":
            meta = {"llamaswap": {"type": "model", "aliases": self.aliases}}
            request.reply({"data": [{"id": self.model_id, "owned_by": "llama-swap", "meta": meta}]})
            return
        for name in (self.model_id, *self.aliases):
            if request.path.startswith(f"/upstream/{name}/"):
                self._pass_on(request, request.path.removeprefix(f"/upstream/{name}"), body)
                return
            if body and request.path.startswith("/v1/") and body.get("model") == name:
                filtered = body | {"model": self.table["useModelName"]} | self.parameters.get(name, {})
                self._pass_on(request, request.path, filtered)
                return
        request.reply(b"not found", 404)

    def _pass_on(self, request, path, body):
        with httpx.stream(request.command, self.upstream + path, json=body, timeout=300) as response:
            request.begin(response.status_code, {"Content-Type": response.headers.get("Content-Type", "")})
            for chunk in response.iter_bytes():
                request.wfile.write(chunk)
