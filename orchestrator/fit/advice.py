"""Advise what to change so that a target fits, or so that it makes more of the box.

Every suggestion is put through the same `judge` as the question was. The formula is quick, so it is used to search,
and the engine's slower dry run then confirms what the search found.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.flags import wanted_weights
from orchestrator.engines.limits import cache_cap_for
from orchestrator.engines.sizing import DEFAULT_PROMPT_CACHE_MIB, Places, Sizing, shares, spread
from orchestrator.errors import BadInput, Failure
from orchestrator.fit.sized import Sized
from orchestrator.fit.verdict import BEST_FIRST, Fit, Verdict, judge
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST
from orchestrator.units import MIB
from orchestrator.weights.files import gguf_models, quant_of
from orchestrator.weights.locate import from_listing, newest_listing

_ASSUMED_HOST_GB_S = 100  # two channels of fast DDR5, since nothing reports the real figure
_CTX_STEP = 1024
_GREEDIER_TRIES = 4
_USUAL_SLOTS = 4  # llama-server's own choice
_SURE_HEADROOM_MIB = 4096  # more than an estimate is ever off by
_PASSING: tuple[Verdict, ...] = ("fits", "tight")


class Option(Struct, frozen=True):
    """An Option is another KV type or another quant, and how the target would fit with it."""

    name: str
    verdict: Verdict
    headroom_mib: float
    weights_mib: float
    kv_mib: float | None
    file: str | None = None  # only a quant has one


class Advice(Struct, frozen=True, kw_only=True):
    """This holds the changes that would help a target to fit, and how fast it could then decode at best."""

    max_ctx: int | None = None  # the largest context that `fits`, or else the largest that is `tight`
    max_ctx_verdict: Verdict | None = None
    kv_types: list[Option] = []
    cache_ram_mib: int | None = None
    n_parallel: int | None = None
    n_cpu_moe: int | None = None
    n_gpu_layers: int | None = None
    decode_ceiling_tps: float | None = None
    assumed_host_gb_s: float | None = None  # set only if the ceiling rests on this assumption
    take_out: dict[str, str] = {}  # for an advised key, the words in `extra_args` that would win over it

    @property
    def keys(self) -> dict[str, int]:
        """Return each advised value, by its key in the registry."""
        values = {
            "ctx_size": self.max_ctx,
            "n_parallel": self.n_parallel,
            "n_cpu_moe": self.n_cpu_moe,
            "n_gpu_layers": self.n_gpu_layers,
            "cache_ram_mib": self.cache_ram_mib,
        }
        return {key: value for key, value in values.items() if value is not None}

    def proviso(self, key: str) -> str:
        """Return a clause that says what must leave `extra_args` for an advised key to count, or "" if nothing must."""
        if key not in self.take_out:
            return ""
        return f", without {self.take_out[key]} in extra_args"


class WhatIf:
    """A WhatIf says how a target would fit under other settings."""

    def __init__(self, sized: Sized, box: Box, whole: Box | None = None, others: Sequence[Sizing] = ()) -> None:
        """Take the target, and the `box` as that target sees it.

        The `others` are served beside the target on the `whole` box, and their settings are never changed.
        """
        self.target = sized.target
        self.base = sized.sizing
        self.box = box
        self.whole = whole or box
        self.others = others
        self.by_formula = self._size_by_formula()
        self._installation = self.target.installation if self.base.method == "engine" else None
        # Only a dry run tells the state of an architecture that the formula does not know.
        self._unexplained_checkpoints_mib = max(self.base.checkpoints_mib - self._checkpoints_mib(), 0)

    def judged(self, sizing: Sizing) -> Fit:
        """Return the fit if the target had this sizing."""
        return judge([sizing.placed(sizing.places_on(self.box)), *self.others], self.whole)

    def estimate(self, **keys: object) -> Fit:
        """Return roughly the fit with these keys changed, quickly enough to search with.

        The engine's own figures are moved, in each pool, by as much as the keys move the formula's.
        """
        before = self.by_formula
        after = self._size_by_formula(**keys)
        changes = [_negated(before.places), after.places, self._compute_correction(after)]
        if before.kv_mib is None and after.ctx_size and before.ctx_size:
            # Only the engine can size this model's cache, so take the cache to grow in proportion to the context.
            more_mib = (self.base.kv_mib or 0) * (after.ctx_size / before.ctx_size - 1)
            changes.append(spread(more_mib, "kv", shares(self.base.places, "kv")))

        shortfall = after.shortfall
        if not shortfall and not before.shortfall:
            # The formula cannot lift a shortfall that only the engine could see, such as a missing GPU.
            shortfall = self.base.shortfall
        checkpoints_mib = self._checkpoints_mib(**keys) + self._unexplained_checkpoints_mib
        moved = replace(self.base, checkpoints_mib=checkpoints_mib, shortfall=shortfall, doubt=after.doubt)
        return self.judged(moved.placed(self.base.places, *changes))

    def exact(self, **keys: object) -> Fit | None:
        """Return what `fit` would say with these keys in the registry, or None if the engine would refuse them."""
        variant = self.target.varied(**keys)
        if variant.entry == self.target.entry:
            return self.judged(self.base)
        try:
            return self.judged(variant.size(self.target.weights, self._installation, self.box))
        except Failure:
            return None

    def with_more_weights(self, more_mib: float) -> Fit:
        """Return the fit if the weights were so much larger, or smaller for a negative figure."""
        more = spread(more_mib, "weights", shares(self.base.places, "weights"))
        return self.judged(self.base.placed(self.base.places, more))

    def overruling(self, key: str, value: int) -> list[str]:
        """Return the words in `extra_args` that would win over this key in the registry."""
        kept = self.target.varied(**{key: value}).entry.extra_args
        dropped = Counter(self.target.entry.extra_args) - Counter(kept)
        return list(dropped.elements())

    def _size_by_formula(self, **keys: object) -> Sizing:
        return self.target.varied(**keys).size(self.target.weights, None, self.box)

    def _checkpoints_mib(self, **keys: object) -> float:
        return self.target.varied(**keys).engine.checkpoints_mib(self.target.weights, self._installation)

    def _compute_correction(self, after: Sizing) -> Places:
        """Return what to add back where the formula's compute buffers shrink.

        The formula's compute errs high, so the engine's falls by the same proportion and not by the same amount.
        """
        real = shares(self.base.places, "compute")
        new = shares(after.places, "compute")
        correction = {}
        for pool, old_mib in shares(self.by_formula.places, "compute").items():
            if pool in new and new[pool] < old_mib:
                overstated_share = 1 - real.get(pool, 0) / old_mib
                correction[pool] = {"compute": (old_mib - new[pool]) * overstated_share}
        return correction


def advise(what_if: WhatIf) -> Advice:
    """Return all the advice for a target. One whose sizing has unknowns gets none on its context or its layers."""
    sizing = what_if.base
    fit = what_if.judged(sizing)
    advice = replace(
        decode_ceiling(sizing, what_if.box),
        kv_types=_smaller_kv_types(what_if),
        cache_ram_mib=_prompt_cache_cap(what_if, fit),
    )
    if sizing.unknowns:
        return advice

    longest = sizing.native_ctx or sizing.ctx_size or 0
    longest_first = range(_CTX_STEP, longest + 1, _CTX_STEP)[::-1]
    if best_context := _first_that_fits(what_if, "ctx_size", longest_first, _sure_verdict):
        max_ctx, verdict = best_context
        advice = replace(advice, max_ctx=max_ctx, max_ctx_verdict=verdict)
    advice = replace(advice, n_parallel=_fewer_slots(what_if, fit))
    if sizing.layers and _verdict_on_cards(fit) == "no":
        advice = replace(advice, n_gpu_layers=_best_split(what_if, "n_gpu_layers", range(sizing.layers, -1, -1)))
        if sizing.has_experts:
            advice = replace(advice, n_cpu_moe=_best_split(what_if, "n_cpu_moe", range(1, sizing.layers + 1)))

    take_out = {}
    for key, value in advice.keys.items():
        if words := what_if.overruling(key, value):
            take_out[key] = " ".join(words)
    return replace(advice, take_out=take_out)


def other_quants(what_if: WhatIf) -> list[Option]:
    """Return how each quant in the target's repository would fit with this entry's caches, smallest first."""
    target = what_if.target
    wanted = wanted_weights(target.entry)
    if not wanted.repo:
        raise BadInput(Cause.NO_REPO, f"{target.name} is a local file, so it has no other quants.", "Drop --quants.")
    listing = newest_listing(wanted)
    options = []
    for name in gguf_models(listing.files):
        try:
            weights = from_listing(replace(wanted, file=name), listing)
        except BadInput:
            continue  # an upload that lacks a shard
        more_mib = (weights.size_bytes - target.weights.main.size_bytes) / MIB
        options.append(_option(quant_of(name), what_if.with_more_weights(more_mib), file=name))
    return sorted(options, key=lambda option: option.weights_mib)


def _option(name: str, fit: Fit, file: str | None = None) -> Option:
    return Option(name, fit.verdict, fit.headroom_mib, fit.weights_mib, fit.kv_mib, file)


def _smaller_kv_types(what_if: WhatIf) -> list[Option]:
    """Return how the target would fit with each smaller KV type. The engine confirms an estimate that barely passes."""
    if what_if.by_formula.unknowns:
        return []
    target = what_if.target
    options = []
    for kv_type in target.engine.smaller_kv_types:
        if kv_type in target.knobs.kv_types:
            continue
        keys = {"cache_type_k": kv_type, "cache_type_v": kv_type}
        estimate = what_if.estimate(**keys)
        fit: Fit | None = estimate
        if _barely_passes(estimate):
            fit = what_if.exact(**keys)
        if fit:
            options.append(_option(kv_type, fit))
    return options


def _barely_passes(fit: Fit) -> bool:
    return fit.passed and any(pool.headroom_mib - pool.floor_mib < _SURE_HEADROOM_MIB for pool in fit.pools)


def _prompt_cache_cap(what_if: WhatIf, fit: Fit) -> int | None:
    """Return the cap on the prompt cache that would turn `tight` into `fits`, or let an unlimited cache pass."""

    def capped_at(cap_mib: int) -> Fit:
        return what_if.judged(replace(what_if.base, prompt_cache_mib=cap_mib, has_unlimited_growth=False))

    cap_mib = DEFAULT_PROMPT_CACHE_MIB  # for a host whose size is not given
    for pool in capped_at(0).pools:
        if pool.name == HOST:
            cap_mib = cache_cap_for(pool.headroom_mib - pool.reserve_mib - pool.growth_mib)
    capped = capped_at(cap_mib)
    if what_if.base.has_unlimited_growth and capped.passed:
        return cap_mib
    if fit.verdict == "tight" and capped.verdict == "fits":
        return cap_mib
    return None


def decode_ceiling(sizing: Sizing, box: Box) -> Advice:
    """Return advice that holds only the fastest decoding that the memory's bandwidth allows, if that is known."""
    if not box.bandwidth_gb_s or not sizing.active_bytes:
        return Advice()
    host_bytes = 0 if box.is_unified else sizing.active_host_bytes
    card_bytes = sizing.active_bytes - host_bytes
    nanoseconds = card_bytes / box.bandwidth_gb_s + host_bytes / _ASSUMED_HOST_GB_S  # a GB/s is a byte a nanosecond
    advice = Advice(decode_ceiling_tps=round(1e9 / nanoseconds, 1))
    if host_bytes:
        return replace(advice, assumed_host_gb_s=_ASSUMED_HOST_GB_S)
    return advice


