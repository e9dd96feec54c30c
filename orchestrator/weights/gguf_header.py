"""Reading a GGUF header without the weights behind it.

`gguf.GGUFReader` needs the whole file, and takes seconds over a vocabulary. This reader skips long arrays. It takes
each tensor's size from the offsets, so it also reads the tensor types of forks.
"""

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.units import MIB, round_up

MAX_HEADER_BYTES = 64 * MIB  # the largest vocabularies take about 16
_MAX_TENSORS_OR_KEYS = 100_000
_MAX_KEPT_ITEMS = 1024  # per-layer arrays are kept; longer ones are vocabularies
_MAX_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32

# GGUF's types of value. Each scalar type has its format for `struct`.
_SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING_TYPE = 8
_ARRAY_TYPE = 9
_STRING_LENGTH = struct.Struct("<Q")


class Tensor(Struct, frozen=True):
    """This describes one tensor. Its size includes the padding that follows it."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    size_bytes: int


class SkippedArray(Struct, frozen=True):
    """This stands in the metadata for an array that was too long to keep."""

    length: int


class Header(Struct, frozen=True):
    """A Header is a GGUF file's metadata and its list of tensors. `raw` holds the bytes that they were read from."""

    metadata: dict[str, Any]
    tensors: list[Tensor]
    raw: bytes = b""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    def get(self, key: str, default: Any = None) -> Any:
        """Return a value that is filed under this model's architecture, such as `block_count`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)


class _PlacedTensor(NamedTuple):
    """This is a tensor as the header lists it. These sort by their offsets in the file's data."""

    offset: int
    name: str
    shape: tuple[int, ...]
    type_id: int


def read_header(chunks: Iterator[bytes], file_bytes: int, name: str) -> Header:
    """Parse the start of a file, drawing no more chunks than the header needs."""
    cursor = _Cursor(chunks, file_bytes, name)
    if cursor.take(4) != b"GGUF":
        raise cursor.refusal("is not a GGUF file")
    version, tensor_count, key_count = cursor.unpack("IQQ")
    if version not in (2, 3):
        raise cursor.refusal(f"is GGUF version {version}, and only little-endian versions 2 and 3 are known")
    if max(tensor_count, key_count) > _MAX_TENSORS_OR_KEYS:
        raise cursor.refusal(f"claims {tensor_count:,} tensors and {key_count:,} keys")

    metadata = {}
    for _ in range(key_count):
        key = cursor.string()
        (value_type,) = cursor.unpack("I")
        metadata[key] = cursor.value(value_type)
    placed = sorted(cursor.tensor() for _ in range(tensor_count))

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0:
        raise cursor.refusal(f"has the alignment {alignment!r}")
    data_bytes = file_bytes - round_up(cursor.position, alignment)
    tensors = _sized_tensors(placed, data_bytes)
    if tensors and tensors[-1].size_bytes < _least_size_of_last(tensors, alignment):
        raise cursor.refusal("is cut short: it ends before its last tensor does")
    return Header(metadata, tensors, cursor.bytes_read())


def raw_values(header: Header) -> dict[str, bytes]:
    """Return each value of one file's metadata as the file has it, with its type before it."""
    cursor = _Cursor(iter([header.raw]), len(header.raw), "The header")
    *_, key_count = cursor.unpack("4sIQQ")
    values = {}
    for _ in range(key_count):
        key = cursor.string()
        start = cursor.position
        cursor.value(*cursor.unpack("I"))
        values[key] = header.raw[start : cursor.position]
    return values


def _sized_tensors(placed: list[_PlacedTensor], data_bytes: int) -> list[Tensor]:
    """Give each tensor its size: it ends where the next one begins, and the last one ends with the file."""
    ends = [tensor.offset for tensor in placed[1:]]
    ends.append(data_bytes)
    tensors = []
    for tensor, end in zip(placed, ends, strict=False):
        tensors.append(Tensor(tensor.name, tensor.shape, tensor.type_id, end - tensor.offset))
    return tensors


