"""A registry entry as `vllm serve` flags. A knob that vLLM lacks is an error, never dropped."""

import json
import math
import re
from typing import Any

from orchestrator.engines.flags import Flags, pairs, require_nothink_is_off, thinking_in, user_flags, without_thinking
from orchestrator.engines.values import Allowance, Knobs
from orchestrator.errors import BadInput
from orchestrator.registry.values import NOTHINK, Model
from orchestrator.units import MIB
from orchestrator.weights.values import Bundle

KWARGS = "--default-chat-template-kwargs"
METHODS = {"draft": "draft_model", "mtp": "mtp", "dspark": "dspark", "eagle3": "eagle3", "ngram": "ngram"}
DEFAULT_SLOTS = 4  # vLLM's own 256 would plan a cache that no box holds

_CANONICAL = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-sc": "--speculative-config",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--no-enable-prefix-caching": "--enable-prefix-caching",
}
_NO_EQUIVALENT = {
    "quant": "Name a repository that is already quantised for vLLM.",
    "mmproj": "vLLM loads the projector from the model's own files.",
    "n_gpu_layers": "vLLM puts every layer on the GPU; its --cpu-offload-gb goes in extra_args.",
    "flash_attn": "vLLM chooses its attention backend itself.",
    "ubatch_size": "Use batch_size.",
    "cache_ram_mib": "vLLM keeps its prefix cache inside the KV pool.",
    "mmap": "Its --safetensors-load-strategy goes in extra_args.",
    "rpc": "Use nodes.",
}
_KV_TYPES = {"f16": "auto", "bf16": "auto"}  # an explicit 16-bit type must be the model's own
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}


def canonical(flag: str) -> str:
    flag = flag.replace("_", "-")
    return _CANONICAL.get(flag, flag)


def human_number(text: str) -> int:
    """vLLM's spelling: 1k is 1,000 and 1K is 1,024. `auto` becomes -1, which means the same."""
    match = re.fullmatch(r"([\d.]+)([kmgKMG])", text)
    if not match:
        return -1 if text == "auto" else int(text)
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** ("kmg".index(match[2].lower()) + 1))


def serve_flags(model: Model, bundle: Bundle | None = None) -> Flags:
    _refuse_what_vllm_lacks(model)
    extra = user_flags(model, canonical)
    users_kwargs = without_thinking(extra.json(KWARGS)) if model.reasoning_beats_args else extra.json(KWARGS)
    reasoning = model.reasoning or ("off" if model.name.endswith(NOTHINK) else "auto")
    kwargs: dict[str, Any] = {"reasoning_effort": model.reasoning_effort} if model.reasoning_effort else {}
    if reasoning != "auto" and thinking_in(users_kwargs) is None:
        kwargs["enable_thinking"] = reasoning == "on"
    sampling = {name: value for key, name in _SAMPLING.items() if (value := getattr(model.sampling, key)) is not None}
    words = pairs(
        {
            "--served-model-name": model.name,
            "--host": model.host,
            "--port": model.port,
            "--max-model-len": model.ctx_size or None,
            "--max-num-seqs": model.n_parallel or DEFAULT_SLOTS,
            "--max-num-batched-tokens": model.batch_size,
            "--kv-cache-dtype": _kv_type(model),
            "--chat-template": model.chat_template_file,
            "--reasoning-parser": _parser(model),
            "--override-generation-config": json.dumps(sampling) if sampling else None,
            "--speculative-config": _speculation(model, bundle),
            "--runner": "pooling" if model.kind in ("embedding", "rerank") else None,
            "--tensor-parallel-size": len(model.nodes)
            if model.nodes and "--pipeline-parallel-size" not in extra
            else None,
        }
    )
    words += ["--enable-prompt-tokens-details", "--enable-tokenizer-info-endpoint"]
    flags = Flags(words, canonical, f"{model.name} ({model.where})").then(*extra.words)
    flags = flags.with_json(KWARGS, kwargs | users_kwargs)
    knobs = knobs_of(model, flags)
    require_nothink_is_off(model, knobs.reasoning)
    if knobs.reasoning_budget is not None and "--reasoning-parser" not in flags:
        raise flags.error("vLLM takes a reasoning budget only with a parser.", 'Set reasoning_parser, such as "qwen3".')
    return flags


