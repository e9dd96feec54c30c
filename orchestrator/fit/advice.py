"""What to change. Every suggestion is put through the same verdict as the question was."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines.flags import wanted_weights
from orchestrator.engines.sizing import Sizing
from orchestrator.errors import BadInput
from orchestrator.fit.sized import Sized
from orchestrator.fit.verdict import BEST_FIRST, Fit, Verdict, judge
from orchestrator.host.box import Box
from orchestrator.units import MIB
from orchestrator.weights.choose import gguf_models, quant_of
from orchestrator.weights.locate import from_listing, listing

_CTX_STEP = 1024
_ENGINE_CHECKS = 6


class Option(Struct, frozen=True):
    """Another KV type or quant, and how it would fit."""

    name: str
    verdict: Verdict
    headroom_mib: float
    weights_mib: float
    kv_mib: float | None


class Advice(Struct, frozen=True, kw_only=True):
    """What to change. `max_ctx` is the largest context that `fits`, or else the largest that is `tight`."""

    max_ctx: int | None = None
    max_ctx_verdict: Verdict | None = None
    kv_types: list[Option] = []
    cache_ram_mib: int | None = None
    decode_ceiling_tps: float | None = None


def advise(sized: Sized, box: Box, others: Sequence[Sizing] = ()) -> Advice:
    """Advice for one target, with `others` served beside it and left as they are."""
    what_if = _WhatIf(sized, box, others)
    advice = Advice(kv_types=what_if.smaller_kv_types(), cache_ram_mib=what_if.prompt_cache_cap())
    if box.bandwidth_gb_s and sized.sizing.active_bytes:
        advice = replace(advice, decode_ceiling_tps=round(box.bandwidth_gb_s * 1e9 / sized.sizing.active_bytes, 1))
    for goal in BEST_FIRST[:2]:
        if max_ctx := what_if.largest_ctx(goal):
            return replace(advice, max_ctx=max_ctx, max_ctx_verdict=goal)
    return advice


def other_quants(sized: Sized, box: Box) -> list[Option]:
    """Every model in the repository by its file sizes, with this entry's caches."""
    target, wanted = sized.target, wanted_weights(sized.target.model)
    if not wanted.repo:
        raise BadInput("no_repo", f"{target.name} is a local file, so it has no other quants.", "Drop --quants.")
    what_if, listed = _WhatIf(sized, box, ()), listing(wanted)
    options = []
    for name in gguf_models(listed.files):
        try:
            weights = from_listing(replace(wanted, file=name), listed)
        except BadInput:
            continue  # an upload that lacks a shard
        extra_mib = (weights.size_bytes - target.weights.main.size_bytes) / MIB
        options.append(what_if.option(quant_of(name), _shifted(sized.sizing, weights_mib=extra_mib)))
    return sorted(options, key=lambda option: option.weights_mib)


def _shifted(sizing: Sizing, **changes: float) -> Sizing:
    """Parts made larger or smaller, with the change spread over the pools as the whole is."""
    changed = replace(sizing, **{part: max((getattr(sizing, part) or 0) + mib, 0) for part, mib in changes.items()})
    scale = changed.need_mib / sizing.need_mib
    return replace(changed, host_mib=sizing.host_mib * scale, card_mib=tuple(mib * scale for mib in sizing.card_mib))


class _WhatIf:
    """Sizes for other settings. A dry run is slow, so the engine's figure is moved by the formula's difference."""

    def __init__(self, sized: Sized, box: Box, others: Sequence[Sizing]) -> None:
        self.target = sized.target
        self.base = sized.sizing
        self.box = box
        self.others = others
        self.by_formula = self.target.engine.size(self.target.weights, None)

    def judged(self, sizing: Sizing) -> Fit:
        return judge([sizing, *self.others], self.box)

    def option(self, name: str, sizing: Sizing) -> Option:
        fit = self.judged(sizing)
        return Option(name, fit.verdict, fit.headroom_mib, fit.weights_mib, fit.kv_mib)

    def estimate(self, **keys: object) -> Sizing:
        """The sizing with these registry keys changed."""
        after = self.target.varied(**keys).engine.size(self.target.weights, None)
        parts = ("kv_mib", "state_mib", "compute_mib", "draft_mib", "checkpoints_mib")
        changes = {part: (getattr(after, part) or 0) - (getattr(self.by_formula, part) or 0) for part in parts}
        return _shifted(self.base, **changes)

    def estimate_at(self, ctx_size: int) -> Sizing:
        if not self.by_formula.unknowns:
            return self.estimate(ctx_size=ctx_size)
        # Only the engine knows this shape, so take its cache to grow in proportion.
        growth = ctx_size / (self.base.ctx_size or 1) - 1
        return _shifted(self.base, kv_mib=(self.base.kv_mib or 0) * growth)

    def ask_engine_at(self, ctx_size: int) -> Sizing:
        if ctx_size == self.base.ctx_size:
            return self.base
        return self.target.varied(ctx_size=ctx_size).engine.size(self.target.weights, self.target.installation)

    def smaller_kv_types(self) -> list[Option]:
        if self.by_formula.unknowns:
            return []
        names = [name for name in self.target.engine.smaller_kv_types if name not in self.target.knobs.kv_types]
        return [self.option(name, self.estimate(cache_type_k=name, cache_type_v=name)) for name in names]

    def prompt_cache_cap(self) -> int | None:
        """The cap that would turn `tight` into `fits`, if there is one."""
        fit = self.judged(self.base)
        pool = fit.pools[0]
        room_mib = pool.headroom_mib - pool.reserve_mib - pool.growth_mib + self.base.prompt_cache_mib
        if fit.verdict == "tight" and pool.growth_mib and room_mib >= 0:
            return int(room_mib // 256 * 256)
        return None

    def largest_ctx(self, goal: Verdict) -> int | None:
        def reaches(sizing: Sizing) -> bool:
            return BEST_FIRST.index(self.judged(sizing).verdict) <= BEST_FIRST.index(goal)

        ctx_size = _largest(lambda ctx: reaches(self.estimate_at(ctx)), self.base.native_ctx or self.base.ctx_size or 0)
        if self.base.method != "engine":
            return ctx_size
        for attempt in range(_ENGINE_CHECKS):
            if not ctx_size:
                break
            if reaches(self.ask_engine_at(ctx_size)):
                return ctx_size
            ctx_size = int(ctx_size * (1 - 0.02 * 2**attempt)) // _CTX_STEP * _CTX_STEP
        return None


def _largest(holds: Callable[[int], bool], limit: int) -> int | None:
    candidates = range(_CTX_STEP, limit + 1, _CTX_STEP)
    first_too_large = bisect_left(candidates, True, key=lambda ctx: not holds(ctx))
    return candidates[first_too_large - 1] if first_too_large else None
