"""Write stand-ins for GGUF files: a header, with a sparse hole where the weights would be.

A dry run reads only headers, so a stand-in serves it as well as 97 GB that are not downloaded yet.
"""

import struct
from pathlib import Path

from orchestrator.units import round_up
from orchestrator.weights.files import Weights
from orchestrator.weights.gguf_header import Header, Tensor
from orchestrator.weights.read import shard_headers

_DEFAULT_ALIGNMENT = 32


def write_stand_ins(weights: Weights, folder: Path) -> list[Path]:
    """Write a stand-in for each shard into a folder, and return their paths."""
    paths = []
    for file, header in zip(weights.files, shard_headers(weights), strict=True):
        paths.append(write_sparse(folder / Path(file.name).name, header.raw, file.size_bytes))
    return paths


def write_with_fewer_tokens(weights: Weights, folder: Path, vocabulary: int, tokens: int) -> list[Path]:
    """Write stand-ins in which each tensor with a row for all of the `vocabulary` has only so many `tokens`."""
    paths = []
    for file, header in zip(weights.files, shard_headers(weights), strict=True):
        alignment = header.metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        raw = _before_the_tensors(header)
        offset = 0
        for tensor in header.tensors:
            if tensor.shape[-1:] == (vocabulary,):
                row_bytes = tensor.size_bytes // vocabulary
                tensor = Tensor(tensor.name, (*tensor.shape[:-1], tokens), tensor.type_id, row_bytes * tokens)
            raw += tensor_description(tensor, offset)
            offset += round_up(tensor.size_bytes, alignment)
        paths.append(write_sparse(folder / Path(file.name).name, raw, round_up(len(raw), alignment) + offset))
    return paths


def _before_the_tensors(header: Header) -> bytearray:
    """Return a header's bytes up to its list of tensors, which is its last part."""
    list_bytes = sum(len(tensor_description(tensor, 0)) for tensor in header.tensors)
    return bytearray(header.raw[: len(header.raw) - list_bytes])


def tensor_description(tensor: Tensor, offset: int) -> bytes:
    """Return a tensor as a header lists it."""
    name = tensor.name.encode()
    dimensions = len(tensor.shape)
    layout = f"<Q{len(name)}sI{dimensions}QIQ"
    return struct.pack(layout, len(name), name, dimensions, *tensor.shape, tensor.type_id, offset)


def write_sparse(path: Path, start: bytes | bytearray, size_bytes: int) -> Path:
    """Write a file of this size that has only zeros after its start."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size_bytes)
    return path
