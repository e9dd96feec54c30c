"""Ask a server about itself: its models, its context, its tokenizer, its template and its counters.

Every fact is optional, since the OpenAI API promises none of them. A missing or malformed fact is unknown.
"""

import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Endpoint, Message
from orchestrator.errors import BadInput, Failure, did_you_mean

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

_DATE_SUFFIX = re.compile(r"-20\d\d-?[01]\d-?[0-3]\d$")
_CONTEXT_KEYS = ("max_model_len", "loaded_context_length", "context_length", "context_window")
_ASSUMED_CONTEXT_TOKENS = 2**20
_MAX_TOKEN_ID = 2**32

_CACHE_METRIC = "vllm:cache_config_info"
_DRAFTED_METRIC = "vllm:spec_decode_num_draft_tokens_total"
_ACCEPTED_METRIC = "vllm:spec_decode_num_accepted_tokens_total"
_MAX_METRIC_CHARACTERS = 8192
_MAX_METRIC_VALUE = 2**53

_TOKENIZER_PROBE = "Is there a tokenizer?"
_ESTIMATED_CHARACTERS_PER_TOKEN = 3  # low for prose, so that an estimated prompt rarely overflows
_MAX_CHARACTERS_PER_TOKEN = 16  # no working tokenizer packs our own text this tightly
_SIZING_TRIES = 8


class Software(StrEnum):
    """These are the kinds of server that can be recognised over HTTP."""

    LLAMA_CPP = "llama.cpp"
    VLLM = "vLLM"
    SGLANG = "SGLang"
    OLLAMA = "Ollama"
    LM_STUDIO = "LM Studio"


_SOFTWARE_BY_OWNER = {
    "llamacpp": Software.LLAMA_CPP,
    "vllm": Software.VLLM,
    "sglang": Software.SGLANG,
    "library": Software.OLLAMA,
    "organization_owner": Software.LM_STUDIO,
}


class ServerFacts(Struct, frozen=True, kw_only=True):
    """This holds what a server says about itself and about the endpoint's model."""

    model_ids: list[str] = []
    other_names: list[str] = []  # the names under which the server says that this same model may answer
    model_path: str | None = None
    software: Software | None = None
    ctx_per_slot: int | None = None
    slots: int | None = None
    kv_pool_tokens: int | None = None
    block_tokens: int | None = None
    chat_template: str | None = None
    is_behind_llama_swap: bool = False

    @property
    def context_tokens(self) -> int:
        """Return how many tokens a request may fill. A server that does not say is taken to have room."""
        return self.ctx_per_slot or _ASSUMED_CONTEXT_TOKENS

    @property
    def weights_name(self) -> str | None:
        """Return the last part of the model's path."""
        if self.model_path is None:
            return None
        return PureWindowsPath(self.model_path).name  # a Windows path takes either kind of slash


class DraftCounters(Struct, frozen=True):
    """This holds how many tokens speculative decoding drafted, and how many of them were accepted."""

    drafted: int
    accepted: int


