"""How much memory a server needs, part by part and pool by pool."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.host.box import Box
from orchestrator.host.memory import HOST

DEFAULT_PROMPT_CACHE_MIB = 8192  # llama-server's default, which a what-if also assumes
NO_GPU = "asks for GPU layers, and its engine finds no GPU to put them on"  # a shortfall
PARTS = ("weights", "kv", "state", "compute", "draft", "projector", "adapters", "expert_cache", "margin")

SizingMethod = Literal["engine", "formula"]
# For the host and each device, the MiB of each part: {"CUDA0": {"weights": 900, "kv": 64}, "memory": {"weights": 30}}
Places = dict[str, dict[str, float]]


class Sizing(Struct, frozen=True, kw_only=True):
    """A Sizing is the memory that a load needs, in MiB. If it has `unknowns`, its sum is only a lower bound."""

    method: SizingMethod
    weights_mib: float = 0
    kv_mib: float | None = None
    state_mib: float | None = None
    compute_mib: float | None = None
    draft_mib: float = 0
    projector_mib: float = 0
    adapters_mib: float = 0
    expert_cache_mib: float = 0
    margin_mib: float = 0  # where the need is a range, the other parts are its low end, and this is the rest of it
    unknowns: tuple[str, ...] = ()  # what could not be sized
    unsized_mib: float = 0  # the size of the files among the unknowns, which may or may not be loaded whole
    on_disk_mib: float = 0  # weights that are mapped but seldom read, and so are no part of the need
    notes: tuple[str, ...] = ()  # what the user should know about these figures
    shortfall: str | None = None  # why the server would not start however much is free, as a clause that follows "it"
    doubt: str | None = None  # why it might not, as such a clause
    uses_workers: bool = False  # whether a share is on RPC workers, where it was judged alone
    has_one_pool: bool = False  # whether the engine's log counts the recurrent state as part of the KV cache
    pool_requests: float | None = None  # how many requests of the whole context such a cache holds at once

    # These three grow after the load, in host memory.
    prompt_cache_mib: float = 0
    checkpoints_mib: float = 0
    media_cache_mib: float = 0
    has_unlimited_growth: bool = False  # whether the prompt cache has no cap

    floor_mib: float = 0  # what the entry wants left over

    places: Places = {}  # if this is empty, everything goes on the cards of a box that has any
    card_mib: tuple[float, ...] = ()  # the need on each card in `places`

    # What advice and forecasts need to know about the model.
    ctx_size: int | None = None
    native_ctx: int | None = None
    request_ctx: int | None = None  # the most tokens that one request gets
    shares_ctx: bool = False  # whether requests at once draw on one cache, which is too small for each to get that
    slots: int | None = None
    layers: int | None = None  # how many layers can be placed one by one
    has_experts: bool = False
    active_bytes: int | None = None  # the weights that are read for each token
    active_host_bytes: int = 0  # the part of `active_bytes` that stays on the host beside a card
    reread_tokens: int | None = None  # how much of a cached prompt is read again to go back to a checkpoint
    span_tokens: int | None = None  # the ubatch or the sliding window, whichever is longer

    @property
    def parts(self) -> dict[str, float]:
        """Return the MiB of each part, with 0 for a part that is unknown."""
        return {part: getattr(self, f"{part}_mib") or 0 for part in PARTS}

    @property
    def need_mib(self) -> float:
        return sum(self.parts.values())

    @property
    def growth_mib(self) -> float:
        """Return how much more host memory the server may take after its load."""
        return self.prompt_cache_mib + self.checkpoints_mib + self.media_cache_mib

    @property
    def first_card(self) -> dict[str, float]:
        """Return the parts on the first card, or all the parts if none is placed on a card."""
        for pool, parts in self.places.items():
            if pool != HOST:
                return parts
        return self.parts

    def placed(self, *all_places: Places) -> "Sizing":
        """Return this sizing with the sum of these places, and with the totals that follow from them.

        A part that is unknown stays unknown, unless the places give a figure for it.
        """
        places = summed(*all_places)
        totals = {}
        for part in PARTS:
            field = f"{part}_mib"
            total_mib = float(sum(shares(places, part).values()))
            if total_mib or getattr(self, field) is not None:
                totals[field] = total_mib
        card_mib = tuple(need_in(places, pool) for pool in places if pool != HOST)
        return replace(self, places=places, card_mib=card_mib, **totals)

    def places_on(self, box: Box) -> Places:
        """Return this sizing's places under the names of a box's pools."""
        places = self.places or {"any card": self.parts}
        pieces = []
        for place, parts in places.items():
            for part, mib in parts.items():
                pieces.append(spread(mib, part, _pools_for(place, box)))
        return summed(*pieces)


class Allowance(Struct, frozen=True):
    """An Allowance is what the fit grants to an engine that would otherwise take all the memory that it sees."""

    sizing: Sizing
    pool_total_mib: float  # the size of the smallest device
    spare_host_mib: float  # the host memory that is left once the server is loaded

    @classmethod
    def on(cls, box: Box, sizing: Sizing) -> "Allowance":
        spare_host_mib = 0.0
        if box.host:
            places = sizing.places_on(box)
            spare_host_mib = box.host.available_mib - (need_in(places, HOST) + borrowed_from_host_mib(places, box))
        return cls(sizing, box.smallest_device_mib, spare_host_mib)


def summed(*all_places: Places) -> Places:
    """Add up places, pool by pool and part by part. A part that comes to zero or less is left out."""
    sums: dict[tuple[str, str], float] = {}
    for places in all_places:
        for pool, parts in places.items():
            for part, mib in parts.items():
                sums[pool, part] = sums.get((pool, part), 0) + mib
    total: Places = {}
    for (pool, part), mib in sums.items():
        if mib > 0:
            total.setdefault(pool, {})[part] = mib
    return total


def shares(places: Places, part: str) -> dict[str, float]:
    """Return how many MiB of one part each pool holds."""
    return {pool: parts[part] for pool, parts in places.items() if part in parts}


def need_in(places: Places, pool: str) -> float:
    """Return the MiB of all the parts in one pool."""
    return sum(places.get(pool, {}).values())


def borrowed_from_host_mib(places: Places, box: Box) -> float:
    """Return how much of what is placed on the cards comes out of the host's memory."""
    return sum(card.borrows_mib(need_in(places, card.name)) for card in box.cards)


def spread(mib: float, part: str, proportions: dict[str, float]) -> Places:
    """Divide so many MiB of a part between pools in these proportions. With no proportions, the host takes it all."""
    whole = sum(proportions.values())
    if not whole:
        return {HOST: {part: mib}}
    return {pool: {part: mib * (share / whole)} for pool, share in proportions.items()}


def batch_or_window_tokens(batch_tokens: int, window: object, ctx_size: int | None) -> int:
    """Return the batch or the sliding window, whichever is longer.

    Some models state a window that is as long as their context. Such a window never slides, so it does not count.
    """
    if isinstance(window, int) and window < (ctx_size or 0):
        return max(batch_tokens, window)
    return batch_tokens


def _pools_for(place: str, box: Box) -> dict[str, float]:
    """Return the pools of a box that stand for a place in a sizing, each with its proportion.

    A card is matched by its name, or else by the number that ends its name. What matches no card is spread over all.
    """
    if place == HOST or not box.cards:
        return {HOST: 1}
    if any(card.name == place for card in box.cards):
        return {place: 1}
    number = re.search(r"\d+$", place)
    if number and int(number[0]) < len(box.cards):
        return {box.cards[int(number[0])].name: 1}
    return {card.name: max(card.available_mib, 1) for card in box.cards}
