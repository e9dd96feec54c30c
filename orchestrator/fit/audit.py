"""The prediction beside what the engine then allocated."""

from msgspec import Struct

from orchestrator.engines.logs import LogFacts
from orchestrator.engines.sizing import Sizing
from orchestrator.units import format_mib

TOLERANCE = 0.02


class Audit(Struct, frozen=True):
    part: str
    predicted_mib: float
    observed_mib: float
    within_tolerance: bool

    def __str__(self) -> str:
        return f"{self.part} was predicted at {format_mib(self.predicted_mib)} and is {format_mib(self.observed_mib)}"


def audit(sizing: Sizing, observed: LogFacts) -> list[Audit]:
    parts = ("weights", "kv", "state", "compute")
    pairs = {part: (getattr(sizing, f"{part}_mib"), getattr(observed, f"{part}_mib")) for part in parts}
    if sizing.draft_mib:  # the log's figures include the drafter's
        seen_in_all = sum(seen or 0 for _, seen in pairs.values())
        pairs = {"total": (sizing.need_mib - sizing.projector_mib, seen_in_all or None)}
    audits = []
    for part, (predicted, seen) in pairs.items():
        if predicted is not None and seen is not None:
            slack = max(predicted * TOLERANCE, observed.rounding_mib)
            meant_to_err_high = sizing.method == "formula" and part in ("compute", "total")
            within = seen - predicted <= slack and (meant_to_err_high or predicted - seen <= slack)
            audits.append(Audit(part, round(predicted, 2), seen, within))
    return audits
