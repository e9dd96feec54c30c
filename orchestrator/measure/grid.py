"""Which cells are measured, and which a server cannot hold."""

from itertools import product
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from orchestrator.registry.schema import Positive
from orchestrator.units import format_count

Content = Literal["prose", "code", "reasoning", "json"]
CONTENTS: tuple[Content, ...] = get_args(Content)
_Counts = Annotated[tuple[Positive, ...], Meta(min_length=1)]


class Cell(Struct, frozen=True):
    length: int
    content: str
    streams: int
    output_tokens: int

    @property
    def shape(self) -> str:
        return f"{format_count(self.length).replace(',', '')}-{self.content}-x{self.streams}-out{self.output_tokens}"

    def too_large_for(self, ctx_per_slot: int | None, kv_pool_tokens: int | None) -> str | None:
        each = self.length + self.output_tokens
        if ctx_per_slot and each > ctx_per_slot:
            return f"{self.length:,} + {self.output_tokens:,} > {ctx_per_slot:,} (the context)"
        if kv_pool_tokens and self.streams * each > kv_pool_tokens:
            return f"{self.streams} × {each:,} > {kv_pool_tokens:,} (the KV pool)"
        return None


class Grid(Struct, frozen=True, kw_only=True):
    lengths: _Counts
    contents: Annotated[tuple[Content, ...], Meta(min_length=1)]
    streams: _Counts
    repeats: Positive
    output_tokens: Positive
    seed: int = 42

    @property
    def cells(self) -> list[Cell]:
        axes = product(sorted(set(self.lengths)), dict.fromkeys(self.contents), sorted(set(self.streams)))
        return [Cell(length, content, streams, self.output_tokens) for length, content, streams in axes]


PRESETS = {
    "quick": Grid(lengths=(1024, 8192), contents=("prose",), streams=(1, 4), repeats=3, output_tokens=256),
    "full": Grid(
        lengths=(1024, 8192, 32768, 131072), contents=CONTENTS, streams=(1, 2, 4, 8, 16), repeats=3, output_tokens=1024
    ),
}
