"""The grid of a benchmark: the prompt lengths, kinds of content and numbers of streams that it measures."""

from itertools import product
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from orchestrator.registry.schema import Positive
from orchestrator.units import format_count

Content = Literal["prose", "code", "reasoning", "json"]
CONTENTS: tuple[Content, ...] = get_args(Content)

_Counts = Annotated[tuple[Positive, ...], Meta(min_length=1)]


class Cell(Struct, frozen=True):
    """A Cell is one point of a grid: `streams` requests at once, each with a prompt of `length` tokens."""

    length: int
    content: str
    streams: int
    output_tokens: int

    @property
    def shape(self) -> str:
        """Return the cell's name, such as "8K-prose-x4-out256"."""
        length = format_count(self.length).replace(",", "")
        return f"{length}-{self.content}-x{self.streams}-out{self.output_tokens}"

    def too_large_for(self, ctx_per_slot: int | None, kv_pool_tokens: int | None) -> str | None:
        """Return the arithmetic that shows why a server cannot hold this cell, or None if it can."""
        request_tokens = self.length + self.output_tokens
        if ctx_per_slot and request_tokens > ctx_per_slot:
            return f"{self.length:,} + {self.output_tokens:,} > {ctx_per_slot:,} (the context)"
        if kv_pool_tokens and self.streams * request_tokens > kv_pool_tokens:
            return f"{self.streams} × {request_tokens:,} > {kv_pool_tokens:,} (the KV pool)"
        return None


class Grid(Struct, frozen=True, kw_only=True):
    """A Grid is every combination of some lengths, contents and streams, each measured `repeats` times."""

    lengths: _Counts
    contents: Annotated[tuple[Content, ...], Meta(min_length=1)]
    streams: _Counts
    repeats: Positive
    output_tokens: Positive
    seed: int = 42

    @property
    def cells(self) -> list[Cell]:
        """Return each cell once, with the shortest prompts first."""
        combinations = product(sorted(set(self.lengths)), dict.fromkeys(self.contents), sorted(set(self.streams)))
        return [Cell(length, content, streams, self.output_tokens) for length, content, streams in combinations]


PRESETS = {
    "quick": Grid(lengths=(1024, 8192), contents=("prose",), streams=(1, 4), repeats=3, output_tokens=256),
    "full": Grid(
        lengths=(1024, 8192, 32768, 131072), contents=CONTENTS, streams=(1, 2, 4, 8, 16), repeats=3, output_tokens=1024
    ),
}
