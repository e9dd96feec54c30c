"""What vLLM needs on each node, from config.json and the sizes of the safetensors files.

vLLM has no dry run. The KV figure is nonetheless what it allocates, because we pass that figure to it.
"""

from typing import Any

from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.sizing import Sizing, span_of
from orchestrator.engines.vllm.argv import human_number
from orchestrator.errors import BadInput
from orchestrator.registry.schema import Model
from orchestrator.units import MIB, round_up
from orchestrator.weights.files import Bundle, Weights
from orchestrator.weights.read import read_json

# Allowances, not measurements: Python, torch and the device context; then CUDA graphs (0.7 to 1.7 GiB in public logs).
_RUNTIME_MIB, _GRAPHS_MIB = 3072, 2048
_DEFAULT_BATCH_TOKENS = 8192
_BLOCK_TOKENS, _HYBRID_BLOCK_TOKENS = 128, 8448  # at least the largest block seen for each kind of model
_OLD_NAMES = {
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
}


def size(model: Model, bundle: Bundle, flags: Flags) -> Sizing:
    config = _text_config(bundle.main)
    native = config.get("max_position_embeddings")
    asked = flags.number("--max-model-len", human_number) or 0
    ctx_size = asked if asked > 0 else native
    slots = flags.number("--max-num-seqs") or 1
    may_exceed = config.get("rope_scaling") or "--hf-overrides" in flags or "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in model.env
    if native and asked > native and not may_exceed:
        message = f"{model.label} asks for a context of {asked:,}, and the model has {native:,}."
        raise BadInput("context_above_model_limit", message, f"Set ctx_size to {native} or less.")

    nodes = max(len(model.nodes), 1)
    tensor_ranks = flags.number("--tensor-parallel-size") or 1
    ranks = tensor_ranks * (flags.number("--pipeline-parallel-size") or 1)
    cards = max(ranks // nodes, 1)
    kv_bytes, state_bytes = _cache_bytes(config, flags, ctx_size, tensor_ranks)
    if kv_bytes is not None:
        if bundle.draft:  # its layers live in the same pool
            kv_bytes += _cache_bytes(_text_config(bundle.draft), flags, ctx_size, tensor_ranks)[0] or 0
        kv_bytes, state_bytes = (part * slots * tensor_ranks / ranks for part in (kv_bytes, state_bytes))
    if given := flags.number("--kv-cache-memory-bytes", human_number):
        kv_bytes, state_bytes = given, 0

    weights_bytes = _weights_bytes(bundle.main, flags)
    activations = 4 * config.get("intermediate_size", 0) + 16 * config.get("hidden_size", 0)
    batch_tokens = flags.number("--max-num-batched-tokens", human_number) or _DEFAULT_BATCH_TOKENS
    activations *= batch_tokens * 2
    runtime_mib = _RUNTIME_MIB + activations / MIB
    if "--enforce-eager" not in flags:
        runtime_mib += _GRAPHS_MIB
    has_experts = any("expert" in key and value for key, value in config.items())
    sizing = Sizing(
        method="formula",
        weights_mib=weights_bytes / nodes / MIB,
        state_mib=state_bytes * cards / MIB,
        compute_mib=runtime_mib * cards,
        draft_mib=_weights_bytes(bundle.draft, flags) / MIB if bundle.draft else 0,
        floor_mib=model.memory_floor_mib,
        ctx_size=ctx_size,
        native_ctx=native,
        active_bytes=None if has_experts else round(weights_bytes),
        span_tokens=span_of(batch_tokens, config.get("sliding_window"), native),
    )
    if kv_bytes is None:
        sizing = replace(sizing, unknowns=("the KV cache (give --kv-cache-memory-bytes in extra_args)",))
    else:
        sizing = replace(sizing, kv_mib=kv_bytes * cards / MIB)
    each_card = {part: mib / cards for part, mib in sizing.parts.items()}
    return sizing.placed({f"GPU{index}": each_card for index in range(cards)})


def _text_config(weights: Weights) -> dict[str, Any]:
    whole = read_json(weights, "config.json")
    config = whole | (whole.get("text_config") or {})
    return {new: config[old] for new, old in _OLD_NAMES.items() if old in config} | config


def _value_bytes(flags: Flags) -> int:
    return 4 if flags.get("--dtype") in ("float32", "float") else 2


def _weights_bytes(weights: Weights, flags: Flags) -> float:
    index = read_json(weights, "model.safetensors.index.json")
    used = set((index.get("weight_map") or {}).values())
    sizes = {file.name: file.size_bytes for file in weights.files if file.name.endswith(".safetensors")}
    for name in sorted(used - sizes.keys()):
        raise BadInput("missing_shard", f"{weights.label} lacks the shard {name}.", "Use a revision that has it.")
    config = _text_config(weights)
    stored_as = config.get("dtype") or config.get("torch_dtype")
    stored_bytes = sum(sizes[name] for name in used or sizes)
    if stored_as in ("bfloat16", "float16"):  # --dtype may widen them
        return stored_bytes * _value_bytes(flags) // 2
    return stored_bytes


def _cache_bytes(config: dict[str, Any], flags: Flags, ctx_size: int | None, ranks: int) -> tuple[float | None, float]:
    """KV and recurrent state for one sequence on one tensor rank. Sliding layers count as full, which errs high."""
    if not ctx_size or any("mamba" in key or "compress_ratios" in key for key in config):
        return None, 0
    try:
        layers = config["num_hidden_layers"]
        if kinds := config.get("layer_types"):
            linear = kinds.count("linear_attention")
        else:
            linear = layers - layers // config.get("full_attention_interval", 1)
        if rank := config.get("kv_lora_rank"):
            values = rank + config["qk_rope_head_dim"]
        else:
            heads = config["num_attention_heads"]
            head_size = config.get("head_dim") or config["hidden_size"] // heads
            values = 2 * max((config.get("num_key_value_heads") or heads) // ranks, 1) * head_size
        state = 0
        if linear:
            width = config["linear_num_value_heads"] * config["linear_value_head_dim"]
            state = linear * width * (config["linear_key_head_dim"] + 3 * config["linear_conv_kernel_dim"]) * 4
    except (KeyError, TypeError, ZeroDivisionError):
        return None, 0
    kv_type = flags.get("--kv-cache-dtype") or "auto"
    value_bytes = 1 if kv_type.startswith(("fp8", "int8", "nvfp4")) else _value_bytes(flags)
    block = _HYBRID_BLOCK_TOKENS if linear else _BLOCK_TOKENS
    tokens = round_up(ctx_size, block) + block  # vLLM keeps one block for itself
    return (layers - linear) * values * value_bytes * tokens, 2 * state / ranks  # a live state and a cached one
