"""Reading what a model's own files say about it: their headers and its configuration.

They are read from the disk if the file is here. Otherwise they are fetched by range request, and cached by revision.
"""

import json
import math
from collections.abc import Generator
from contextlib import closing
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
from orchestrator.weights.files import SAFETENSORS_INDEX, WeightFile, Weights, named_quant
from orchestrator.weights.gguf_header import MAX_HEADER_BYTES, Header, read_header

_SAFETENSORS_LENGTH_BYTES = 8  # a safetensors file begins with the length of its header
_GIT_LFS_POINTER_START = b"version "


class Identity(Struct, frozen=True, kw_only=True):
    """An Identity is what a model is, according to its own files."""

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
    """Return what a model is, from its config.json or its GGUF header."""
    if weights.format == "safetensors":
        return _safetensors_identity(weights)
    return _gguf_identity(weights)


def is_at_hand(weights: Weights) -> bool:
    """Return True if a model can be identified and sized without asking the hub."""
    files = list(weights.files)
    if weights.format == "safetensors":
        files = [file for file in files if file.name in ("config.json", SAFETENSORS_INDEX)]
    return all(_local_source(weights, file) for file in files)


def shard_headers(weights: Weights) -> list[Header]:
    """Return the header of each shard of a GGUF. Raise if a header shows that these files are not the whole model."""
    headers = [_header(weights, file, _modified_ns(weights, file)) for file in weights.files]
    for index, header in enumerate(headers):
        _require_named_as_it_says(weights, index, header)
    return headers


def whole_header(weights: Weights) -> Header:
    """Return one header for a GGUF: the first shard's metadata, with every shard's tensors."""
    shards = shard_headers(weights)
    tensors = []
    for shard in shards:
        tensors += shard.tensors
    return Header(shards[0].metadata, tensors)


def read_json(weights: Weights, name: str) -> dict[str, Any]:
    """Return a small JSON file of a safetensors model, or an empty dict if the model has no file of that name."""
    file = next((file for file in weights.files if file.name == name), None)
    if file is None:
        return {}
    data = b""  # a file that is too large is not read, and so is refused below
    if file.size_bytes <= MAX_HEADER_BYTES:
        data = b"".join(_chunks(weights, file))
    try:
        content = json.loads(data)
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise BadInput(Cause.BAD_CONFIG, f"{name} of {weights.label} is not a JSON object.", "Download it again.")
    _cache_if_fetched(weights, file, data)
    return content


def require_indexed_shards(weights: Weights) -> None:
    """Raise if a safetensors model's index names a shard that is not among its files."""
    shard_by_tensor = read_json(weights, SAFETENSORS_INDEX).get("weight_map")
    if not isinstance(shard_by_tensor, dict):
        return
    absent = set(map(str, shard_by_tensor.values())) - {file.name for file in weights.files}
    if absent:
        message = f"{weights.label} lacks the shard {min(absent)}, which its index names."
        raise BadInput(Cause.MISSING_SHARD, message, "Use a copy or a revision that has every shard.")


def require_whole_safetensors(path: Path) -> None:
    """Raise if a file on this disk is shorter than its header says, or is git-lfs's stand-in for the real file."""
    try:
        is_cut_short = _is_cut_short(path)
    except (OSError, ValueError, AttributeError, LookupError, TypeError):
        return  # a header that cannot be read proves nothing about the file's length
    if is_cut_short:
        hint = "Download it again; in a clone, run `git lfs pull`."
        raise BadInput(Cause.MISSING_SHARD, f"{path} is not whole.", hint)


def _require_named_as_it_says(weights: Weights, index: int, header: Header) -> None:
    """Raise if a shard's header gives it another place than its name does, since the names are how shards are found."""
    count = header.metadata.get("split.count")
    own_index = header.metadata.get("split.no", index)
    if not (isinstance(count, int) and isinstance(own_index, int)) or count <= 1:  # merging shards leaves a count of 0
        return
    if (own_index, count) != (index, len(weights.files)):
        message = f"{weights.files[index].name} is shard {own_index + 1} of {count}, but its name does not say so."
        hint = f"Put all {count} shards in one folder under their own names, from NAME-00001-of-{count:05}.gguf on."
        raise BadInput(Cause.MISSING_SHARD, message, hint)


def _is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_SAFETENSORS_LENGTH_BYTES)
        if start == _GIT_LFS_POINTER_START:
            return True
        header_bytes = int.from_bytes(start, "little")
        if header_bytes > MAX_HEADER_BYTES:
            return False
        header = json.loads(file.read(header_bytes))
    data_bytes: int = max(tensor["data_offsets"][1] for tensor in header.values() if "data_offsets" in tensor)
    return path.stat().st_size < _SAFETENSORS_LENGTH_BYTES + header_bytes + data_bytes


def _safetensors_identity(weights: Weights) -> Identity:
    config = read_json(weights, "config.json")
    text_config = config.get("text_config") or config
    quantization = config.get("quantization_config") or {}
    return Identity(
        checkpoint=weights.label,
        size_bytes=weights.size_bytes,
        architecture=config.get("model_type"),
        quant=quantization.get("quant_method") or config.get("torch_dtype"),
        layers=text_config.get("num_hidden_layers"),
        native_ctx=text_config.get("max_position_embeddings"),
        licence=weights.licence,
    )


def _gguf_identity(weights: Weights) -> Identity:
    header = whole_header(weights)
    return Identity(
        checkpoint=weights.label,
        size_bytes=weights.size_bytes,
        architecture=header.architecture,
        quant=named_quant(weights.files[0].name),
        parameters=sum(math.prod(tensor.shape) for tensor in header.tensors),
        layers=header.get("block_count"),
        experts=header.get("expert_count"),
        experts_used=header.get("expert_used_count"),
        native_ctx=header.get("context_length"),
        licence=header.metadata.get("general.license") or weights.licence,
    )


@lru_cache(maxsize=16)
def _header(weights: Weights, file: WeightFile, _version: int) -> Header:
    """Return one shard's header. `_version` is only part of the cache's key, so that a changed file is read again."""
    with closing(_chunks(weights, file)) as chunks:
        header = read_header(chunks, file.size_bytes, file.name)
    _cache_if_fetched(weights, file, header.raw)
    return header


def _modified_ns(weights: Weights, file: WeightFile) -> int:
    """Return when the file was last written, or 0 if it has not been downloaded."""
    if not weights.has(file):
        return 0
    return (weights.folder / file.name).stat().st_mtime_ns


def _chunks(weights: Weights, file: WeightFile) -> Generator[bytes]:
    """Yield a file's bytes from its start, from this machine if it has them and otherwise from the hub."""
    path = _local_source(weights, file)
    if path is None:
        from orchestrator.weights import hub

        yield from hub.read_start(weights, file)
        return
    with path.open("rb") as stream:
        while chunk := stream.read(MIB):
            yield chunk


def _local_source(weights: Weights, file: WeightFile) -> Path | None:
    """Return a local file that begins as this one does: the file itself, its cached start, or a copy of it."""
    if weights.has(file):
        return weights.folder / file.name
    cached_start = _cache_path(weights, file)
    if cached_start.exists():
        return cached_start
    return store.same_file_elsewhere(file)


def _cache_if_fetched(weights: Weights, file: WeightFile, data: bytes) -> None:
    """Keep the start of a file, unless it can already be read on this machine."""
    if _local_source(weights, file) is None:
        write_atomically(_cache_path(weights, file), data)


def _cache_path(weights: Weights, file: WeightFile) -> Path:
    return settings.cache_dir() / "headers" / fingerprint(weights.repo, weights.revision, file)
