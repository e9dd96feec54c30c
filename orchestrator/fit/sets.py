"""Which models can be loaded together: the arithmetic of `judge`, for every combination at once."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from orchestrator.causes import Cause
from orchestrator.engines.sizing import Sizing
from orchestrator.errors import BadInput
from orchestrator.fit.verdict import TIGHT_MIB, least_reserve_mib
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST

_MOST_COMBINATIONS = 2**20  # twenty models never reach it
_GROWTH, _FLOOR = -2, -1  # a load has a column for each pool, and then these

Loads = NDArray[np.float64]


class Together(Struct, frozen=True):
    members: list[int]  # by their place among the sizings
    is_tight: bool


def largest_sets(sizings: Sequence[Sizing], box: Box, *, tight: bool) -> list[Together]:
    """Each set that fits and that no other model can join. With `tight`, that verdict is good enough."""
    known = {at: _load(sizing, box) for at, sizing in enumerate(sizings) if not (sizing.unknowns or sizing.shortfall)}
    order = sorted(
        (at for at in known if _fit(known[at][None], box, tight)[0]), key=lambda at: -known[at][:_GROWTH].sum()
    )
    if not order:
        return []
    models = np.array([known[at] for at in order])
    loads, chosen = _candidates(models, box, tight)
    is_largest = np.ones(len(loads), bool)
    for index, model in enumerate(models):
        is_largest &= chosen[:, index] | ~_fit(_with(loads, model[None]), box, tight)
    members = np.zeros((is_largest.sum(), len(sizings)), bool)
    members[:, order] = chosen[is_largest]
    has_room = _fit(loads[is_largest], box, tight=False)
    found = [Together(row.nonzero()[0].tolist(), not room) for row, room in zip(members, has_room, strict=True)]
    return sorted(found, key=lambda one: (one.is_tight, one.members))


def _candidates(models: Loads, box: Box, tight: bool) -> tuple[Loads, NDArray[np.bool_]]:
    """The loads of the sets that fit, and their members, less most of those that are plainly not the largest."""
    loads, chosen = np.zeros((1, models.shape[1])), np.zeros((1, len(models)), bool)
    for index, model in enumerate(models):
        grown = _with(loads, model[None])
        takes_it = _fit(grown, box, tight)
        may_lack_it = ~_fit(_with(loads, models[index:]), box, tight)
        joined = chosen[takes_it]
        joined[:, index] = True
        loads, chosen = np.vstack([grown[takes_it], loads[may_lack_it]]), np.vstack([joined, chosen[may_lack_it]])
        if len(loads) > _MOST_COMBINATIONS:
            message = f"These {len(models)} models fit together in over a million ways."
            raise BadInput(Cause.TOO_LARGE, message, "Name those that you want to export.")
    return loads, chosen


def _load(sizing: Sizing, box: Box) -> Loads:
    places = sizing.places_on(box)
    needs = [sum(places.get(pool.name, {}).values()) for pool in box.pools]
    return np.array([*needs, sizing.growth_mib, sizing.floor_mib], float)


def _with(loads: Loads, models: Loads) -> Loads:
    grown: Loads = loads + models.sum(axis=0)
    grown[:, _FLOOR] = np.maximum(loads[:, _FLOOR], models[:, _FLOOR].max())
    return grown


def _fit(loads: Loads, box: Box, tight: bool) -> NDArray[np.bool_]:
    needs = {pool.name: loads[:, column] for column, pool in enumerate(box.pools)}
    fits = np.ones(len(loads), bool)
    for pool in box.pools:
        need, floor, growth = needs[pool.name], np.maximum(loads[:, _FLOOR], TIGHT_MIB), np.zeros(1)
        if pool.name == HOST:
            borrowed = (
                np.maximum(needs[card.name] - card.own_mib, 0) for card in box.cards if card.own_mib is not None
            )
            need, floor, growth = need + sum(borrowed), np.maximum(floor, box.floor_mib), loads[:, _GROWTH]
        kept_free = floor if tight else growth + np.maximum(floor, least_reserve_mib(pool))
        is_unused = (need == 0) & (pool.name != HOST)
        fits &= is_unused | (pool.available_mib - need >= kept_free)
    return fits