def _least_size_of_last(tensors: list[Tensor], alignment: int) -> float:
    """Return the fewest bytes that the last tensor can take, judged by the other tensors of its type."""
    *others, last = tensors
    bytes_per_weight = []
    for tensor in others:
        if tensor.type_id == last.type_id:
            weight_count = max(math.prod(tensor.shape), 1)
            bytes_per_weight.append((tensor.size_bytes - alignment) / weight_count)
    return max(1, min(bytes_per_weight, default=0) * math.prod(last.shape))


class _Cursor:
    """A Cursor reads the fields of a header in order, and draws a further chunk only when it needs one."""

    def __init__(self, chunks: Iterator[bytes], file_bytes: int, name: str) -> None:
        self._chunks = chunks
        self._file_bytes = file_bytes
        self._name = name
        self._data = bytearray()
        self.position = 0

    def refusal(self, problem: str) -> BadInput:
        """Return the error that says what is wrong with this file."""
        hint = "Download it again, or check that it is the right file."
        return BadInput(Cause.BAD_GGUF, f"{self._name} {problem}.", hint)

    def bytes_read(self) -> bytes:
        return bytes(memoryview(self._data)[: self.position])

    def take(self, size: int) -> bytearray:
        """Read this many bytes."""
        start = self.position
        self._draw_up_to(start + size)
        self.position += size
        return self._data[start : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """Read little-endian fields, laid out as `struct` describes them."""
        layout = f"<{layout}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def string(self) -> str:
        (length,) = self.unpack("Q")
        return self.take(length).decode(errors="replace")

    def value(self, value_type: int) -> Any:
        """Read one value of the metadata."""
        if value_type in _SCALAR_FORMATS:
            return self.unpack(_SCALAR_FORMATS[value_type])[0]
        if value_type == _STRING_TYPE:
            return self.string()
        if value_type == _ARRAY_TYPE:
            return self._array()
        raise self.refusal(f"has a value of the unknown type {value_type}")

    def tensor(self) -> _PlacedTensor:
        """Read the description of one tensor."""
        name = self.string()
        (dimensions,) = self.unpack("I")
        if dimensions > _MAX_DIMENSIONS:
            raise self.refusal(f"gives a tensor {dimensions} dimensions")
        *shape, type_id, offset = self.unpack(f"{dimensions}QIQ")
        return _PlacedTensor(offset, name, tuple(shape), type_id)

    def _array(self) -> list[Any] | SkippedArray:
        item_type, length = self.unpack("IQ")
        if item_type not in _SCALAR_FORMATS and item_type != _STRING_TYPE:
            raise self.refusal(f"has a value of the unknown type {item_type}")
        # Far into a header even short arrays are skipped, so that very many of them cannot fill the memory.
        if length <= _MAX_KEPT_ITEMS and self.position < MAX_HEADER_BYTES // 4:
            return [self.value(item_type) for _ in range(length)]
        if item_type == _STRING_TYPE:
            self._skip_strings(length)
        else:
            self.position += length * struct.calcsize(_SCALAR_FORMATS[item_type])
        self._draw_up_to(self.position)
        return SkippedArray(length)

    def _skip_strings(self, count: int) -> None:
        length_bytes = _STRING_LENGTH.size
        self._draw_up_to(self.position + count * length_bytes)
        # The loop runs once for each token of a vocabulary, so it works on local names.
        data = self._data
        position = self.position
        length_at = _STRING_LENGTH.unpack_from
        for _ in range(count):
            if position + length_bytes > len(data):
                self._draw_up_to(position + length_bytes)
            position += length_bytes + length_at(data, position)[0]
        self.position = position

    def _draw_up_to(self, end: int) -> None:
        """Draw chunks until the file's first `end` bytes are here."""
        if end > MAX_HEADER_BYTES:
            raise self.refusal(f"claims a header over the limit of {MAX_HEADER_BYTES // MIB} MiB")
        while len(self._data) < end:
            chunk = next(self._chunks, b"") if end <= self._file_bytes else b""
            if not chunk:
                raise self.refusal("is cut short inside its header")
            self._data += chunk
