"""A target's fit under other settings."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.engines.sizing import Places, Sizing, shares, spread
from orchestrator.errors import Failure
from orchestrator.fit.sized import Sized
from orchestrator.fit.verdict import Fit, judge
from orchestrator.host.box import Box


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
        if varied.model == self.target.model:
            return self.judged(self.base)
        installation = self.target.installation if self.base.method == "engine" else None
        try:
            return self.judged(varied.engine.size(self.target.weights, installation, self.box))
        except Failure:
            return None

    def overruling(self, key: str, value: int) -> list[str]:
        """The words in `extra_args` that would win over this key in the registry."""
        kept = self.target.varied(**{key: value}).model.extra_args
        return list((Counter(self.target.model.extra_args) - Counter(kept)).elements())

    def with_more_weights(self, more_mib: float) -> Fit:
        more = spread(more_mib, "weights", shares(self.base.places, "weights"))
        return self.judged(self.base.placed(self.base.places, more))
