"""Turn a registry entry into the flags of `vllm serve`, and read the settings in force back from those flags."""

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
    require_nothink_is_off,
    thinking_switch_in,
    user_flags,
    without_thinking,
    words_of_flags,
)
from orchestrator.engines.sizing import Allowance
from orchestrator.errors import BadInput
from orchestrator.registry.schema import NOTHINK, VECTOR_KINDS, Entry
from orchestrator.units import MIB, MIB_PER_GIB
from orchestrator.weights.files import Bundle

SERVED_NAMES = "--served-model-name"  # it answers to each, and reports the first
ORIGINS = "--allowed-origins"
KV_BYTES = "--kv-cache-memory-bytes"
UTILISATION = "--gpu-memory-utilization"
UTILISATION_GIB = "--gpu-memory-utilization-gb"  # only patched builds have it, and there it overrules the other
POOL_FLAGS = (KV_BYTES, UTILISATION_GIB, UTILISATION)  # the first that is given decides the size of the KV pool
SPECULATION = "--speculative-config"
_TEMPLATE_KWARGS = "--default-chat-template-kwargs"
_BACK_END_FLAGS = ("--distributed-executor-backend", "--data-parallel-backend")

ALWAYS_GIVEN = ("--enable-prompt-tokens-details", "--enable-tokenizer-info-endpoint")
REACH_FILES_OR_TOOLS = ("--allowed-local-media-path", "--tool-server")

# Our name for each method of speculation, and vLLM's.
METHODS = {
    "draft": "draft_model",
    "mtp": "mtp",
    "dflash": "dflash",
    "dspark": "dspark",
    "eagle3": "eagle3",
    "ngram": "ngram",
}
DEFAULT_SLOTS = 4  # vLLM's own 256 would cost gigabytes of logits, graphs and recurrent states
_DEFAULT_DRAFT_TOKENS = 3
# What "model" may hold in place of a drafter. As methods, these take no drafter either.
_NOT_DRAFTERS = ("ngram", "[ngram]", "ngram_gpu", "suffix", "extract_hidden_states", "custom_class")
_MOST_UTILISATION_PERCENT = 97

# Our name for each sampling key, and vLLM's.
_SAMPLING_FIELDS = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
# Keys whose value goes to one flag as it is.
_PLAIN_FLAGS = {"host": "--host", "port": "--port", "batch_size": "--max-num-batched-tokens"}

# `Engine` explains the next four tables.
KEYS = {
    **_PLAIN_FLAGS,
    "aliases": SERVED_NAMES,
    "allowed_origins": ORIGINS,
    "ctx_size": "--max-model-len",
    "n_parallel": "--max-num-seqs",
    "chat_template_file": "--chat-template",
    "reasoning_effort": f"{_TEMPLATE_KWARGS} reasoning_effort",
    "tool_parser": "--tool-call-parser|--enable-auto-tool-choice",
    "speculative.method": SPECULATION,
    "speculative.draft": f"{SPECULATION} model",
    "speculative.tokens": f"{SPECULATION} num_speculative_tokens",
    "cache_type_k": "--kv-cache-dtype",
    "cache_type_v": "--kv-cache-dtype",
    "reasoning_format": "--reasoning-parser",
    "reasoning_parser": "--reasoning-parser",
    "threads": "",
    "reasoning": "",
    "reasoning_budget": "",
    "nodes": "",
    "node_env": "",
    **{f"sampling.{key}": f"--override-generation-config {field}" for key, field in _SAMPLING_FIELDS.items()},
}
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
    SPECULATION: "speculation as {}",
    "--enable-prompt-tokens-details": "",
    "--enable-tokenizer-info-endpoint": "",
}

_OTHER_SPELLINGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpb": "--data-parallel-backend",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-asc": "--api-server-count",
    "-sc": SPECULATION,
    "--speculative": SPECULATION,
    "--spec-method": f"{SPECULATION}.method",
    "--spec-model": f"{SPECULATION}.model",
    "--spec-tokens": f"{SPECULATION}.num_speculative_tokens",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-q": "--quantization",
    "--ho": "--host",
    "--hos": "--host",
    "--device-memory-utilization": UTILISATION,
    "--no-enable-prefix-caching": "--enable-prefix-caching",
}
# vLLM takes the start of any flag for the whole of it. We read these flags, so we must know their abbreviations too.
_MAY_BE_ABBREVIATED = (
    KV_BYTES,
    UTILISATION,
    "--kv-cache-dtype",
    "--max-model-len",
    "--max-num-seqs",
    "--max-num-batched-tokens",
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--data-parallel-size",
    SPECULATION,
    "--cpu-offload-gb",
    "--cpu-offload-params",
    "--offload-group-size",
    "--kv-offloading-size",
    "--kv-transfer-config",
    "--num-gpu-blocks-override",
    "--mm-processor-cache-gb",
    "--enable-lora",
    "--enable-sleep-mode",
    "--api-key",
    HUB_TOKEN,
)


