"""The prediction beside what the engine then allocated."""

from collections.abc import Callable

from msgspec import Struct

from orchestrator.engines.logs import LogFacts
from orchestrator.engines.sizing import Places, Sizing, summed
from orchestrator.host.memory import HOST
from orchestrator.units import format_mib

TOLERANCE = 0.02
_PARTS = ("weights", "kv", "state", "compute")


class Audit(Struct, frozen=True):
    part: str
    predicted_mib: float
    observed_mib: float
    within_tolerance: bool

    def __str__(self) -> str:
        return f"{self.part} was predicted at {format_mib(self.predicted_mib)} and is {format_mib(self.observed_mib)}"


def audit(sizing: Sizing, observed: LogFacts, pool_of: Callable[[str], str | None]) -> list[Audit]:
    """Each part, and each card. `pool_of` gives the pool of a buffer in the log."""
    seen_at: Places = {}
    for part in _PARTS:
        for buffer, mib in observed.by_device.get(part, {}).items():
            pool = pool_of(buffer)
            if pool is None:
                return []
            seen_at = summed(seen_at, {pool: {part: mib}})
    cards = [name for name in sizing.places if name in seen_at and name != HOST]
    pairs = {part: (getattr(sizing, f"{part}_mib"), getattr(observed, f"{part}_mib")) for part in _PARTS}
    if sizing.has_one_pool and sizing.kv_mib is not None:
        pairs["kv"] = (sizing.kv_mib + (sizing.state_mib or 0), observed.kv_mib)
        del pairs["state"]
    if cards:  # the log gives the host's weights as the span of the file that is mapped, with the cards' inside it
        predicted, seen = (sum(at[name].get("weights", 0) for name in cards) for at in (sizing.places, seen_at))
        pairs["weights"] = (predicted, seen)
    if sizing.draft_mib:  # the log's figures include the drafter's
        predicted_in_all, seen_in_all = (sum(pair[side] or 0 for pair in pairs.values()) for side in (0, 1))
        pairs = {"total": (predicted_in_all + sizing.draft_mib, seen_in_all or None)}
    for name in cards:
        logged = [mib for part, mib in sizing.places[name].items() if part in (*_PARTS, "draft")]
        pairs[name] = (sum(logged), round(sum(seen_at[name].values()), 2))
    audits = []
    for part, (predicted, seen) in pairs.items():
        if predicted is not None and seen is not None:
            slack = max(predicted * TOLERANCE, observed.rounding_mib)
            # What includes compute may err high: newer servers reserve fewer logits than their dry run does.
            may_be_high = part not in ("weights", "kv", "state")
            within = seen - predicted <= slack and (may_be_high or predicted - seen <= slack)
            audits.append(Audit(part, round(predicted, 2), seen, within))
    return audits
