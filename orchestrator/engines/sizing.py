"""How much memory a server needs, part by part and pool by pool."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.host.box import Box
from orchestrator.host.memory import HOST

SizingMethod = Literal["engine", "formula"]
DEFAULT_PROMPT_CACHE_MIB = 8192  # llama-server's, which a what-if also assumes
PARTS = ("weights", "kv", "state", "compute", "draft", "projector", "adapters")

# For the host and each device, the MiB of each part: {"CUDA0": {"weights": 900, "kv": 64}, "memory": {"weights": 30}}
Places = dict[str, dict[str, float]]


class Sizing(Struct, frozen=True, kw_only=True):
    """Memory in MiB. With `unknowns` the sum is only a lower bound."""

    method: SizingMethod
    weights_mib: float = 0
    kv_mib: float | None = None
    state_mib: float | None = None
    compute_mib: float | None = None
    draft_mib: float = 0
    projector_mib: float = 0
    adapters_mib: float = 0
    unknowns: tuple[str, ...] = ()
    unsized_mib: float = 0  # files among the unknowns, which may or may not be loaded whole
    notes: tuple[str, ...] = ()  # what the user should know about these figures
    shortfall: str | None = None  # why it would not start however much is free, as a clause that follows "it"
    has_one_pool: bool = False  # its log gives the recurrent state as part of the KV cache
    pool_requests: float | None = None  # of the whole context, that such a pool holds at once

    # These grow after the load, in host memory.
    prompt_cache_mib: float = 0
    checkpoints_mib: float = 0
    floor_mib: float = 0  # what the entry wants left over

    places: Places = {}  # with none, it is all on the cards of a box that has any
    host_mib: float = 0
    card_mib: tuple[float, ...] = ()

    ctx_size: int | None = None
    native_ctx: int | None = None
    layers: int | None = None  # that can be placed one by one
    has_experts: bool = False
    active_bytes: int | None = None  # read for each token
    active_host_bytes: int = 0  # those of them that stay on the host beside a card
    reread_tokens: int | None = None  # of a cached prompt, by a model that can only go back to a checkpoint
    span_tokens: int | None = None  # the ubatch or the sliding window, whichever is longer

    @property
    def parts(self) -> dict[str, float]:
        return {part: getattr(self, f"{part}_mib") or 0 for part in PARTS}

    @property
    def need_mib(self) -> float:
        return sum(self.parts.values())

    @property
    def growth_mib(self) -> float:
        return self.prompt_cache_mib + self.checkpoints_mib

    def placed(self, *all_places: Places) -> "Sizing":
        """This sizing with the sum of these places, and the totals that follow. An unknown part stays unknown."""
        places = summed(*all_places)
        totals = {f"{part}_mib": float(sum(shares(places, part).values())) for part in PARTS}
        known = {name: mib for name, mib in totals.items() if mib or getattr(self, name) is not None}
        needs = {name: sum(parts.values()) for name, parts in places.items()}
        host_mib = needs.pop(HOST, 0)
        return replace(self, places=places, host_mib=host_mib, card_mib=tuple(needs.values()), **known)

    def places_on(self, box: Box) -> Places:
        """Its places under the names of this box's pools."""
        places = self.places or {"any card": self.parts}
        return summed(
            *(spread(mib, part, _pools_for(name, box)) for name in places for part, mib in places[name].items())
        )


def summed(*all_places: Places) -> Places:
    """Parts added up pool by pool. What comes to nothing, or to less, is left out."""
    sums: dict[tuple[str, str], float] = {}
    for places in all_places:
        for name, parts in places.items():
            for part, mib in parts.items():
                sums[name, part] = sums.get((name, part), 0) + mib
    result: Places = {}
    for (name, part), mib in sums.items():
        if mib > 0:
            result.setdefault(name, {})[part] = mib
    return result


def shares(places: Places, part: str) -> dict[str, float]:
    """How much of one part each pool has."""
    return {name: parts[part] for name, parts in places.items() if part in parts}


def spread(mib: float, part: str, proportions: dict[str, float]) -> Places:
    """So much of a part, divided between pools in these proportions. With none, it goes to the host."""
    whole = sum(proportions.values())
    if not whole:
        return {HOST: {part: mib}}
    return {name: {part: mib * (share / whole)} for name, share in proportions.items()}


def _pools_for(name: str, box: Box) -> dict[str, float]:
    if name == HOST or not box.cards:
        return {HOST: 1}
    if any(card.name == name for card in box.cards):
        return {name: 1}
    index = re.search(r"\d+$", name)
    if index and int(index[0]) < len(box.cards):
        return {box.cards[int(index[0])].name: 1}
    return {card.name: max(card.available_mib, 1) for card in box.cards}


class Allowance(Struct, frozen=True):
    """What the fit grants an engine that would otherwise take all it sees."""

    sizing: Sizing
    pool_total_mib: float
    spare_host_mib: float

    @classmethod
    def on(cls, box: Box, sizing: Sizing) -> "Allowance":
        needs = {name: sum(parts.values()) for name, parts in sizing.places_on(box).items()}
        on_host = needs.get(HOST, 0) + sum(card.borrows_mib(needs.get(card.name, 0)) for card in box.cards)
        return cls(sizing, box.smallest_device_mib, box.host.available_mib - on_host if box.host else 0)


def span_of(batch_tokens: int, window: object, ctx_size: int | None) -> int:
    """Some models state a window that is as long as their context, and so never slides."""
    if isinstance(window, int) and window < (ctx_size or 0):
        return max(batch_tokens, window)
    return batch_tokens
