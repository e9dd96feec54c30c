"""A registry entry as `vllm serve` flags."""

import json
import math
import re
from contextlib import suppress
from typing import Any

from orchestrator.causes import Cause
from orchestrator.engines.base import Knobs, budget_in_force
from orchestrator.engines.flags import (
    HUB_TOKEN,
    Flags,
    pairs,
    require_nothink_is_off,
    thinking_in,
    user_flags,
    without_thinking,
)
from orchestrator.engines.sizing import Allowance
from orchestrator.errors import BadInput
from orchestrator.registry.schema import NOTHINK, VECTOR_KINDS, Entry
from orchestrator.units import MIB
from orchestrator.weights.files import Bundle

KWARGS = "--default-chat-template-kwargs"
ORIGINS = "--allowed-origins"
REACH_FILES_OR_TOOLS = ("--allowed-local-media-path", "--tool-server")
KV_BYTES, UTILISATION = "--kv-cache-memory-bytes", "--gpu-memory-utilization"
METHODS = {"draft": "draft_model", "mtp": "mtp", "dspark": "dspark", "eagle3": "eagle3", "ngram": "ngram"}
DEFAULT_SLOTS = 4  # vLLM's own 256 would plan a cache that no box holds

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
# Keys whose value goes to one flag as it is.
_PLAIN_FLAGS = {"host": "--host", "port": "--port", "batch_size": "--max-num-batched-tokens"}
KEYS = {  # see `Engine.keys`
    **_PLAIN_FLAGS,
    "allowed_origins": ORIGINS,
    "ctx_size": "--max-model-len",
    "n_parallel": "--max-num-seqs",
    "chat_template_file": "--chat-template",
    "reasoning_effort": f"{KWARGS} reasoning_effort",
    "tool_parser": "--tool-call-parser|--enable-auto-tool-choice",
    "speculative.method": "--speculative-config",
    "speculative.draft": "--speculative-config model",
    "speculative.tokens": "--speculative-config num_speculative_tokens",
    **dict.fromkeys(("cache_type_k", "cache_type_v"), "--kv-cache-dtype"),
    **dict.fromkeys(("reasoning_format", "reasoning_parser"), "--reasoning-parser"),
    **dict.fromkeys(("threads", "reasoning", "reasoning_budget", "nodes", "node_env"), ""),
    **{f"sampling.{key}": f"--override-generation-config {field}" for key, field in _SAMPLING.items()},
}
FLAG_GROUPS = {"speculative": "spec|draft", "reasoning": "reasoning$|template-kwargs"}
FLAG_WORDS = {
    "--max-model-len": "a context of {} tokens",
    "--max-num-seqs": "parallel requests: {}",
    "--max-num-batched-tokens": "a batch of {} tokens",
    "--kv-cache-dtype": "KV cache in {}",
    "--tensor-parallel-size": "tensors split over {} GPUs",
    "--pipeline-parallel-size": "layers split over {} GPUs",
    "--dtype": "computing in {}",
    "--enforce-eager": "no compiled graphs",
    "--chat-template": "the chat template {}",
    "--reasoning-parser": "the reasoning parser {}",
    "--tool-call-parser": "the tool parser {}",
    "--enable-auto-tool-choice": "",
    "--speculative-config": "speculation as {}",
    "--enable-prompt-tokens-details": "",
    "--enable-tokenizer-info-endpoint": "",
}