# Writing the flags


def serve_flags(entry: Entry, bundle: Bundle | None = None) -> Flags:
    """Return an entry's flags: those that its keys stand for, overruled by its `extra_args`.

    The flags for memory are left to `with_memory`, since they depend on the fit.
    """
    extra = user_flags(entry, canonical).without(HUB_TOKEN)
    words = [SERVED_NAMES, *entry.served_names, *words_of_flags(_flag_values(entry, extra)), *ALWAYS_GIVEN]
    if entry.tool_parser:
        words.append("--enable-auto-tool-choice")
    flags = Flags(words, canonical, entry.label).then(*extra.words).folded()
    flags = flags.with_json(_TEMPLATE_KWARGS, _template_kwargs(entry, flags.json(_TEMPLATE_KWARGS)))
    flags = _with_local_drafter(flags, entry, bundle)
    flags = flags.without(*ray_flags_to_drop(entry))

    knobs = knobs_of(entry, flags)
    require_nothink_is_off(entry, knobs.reasoning)
    if knobs.reasoning_budget is not None and "--reasoning-parser" not in flags:
        raise flags.error("vLLM takes a reasoning budget only with a parser.", 'Set reasoning_parser, such as "qwen3".')
    return flags


def ray_flags_to_drop(entry: Entry) -> list[str]:
    """Return the flags of an entry with nodes that ask for Ray. vLLM refuses it beside --nnodes."""
    if len(entry.nodes) < 2:
        return []
    extra = user_flags(entry, canonical)
    return [flag for flag in _BACK_END_FLAGS if extra.get(flag) == "ray"]


def with_memory(flags: Flags, allowance: Allowance | None) -> Flags:
    """Return the flags with the KV cache's bytes and the utilisation added, unless the user has given them.

    Both are needed, since vLLM checks the utilisation against free memory even when it is given the bytes. The
    bytes alone decide what it takes, so the utilisation is the least that it needs.
    """
    if UTILISATION in flags or UTILISATION_GIB in flags:  # our bytes would overrule it
        return flags
    planned: dict[str, object] = {KV_BYTES: "<from the fit>", UTILISATION: "<from the fit>"}
    if allowance:
        card = allowance.sizing.first_card  # both flags are for one GPU
        pool_mib = card.get("kv", 0) + card.get("state", 0)
        percent = math.floor(100 * (sum(card.values()) - card.get("margin", 0)) / allowance.pool_total_mib)
        planned[KV_BYTES] = math.ceil(pool_mib * MIB) or None
        planned[UTILISATION] = f"{min(max(percent, 1), _MOST_UTILISATION_PERCENT) / 100:.2f}"
    if KV_BYTES in flags:
        del planned[KV_BYTES]
    return flags.then(*words_of_flags(planned))


def _flag_values(entry: Entry, extra: Flags) -> dict[str, object]:
    """Return the value that the entry's keys give to each flag. A flag whose value is None is not passed."""
    values: dict[str, object] = {
        **{flag: getattr(entry, key) for key, flag in _PLAIN_FLAGS.items()},
        ORIGINS: json.dumps(entry.allowed_origins),  # without this, older releases of vLLM let every page in
        "--max-model-len": entry.ctx_size or None,
        "--max-num-seqs": entry.slots if entry.n_parallel else DEFAULT_SLOTS,
        "--kv-cache-dtype": _kv_type(entry),
        "--chat-template": entry.chat_template_file,
        "--reasoning-parser": _reasoning_parser(entry),
        "--tool-call-parser": entry.tool_parser,
        "--override-generation-config": _sampling_json(entry),
        SPECULATION: _speculation_json(entry),
    }
    if entry.kind in VECTOR_KINDS:
        values["--runner"] = "pooling"
    if entry.nodes and "--pipeline-parallel-size" not in extra and "--data-parallel-size" not in extra:
        values["--tensor-parallel-size"] = len(entry.nodes)
    return values


