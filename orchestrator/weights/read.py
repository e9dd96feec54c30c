"""Headers and configuration of a model, from disk or by range request, cached by revision.

What a model is, in its own files' words.
"""

import json
import math
from collections.abc import Generator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.files import write_atomically
from orchestrator.runs.records import fingerprint
from orchestrator.units import MIB
from orchestrator.weights import store
from orchestrator.weights.files import WeightFile, Weights, quant_of
from orchestrator.weights.gguf_header import MAX_HEADER_BYTES, Header, read_header


def shard_headers(weights: Weights) -> list[Header]:
    return [_header(weights, file, _modified_ns(weights, file)) for file in weights.files]


def whole_header(weights: Weights) -> Header:
    """The first shard's metadata with every shard's tensors."""
    shards = shard_headers(weights)
    return Header(shards[0].metadata, [tensor for shard in shards for tensor in shard.tensors])


def read_json(weights: Weights, name: str) -> dict[str, Any]:
    """A small JSON file of a safetensors model, or an empty dict if it has none of that name."""
    file = next((file for file in weights.files if file.name == name), None)
    if file is None:
        return {}
    data = b"".join(_chunks(weights, file)) if file.size_bytes <= MAX_HEADER_BYTES else b""
    try:
        found = json.loads(data)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise BadInput(Cause.BAD_CONFIG, f"{name} of {weights.label} is not a JSON object.", "Download it again.")
    _remember(weights, file, data)
    return found


def require_whole_safetensors(path: Path) -> None:
    """Refuse a file on this disk that is shorter than its header says, or that is git-lfs's stand-in for one."""
    stated_bytes = 0
    with suppress(OSError, ValueError, AttributeError, LookupError, TypeError), path.open("rb") as file:
        start = file.read(8)
        header_bytes = int.from_bytes(start, "little")
        if start == b"version ":
            stated_bytes = header_bytes
        elif header_bytes <= MAX_HEADER_BYTES:
            tensors = json.loads(file.read(header_bytes)).values()
            stated_bytes = 8 + header_bytes + max(one["data_offsets"][1] for one in tensors if "data_offsets" in one)
    if stated_bytes and stated_bytes > path.stat().st_size:
        raise BadInput(
            Cause.MISSING_SHARD, f"{path} is not whole.", "Download it again; in a clone, run `git lfs pull`."
        )


def _modified_ns(weights: Weights, file: WeightFile) -> int:
    return (weights.folder / file.name).stat().st_mtime_ns if weights.has(file) else 0


@lru_cache(maxsize=16)
def _header(weights: Weights, file: WeightFile, _version: int) -> Header:
    with closing(_chunks(weights, file)) as chunks:
        header = read_header(chunks, file.size_bytes, file.name)
    _remember(weights, file, header.raw)
    return header


def _cached(weights: Weights, file: WeightFile) -> Path:
    return settings.cache_dir() / "headers" / fingerprint(weights.repo, weights.revision, file)


def _remember(weights: Weights, file: WeightFile, data: bytes) -> None:
    if not (weights.has(file) or _cached(weights, file).exists() or store.same_file_elsewhere(file)):
        write_atomically(_cached(weights, file), data)


def _chunks(weights: Weights, file: WeightFile) -> Generator[bytes]:
    path = weights.folder / file.name if weights.has(file) else _cached(weights, file)
    if not path.exists():
        path = store.same_file_elsewhere(file) or path
    if path.exists():
        with path.open("rb") as stream:
            yield from iter(lambda: stream.read(MIB), b"")
    else:
        from orchestrator.weights import hub

        yield from hub.read_start(weights, file)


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
