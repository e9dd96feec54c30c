"""A GGUF header, read without the weights behind it.

`gguf.GGUFReader` needs the whole file and seconds for a vocabulary. This reader skips long arrays, and takes each
tensor's size from the offsets, so it also reads the tensor types of forks.
"""

import math
import struct
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.units import MIB, round_up

MAX_HEADER_BYTES = 64 * MIB  # the largest vocabularies take about 16
_MAX_ENTRIES = 100_000
_MAX_KEPT_ITEMS = 1024  # per-layer arrays are kept; longer ones are vocabularies
_MAX_DIMENSIONS = 4

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class Tensor(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    type_id: int
    size_bytes: int


class SkippedArray(Struct, frozen=True):
    length: int


class Header(Struct, frozen=True):
    metadata: dict[str, Any]
    tensors: list[Tensor]
    raw: bytes = b""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    def get(self, key: str, default: Any = None) -> Any:
        """A value under this model's architecture, such as `block_count`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)


def read_header(chunks: Iterator[bytes], file_bytes: int, name: str) -> Header:
    """Parse the start of a file, drawing no more chunks than the header needs."""
    cursor = _Cursor(chunks, file_bytes, name)
    if cursor.take(4) != b"GGUF":
        raise cursor.refusal("is not a GGUF file")
    version, tensor_count, key_count = cursor.unpack("IQQ")
    if version not in (2, 3):
        raise cursor.refusal(f"is GGUF version {version}, and only little-endian versions 2 and 3 are known")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise cursor.refusal(f"claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata = {}
    for _ in range(key_count):
        key = cursor.string()
        metadata[key] = cursor.value(*cursor.unpack("I"))
    placed = sorted(cursor.tensor() for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0:
        raise cursor.refusal(f"has the alignment {alignment!r}")
    ends = [*(offset for offset, *_ in placed[1:]), file_bytes - round_up(cursor.position, alignment)]
    tensors = [
        Tensor(label, shape, type_id, end - offset)
        for (offset, label, shape, type_id), end in zip(placed, ends, strict=False)
    ]
    if tensors and tensors[-1].size_bytes < _least_size_of_last(tensors, alignment):
        raise cursor.refusal("is cut short: it ends before its last tensor does")
    return Header(metadata, tensors, bytes(memoryview(cursor.data)[: cursor.position]))


def _least_size_of_last(tensors: list[Tensor], alignment: int) -> float:
    """The fewest bytes that the last tensor can take, judged by the other tensors of its type."""
    *others, last = tensors
    rates = [(t.size_bytes - alignment) / max(math.prod(t.shape), 1) for t in others if t.type_id == last.type_id]
    return max(1, min(rates, default=0) * math.prod(last.shape))


class _Cursor:
    def __init__(self, chunks: Iterator[bytes], file_bytes: int, name: str) -> None:
        self._chunks = chunks
        self._file_bytes = file_bytes
        self._name = name
        self.data = bytearray()
        self.position = 0

    def refusal(self, problem: str) -> BadInput:
        hint = "Download it again, or check that it is the right file."
        return BadInput(Cause.BAD_GGUF, f"{self._name} {problem}.", hint)

    def _reach(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise self.refusal(f"claims a header over the limit of {MAX_HEADER_BYTES // MIB} MiB")
        while len(self.data) < end:
            if end > self._file_bytes or not (chunk := next(self._chunks, b"")):
                raise self.refusal("is cut short inside its header")
            self.data += chunk

    def take(self, size: int) -> bytearray:
        self._reach(self.position + size)
        self.position += size
        return self.data[self.position - size : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def string(self) -> str:
        return self.take(*self.unpack("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.unpack(_SCALARS[kind])[0]
        if kind == _STRING:
            return self.string()
        item_kind, length = self.unpack("IQ") if kind == _ARRAY else (kind, 0)
        if item_kind not in (*_SCALARS, _STRING):
            raise self.refusal(f"has a value of the unknown type {item_kind}")
        if length <= _MAX_KEPT_ITEMS and self.position < MAX_HEADER_BYTES // 4:
            return [self.value(item_kind) for _ in range(length)]
        if item_kind == _STRING:
            self._skip_strings(length)
        else:
            self.position += length * struct.calcsize(_SCALARS[item_kind])
        self._reach(self.position)
        return SkippedArray(length)

    def _skip_strings(self, count: int) -> None:
        self._reach(self.position + count * _LENGTH.size)
        data, position, length_at = self.data, self.position, _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(data):
                self._reach(position + 8)
            position += 8 + length_at(data, position)[0]
        self.position = position

    def tensor(self) -> tuple[int, str, tuple[int, ...], int]:
        name, (dimensions,) = self.string(), self.unpack("I")
        if dimensions > _MAX_DIMENSIONS:
            raise self.refusal(f"gives a tensor {dimensions} dimensions")
        *shape, type_id, offset = self.unpack(f"{dimensions}QIQ")
        return offset, name, tuple(shape), type_id