def with_memory(flags: Flags, allowance: Allowance | None) -> Flags:
    """Both are needed: vLLM checks the utilisation against free memory even when it is given the KV bytes."""
    kv_bytes: object = "<from the fit>"
    utilisation = kv_bytes
    if allowance:
        sizing = allowance.sizing
        cards = max(len(sizing.card_mib), 1)  # both flags are per GPU
        kv_bytes = math.ceil(((sizing.kv_mib or 0) + (sizing.state_mib or 0)) * MIB / cards) or None
        utilisation = f"{min(math.ceil(100 * sizing.need_mib / cards / allowance.pool_total_mib) / 100, 0.97):.2f}"
    planned = {"--kv-cache-memory-bytes": kv_bytes, "--gpu-memory-utilization": utilisation}
    return flags.then(*pairs({name: value for name, value in planned.items() if name not in flags}))


def knobs_of(model: Model, flags: Flags) -> Knobs:
    reasoning = thinking_in(flags.json(KWARGS)) or "auto"
    ctx_size = max(flags.number("--max-model-len", human_number) or 0, 0) or None
    budget = model.reasoning_budget
    method = str(
        flags.json("--speculative-config").get("method", "draft" if "--speculative-config" in flags else "off")
    )
    return Knobs(
        host=flags.get("--host") or "",
        port=flags.number("--port") or 0,
        model_id=flags.get("--served-model-name") or "",
        reasoning=reasoning,
        reasoning_budget=budget if reasoning != "off" and budget is not None and budget >= 0 else None,
        ctx_size=ctx_size,
        ctx_per_slot=ctx_size,
        slots=flags.number("--max-num-seqs"),
        kv_types=(flags.get("--kv-cache-dtype") or "auto",),
        template_file=flags.get("--chat-template"),
        speculative=next((ours for ours in METHODS if ours in method), method),
    )


def _no_equivalent(model: Model, what: str, hint: str) -> BadInput:
    return BadInput("no_equivalent", f"{model.name} ({model.where}): vLLM has no equivalent of {what}.", hint)


def _refuse_what_vllm_lacks(model: Model) -> None:
    for key, hint in _NO_EQUIVALENT.items():
        if getattr(model, key) not in (None, ()):
            raise _no_equivalent(model, key, f"Remove it, from [defaults] too if it is set there. {hint}")


def _kv_type(model: Model) -> str | None:
    types = {name.lower() for name in (model.cache_type_k, model.cache_type_v) if name}
    if len(types) > 1:
        raise _no_equivalent(model, "different types for K and V", "Give both the same type.")
    for name in types:
        if re.match(r"[it]?q\d", name):
            raise _no_equivalent(model, f"the KV type {name}", 'Its 8-bit cache is cache_type_k = "fp8".')
        return _KV_TYPES.get(name, name)
    return None


def _parser(model: Model) -> str | None:
    if model.reasoning_format in ("auto", "deepseek-legacy") and not model.reasoning_parser:
        raise _no_equivalent(model, f"reasoning_format {model.reasoning_format}", "Name a reasoning_parser instead.")
    by_format = {"deepseek": "deepseek_r1", "none": None}.get(model.reasoning_format or "none", model.reasoning_format)
    return model.reasoning_parser or by_format


def _speculation(model: Model, bundle: Bundle | None) -> str | None:
    method, tokens = model.speculative.method, model.speculative.tokens or 3
    if method == "off":
        return None
    config: dict[str, object] = {"method": METHODS[method], "num_speculative_tokens": tokens}
    if method == "ngram":
        config["prompt_lookup_max"] = 4
    elif model.speculative.draft:
        config["model"] = str(bundle.draft.path) if bundle and bundle.draft else model.speculative.draft
    return json.dumps(config)
