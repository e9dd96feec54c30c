"""Which safetensors models we convert to GGUF, and where the result lives. `gguf_writer` does the work."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure
from orchestrator.host import processes
from orchestrator.progress import Progress
from orchestrator.runs.records import fingerprint, locked
from orchestrator.weights import bookkeeping
from orchestrator.weights.files import WeightFile, Weights
from orchestrator.weights.gguf_header import Header, Tensor
from orchestrator.weights.read import read_json

USE_A_GGUF = "Point repo at a GGUF build of this model, or serve it with a vLLM engine."
SUFFIX = "-Q8_0.gguf"
_Q8_0_TYPE, _Q8_0_BYTES_PER_WEIGHT = 8, 34 / 32


def conversions_dir() -> Path:
    return settings.models_dir() / "converted"


def lock_file(converted_file: Path) -> Path:
    return settings.models_records_dir() / "locks" / f"{converted_file.parent.name}.lock"


def _target(source: Weights) -> Path:
    version = source.revision or [source.folder, [path.stat().st_mtime_ns for path in source.paths]]
    name = Path(source.repo or source.folder).name
    return conversions_dir() / fingerprint(source.repo, version) / f"{name}{SUFFIX}"


def converted(source: Weights) -> Weights | None:
    path = _target(source)
    if not path.exists():
        return None
    return replace(source, format="gguf", folder=path.parent, files=(WeightFile(path.name, path.stat().st_size),))


def llama_metadata(config: dict[str, Any], label: str) -> dict[str, int | float]:
    """The GGUF keys for a config.json, or a refusal if the conversion would not be faithful."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    problem = None
    if config.get("model_type") != "llama":
        problem = f"is a {config.get('model_type', 'unknown')} model, and only the llama architecture is converted"
    elif rope.get("rope_type", rope.get("type", "default")) != "default":
        problem = "uses rope scaling, which is not converted"
    elif config.get("quantization_config") or config.get("attention_bias") or config.get("mlp_bias"):
        problem = "is quantised or has bias tensors, which are not converted"
    try:
        if problem is None:
            heads = config["num_attention_heads"]
            head_size = config.get("head_dim") or config["hidden_size"] // heads
            return {
                "block_count": config["num_hidden_layers"],
                "context_length": config["max_position_embeddings"],
                "embedding_length": config["hidden_size"],
                "feed_forward_length": config["intermediate_size"],
                "vocab_size": config["vocab_size"],
                "attention.head_count": heads,
                "attention.head_count_kv": config.get("num_key_value_heads") or heads,
                "attention.key_length": head_size,
                "attention.value_length": head_size,
                "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
                "rope.dimension_count": head_size,
                "rope.freq_base": float(rope.get("rope_theta") or config.get("rope_theta", 10000)),
            }
    except KeyError as key:
        problem = f"has no {key} in its config.json"
    raise BadInput(Cause.NOT_CONVERTIBLE, f"{label} has no GGUF and {problem}.", USE_A_GGUF)


def planned_header(source: Weights) -> Header:
    """The header that the conversion will have, near enough to size it before the download."""
    config = read_json(source, "config.json")
    metadata = {f"llama.{key}": value for key, value in llama_metadata(config, source.label).items()}
    stored = sum(file.size_bytes for file in source.files if file.name.endswith(".safetensors"))
    count = stored // (4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2)
    everything = Tensor("output.weight", (count,), _Q8_0_TYPE, round(count * _Q8_0_BYTES_PER_WEIGHT))
    return Header({"general.architecture": "llama", **metadata}, [everything])


def convert(source: Weights, progress: Progress) -> Weights:
    target = _target(source)
    with locked(lock_file(target), f"converting {source.label}", progress):
        if not target.exists():
            progress.working(f"converting {source.label} to GGUF")
            # In a process of its own, so that numpy and the tensors are gone before the server needs the memory.
            argv = processes.python_module("orchestrator.weights.gguf_writer", source.folder, target)
            output = processes.capture(argv, timeout_s=6 * 3600)
            if output.exit_code:
                error = BadInput if output.exit_code == BadInput.exit_code else Failure
                raise error(
                    Cause.NOT_CONVERTIBLE, f"{source.label} was not converted.", USE_A_GGUF, said=output.last_line
                )
            bookkeeping.write_receipt(target, source.repo)
    return converted(source) or source