def _sure_verdict(fit: Fit) -> Verdict:
    """Return the verdict, but `unknown` for a pass that rests on the low end of a range. Advice must not gamble."""
    if fit.passed and (fit.doubt or any(pool.is_short_at_the_high_end for pool in fit.pools)):
        return "unknown"
    return fit.verdict


def _verdict_on_cards(fit: Fit) -> Verdict:
    """Return the worst verdict of any card, whatever the host's is."""
    verdicts = [pool.verdict for pool in fit.pools if pool.name != HOST]
    return max(verdicts, key=BEST_FIRST.index, default="fits")


def _fewer_slots(what_if: WhatIf, fit: Fit) -> int | None:
    """Return the most parallel requests with which the verdict would be better than it is, if there is a number."""
    slots = what_if.target.knobs.slots or what_if.base.slots or _USUAL_SLOTS
    goals = [goal for goal in _PASSING if not _is_as_good(_sure_verdict(fit), goal)]
    first = _first_that_fits(what_if, "n_parallel", range(slots - 1, 0, -1), _sure_verdict, goals)
    if first is None:
        return None
    return first[0]


def _best_split(what_if: WhatIf, key: str, candidates: Sequence[int]) -> int | None:
    """Return the first value of a key that leaves room on the cards, unless the host is too small for the rest.

    Each candidate moves more of the model to the host than the one before.
    """
    first = _first_that_fits(what_if, key, candidates, _verdict_on_cards)
    if first is None:
        return None
    best, verdict = first
    # The estimate errs high, so a few of the values that it ruled out get a dry run too.
    ruled_out = candidates[: candidates.index(best)]
    for value in reversed(ruled_out[-_GREEDIER_TRIES:]):
        fit = what_if.exact(**{key: value})
        if fit is None or not _is_as_good(fit.pools[0].verdict, verdict):
            break
        best = value
    return best


