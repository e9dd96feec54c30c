"""A target's fit under other settings.

What to change. Every suggestion is put through the same verdict as the question was.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.flags import wanted_weights
from orchestrator.engines.sizing import Places, Sizing, shares, spread
from orchestrator.errors import BadInput, Failure
from orchestrator.fit.sized import Sized
from orchestrator.fit.verdict import BEST_FIRST, Fit, Verdict, judge
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST
from orchestrator.units import MIB
from orchestrator.weights.files import gguf_models, quant_of
from orchestrator.weights.locate import from_listing, newest_listing


class WhatIf:
    """`box` is as the target sees it. `others` are served beside it, left as they are, on the `whole` box."""

    def __init__(self, sized: Sized, box: Box, whole: Box | None = None, others: Sequence[Sizing] = ()) -> None:
        self.target = sized.target
        self.base = sized.sizing
        self.box = box
        self.whole = whole or box
        self.others = others
        self.by_formula = self._by_formula()

    def judged(self, sizing: Sizing) -> Fit:
        return judge([sizing.placed(sizing.places_on(self.box)), *self.others], self.whole)

    def _by_formula(self, **keys: object) -> Sizing:
        return self.target.varied(**keys).engine.size(self.target.weights, None, self.box)

    def estimate(self, **keys: object) -> Fit:
        """Quick enough to search with: the engine's figures, moved in each pool by the formula's difference."""
        before, after = self.by_formula, self._by_formula(**keys)
        less = {name: {part: -mib for part, mib in parts.items()} for name, parts in before.places.items()}
        changes = [less, after.places, self._unspent_compute(after)]
        if before.kv_mib is None and after.ctx_size and before.ctx_size:
            # Only the engine knows this shape, so take its cache to grow in proportion.
            more_mib = (self.base.kv_mib or 0) * (after.ctx_size / before.ctx_size - 1)
            changes.append(spread(more_mib, "kv", shares(self.base.places, "kv")))
        checkpoints_mib = self.base.checkpoints_mib + after.checkpoints_mib - before.checkpoints_mib
        # One that only the engine could see, such as a missing GPU, is not the formula's to lift.
        shortfall = after.shortfall or (None if before.shortfall else self.base.shortfall)
        moved = replace(self.base, checkpoints_mib=checkpoints_mib, shortfall=shortfall)
        return self.judged(moved.placed(self.base.places, *changes))

    def _unspent_compute(self, after: Sizing) -> Places:
        """The formula's compute errs high, so of a fall in it the engine's falls by only the same share."""
        real, new = shares(self.base.places, "compute"), shares(after.places, "compute")
        return {
            name: {"compute": (old - new[name]) * (1 - real.get(name, 0) / old)}
            for name, old in shares(self.by_formula.places, "compute").items()
            if new.get(name, old) < old
        }

    def exact(self, **keys: object) -> Fit | None:
        """What `fit` would say with these keys in the registry, or None if the engine would refuse them."""
        varied = self.target.varied(**keys)
        if varied.entry == self.target.entry:
            return self.judged(self.base)
        installation = self.target.installation if self.base.method == "engine" else None
        try:
            return self.judged(varied.engine.size(self.target.weights, installation, self.box))
        except Failure:
            return None

    def overruling(self, key: str, value: int) -> list[str]:
        """The words in `extra_args` that would win over this key in the registry."""
        kept = self.target.varied(**{key: value}).entry.extra_args
        return list((Counter(self.target.entry.extra_args) - Counter(kept)).elements())

    def with_more_weights(self, more_mib: float) -> Fit:
        more = spread(more_mib, "weights", shares(self.base.places, "weights"))
        return self.judged(self.base.placed(self.base.places, more))


ASSUMED_HOST_GB_S = 100  # two channels of fast DDR5; nothing reports it
_CTX_STEP = 1024
_CACHE_STEP_MIB = 256
_GREEDIER_TRIES = 4
_SURE_HEADROOM_MIB = 4096  # more than an estimate is ever off by


class Option(Struct, frozen=True):
    """Another KV type or quant, and how it would fit."""

    name: str
    verdict: Verdict
    headroom_mib: float
    weights_mib: float
    kv_mib: float | None
    file: str | None = None  # a quant's


class Advice(Struct, frozen=True, kw_only=True):
    """What to change. `max_ctx` is the largest context that `fits`, or else the largest that is `tight`."""

    max_ctx: int | None = None
    max_ctx_verdict: Verdict | None = None
    kv_types: list[Option] = []
    cache_ram_mib: int | None = None
    n_cpu_moe: int | None = None
    n_gpu_layers: int | None = None
    decode_ceiling_tps: float | None = None
    assumed_host_gb_s: float | None = None  # where the ceiling rests on it
    take_out: dict[str, str] = {}  # for an advised key, what in `extra_args` would win over it

    @property
    def keys(self) -> dict[str, int]:
        """Each advised value, by its key in the registry."""
        values = {"ctx_size": self.max_ctx, "n_cpu_moe": self.n_cpu_moe, "n_gpu_layers": self.n_gpu_layers}
        values["cache_ram_mib"] = self.cache_ram_mib
        return {key: value for key, value in values.items() if value is not None}

    def proviso(self, key: str) -> str:
        return f", without {self.take_out[key]} in extra_args" if key in self.take_out else ""


def advise(what_if: WhatIf) -> Advice:
    sizing = what_if.base
    fit = what_if.judged(sizing)
    advice = _decode_ceiling(sizing, what_if.box)
    advice = replace(advice, kv_types=list(_smaller_kv_types(what_if)), cache_ram_mib=_prompt_cache_cap(what_if, fit))
    if sizing.unknowns:
        return advice
    longest = sizing.native_ctx or sizing.ctx_size or 0
    contexts = range(_CTX_STEP, longest + 1, _CTX_STEP)[::-1]
    if found := _first_that_fits(what_if, "ctx_size", contexts, lambda fit: fit.verdict):
        advice = replace(advice, max_ctx=found[0], max_ctx_verdict=found[1])
    if sizing.layers and _on_cards(fit) == "no":
        advice = replace(advice, n_gpu_layers=_placing(what_if, "n_gpu_layers", range(sizing.layers, -1, -1)))
        if sizing.has_experts:
            advice = replace(advice, n_cpu_moe=_placing(what_if, "n_cpu_moe", range(1, sizing.layers + 1)))
    overruling = {key: what_if.overruling(key, value) for key, value in advice.keys.items()}
    return replace(advice, take_out={key: " ".join(words) for key, words in overruling.items() if words})


def other_quants(what_if: WhatIf) -> list[Option]:
    """Every model in the repository by its file sizes, with this entry's caches."""
    target, wanted = what_if.target, wanted_weights(what_if.target.entry)
    if not wanted.repo:
        raise BadInput(Cause.NO_REPO, f"{target.name} is a local file, so it has no other quants.", "Drop --quants.")
    listed = newest_listing(wanted)
    options = []
    for name in gguf_models(listed.files):
        try:
            weights = from_listing(replace(wanted, file=name), listed)
        except BadInput:
            continue  # an upload that lacks a shard
        more_mib = (weights.size_bytes - target.weights.main.size_bytes) / MIB
        options.append(replace(_option(quant_of(name), what_if.with_more_weights(more_mib)), file=name))
    return sorted(options, key=lambda option: option.weights_mib)