def _template_kwargs(entry: Entry, given: dict[str, Any]) -> dict[str, Any]:
    """Return the chat template's arguments: those that the entry's keys set, and then those `given` in `extra_args`."""
    if entry.reasoning_beats_args:
        given = without_thinking(given)
    reasoning = entry.reasoning
    if reasoning is None and entry.name.endswith(NOTHINK):
        reasoning = "off"
    kwargs: dict[str, Any] = {}
    if entry.reasoning_effort:
        kwargs["reasoning_effort"] = entry.reasoning_effort
    if reasoning in ("on", "off") and thinking_switch_in(given) is None:
        kwargs["enable_thinking"] = reasoning == "on"
    return kwargs | given


def _kv_type(entry: Entry) -> str | None:
    types = {name.lower() for name in (entry.cache_type_k, entry.cache_type_v) if name}
    if not types:
        return None
    if len(types) > 1:
        raise _no_equivalent(entry, "different types for K and V", "Give both the same type.")
    kv_type = types.pop()
    if re.match(r"[it]?q\d", kv_type):  # llama.cpp's quantised types, such as q8_0
        raise _no_equivalent(entry, f"the KV type {kv_type}", 'Its 8-bit cache is cache_type_k = "fp8".')
    if kv_type in ("f16", "bf16"):  # vLLM takes a 16-bit type by name only if it is the model's own
        return "auto"
    return kv_type


def _reasoning_parser(entry: Entry) -> str | None:
    if entry.reasoning_parser:
        return entry.reasoning_parser
    reasoning_format = entry.reasoning_format
    if not reasoning_format or reasoning_format == "none":
        return None
    if reasoning_format in ("auto", "deepseek-legacy"):
        raise _no_equivalent(entry, f"reasoning_format {reasoning_format}", "Name a reasoning_parser instead.")
    if reasoning_format == "deepseek":
        return "deepseek_r1"
    return reasoning_format


def _sampling_json(entry: Entry) -> str | None:
    sampling = {}
    for key, field in _SAMPLING_FIELDS.items():
        value = getattr(entry.sampling, key)
        if value is not None:
            sampling[field] = value
    return json.dumps(sampling) if sampling else None


def _speculation_json(entry: Entry) -> str | None:
    speculative = entry.speculative
    if speculative.method == "off":
        return None
    config: dict[str, object] = {
        "method": METHODS[speculative.method],
        "num_speculative_tokens": speculative.tokens or _DEFAULT_DRAFT_TOKENS,
    }
    if speculative.method == "ngram":
        config["prompt_lookup_max"] = 4
    elif speculative.draft:
        config["model"] = speculative.draft
    return json.dumps(config)


def _with_local_drafter(flags: Flags, entry: Entry, bundle: Bundle | None) -> Flags:
    """Return the flags with the drafter named by its folder, so that vLLM loads the files that we sized."""
    drafter = drafter_named_in(flags)
    if drafter is None:
        return flags
    config = flags.json(SPECULATION)
    if bundle and bundle.draft:
        return flags.with_json(SPECULATION, config | {"model": str(bundle.draft.path)})
    if drafter in (entry.repo, entry.file) and _speculation_method(flags) in ("mtp", "dspark"):
        del config["model"]  # vLLM then takes the head from the weights that it has loaded
        return flags.with_json(SPECULATION, config)
    return flags


def _no_equivalent(entry: Entry, what: str, hint: str) -> BadInput:
    return BadInput(Cause.NO_EQUIVALENT, f"{entry.label}: vLLM has no equivalent of {what}.", hint)


# Reading the flags


def canonical(flag: str) -> str:
    """Return the one name for every spelling of a flag. What follows a dot is a JSON key, and keeps its underscores."""
    name, dot, json_keys = flag.partition(".")
    name = name.replace("_", "-")
    completions = [whole for whole in _MAY_BE_ABBREVIATED if whole.startswith(name)]
    if len(completions) == 1 and "-" in name[2:]:
        return completions[0] + dot + json_keys
    return _OTHER_SPELLINGS.get(name, name) + dot + json_keys


