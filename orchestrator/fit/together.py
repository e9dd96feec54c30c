"""Entries that each see their own devices, brought onto one box."""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.fit.sized import Sized
from orchestrator.host.box import Box


def on_one_box(views: Sequence[tuple[Sized, Box]]) -> tuple[list[Sized], Box]:
    """A box with every card once, under the name that the first entry to see it gives it."""
    cards = list(views[0][1].cards)
    renamed = []
    for sized, view in views:
        names = {}
        for card in view.cards:
            known = next((other for other in cards if other.is_same_as(card)), None)
            if known is None:
                is_taken = any(other.name == card.name for other in cards)
                known = replace(card, name=f"{card.name} of {sized.target.name}") if is_taken else card
                cards.append(known)
            names[card.name] = known.name
        places = [{names.get(name, name): parts} for name, parts in sized.sizing.places_on(view).items()]
        renamed.append(replace(sized, sizing=sized.sizing.placed(*places)))
    return renamed, replace(views[0][1], cards=tuple(cards))
