"""Sizes against a box. Pure arithmetic."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from orchestrator.engines.sizing import Sizing
from orchestrator.host.box import Box
from orchestrator.host.memory import Pool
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
    need_mib: float
    available_mib: float
    headroom_mib: float
    prompt_cache_mib: float
    checkpoints_mib: float
    unknowns: list[str]
    pools: list[PoolFit]  # the deciding one first

    @property
    def passed(self) -> bool:
        return self.verdict in ("fits", "tight")

    @property
    def may_launch(self) -> bool:
        """Whether to launch without --force. A model of unknown shape may, if its weights take under half the pool."""
        return self.passed or (self.verdict == "unknown" and self.weights_mib <= self.pools[0].available_mib / 2)

    @property
    def summary(self) -> str:
        pool = self.pools[0]
        where = "" if pool.name == "memory" else f" on {pool.name}"
        needs = "needs at least" if self.unknowns else "needs"
        return f"{needs} {format_mib(pool.need_mib)} of the {format_mib(pool.available_mib)} available{where}"


def judge(sizings: Sequence[Sizing], box: Box) -> Fit:
    """The verdict for these sizings, served together on this box."""

    def total(part: str) -> float:
        return round(float(sum(getattr(sizing, part) or 0 for sizing in sizings)), 2)

    def total_if_known(part: str) -> float | None:
        return None if any(getattr(sizing, part) is None for sizing in sizings) else total(part)

    unknowns = [unknown for sizing in sizings for unknown in sizing.unknowns]
    pools = [_judge_pool(pool, need, growth, bool(unknowns)) for pool, need, growth in _demands(sizings, box)]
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
        need_mib=total("need_mib"),
        available_mib=pools[0].available_mib,
        headroom_mib=pools[0].headroom_mib,
        prompt_cache_mib=total("prompt_cache_mib"),
        checkpoints_mib=total("checkpoints_mib"),
        unknowns=unknowns,
        pools=pools,
    )


def _demands(sizings: Sequence[Sizing], box: Box) -> list[tuple[Pool, float, float]]:
    """Each pool, with what is needed of it now and what grows in it later."""
    need, growth = sum(s.need_mib for s in sizings), sum(s.growth_mib for s in sizings)
    if not box.cards:
        return [(box.main_pool, need, growth)]
    on_host = sum(sizing.host_mib for sizing in sizings)
    demands = [(box.host, on_host, growth)] if box.host else []
    if box.host and need - on_host < 1:
        return demands
    if all(0 < len(sizing.card_mib) <= len(box.cards) for sizing in sizings):
        for index, card in enumerate(box.cards):
            if share := sum(sum(sizing.card_mib[index : index + 1]) for sizing in sizings):
                demands.append((card, share, 0))
        return demands
    return [*demands, (box.main_pool, need - on_host, 0)]  # llama.cpp divides layers by each card's free memory


def _judge_pool(pool: Pool, need: float, growth: float, is_lower_bound: bool) -> PoolFit:
    headroom = pool.available_mib - need
    reserve = min(RESERVE_MIB, max(TIGHT_MIB, pool.total_mib * _RESERVE_SHARE))
    verdict: Verdict = "fits"
    if headroom < TIGHT_MIB:
        verdict = "no"
    elif is_lower_bound:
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
    )