def knobs_of(entry: Entry, flags: Flags) -> Knobs:
    """Return the settings that a server with these flags will run with."""
    reasoning = thinking_switch_in(flags.json(_TEMPLATE_KWARGS)) or "auto"
    ctx_size = context_asked_for(flags)
    return Knobs(
        host=flags.get("--host") or "",
        port=flags.number("--port") or 0,
        model_id=flags.get(SERVED_NAMES) or "",
        reasoning=reasoning,
        reasoning_budget=budget_in_force(reasoning, entry.reasoning_budget),
        ctx_size=ctx_size,
        ctx_per_slot=ctx_size,
        slots=flags.number("--max-num-seqs"),
        kv_types=(flags.get("--kv-cache-dtype") or "auto",),
        template_file=flags.get("--chat-template"),
        speculative=_speculation_method(flags),
    )


def human_number(text: str) -> int:
    """Parse a number as vLLM does: 1k is 1,000, 1K is 1,024, and `auto` is -1."""
    if text.lower() == "auto":
        return -1
    match = re.fullmatch(r"([\d.]+)([kmgKMG])", text)
    if not match:
        return int(text)
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    exponent = {"k": 1, "m": 2, "g": 3}[suffix.lower()]
    return int(float(number) * base**exponent)


def context_asked_for(flags: Flags) -> int | None:
    """Return the context that the flags ask for, or None if they leave it to vLLM."""
    ctx_size = flags.number("--max-model-len", human_number)
    if ctx_size is None or ctx_size <= 0:
        return None
    return ctx_size


def fits_its_own_context(flags: Flags) -> bool:
    """Return True if vLLM is to choose the longest context that its KV pool holds."""
    return flags.number("--max-model-len", human_number) == -1


def batch_asked_for(flags: Flags) -> int | None:
    """Return the tokens in a batch that the flags ask for, or None if they leave it to vLLM."""
    return flags.number("--max-num-batched-tokens", human_number)


def parallel_ranks(flags: Flags, *kinds: str) -> int:
    """Return how many ranks these kinds of parallelism make together. A kind is a word such as "tensor"."""
    return math.prod(flags.number(f"--{kind}-parallel-size") or 1 for kind in kinds)


def utilisation_of(flags: Flags) -> float | None:
    """Return the share of each device that the flags give to vLLM, or None if they give none."""
    text = flags.get(UTILISATION)
    if text is None:
        return None
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise flags.error(f"{UTILISATION} needs a share between 0 and 1, not {text!r}.")


def value_bytes_of(flags: Flags) -> int:
    """Return the bytes of one number in the type that the model computes in."""
    return 4 if flags.get("--dtype") in ("float32", "float") else 2


def gib_as_mib(flags: Flags, flag: str) -> float | None:
    """Return the MiB that a flag gives in GiB, or None if the flag is not given."""
    text = flags.get(flag)
    if text is None:
        return None
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * MIB_PER_GIB
    raise flags.error(f"{flag} needs a number of GiB, not {text!r}.")


def whole_requests_of(entry: Entry, flags: Flags) -> int | None:
    """Return how many requests the user has asked to run at once, or None if that is left to us or to vLLM."""
    if entry.slots or "--max-num-seqs" in user_flags(entry, canonical):
        return flags.number("--max-num-seqs")
    return None


def speculation_of(flags: Flags) -> dict[str, Any]:
    """Return the configuration of speculation. vLLM takes its keys with hyphens too."""
    return {key.replace("-", "_"): value for key, value in flags.json(SPECULATION).items()}


def drafter_named_in(flags: Flags) -> str | None:
    """Return the repository or the folder of the drafter that vLLM would load, if any."""
    config = speculation_of(flags)
    model = config.get("model")
    if not model or model in _NOT_DRAFTERS or config.get("method") in _NOT_DRAFTERS:
        return None
    return str(model)


def draft_tokens_of(flags: Flags) -> int:
    """Return how many tokens are drafted in each step."""
    tokens = speculation_of(flags).get("num_speculative_tokens") or 0
    if not str(tokens).isdecimal():
        raise flags.error(f"num_speculative_tokens needs a whole number, not {tokens!r}.")
    return int(tokens)


def _speculation_method(flags: Flags) -> str:
    """Return our name for the method of speculation in the flags, or vLLM's name if we have none for it."""
    if SPECULATION not in flags:
        return "off"
    vllm_name = str(flags.json(SPECULATION).get("method", "draft"))
    for our_name in METHODS:
        if our_name in vllm_name:  # vLLM has longer names too, such as deepseek_mtp
            return our_name
    return vllm_name
