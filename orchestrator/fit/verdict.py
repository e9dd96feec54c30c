"""Sizes against a box. Pure arithmetic.

The prediction beside what the engine then allocated.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from orchestrator.engines.logs import LogFacts
from orchestrator.engines.sizing import Places, Sizing, summed
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST, Pool
from orchestrator.units import format_mib

Verdict = Literal["fits", "tight", "unknown", "no"]
BEST_FIRST: tuple[Verdict, ...] = ("fits", "tight", "unknown", "no")

RESERVE_MIB = 4096
TIGHT_MIB = 1024
_RESERVE_SHARE = 1 / 16  # the reserve on a pool under 64 GiB


class PoolFit(Struct, frozen=True, kw_only=True):
    name: str
    verdict: Verdict
    total_mib: float
    available_mib: float
    need_mib: float
    growth_mib: float
    reserve_mib: float
    headroom_mib: float
    floor_mib: float = TIGHT_MIB  # less headroom than this is `no`
    parts: dict[str, float] = {}  # `shared` is what a device takes of the host's memory


class Fit(Struct, frozen=True, kw_only=True):
    """A verdict with its figures. `available_mib` and `headroom_mib` are those of the pool that decides it."""

    verdict: Verdict
    method: str
    box: str
    weights_mib: float
    kv_mib: float | None
    state_mib: float | None
    compute_mib: float | None
    draft_mib: float
    projector_mib: float
    adapters_mib: float = 0
    need_mib: float
    available_mib: float
    headroom_mib: float
    prompt_cache_mib: float
    checkpoints_mib: float
    unknowns: list[str]
    unsized_mib: float = 0
    notes: list[str] = []
    shortfall: str | None = None  # see `Sizing`
    pool_requests: float | None = None  # the first model's
    pools: list[PoolFit]  # the deciding one first

    @property
    def passed(self) -> bool:
        return self.verdict in ("fits", "tight")

    @property
    def may_launch(self) -> bool:
        """Whether to launch without --force. A lower bound may, if what it loads takes at most half of each pool."""
        if self.verdict != "unknown":
            return self.passed
        for pool in self.pools:
            loaded_mib = pool.need_mib - pool.parts.get("compute", 0) + self.unsized_mib
            if loaded_mib > pool.available_mib / 2:
                return False
        return True

    @property
    def summary(self) -> str:
        if self.shortfall:
            return self.shortfall
        pool = self.pools[0]
        where = "" if pool.name == HOST else f" on {pool.name}"
        needs = "needs at least" if self.unknowns else "needs"
        summary = f"{needs} {format_mib(pool.need_mib)} of the {format_mib(pool.available_mib)} available{where}"
        if 0 <= pool.headroom_mib < pool.floor_mib:
            summary += f", and {format_mib(pool.floor_mib)} must stay free"
        return summary


def judge(sizings: Sequence[Sizing], box: Box) -> Fit:
    """The verdict for these sizings, served together on this box."""

    def total(part: str) -> float:
        return round(float(sum(getattr(sizing, part) or 0 for sizing in sizings)), 2)

    def total_if_known(part: str) -> float | None:
        return None if any(getattr(sizing, part) is None for sizing in sizings) else total(part)

    unknowns = [unknown for sizing in sizings for unknown in sizing.unknowns]
    places = _places(sizings, box)
    in_use = [pool for pool in box.pools if pool.name in places] or box.pools[:1]
    pools = [_judge_pool(pool, places.get(pool.name, {}), sizings, box) for pool in in_use]
    pools.sort(key=lambda pool: (-BEST_FIRST.index(pool.verdict), pool.headroom_mib))
    return Fit(
        verdict=pools[0].verdict,
        method="engine" if all(sizing.method == "engine" for sizing in sizings) else "formula",
        box=box.name,
        weights_mib=total("weights_mib"),
        kv_mib=total_if_known("kv_mib"),
        state_mib=total_if_known("state_mib"),
        compute_mib=total_if_known("compute_mib"),
        draft_mib=total("draft_mib"),
        projector_mib=total("projector_mib"),
        adapters_mib=total("adapters_mib"),
        need_mib=total("need_mib"),
        available_mib=pools[0].available_mib,
        headroom_mib=pools[0].headroom_mib,
        prompt_cache_mib=total("prompt_cache_mib"),
        checkpoints_mib=total("checkpoints_mib"),
        unknowns=unknowns,
        unsized_mib=total("unsized_mib"),
        notes=[*(note for sizing in sizings for note in sizing.notes), *_notes(box, places, pools)],
        shortfall=next(filter(None, (sizing.shortfall for sizing in sizings)), None),
        pool_requests=sizings[0].pool_requests,
        pools=pools,
    )


def _places(sizings: Sequence[Sizing], box: Box) -> Places:
    places = summed(*(sizing.places_on(box) for sizing in sizings))
    shared_mib = sum(card.borrows_mib(sum(places.get(card.name, {}).values())) for card in box.cards)
    return {HOST: {}} | summed(places, {HOST: {"shared": shared_mib}})


def _judge_pool(pool: Pool, parts: dict[str, float], sizings: Sequence[Sizing], box: Box) -> PoolFit:
    need = sum(parts.values())
    headroom = pool.available_mib - need
    floor = max(TIGHT_MIB, *(sizing.floor_mib for sizing in sizings))
    growth = 0.0
    if pool.name == HOST:
        floor = max(floor, box.floor_mib)
        growth = sum(sizing.growth_mib for sizing in sizings)
    reserve = max(floor, least_reserve_mib(pool))
    verdict: Verdict = "fits"
    if headroom < floor or any(sizing.shortfall for sizing in sizings):
        verdict = "no"
    elif any(sizing.unknowns for sizing in sizings):
        verdict = "unknown"
    elif headroom < growth + reserve:
        verdict = "tight"
    return PoolFit(
        name=pool.name,
        verdict=verdict,
        total_mib=round(pool.total_mib, 2),
        available_mib=round(pool.available_mib, 2),
        need_mib=round(need, 2),
        growth_mib=round(growth, 2),
        reserve_mib=round(reserve, 2),
        headroom_mib=round(headroom, 2),
        floor_mib=floor,
        parts={part: round(mib, 2) for part, mib in parts.items()},
    )


def least_reserve_mib(pool: Pool) -> float:
    return min(RESERVE_MIB, pool.total_mib * _RESERVE_SHARE)


def _notes(box: Box, places: Places, pools: list[PoolFit]) -> Iterator[str]:
    if box.host is None and places[HOST]:
        on_host = format_mib(sum(places[HOST].values()))
        yield f"{on_host} stays in host memory, which is not judged without --host-memory"
    short = [pool.name for pool in pools if pool.verdict != "fits"]
    for card in box.cards:
        if card.hint and card.name in short:
            yield f"{card.name}: {card.hint}"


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
