"""A safetensors model as vLLM reads it: the configuration of its language model, and the bytes of its weights."""

from typing import Any

from orchestrator.causes import Cause
from orchestrator.engines.vllm.layers import Config
from orchestrator.errors import BadInput
from orchestrator.weights.files import Weights
from orchestrator.weights.read import read_json, require_whole_safetensors

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_OLD_NAMES = {
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
}


def text_config(weights: Weights, overrides: dict[str, Any]) -> Config:
    """With the keys of the whole model behind its own."""
    config = read_json(weights, "config.json")
    for key in _NESTED:
        for inner in (config.get(key), overrides.get(key)):
            if isinstance(inner, dict):
                config = config | inner
    config |= {key: value for key, value in overrides.items() if key not in _NESTED}
    return {new: config[old] for new, old in _OLD_NAMES.items() if old in config} | config


def has_an_encoder(config: Config) -> bool:
    return any(config.get(key) for key in ("vision_config", "audio_config"))


def weights_bytes(weights: Weights, value_bytes: int) -> float:
    """Quantised weights stay as they are stored. `--dtype` may widen others."""
    index = read_json(weights, "model.safetensors.index.json")
    used = set((index.get("weight_map") or {}).values())
    sizes = {file.name: file.size_bytes for file in weights.files if file.name.endswith(".safetensors")}
    for name in sorted(used - sizes.keys()):
        raise BadInput(Cause.MISSING_SHARD, f"{weights.label} lacks the shard {name}.", "Use a revision that has it.")
    for name in sizes:
        require_whole_safetensors(weights.folder / name)
    config = text_config(weights, {})
    stored_bytes = sum(size for name, size in sizes.items() if name in used or not used or "/" in name)
    is_16_bit = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    return stored_bytes * value_bytes // 2 if is_16_bit and not config.get("quantization_config") else stored_bytes
