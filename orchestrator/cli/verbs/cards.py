"""card."""

from typing import Annotated

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say
from orchestrator.cli.progress import reporting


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
    from orchestrator.app.cards import update_cards

    write = not (check or diff)
    project = o.open_project(registry)
    with reporting(live=False) as progress:
        updates = update_cards(project, names or [], progress, write=write)
    stale = any(update.stale for update in updates)
    listed: list[dict[str, object]] = [{"path": update.path, "stale": update.stale} for update in updates]
    if diff:
        listed = [one | {"diff": update.diff()} for one, update in zip(listed, updates, strict=True)]

    def draw() -> None:
        for update in updates:
            if update.stale:
                say(f"{update.path} {'updated' if write else 'is stale'}")
            elif update is not updates[-1]:  # the index is named only when it changes
                say(f"{update.path} is up to date")
            for line in update.diff().splitlines() if diff else []:
                say((line, {"+": "green", "-": "red"}.get(line[0], "")))

    data = {"stale": stale and not write, "changed": stale and write, "cards": listed}
    return respond(as_json, data, draw, int(check and stale))