def _first_that_fits(
    what_if: WhatIf,
    key: str,
    candidates: Sequence[int],
    verdict_of: Callable[[Fit], Verdict],
    goals: Sequence[Verdict] = _PASSING,
) -> tuple[int, Verdict] | None:
    """Return the first value of a key that reaches the best of the goals that any does, with its worst pool's verdict.

    Each candidate must need less than the one before, in the pools that `verdict_of` looks at.
    """

    @cache
    def exact(value: int) -> Fit | None:
        return what_if.exact(**{key: value})

    def seems_to_reach(goal: Verdict, value: int) -> bool:
        return _is_as_good(verdict_of(what_if.estimate(**{key: value})), goal)

    def reaches(goal: Verdict, value: int) -> bool:
        fit = exact(value)
        return fit is not None and _is_as_good(verdict_of(fit), goal)

    for goal in goals:
        start = bisect_left(candidates, True, key=partial(seems_to_reach, goal))
        value = _first_confirmed(candidates[start:], partial(reaches, goal))
        if value is None:
            continue
        fit = exact(value)
        if fit and fit.pools[0].verdict in _PASSING:
            return value, fit.pools[0].verdict
    return None


def _first_confirmed(values: Sequence[int], holds: Callable[[int], bool]) -> int | None:
    """Return the first value for which `holds` is true, given that it is then true for all later values too.

    The very first value is nearly always right, and each try is a dry run, so the steps start small and grow.
    """
    indexes = {0, 1, 2, len(values) - 1}
    for percent in (2, 6, 15, 40):
        indexes.add(len(values) * percent // 100)
    first_untried = 0
    for index in sorted(indexes):
        if not 0 <= index < len(values):
            continue
        if holds(values[index]):
            return values[bisect_left(values, True, first_untried, index, key=holds)]
        first_untried = index + 1
    return None


def _is_as_good(verdict: Verdict, goal: Verdict) -> bool:
    return BEST_FIRST.index(verdict) <= BEST_FIRST.index(goal)


def _negated(places: Places) -> Places:
    negated = {}
    for pool, parts in places.items():
        negated[pool] = {part: -mib for part, mib in parts.items()}
    return negated
