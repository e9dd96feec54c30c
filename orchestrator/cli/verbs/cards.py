"""card."""

from typing import Annotated

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say


def card(
    names: o.Names = None,
    check: Annotated[bool, typer.Option("--check", help="Write nothing; exit 1 if a card is stale.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Write nothing; show what would change.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Regenerate a model's card from its recorded runs.

    With no name, every card that exists. What a person wrote is kept byte for byte.

    \b
      orchestrator card deepseek-v4-flash --diff
    """
    from orchestrator.cards.update import update_cards
    from orchestrator.registry.load import cards_folder, load_registry
    from orchestrator.smoke.plan import with_default_pair

    loaded = with_default_pair(load_registry(registry))
    existing = [
        model.card_name for model in loaded.models.values() if (cards_folder(loaded) / f"{model.card_name}.md").exists()
    ]
    write = not (check or diff)
    updates = update_cards(loaded, [loaded.model(name).card_name for name in names] if names else existing, write=write)
    stale = any(update.stale for update in updates)
    listed = [{"path": u.file.path, "stale": u.stale} | ({"diff": u.diff()} if diff else {}) for u in updates]

    def draw() -> None:
        for update in updates:
            if update.stale or update is not updates[-1]:
                say(f"{update.file.path} {('updated' if write else 'is stale') if update.stale else 'is up to date'}")
            for line in update.diff().splitlines() if diff else []:
                say((line, {"+": "green", "-": "red"}.get(line[0], "")))

    return respond(
        as_json, {"stale": stale and not write, "changed": stale and write, "cards": listed}, draw, int(check and stale)
    )
