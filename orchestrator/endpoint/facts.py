"""What a server says of itself over HTTP. Every fact is optional: the OpenAI API promises none of them."""

import re
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.errors import BadInput, Failure


class ServerFacts(Struct, frozen=True, kw_only=True):
    model_ids: list[str] = []
    model_path: str | None = None
    software: str | None = None
    version: str | None = None
    ctx_per_slot: int | None = None
    slots: int | None = None
    kv_pool_tokens: int | None = None
    block_tokens: int | None = None
    chat_template: str | None = None


class DraftCounters(Struct, frozen=True):
    drafted: int
    accepted: int


def require_reachable(client: Client) -> None:
    url = client.endpoint.base_url
    response = client.ask("/v1/models", timeout_s=30)
    if response is None:
        raise Failure("unreachable", f"Nothing answers at {url}.", "Start the server, or check the address.")
    if response.status_code in (401, 403):
        hint = "Name the variable that holds it: --api-key-env NAME"
        raise BadInput("unauthorized", f"{url} wants an API key.", hint)


def read_facts(client: Client) -> ServerFacts:
    listed = client.ask_json("/v1/models").get("data")
    models = [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []
    ours = [model for model in models if model.get("id") == client.endpoint.model]
    model: dict[str, Any] = next(iter(ours or models), {})
    props = client.ask_json("/props")
    slot = props.get("default_generation_settings") or {}
    cache_lines = re.findall(r"^vllm:cache_config_info\{(.*)\}", client.ask_text("/metrics"), re.MULTILINE)
    labels = dict(re.findall(r'(\w+)="([^"]*)"', "".join(cache_lines[:1])))
    return ServerFacts(
        model_ids=[str(model.get("id")) for model in models],
        model_path=props.get("model_path") or model.get("root"),
        software=model.get("owned_by"),
        version=props.get("build_info") or client.ask_json("/version").get("version"),
        ctx_per_slot=_count(slot.get("n_ctx") or model.get("max_model_len")),
        slots=_count(props.get("total_slots")),
        kv_pool_tokens=_count(labels.get("kv_cache_size_tokens")),
        block_tokens=_count(labels.get("block_size")),
        chat_template=props.get("chat_template") or client.ask_json("/tokenizer_info").get("chat_template"),
    )


def tokenize(client: Client, text: str) -> list[int] | None:
    # llama.cpp reads `content` and vLLM reads `prompt`; each ignores the other.
    body = {"model": client.endpoint.model, "content": text, "prompt": text, "add_special_tokens": False}
    tokens = client.ask_json("/tokenize", body).get("tokens")
    return tokens if isinstance(tokens, list) and tokens else None


def render_prompt(client: Client, prompt: str, **fields: Any) -> str | None:
    """The text that the model would really read."""
    body = {"model": client.endpoint.model, "messages": client.endpoint.messages(prompt), **fields}
    rendered = client.ask_json("/apply-template", body).get("prompt")
    if rendered is None and (tokens := client.ask_json("/tokenize", body).get("tokens")):
        rendered = client.ask_json("/detokenize", {"model": client.endpoint.model, "tokens": tokens}).get("prompt")
    return rendered if isinstance(rendered, str) else None


def draft_counters(client: Client) -> DraftCounters | None:
    """Running totals, from a server that counts speculation as a whole and not per reply."""
    metrics = client.ask_text("/metrics")
    drafted, accepted = (
        [float(n) for n in re.findall(rf"^vllm:spec_decode_num_{name}_tokens_total\b.* (\S+)$", metrics, re.MULTILINE)]
        for name in ("draft", "accepted")
    )
    return DraftCounters(round(sum(drafted)), round(sum(accepted))) if drafted else None


def _count(value: object) -> int | None:
    return int(str(value)) if str(value).isdecimal() else None
