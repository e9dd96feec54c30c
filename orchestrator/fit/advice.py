"""What to change. Every suggestion is put through the same verdict as the question was."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines import engine_for
from orchestrator.engines.flags import wanted_weights
from orchestrator.engines.values import Sizing
from orchestrator.errors import BadInput
from orchestrator.fit.plan import Sized
from orchestrator.fit.verdict import BEST_FIRST, Verdict, judge
from orchestrator.host.box import Box
from orchestrator.units import MIB
from orchestrator.weights.choose import gguf_models, quant_of
from orchestrator.weights.locate import from_listing, listing

_CTX_STEP = 1024
_ENGINE_CHECKS = 6


class Option(Struct, frozen=True, kw_only=True):
    name: str
    verdict: Verdict
    headroom_mib: float
    weights_mib: float
    kv_mib: float | None


class Advice(Struct, frozen=True, kw_only=True):
    """`max_ctx` is the largest context that `fits`; if none does, the largest that is `tight`."""

    max_ctx: int | None = None
    max_ctx_verdict: Verdict | None = None
    kv_types: list[Option] = []
    cache_ram_mib: int | None = None
    decode_ceiling_tps: float | None = None


def advise(sized: Sized, box: Box, others: Sequence[Sizing] = ()) -> Advice:
    """`others` are served beside it, and stay as they are."""
    what_if = _WhatIf(sized, box, others)
    fit = judge([sized.sizing, *others], box)
    max_ctx, reached = next(
        ((ctx, goal) for goal in BEST_FIRST[:2] if (ctx := what_if.largest_ctx(goal))), (None, None)
    )
    engine, active_bytes = engine_for(sized.model), sized.sizing.active_bytes
    kv_types = [name for name in engine.smaller_kv_types if name not in engine.knobs().kv_types]

    pool, cap = fit.pools[0], None
    room = pool.headroom_mib - pool.reserve_mib - pool.growth_mib + sized.sizing.prompt_cache_mib
    if fit.verdict == "tight" and pool.growth_mib and room >= 0:
        cap = int(room // 256 * 256)
    return Advice(
        max_ctx=max_ctx,
        max_ctx_verdict=reached,
        kv_types=[]
        if what_if.by_formula.unknowns
        else [what_if.option(n, what_if.varied(kv_type=n)) for n in kv_types],
        cache_ram_mib=cap,
        decode_ceiling_tps=round(box.bandwidth_gb_s * 1e9 / active_bytes, 1)
        if box.bandwidth_gb_s and active_bytes
        else None,
    )


def other_quants(sized: Sized, box: Box) -> list[Option]:
    """Every model in the repository by its file sizes, with this entry's caches."""
    wanted, what_if = wanted_weights(sized.model), _WhatIf(sized, box, ())
    if not wanted.repo:
        raise BadInput("no_repo", f"{sized.model.name} is a local file, so it has no other quants.", "Drop --quants.")
    listed, options = listing(wanted), []
    for name in gguf_models(listed.files):
        try:
            weights = from_listing(replace(wanted, file=name), listed)
        except BadInput:
            continue  # an upload that lacks a shard
        extra_mib = (weights.size_bytes - sized.bundle.main.size_bytes) / MIB
        options.append(what_if.option(quant_of(name), _shifted(sized.sizing, weights_mib=extra_mib)))
    return sorted(options, key=lambda option: option.weights_mib)


def _shifted(sizing: Sizing, **changes: float) -> Sizing:
    """Parts made larger or smaller, with the change spread over the pools as the whole is."""
    changed = replace(sizing, **{part: max((getattr(sizing, part) or 0) + mib, 0) for part, mib in changes.items()})
    scale = changed.need_mib / sizing.need_mib
    return replace(changed, host_mib=sizing.host_mib * scale, card_mib=tuple(mib * scale for mib in sizing.card_mib))


class _WhatIf:
    """A dry run takes up to 0.3 s, so searches move the engine's figure by the formula's difference."""

    def __init__(self, sized: Sized, box: Box, others: Sequence[Sizing]) -> None:
        self.sized, self.box, self.others = sized, box, others
        self.engine = engine_for(sized.model)
        self.by_formula = self.engine.size(sized.bundle, None)

    def option(self, name: str, sizing: Sizing) -> Option:
        fit = judge([sizing, *self.others], self.box)
        return Option(
            name=name,
            verdict=fit.verdict,
            headroom_mib=fit.headroom_mib,
            weights_mib=fit.weights_mib,
            kv_mib=fit.kv_mib,
        )

    def varied(self, ctx_size: int | None = None, kv_type: str | None = None) -> Sizing:
        base = self.sized.sizing
        if self.by_formula.unknowns:  # only the engine knows this shape: take its cache to grow in proportion
            growth = (ctx_size or 1) / (base.ctx_size or 1) - 1
            return _shifted(base, kv_mib=(base.kv_mib or 0) * growth)
        after = engine_for(self.engine.varied(ctx_size=ctx_size, kv_type=kv_type)).size(self.sized.bundle, None)
        parts = ("kv_mib", "state_mib", "compute_mib", "draft_mib", "checkpoints_mib")
        return _shifted(base, **{p: (getattr(after, p) or 0) - (getattr(self.by_formula, p) or 0) for p in parts})

    def largest_ctx(self, goal: Verdict) -> int | None:
        def reaches(sizing: Sizing) -> bool:
            return BEST_FIRST.index(self.option("", sizing).verdict) <= BEST_FIRST.index(goal)

        base = self.sized.sizing
        ctx_size = _largest(lambda ctx: reaches(self.varied(ctx)), base.native_ctx or base.ctx_size or 0)
        if base.method != "engine":
            return ctx_size
        for attempt in range(_ENGINE_CHECKS):
            if not ctx_size:
                break
            engine = engine_for(self.engine.varied(ctx_size=ctx_size))
            if reaches(base if ctx_size == base.ctx_size else engine.size(self.sized.bundle, self.sized.installation)):
                return ctx_size
            ctx_size = int(ctx_size * (1 - 0.02 * 2**attempt)) // _CTX_STEP * _CTX_STEP
        return None


def _largest(holds: Callable[[int], bool], limit: int) -> int | None:
    candidates = range(_CTX_STEP, limit + 1, _CTX_STEP)
    first_too_large = bisect_left(candidates, True, key=lambda ctx: not holds(ctx))
    return candidates[first_too_large - 1] if first_too_large else None