_CANONICAL = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-q": "--quantization",
    **dict.fromkeys(("--ho", "--hos"), "--host"),
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--no-enable-prefix-caching": "--enable-prefix-caching",
}
# vLLM takes the start of any flag for the whole. These are the ones that we read.
_ABBREVIATED = (
    *(KV_BYTES, UTILISATION, "--kv-cache-dtype", "--max-model-len", "--max-num-seqs", "--max-num-batched-tokens"),
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--api-key", HUB_TOKEN),
)
INSTEAD_OF = {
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


def canonical(flag: str) -> str:
    """What follows a dot is a JSON key, and keeps its underscores."""
    flag, dot, keys = flag.partition(".")
    flag = flag.replace("_", "-")
    meant = [whole for whole in _ABBREVIATED if whole.startswith(flag)]
    if len(meant) == 1 and "-" in flag[2:]:
        return meant[0] + dot + keys
    return _CANONICAL.get(flag, flag) + dot + keys


def human_number(text: str) -> int:
    """A number as vLLM reads it: 1k is 1,000, 1K is 1,024, and `auto` is -1."""
    match = re.fullmatch(r"([\d.]+)([kmgKMG])", text)
    if not match:
        return -1 if text.lower() == "auto" else int(text)
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return int(float(number) * base ** {"k": 1, "m": 2, "g": 3}[suffix.lower()])


def fits_its_own_context(flags: Flags) -> bool:
    return flags.number("--max-model-len", human_number) == -1


def utilisation_of(flags: Flags) -> float | None:
    text = flags.get(UTILISATION)
    if text is None:
        return None
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise flags.error(f"{UTILISATION} needs a share between 0 and 1, not {text!r}.")


def serve_flags(model: Entry, bundle: Bundle | None = None) -> Flags:
    extra = user_flags(model, canonical).without(HUB_TOKEN)
    sampling = {name: getattr(model.sampling, key) for key, name in _SAMPLING.items()}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    values: dict[str, object] = {
        "--served-model-name": model.name,
        **{flag: getattr(model, key) for key, flag in _PLAIN_FLAGS.items()},
        ORIGINS: json.dumps(model.allowed_origins),  # older releases let every page in
        "--max-model-len": model.ctx_size or None,
        "--max-num-seqs": model.slots if model.n_parallel else DEFAULT_SLOTS,
        "--kv-cache-dtype": _kv_type(model),
        "--chat-template": model.chat_template_file,
        "--reasoning-parser": _parser(model),
        "--tool-call-parser": model.tool_parser,
        "--override-generation-config": json.dumps(sampling) if sampling else None,
        "--speculative-config": _speculation(model, bundle),
    }
    if model.kind in VECTOR_KINDS:
        values["--runner"] = "pooling"
    if model.nodes and "--pipeline-parallel-size" not in extra and "--data-parallel-size" not in extra:
        values["--tensor-parallel-size"] = len(model.nodes)
    words = [*pairs(values), "--enable-prompt-tokens-details", "--enable-tokenizer-info-endpoint"]
    words += ["--enable-auto-tool-choice"] * bool(model.tool_parser)
    flags = Flags(words, canonical, model.label).then(*extra.words).folded()
    flags = flags.with_json(KWARGS, _template_kwargs(model, flags.json(KWARGS)))
    knobs = knobs_of(model, flags)
    require_nothink_is_off(model, knobs.reasoning)
    if knobs.reasoning_budget is not None and "--reasoning-parser" not in flags:
        raise flags.error("vLLM takes a reasoning budget only with a parser.", 'Set reasoning_parser, such as "qwen3".')
    return flags


def _template_kwargs(model: Entry, users: dict[str, Any]) -> dict[str, Any]:
    if model.reasoning_beats_args:
        users = without_thinking(users)
    reasoning = model.reasoning
    if reasoning is None and model.name.endswith(NOTHINK):
        reasoning = "off"
    kwargs: dict[str, Any] = {}
    if model.reasoning_effort:
        kwargs["reasoning_effort"] = model.reasoning_effort
    if reasoning in ("on", "off") and thinking_in(users) is None:
        kwargs["enable_thinking"] = reasoning == "on"
    return kwargs | users


def with_memory(flags: Flags, allowance: Allowance | None) -> Flags:
    """Add the KV bytes and the utilisation. vLLM checks the second against free memory even given the first."""
    if UTILISATION in flags:  # the bytes would overrule it
        return flags
    kv_bytes: object = "<from the fit>"
    utilisation = kv_bytes
    if allowance:
        sizing = allowance.sizing
        cards = max(len(sizing.card_mib), 1)  # both flags are per GPU
        kv_bytes = math.ceil(((sizing.kv_mib or 0) + (sizing.state_mib or 0)) * MIB / cards) or None
        percent = math.ceil(100 * sizing.need_mib / cards / allowance.pool_total_mib)
        utilisation = f"{min(percent, 97) / 100:.2f}"
    planned = {KV_BYTES: kv_bytes, UTILISATION: utilisation}
    return flags.then(*pairs({name: value for name, value in planned.items() if name not in flags}))


def knobs_of(model: Entry, flags: Flags) -> Knobs:
    reasoning = thinking_in(flags.json(KWARGS)) or "auto"
    ctx_size = max(flags.number("--max-model-len", human_number) or 0, 0) or None
    method = "off"
    if "--speculative-config" in flags:
        method = str(flags.json("--speculative-config").get("method", "draft"))
    return Knobs(
        host=flags.get("--host") or "",
        port=flags.number("--port") or 0,
        model_id=flags.get("--served-model-name") or "",
        reasoning=reasoning,
        reasoning_budget=budget_in_force(reasoning, model.reasoning_budget),
        ctx_size=ctx_size,
        ctx_per_slot=ctx_size,
        slots=flags.number("--max-num-seqs"),
        kv_types=(flags.get("--kv-cache-dtype") or "auto",),
        template_file=flags.get("--chat-template"),
        speculative=next((ours for ours in METHODS if ours in method), method),
    )


def _no_equivalent(model: Entry, what: str, hint: str) -> BadInput:
    return BadInput(Cause.NO_EQUIVALENT, f"{model.label}: vLLM has no equivalent of {what}.", hint)


def _kv_type(model: Entry) -> str | None:
    types = {name.lower() for name in (model.cache_type_k, model.cache_type_v) if name}
    if len(types) > 1:
        raise _no_equivalent(model, "different types for K and V", "Give both the same type.")
    for name in types:
        if re.match(r"[it]?q\d", name):
            raise _no_equivalent(model, f"the KV type {name}", 'Its 8-bit cache is cache_type_k = "fp8".')
        return _KV_TYPES.get(name, name)
    return None


def _parser(model: Entry) -> str | None:
    if model.reasoning_format in ("auto", "deepseek-legacy") and not model.reasoning_parser:
        raise _no_equivalent(model, f"reasoning_format {model.reasoning_format}", "Name a reasoning_parser instead.")
    by_format = {"deepseek": "deepseek_r1", "none": None}.get(model.reasoning_format or "none", model.reasoning_format)
    return model.reasoning_parser or by_format


def _speculation(model: Entry, bundle: Bundle | None) -> str | None:
    method, tokens = model.speculative.method, model.speculative.tokens or 3
    if method == "off":
        return None
    config: dict[str, object] = {"method": METHODS[method], "num_speculative_tokens": tokens}
    if method == "ngram":
        config["prompt_lookup_max"] = 4
    elif model.speculative.draft:
        config["model"] = str(bundle.draft.path) if bundle and bundle.draft else model.speculative.draft
    return json.dumps(config)