class TokenCounter:
    """A TokenCounter counts tokens with the server's tokenizer.

    If the server has no tokenizer, or one whose counts cannot be true, it estimates, and `exact` is False.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        tokens = tokenize(client, _TOKENIZER_PROBE) or []
        self.exact = _is_believable_count(len(tokens), _TOKENIZER_PROBE)

    def count(self, text: str) -> int:
        """Return the server's count of the text's tokens, or else an estimate."""
        return self.exact_count(text) or len(text) // _ESTIMATED_CHARACTERS_PER_TOKEN

    def exact_count(self, text: str) -> int | None:
        """Return the server's count of the text's tokens, or None if it gives none."""
        if not self.exact:
            return None
        tokens = tokenize(self._client, text)
        if tokens is None:
            return None
        return len(tokens)

    def longest_within(self, make_text: Callable[[int], str], limit_tokens: int) -> int:
        """Return how many characters of filler `make_text` can take and stay within the limit, to about 1%."""
        base_tokens = self.count(make_text(0))
        characters = (limit_tokens - base_tokens) * _ESTIMATED_CHARACTERS_PER_TOKEN
        longest = 0
        for _ in range(_SIZING_TRIES):
            if characters <= 0:
                break
            text = make_text(characters)
            tokens = self.count(text)
            if self.exact and not _is_believable_count(tokens, text):
                self.exact = False
                return self.longest_within(make_text, limit_tokens)
            if tokens <= limit_tokens:
                longest = max(longest, characters)
                if tokens >= limit_tokens * 0.99:
                    break
            wanted_filler_tokens = limit_tokens * 0.996 - base_tokens
            characters = int(characters * wanted_filler_tokens / max(tokens - base_tokens, 1))
            # If the count does not grow with the text, the next text would otherwise fill the box's memory.
            characters = min(characters, limit_tokens * _MAX_CHARACTERS_PER_TOKEN)
        return longest


def require_reachable(client: Client) -> None:
    """Raise if nothing answers at the endpoint, or if the server refuses our key."""
    response = client.ask("/v1/models")
    if response is None:
        message = f"Nothing answers at {client.endpoint.base_url}."
        raise Failure(Cause.UNREACHABLE, message, "Start the server, or check the address.")
    require_access(client.endpoint, response.status_code)


def require_access(endpoint: Endpoint, http_status: int | None) -> None:
    """Raise if the status says that the API key is missing or wrong."""
    if http_status not in (401, 403):
        return
    if endpoint.api_key_env:
        message = f"{endpoint.base_url} refuses the key in {endpoint.api_key_env}."
        raise BadInput(Cause.UNAUTHORIZED, message, "Check the key, and that it may use this model.")
    hint = "Name the variable that holds it: --api-key-env NAME"
    raise BadInput(Cause.UNAUTHORIZED, f"{endpoint.base_url} wants an API key.", hint)


def only_listed_model(client: Client) -> str:
    """Return the id of the one model that the server lists. Raise if it lists none, or several."""
    require_reachable(client)
    ids = [str(model["id"]) for model in _list_models(client) if model.get("id")]
    if len(ids) == 1:
        return ids[0]
    message = f"{client.endpoint.base_url} lists {len(ids)} models, so --model must name one."
    hint = did_you_mean("", ids) if ids else "Add --model ID."
    raise BadInput(Cause.USAGE, message, hint)


def is_same_model(asked_name: str, served_name: object) -> bool:
    """Return True if a name from the server means the model that was asked for.

    Ollama adds `:latest` to a name, Gemini adds `models/`, and hosted APIs add a date.
    """
    if not isinstance(served_name, str):
        return False
    served = _bare_name(served_name)
    return _bare_name(asked_name) in (served, _DATE_SUFFIX.sub("", served))


def read_facts(client: Client) -> ServerFacts:
    """Ask for the server's facts, at the paths where each kind of server keeps them."""
    models = _list_models(client)
    own_model = _find_model(client, models, "id")
    other_names = _names_of(own_model, models)
    model = own_model or next(iter(models), {})
    props = _read_props(client)
    props_context = _context_in_props(props)

    is_behind_llama_swap = model.get("owned_by") == "llama-swap"
    if is_behind_llama_swap:  # the engine behind it answers under a name of its own
        upstream_models = _list_models(client, _upstream_path(client, "/v1/models"))
        model = next(iter(upstream_models), {})
        other_names += [model.get("id"), props.get("model_alias")]

    software = _SOFTWARE_BY_OWNER.get(str(model.get("owned_by")))
    if props_context:
        software = software or Software.LLAMA_CPP
    elif ollama_model := _find_model(client, _list_models(client, "/api/ps", "models"), "name"):
        software = Software.OLLAMA
        model = ollama_model
    elif lm_studio_model := _find_model(client, _list_models(client, "/api/v0/models"), "id"):
        software = Software.LM_STUDIO
        model = lm_studio_model

    cache_config = _read_cache_config(client)
    return ServerFacts(
        model_ids=[str(listed.get("id")) for listed in models],
        other_names=[name for name in other_names if _as_text(name)],
        model_path=_as_text(props.get("model_path")) or _as_text(model.get("root")),
        software=software,
        ctx_per_slot=props_context or _context_in_listing(model),
        slots=_as_count(props.get("total_slots")),
        kv_pool_tokens=_as_count(cache_config.get("kv_cache_size_tokens")),
        block_tokens=_as_count(cache_config.get("block_size")),
        chat_template=_template_in(props) or _template_in(client.ask_json("/tokenizer_info")),
        is_behind_llama_swap=is_behind_llama_swap,
    )


