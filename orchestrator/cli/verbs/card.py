"""The verb `card`: bring models' cards up to date."""

from typing import TYPE_CHECKING, Annotated

from orchestrator.cli.options import CommonOptions, Names, option
from orchestrator.cli.output import exit_code_for, print_json, say, show_progress
from orchestrator.cli.views import JsonObject

if TYPE_CHECKING:
    from orchestrator.reports.cards.card import CardUpdate

_DIFF_STYLES = {"+": "green", "-": "red"}


def card(
    *,
    names: Names = None,
    check: Annotated[bool, option("--check", "Write nothing; exit 1 if a card is out of date.")] = False,
    diff: Annotated[bool, option("--diff", "Write nothing; show what would change.")] = False,
    common: CommonOptions,
) -> int:
    """Update a model's card, its Markdown page, from its recorded runs.

    With no name, every card that exists is updated. What a person wrote in a card is kept byte for byte.

    \b
      orchestrator card deepseek-v4-flash --diff
    """
    from orchestrator.app.cards import update_cards

    write = not (check or diff)
    project = common.open_project()
    with show_progress(bar=False) as progress:
        updates = update_cards(project, names or [], progress, write=write)
    any_stale = any(update.stale for update in updates)

    if common.as_json:
        cards = [_card_json(update, diff) for update in updates]
        print_json({"stale": any_stale and not write, "changed": any_stale and write, "cards": cards})
    else:
        _show_updates(updates, write, diff)
    return exit_code_for(not (check and any_stale))


def _show_updates(updates: list["CardUpdate"], were_written: bool, with_diff: bool) -> None:
    for update in updates:
        is_index = update is updates[-1]
        if update.stale and were_written:
            say(f"{update.path} updated")
        elif update.stale:
            say(f"{update.path} is out of date")
        elif not is_index:  # the index is named only when it changes
            say(f"{update.path} is up to date")
        if with_diff:
            for line in update.diff().splitlines():
                say((line, _DIFF_STYLES.get(line[:1], "")))


def _card_json(update: "CardUpdate", with_diff: bool) -> JsonObject:
    data: JsonObject = {"path": update.path, "stale": update.stale}
    if with_diff:
        data["diff"] = update.diff()
    return data
