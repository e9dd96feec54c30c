"""The models that a server lists, and the names that one of them goes by.

What a server says of itself over HTTP. Every fact is optional: the OpenAI API promises none of them.

Text sized in the server's own tokens.
"""

import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Endpoint, Message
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


class Software(StrEnum):
    LLAMA_CPP = "llama.cpp"
    VLLM = "vLLM"
    SGLANG = "SGLang"
    OLLAMA = "Ollama"
    LM_STUDIO = "LM Studio"


_BY_OWNER = {
    "llamacpp": Software.LLAMA_CPP,
    "vllm": Software.VLLM,
    "sglang": Software.SGLANG,
    "library": Software.OLLAMA,
    "organization_owner": Software.LM_STUDIO,
}
_CONTEXT_KEYS = ("max_model_len", "loaded_context_length", "context_length", "context_window")


class ServerFacts(Struct, frozen=True, kw_only=True):
    model_ids: list[str] = []
    other_names: list[str] = []  # those under which the server says that this very model may answer
    model_path: str | None = None
    software: Software | None = None
    ctx_per_slot: int | None = None
    slots: int | None = None
    kv_pool_tokens: int | None = None
    block_tokens: int | None = None
    chat_template: str | None = None

    @property
    def context_tokens(self) -> int:
        """What a request may fill. A server that does not say is taken to have room."""
        return self.ctx_per_slot or 2**20

    @property
    def weights_name(self) -> str | None:
        return self.model_path and PureWindowsPath(self.model_path).name  # which takes either kind of slash


class DraftCounters(Struct, frozen=True):
    drafted: int
    accepted: int


def read_facts(client: Client) -> ServerFacts:
    models = listed_models(client)
    ours = _ours(client, models, "id")
    model = ours or next(iter(models), {})
    software = _BY_OWNER.get(str(model.get("owned_by")))
    props = _props(client)
    other_names = _names_for(ours, models)
    if model.get("owned_by") == "llama-swap":  # the engine behind it answers under a name of its own
        upstream = listed_models(client, _upstream(client, "/v1/models"))
        model = next(iter(upstream), {})
        software = _BY_OWNER.get(str(model.get("owned_by")))
        other_names += [model.get("id"), props.get("model_alias")]
    if _context_in(props):
        software = software or Software.LLAMA_CPP
    elif loaded := _ours(client, listed_models(client, "/api/ps", "models"), "name"):
        software, model = Software.OLLAMA, loaded
    elif loaded := _ours(client, listed_models(client, "/api/v0/models"), "id"):
        software, model = Software.LM_STUDIO, loaded
    listed_context = next(filter(None, (_count(model.get(key)) for key in _CONTEXT_KEYS)), None)
    cache = _vllm_cache_labels(client)
    return ServerFacts(
        model_ids=[_text(str(listed.get("id"))) or "" for listed in models],
        other_names=list(filter(None, map(_text, other_names))),
        model_path=_text(props.get("model_path")) or _text(model.get("root")),
        software=software,
        ctx_per_slot=_context_in(props) or listed_context,
        slots=_count(props.get("total_slots")),
        kv_pool_tokens=_count(cache.get("kv_cache_size_tokens")),
        block_tokens=_count(cache.get("block_size")),
        chat_template=_template(props) or _template(client.ask_json("/tokenizer_info")),
    )


def _ours(client: Client, models: list[dict[str, Any]], key: str) -> dict[str, Any]:
    asked = client.endpoint.model
    named = [model for model in models if is_same_model(asked, model.get(key))]
    aliased = [model for model in models if asked in _aliases(model)]
    return next(iter(named + aliased), {})


def _aliases(model: dict[str, Any]) -> list[Any]:
    aliases = model.get("aliases")
    return aliases if isinstance(aliases, list) else []


def _names_for(ours: dict[str, Any], models: list[dict[str, Any]]) -> list[Any]:
    """vLLM lists each served name with the same root, and answers under the first."""
    same_weights = [model for model in models if ours.get("root") and model.get("root") == ours["root"]]
    return [ours.get("id"), *_aliases(ours), *(model.get("id") for model in same_weights)]


def _upstream(client: Client, path: str) -> str:
    """Where llama-swap passes a request on to the engine."""
    return f"/upstream/{quote(client.endpoint.model)}{path}"