def tokenize(client: Client, text: str, *, opens_prompt: bool = False) -> list[int] | None:
    """Return the text's token ids, or None if the server gives none.

    Set `opens_prompt` for text from `render_prompt`, since llama.cpp leaves a prompt's BOS token to its tokenizer.
    """
    for_llama_cpp = {"content": text, "add_special": opens_prompt}
    for_vllm = {"prompt": text, "add_special_tokens": False}
    return _ask_for_tokens(client, for_llama_cpp | for_vllm)


def detokenize(client: Client, tokens: list[int]) -> str | None:
    """Return the text of these token ids, or None if the server gives none."""
    answer = _ask_engine(client, "/detokenize", {"tokens": tokens})
    return _as_text(answer.get("content") or answer.get("prompt"))


def render_prompt(client: Client, messages: list[Message], **fields: Any) -> str | None:
    """Return the text that the model would really read for these messages, or None if the server does not show it."""
    body = {"messages": messages, **fields}
    rendered = _ask_engine(client, "/apply-template", body).get("prompt")
    if rendered is not None:
        return _as_text(rendered)
    tokens = _ask_for_tokens(client, body)  # vLLM shows a rendered prompt only as tokens
    if tokens is None:
        return None
    return detokenize(client, tokens)


def template_shows_tools(client: Client) -> bool | None:
    """Return whether a prompt that is made with a tool tells the model of it, or None if the server shows no prompt."""
    question = "What is the weather?"
    tool = {
        "name": "get_weather",
        "description": "Get the weather.",
        "parameters": {"type": "object", "properties": {}},
    }
    messages = [{"role": "user", "content": question}]
    prompt = render_prompt(client, messages, tools=[{"type": "function", "function": tool}]) or ""
    if question not in prompt:
        return None
    return "get_weather" in prompt


def draft_counters(client: Client) -> DraftCounters | None:
    """Return the running totals of a server that counts speculation as a whole, and not for each reply."""
    samples = samples_in(client.ask_text("/metrics"), _DRAFTED_METRIC, _ACCEPTED_METRIC)
    drafted = [sample.value for sample in samples if sample.name == _DRAFTED_METRIC]
    accepted = [sample.value for sample in samples if sample.name == _ACCEPTED_METRIC]
    if not drafted or not all(0 <= value <= _MAX_METRIC_VALUE for value in drafted + accepted):
        return None
    return DraftCounters(round(sum(drafted)), round(sum(accepted)))


def samples_in(page: str, *names: str) -> list["Sample"]:
    """Return the samples of the named metrics on a /metrics page, or none if any of them is malformed.

    Only their own lines are parsed. The page can run to megabytes, and the parser is slow.
    """
    lines = [line for line in page.split("\n") if line.startswith(names)]
    if not lines or max(map(len, lines)) > _MAX_METRIC_CHARACTERS:
        return []

    from prometheus_client.parser import text_string_to_metric_families

    samples = []
    try:
        for family in text_string_to_metric_families("\n".join(lines)):
            samples += family.samples
    except (ValueError, IndexError, OverflowError):
        return []
    return [sample for sample in samples if sample.name in names]


def _list_models(client: Client, path: str = "/v1/models", key: str = "data") -> list[dict[str, Any]]:
    """Return the models that the answer from `path` lists under `key`."""
    listed = client.ask_json(path).get(key)
    if not isinstance(listed, list):
        return []
    return [model for model in listed if isinstance(model, dict)]


def _find_model(client: Client, models: list[dict[str, Any]], name_key: str) -> dict[str, Any]:
    """Return the listing of the endpoint's model, by its name or else by an alias. It is empty if none matches."""
    for model in models:
        if is_same_model(client.endpoint.model, model.get(name_key)):
            return model
    for model in models:
        if client.endpoint.model in _aliases_of(model):
            return model
    return {}


