"""The models that a server lists, and the names that one of them goes by."""

import re
from typing import Any

from orchestrator.causes import Cause
from orchestrator.endpoint.address import Endpoint
from orchestrator.endpoint.client import Client
from orchestrator.errors import BadInput, Failure, did_you_mean

_DATE = re.compile(r"-20\d\d-?[01]\d-?[0-3]\d$")


def require_reachable(client: Client) -> None:
    response = client.ask("/v1/models")
    if response is None:
        message = f"Nothing answers at {client.endpoint.base_url}."
        raise Failure(Cause.UNREACHABLE, message, "Start the server, or check the address.")
    require_access(client.endpoint, response.status_code)


def require_access(endpoint: Endpoint, http_status: int | None) -> None:
    if http_status not in (401, 403):
        return
    if endpoint.api_key_env:
        message = f"{endpoint.base_url} refuses the key in {endpoint.api_key_env}."
        raise BadInput(Cause.UNAUTHORIZED, message, "Check the key, and that it may use this model.")
    hint = "Name the variable that holds it: --api-key-env NAME"
    raise BadInput(Cause.UNAUTHORIZED, f"{endpoint.base_url} wants an API key.", hint)


def listed_models(client: Client, path: str = "/v1/models", key: str = "data") -> list[dict[str, Any]]:
    listed = client.ask_json(path).get(key)
    return [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []


def only_model(client: Client) -> str:
    """The id of the one model that the server lists."""
    require_reachable(client)
    ids = [str(model["id"]) for model in listed_models(client) if model.get("id")]
    if len(ids) != 1:
        message = f"{client.endpoint.base_url} lists {len(ids)} models, so --model must name one."
        raise BadInput(Cause.USAGE, message, did_you_mean("", ids) if ids else "Add --model ID.")
    return ids[0]


def is_same_model(asked: str, named: object) -> bool:
    """Ollama adds `:latest`, Gemini `models/`, and hosted APIs a date."""
    if not isinstance(named, str):
        return False
    asked, named = (name.removeprefix("models/").removesuffix(":latest") for name in (asked, named))
    return asked in (named, _DATE.sub("", named))
