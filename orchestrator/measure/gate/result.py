"""What the gate concludes."""

from typing import Literal

from msgspec import Struct

from orchestrator.measure.suites.speeds import Speeds
from orchestrator.registry.schema import GateSettings

Status = Literal["pass", "fail", "warn", "unknown", "skipped"]


class Check(Struct, frozen=True, kw_only=True):
    name: str
    status: Status
    detail: str
    fix: str | None = None
    advisory: bool = False

    @property
    def blocks(self) -> bool:
        return self.status in ("fail", "unknown")


class GateResult(Speeds, frozen=True, kw_only=True):
    passed: bool
    model: str
    corpus: str
    items: int
    expected_items: int
    correct: int
    checks: list[Check]
    settings: GateSettings
    template_sha256: str | None
    stopped_early: str | None
    wall_s: float

    @property
    def blockers(self) -> list[str]:
        return [check.name for check in self.checks if check.blocks]

    @property
    def notable_checks(self) -> list[Check]:
        return [check for check in self.checks if check.blocks or check.status == "warn"]