def _aliases_of(model: dict[str, Any]) -> list[Any]:
    """Return a listed model's aliases, from where llama.cpp keeps them or else from where llama-swap does."""
    aliases = model.get("aliases") or _as_object(_as_object(model.get("meta")).get("llamaswap")).get("aliases")
    return aliases if isinstance(aliases, list) else []


def _names_of(model: dict[str, Any], models: list[dict[str, Any]]) -> list[Any]:
    """Return every name that a listed model may answer under.

    vLLM lists each served name as a model with the same root, and answers under the first.
    """
    names = [model.get("id"), *_aliases_of(model)]
    if root := model.get("root"):
        names += [other.get("id") for other in models if other.get("root") == root]
    return names


def _bare_name(name: str) -> str:
    return name.removeprefix("models/").removesuffix(":latest")


def _upstream_path(client: Client, path: str) -> str:
    """Return the path at which llama-swap passes a request on to the engine."""
    return f"/upstream/{quote(client.endpoint.model)}{path}"


def _read_props(client: Client) -> dict[str, Any]:
    """Return llama.cpp's /props for the endpoint's model.

    A router answers a bare /props for itself, with no context, so it is then asked about the model by name.
    """
    props = client.ask_json("/props")
    if _context_in_props(props):
        return props
    for path in (f"/props?model={quote(client.endpoint.model)}", _upstream_path(client, "/props")):
        routed_props = client.ask_json(path)
        if _context_in_props(routed_props):
            return routed_props
    if props.get("role") == "router":
        return {}
    return props


def _context_in_props(props: dict[str, Any]) -> int | None:
    slot_settings = props.get("default_generation_settings")
    if not isinstance(slot_settings, dict):
        return None
    return _as_count(slot_settings.get("n_ctx"))


def _context_in_listing(model: dict[str, Any]) -> int | None:
    for key in _CONTEXT_KEYS:
        if context := _as_count(model.get(key)):
            return context
    return None


def _template_in(answer: dict[str, Any]) -> str | None:
    """Return the chat template in an answer, or the default one if the model has several by name."""
    template = answer.get("chat_template")
    if isinstance(template, dict):
        template = template.get("default")
    return _as_text(template)


def _read_cache_config(client: Client) -> dict[str, str]:
    """Return the settings of vLLM's KV cache, which it publishes as the labels of a metric."""
    samples = samples_in(client.ask_text("/metrics"), _CACHE_METRIC)
    if not samples:
        return {}
    return samples[0].labels


def _ask_engine(client: Client, path: str, fields: dict[str, Any]) -> dict[str, Any]:
    """POST to one of the engine's own paths, directly or else through llama-swap.

    llama-swap passes such a body on as it is, and vLLM refuses a model's name that only llama-swap knows. So the last
    try names no model.
    """
    body = {"model": client.endpoint.model, **fields}
    upstream_path = _upstream_path(client, path)
    return client.ask_json(path, body) or client.ask_json(upstream_path, body) or client.ask_json(upstream_path, fields)


def _ask_for_tokens(client: Client, fields: dict[str, Any]) -> list[int] | None:
    """POST to /tokenize, and return its tokens if they are a list of token ids."""
    tokens = _ask_engine(client, "/tokenize", fields).get("tokens")
    if not tokens or not isinstance(tokens, list):
        return None
    if not all(isinstance(token, int) and 0 <= token < _MAX_TOKEN_ID for token in tokens):
        return None
    return tokens


def _is_believable_count(tokens: int, own_text: str) -> bool:
    """Return True if a working tokenizer could give this count for a text that we wrote."""
    return len(own_text) <= tokens * _MAX_CHARACTERS_PER_TOKEN


def _as_object(value: object) -> dict[str, Any]:
    """Return the value if it is a JSON object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def _as_text(value: object) -> str | None:
    """Return the value if it is a string that is not empty."""
    if value and isinstance(value, str):
        return value
    return None


def _as_count(value: object) -> int | None:
    """Return the value as an int if it is a positive whole number of up to ten digits, or a string of one."""
    digits = str(value)
    if re.fullmatch(r"[1-9][0-9]{,9}", digits):
        return int(digits)
    return None
