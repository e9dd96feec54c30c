"""Bring cards and their index up to date."""

from collections.abc import Iterable

from orchestrator.cards.card import Update, read_card, regenerate
from orchestrator.cards.history import history
from orchestrator.cards.index import regenerate_index
from orchestrator.registry.load import cards_folder, state_folder
from orchestrator.registry.values import Registry
from orchestrator.runs.locks import locked


def update_cards(registry: Registry, card_names: Iterable[str], *, write: bool = True) -> list[Update]:
    """One update for each card, then the index's."""
    folder, state = cards_folder(registry), state_folder(registry)
    with locked("cards", "updating a card"):
        updates = [
            regenerate(read_card(folder / f"{name}.md"), history(state, name)) for name in dict.fromkeys(card_names)
        ]
        updates.append(regenerate_index(folder, updates))
        for update in updates if write else ():
            update.save()
    return updates