def _option(name: str, fit: Fit) -> Option:
    return Option(name, fit.verdict, fit.headroom_mib, fit.weights_mib, fit.kv_mib)


def _smaller_kv_types(what_if: WhatIf) -> Iterator[Option]:
    target = what_if.target
    for name in target.engine.smaller_kv_types:
        if name in target.knobs.kv_types or what_if.by_formula.unknowns:
            continue
        keys = {"cache_type_k": name, "cache_type_v": name}
        fit: Fit | None = what_if.estimate(**keys)
        if fit and fit.passed and any(pool.headroom_mib - pool.floor_mib < _SURE_HEADROOM_MIB for pool in fit.pools):
            fit = what_if.exact(**keys)
        if fit:
            yield _option(name, fit)


def _prompt_cache_cap(what_if: WhatIf, fit: Fit) -> int | None:
    """The cap that would turn `tight` into `fits`, if there is one."""
    pool = fit.pools[0]
    room_mib = pool.headroom_mib - pool.reserve_mib - pool.growth_mib + what_if.base.prompt_cache_mib
    if fit.verdict != "tight" or room_mib < 0:
        return None
    cap_mib = int(room_mib // _CACHE_STEP_MIB * _CACHE_STEP_MIB)
    return cap_mib if what_if.judged(replace(what_if.base, prompt_cache_mib=cap_mib)).verdict == "fits" else None


def _decode_ceiling(sizing: Sizing, box: Box) -> Advice:
    if not (box.bandwidth_gb_s and sizing.active_bytes):
        return Advice()
    host_bytes = 0 if box.is_unified else sizing.active_host_bytes
    nanoseconds = (sizing.active_bytes - host_bytes) / box.bandwidth_gb_s + host_bytes / ASSUMED_HOST_GB_S
    assumed = ASSUMED_HOST_GB_S if host_bytes else None
    return Advice(decode_ceiling_tps=round(1e9 / nanoseconds, 1), assumed_host_gb_s=assumed)


def _on_cards(fit: Fit) -> Verdict:
    return max((pool.verdict for pool in fit.pools if pool.name != HOST), key=BEST_FIRST.index, default="fits")


def _placing(what_if: WhatIf, key: str, candidates: Sequence[int]) -> int | None:
    """The first value that leaves room on the cards, if the host can then take the rest."""
    found = _first_that_fits(what_if, key, candidates, _on_cards)
    if found is None:
        return None
    best, verdict = found
    for value in reversed(candidates[: candidates.index(best)][-_GREEDIER_TRIES:]):  # the estimate errs high
        fit = what_if.exact(**{key: value})
        if fit is None or BEST_FIRST.index(fit.verdict) > BEST_FIRST.index(verdict):
            break
        best = value
    return best


def _first_that_fits(
    what_if: WhatIf, key: str, candidates: Sequence[int], verdict_of: Callable[[Fit], Verdict]
) -> tuple[int, Verdict] | None:
    """The first value of a key that `fits`, or else the first that is `tight`. Each needs less than the one before."""

    def rank(value: int) -> int:
        return -BEST_FIRST.index(verdict_of(what_if.estimate(**{key: value})))

    exact = cache(lambda value: what_if.exact(**{key: value}))

    def reaches(goal: int, value: int) -> bool:
        fit = exact(value)
        return fit is not None and BEST_FIRST.index(verdict_of(fit)) <= goal

    for goal in (0, 1):
        estimated = bisect_left(candidates, -goal, key=rank)
        value = _first_confirmed(candidates[estimated:], partial(reaches, goal))
        if value is not None and (fit := exact(value)) and fit.passed:
            return value, fit.verdict
    return None


def _first_confirmed(values: Sequence[int], holds: Callable[[int], bool]) -> int | None:
    """The first value is nearly always right, and each try is a dry run, so the steps start small and grow."""
    steps = {0, 1, 2, *(len(values) * percent // 100 for percent in (2, 6, 15, 40)), len(values) - 1}
    untried = 0
    for step in sorted(step for step in steps if 0 <= step < len(values)):
        if holds(values[step]):
            return values[bisect_left(values, True, untried, step, key=holds)]
        untried = step + 1
    return None
