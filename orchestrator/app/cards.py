"""card: bring cards and their index up to date with the recorded runs."""

from pathlib import Path

from orchestrator.app.history import ended_runs, history_of
from orchestrator.app.project import Project
from orchestrator.errors import OrchestratorError
from orchestrator.progress import SILENT, Progress
from orchestrator.reports.cards.card import CardUpdate, read_card, regenerate
from orchestrator.reports.cards.index import regenerate_index, require_card_name
from orchestrator.runs.records import locked


def update_cards(
    project: Project, names: list[str], progress: Progress = SILENT, *, write: bool = True
) -> list[CardUpdate]:
    """One update for each card, then the index's. No name means every card that exists."""
    project.add_default_pair()
    registry, folder = project.registry, project.cards
    card_names = dict.fromkeys(registry.entry(name).card_name for name in names or registry.entries)
    paths = [path for name in card_names if (path := folder / f"{name}.md").exists() or names]
    for path in paths:
        require_card_name(path.stem)
    with locked("cards", "updating a card"):
        runs = ended_runs(project, progress)
        updates = [regenerate(read_card(path), history_of(project, runs, path.stem)) for path in paths]
        updates.append(regenerate_index(folder, updates, progress))
        if write:
            for update in updates:
                update.save()
    return updates


def update_after_a_run(project: Project, names: list[str], progress: Progress) -> list[Path]:
    """A failure only warns: the verdict matters more, and `card` can be run again."""
    try:
        *cards, _index = update_cards(project, names, progress)
    except (OrchestratorError, OSError) as error:
        progress.warn(f"the card was not updated: {error}")
        return []
    return [card.path for card in cards]
