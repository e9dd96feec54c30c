"""card: bring cards and their index up to date with the recorded runs."""

from orchestrator.app.project import Project
from orchestrator.app.results import EntryResult, read_entries
from orchestrator.app.run_record import Run, read_run
from orchestrator.app.steps import STEPS
from orchestrator.errors import BadInput
from orchestrator.registry.schema import NOTHINK
from orchestrator.reports.cards.card import CardUpdate, read_card, regenerate
from orchestrator.reports.cards.index import regenerate_index
from orchestrator.reports.cards.material import CardEntry, CardRun
from orchestrator.runs.folders import RunFolder
from orchestrator.runs.locks import locked


def update_cards(project: Project, names: list[str], *, write: bool = True) -> list[CardUpdate]:
    """One update for each card, then the index's. No name means every card that exists."""
    project.add_default_pair()
    registry, folder = project.registry, project.cards
    card_names = dict.fromkeys(registry.model(name).card_name for name in names or registry.models)
    paths = [folder / f"{name}.md" for name in card_names]
    with locked("cards", "updating a card"):
        runs = _finished_runs(project)
        updates = [regenerate(read_card(path), _history(runs, path.stem)) for path in paths if names or path.exists()]
        updates.append(regenerate_index(folder, updates))
        if write:
            for update in updates:
                update.save()
    return updates


def _finished_runs(project: Project) -> list[tuple[RunFolder, Run]]:
    """Oldest first. A run with overrides measured something other than the entry, and is left out."""
    runs = [(folder, read_run(folder)) for folder in project.state.runs()]
    own = [(folder, run) for folder, run in runs if run.finished and not run.plan.overrides]
    return sorted(own, key=lambda pair: pair[1].finished or "")


def _history(runs: list[tuple[RunFolder, Run]], card_name: str) -> list[CardRun]:
    history = []
    for folder, run in runs:
        entries = read_entries(folder, [name for name in run.names if name.removesuffix(NOTHINK) == card_name])
        # A mistake in the registry says nothing about the model.
        entries = [entry for entry in entries if entry.launch or entry.outcome.exit_code != BadInput.exit_code]
        citation = folder.id
        if run.times_finished > 1:  # it failed, was resumed and ended again, which is a second event
            citation += f"+{run.times_finished - 1}"
        if entries:
            history.append(CardRun(folder.id, citation, str(run.finished)[:10], list(map(_for_card, entries))))
    return history


def _for_card(entry: EntryResult) -> CardEntry:
    contributions = [step.describe(entry.steps[step.name]) for step in STEPS if step.name in entry.steps]
    error = entry.outcome.error
    return CardEntry(entry.name, entry.launch, contributions, error.cause if error else None)
