"""What a trial and a bisection conclude."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from orchestrator.measure.bench.grid import Grid
from orchestrator.measure.bench.speeds import CellSpeeds
from orchestrator.measure.configuration import Setup
from orchestrator.measure.tuning.contrast import Contrast
from orchestrator.measure.tuning.goals import Goal

Verdict = Literal["better", "level", "inconclusive", "worse", "broken", "no_fit"]


def label_of(changes: dict[str, Any]) -> str:
    return ", ".join(f"no {key}" if value is None else f"{key}={value}" for key, value in changes.items()) or "control"


class Side(Struct, frozen=True, kw_only=True):
    """What was measured of one set-up. `figure` is in the unit of the goal."""

    set: dict[str, Any]
    loads: int = 0
    figure: float | None = None
    decode_tps: float | None = None
    prefill_tps: float | None = None
    memory_mib: float | None = None
    kl: float | None = None
    recalled_tokens: int | None = None
    cells: list[CellSpeeds] = []
    setup: Setup | None = None
    warnings: list[str] = []
    folder: Path | None = None  # of its first load

    @property
    def label(self) -> str:
        return label_of(self.set)


class Variant(Side, frozen=True, kw_only=True):
    verdict: Verdict
    reason: str | None = None
    contrast: Contrast | None = None
    is_the_control: bool = False  # it changes nothing, and so was not loaded

    @property
    def is_acceptable(self) -> bool:
        return self.verdict in ("better", "level")

    @property
    def is_worth_applying(self) -> bool:
        return self.is_acceptable and not self.reason


class TrialResult(Struct, frozen=True, kw_only=True):
    name: str
    date: str
    goal: Goal
    grid: Grid
    control: Side | None  # None if no variant was worth a load
    variants: list[Variant]
    best: Variant | None
    reference: str | None  # what the KL is from
    loads: int
    wall_s: float
    notes: list[str]
    applied: bool = False
    not_applied: str | None = None  # why --apply wrote nothing

    @property
    def passed(self) -> bool:
        is_shown = any(variant.is_acceptable for variant in self.variants)
        return is_shown and not self.is_inconclusive and not self.not_applied

    @property
    def is_inconclusive(self) -> bool:
        """Return True if noise hid a variant's verdict, and no other one was shown to be at least level."""
        measured = [variant.verdict for variant in self.variants if not variant.is_the_control]
        return "inconclusive" in measured and not {"better", "level"} & set(measured)


class BisectStep(Struct, frozen=True, kw_only=True):
    build: str
    verdict: Literal["good", "bad", "skipped"]
    reason: str | None = None
    pin: str | None = None
    kl: float | None = None
    figure: float | None = None
    command: list[str] = []
    folder: Path | None = None


class BisectResult(Struct, frozen=True, kw_only=True):
    """`last_good` and `first_bad` are neighbours on the way from the good end to the bad one, whichever is newer."""

    name: str
    date: str
    last_good: str
    first_bad: str
    untested: list[str]  # between the two: they could not be installed
    bad_is_newer: bool | None  # None for a list
    test: str  # what was repeated, in words
    goal: Goal | None
    builds: int
    steps: list[BisectStep]
    setup: Setup | None
    notes: list[str]

    def step_of(self, build: str) -> BisectStep:
        return next(step for step in self.steps if step.build == build)
