"""The scorecard's thirteen dimensions."""

from typing import Any, Literal

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean

GROUPS = {
    "speculation": (
        "spec_speedup",
        "spec_inter_token",
        "spec_acceptance",
        "spec_concurrency",
        "spec_break_even",
        "spec_grounded",
        "spec_lossless",
        "spec_methods",
    ),
    "structured": ("structured_overhead", "structured_first_use", "structured_quality"),
    "tools": ("tool_calls",),
    "samplers": ("samplers",),
}
DIMENSIONS = tuple(name for names in GROUPS.values() for name in names)
NEED_A_CONTROL = tuple(name for name in GROUPS["speculation"] if name not in ("spec_acceptance", "spec_methods"))
NOT_SELECTED = "not selected"


class Dimension(Struct, frozen=True):
    """One line of the scorecard. `problem` means that the server got something wrong, or slower."""

    name: str
    status: Literal["measured", "no-claim"]
    detail: str
    samples: int = 0
    problem: bool = False
    figures: dict[str, Any] = {}


class ProbeResult(Struct, frozen=True):
    model: str
    dimensions: list[Dimension]

    @property
    def selected(self) -> list[Dimension]:
        return [found for found in self.dimensions if found.detail != NOT_SELECTED]


def measured(name: str, detail: str, samples: int, problem: bool = False, **figures: Any) -> Dimension:
    return Dimension(name, "measured", detail, samples, problem, figures)


def no_claim(name: str, reason: str) -> Dimension:
    return Dimension(name, "no-claim", reason)


def select(words: list[str]) -> list[str]:
    """The dimensions that these words name, alone or by group. No word means all of them."""
    for word in words:
        if word not in GROUPS and word not in DIMENSIONS:
            hint = did_you_mean(word, [*GROUPS, *DIMENSIONS])
            raise BadInput(Cause.UNKNOWN_DIMENSION, f"There is no dimension {word}.", hint)
    chosen = {name for word in words for name in GROUPS.get(word, [word])}
    return [name for name in DIMENSIONS if name in chosen or not words]


def scorecard(model: str, found: list[Dimension], selected: list[str]) -> ProbeResult:
    by_name = {dimension.name: dimension for dimension in found if dimension.name in selected}
    return ProbeResult(model, [by_name.get(name, no_claim(name, NOT_SELECTED)) for name in DIMENSIONS])