def _props(client: Client) -> dict[str, Any]:
    """A router answers a bare /props for itself, with no context."""
    own = client.ask_json("/props")
    if _context_in(own):
        return own
    for path in (f"/props?model={quote(client.endpoint.model)}", _upstream(client, "/props")):
        routed = client.ask_json(path)
        if _context_in(routed):
            return routed
    return {} if own.get("role") == "router" else own


def _context_in(props: dict[str, Any]) -> int | None:
    slot = props.get("default_generation_settings")
    return _count(slot.get("n_ctx")) if isinstance(slot, dict) else None


def _template(found: dict[str, Any]) -> str | None:
    """Some models have several, by name."""
    template = found.get("chat_template")
    return _text(template.get("default") if isinstance(template, dict) else template)


def _vllm_cache_labels(client: Client) -> dict[str, str]:
    line = re.search(r"^vllm:cache_config_info\{(.{,8192})\}", client.ask_text("/metrics"), re.MULTILINE)
    return dict(re.findall(r'(\w+)="([^"]*)"', line[1])) if line else {}


def _ask_engine(client: Client, path: str, body: dict[str, Any]) -> dict[str, Any]:
    body = {"model": client.endpoint.model, **body}
    return client.ask_json(path, body) or client.ask_json(_upstream(client, path), body)


def tokenize(client: Client, text: str, *, opens_prompt: bool = False) -> list[int] | None:
    """`opens_prompt` is for text from `render_prompt`, in which llama.cpp leaves the BOS to its tokenizer."""
    for_llama_cpp = {"content": text, "add_special": opens_prompt}
    for_vllm = {"prompt": text, "add_special_tokens": False}
    tokens = _ask_engine(client, "/tokenize", for_llama_cpp | for_vllm).get("tokens")
    return tokens if isinstance(tokens, list) and tokens else None


def detokenize(client: Client, tokens: list[int]) -> str | None:
    found = _ask_engine(client, "/detokenize", {"tokens": tokens})
    return _text(found.get("content") or found.get("prompt"))


def render_prompt(client: Client, messages: list[Message], **fields: Any) -> str | None:
    """The text that the model would really read."""
    body = {"messages": messages, **fields}
    rendered = _ask_engine(client, "/apply-template", body).get("prompt")
    if rendered is None and (tokens := _ask_engine(client, "/tokenize", body).get("tokens")):
        rendered = detokenize(client, tokens)
    return _text(rendered)


def draft_counters(client: Client) -> DraftCounters | None:
    """Running totals, from a server that counts speculation as a whole and not per reply."""
    metrics = client.ask_text("/metrics")
    number = r"\d{1,15}(?:\.\d+)?(?:e\+\d\d?)?"
    drafted, accepted = (
        re.findall(rf"^vllm:spec_decode_num_{name}_tokens_total\b.* ({number})$", metrics, re.MULTILINE)
        for name in ("draft", "accepted")
    )
    return DraftCounters(round(sum(map(float, drafted))), round(sum(map(float, accepted)))) if drafted else None


def _text(value: object) -> str | None:
    if not (value and isinstance(value, str)):
        return None
    return value.encode(errors="replace").decode()  # JSON can spell half a character, which no record could hold


def _count(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[1-9][0-9]{,9}", str(value)) else None


_CHARACTERS_PER_TOKEN = 3  # low for prose, so that an estimated prompt rarely overflows


class TokenCounter:
    """Counts tokens with the server's tokenizer. Without one it estimates, and `exact` is false."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.exact = tokenize(client, "Is there a tokenizer?") is not None

    def count(self, text: str) -> int:
        tokens = tokenize(self._client, text) if self.exact else None
        return len(tokens) if tokens else len(text) // _CHARACTERS_PER_TOKEN

    def longest_within(self, make_text: Callable[[int], str], limit_tokens: int) -> int:
        """How many characters of filler `make_text` can take and stay within the limit, to about 1%."""
        base = self.count(make_text(0))
        best, characters = 0, (limit_tokens - base) * _CHARACTERS_PER_TOKEN
        for _ in range(8):
            if characters <= 0:
                break
            tokens = self.count(make_text(characters))
            if tokens <= limit_tokens:
                best = max(best, characters)
                if tokens >= limit_tokens * 0.99:
                    break
            characters = int(characters * (limit_tokens * 0.996 - base) / max(tokens - base, 1))
        return best
