"""What a model is, in its own files' words."""

import math

from msgspec import Struct

from orchestrator.weights.choose import quant_of
from orchestrator.weights.files import Weights
from orchestrator.weights.read import read_json, whole_header


class Identity(Struct, frozen=True, kw_only=True):
    checkpoint: str
    size_bytes: int
    architecture: str | None = None
    quant: str | None = None
    parameters: int | None = None
    layers: int | None = None
    experts: int | None = None
    experts_used: int | None = None
    native_ctx: int | None = None
    licence: str | None = None


def identify(weights: Weights) -> Identity:
    if weights.format == "safetensors":
        config = read_json(weights, "config.json")
        text = config.get("text_config") or config
        return Identity(
            checkpoint=weights.label,
            size_bytes=weights.size_bytes,
            architecture=config.get("model_type"),
            quant=(config.get("quantization_config") or {}).get("quant_method") or config.get("torch_dtype"),
            layers=text.get("num_hidden_layers"),
            native_ctx=text.get("max_position_embeddings"),
            licence=weights.licence,
        )
    header = whole_header(weights)
    return Identity(
        checkpoint=weights.label,
        size_bytes=weights.size_bytes,
        architecture=header.architecture,
        quant=quant_of(weights.files[0].name),
        parameters=sum(math.prod(tensor.shape) for tensor in header.tensors),
        layers=header.get("block_count"),
        experts=header.get("expert_count"),
        experts_used=header.get("expert_used_count"),
        native_ctx=header.get("context_length"),
        licence=header.metadata.get("general.license") or weights.licence,
    )
