"""Bring cards and their index up to date with the recorded runs."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from orchestrator.app.card_history import newest_of, unlogged_entries, unlogged_plans
from orchestrator.app.project import Project
from orchestrator.app.verdicts import Verdicts
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.files import TextFile
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import NOTHINK
from orchestrator.reports.cards.card import CardUpdate, regenerate, require_card_name
from orchestrator.reports.cards.index import regenerate_index
from orchestrator.reports.cards.material import CardEntry, History, PlannedEntry
from orchestrator.reports.cards.regions import hash_of, read_card
from orchestrator.reports.cards.verdict_log import Record, append_records, read_log, read_records, written_lines
from orchestrator.runs.records import locked

_REPORTS = "reports"  # the folder, among the cards, that has the report behind each card's speed


def update_cards(
    project: Project, names: list[str], progress: Progress = SILENT, *, write: bool = True
) -> list[CardUpdate]:
    """Return an update for each card, and then one for the index. No name means every card that exists."""
    project.add_default_pair()
    paths = _card_paths(project, names)
    with locked("cards", "updating a card"):
        verdicts = Verdicts(project, progress)
        sources = {path: _Sources(project, path, verdicts, progress) for path in paths}
        updates = [regenerate(read_card(path), sources[path].history, written_lines(path)) for path in paths]

        def history_of(path: Path) -> History:
            if path in sources:
                return sources[path].history
            return History(newest_of(read_records(path, CardEntry)), verdicts.standings_on(path))

        updates.append(regenerate_index(project.cards, updates, history_of, progress))
        if write:
            for path in paths:
                verdicts.complete_log(path)
                sources[path].save()
            for update in updates:
                update.save()
    return updates


def update_after_a_run(project: Project, names: list[str], progress: Progress) -> list[Path]:
    """Update these entries' cards, and return their paths. A failure only warns, since `card` can be run again."""
    try:
        *cards, _index = update_cards(project, names, progress)
    except (OrchestratorError, OSError) as error:
        progress.warn(f"the card was not updated: {error}")
        return []
    return [card.path for card in cards]


class _Sources:
    """This holds one card's history, and the part of it that is not yet stored beside the card."""

    def __init__(self, project: Project, card: Path, verdicts: Verdicts, progress: Progress) -> None:
        self._project = project
        self._card = card
        self._new_records: list[Record] = []
        self._new_report: tuple[TextFile, str] | None = None
        read_log(card)  # which refuses a damaged log

        entries = read_records(card, CardEntry)
        for name in (card.stem, card.stem + NOTHINK):
            new_entries = unlogged_entries(project, name, verdicts.runs_of(name), entries, progress)
            self._new_records += new_entries
            entries += new_entries
        self.history = History(newest_of(entries), verdicts.standings_on(card))
        if not self.history.standings and not any(entry.was_ready for entry in entries):
            self.history = replace(self.history, plans=self._plans())
        self.history = replace(self.history, reports=self._reports())

    def save(self) -> None:
        append_records(self._card, self._new_records)
        if self._new_report:
            file, text = self._new_report
            file.save(text)

    def _plans(self) -> list[PlannedEntry]:
        logged = read_records(self._card, PlannedEntry)
        new_plans = unlogged_plans(self._project, self._card.stem, logged)
        self._new_records += new_plans
        newest = {plan.name: plan for plan in logged + new_plans}
        return [plan for name, plan in sorted(newest.items()) if name in self._project.registry.entries]

    def _reports(self) -> dict[str, str]:
        """Return the link to the report behind the card's speed, if a copy of it lies beside the card or can.

        A copy that a person has changed is not replaced.
        """
        quoted = self.history.speed_to_quote()
        if quoted is None or quoted[1].report is None:
            return {}
        entry, speed = quoted
        link = {str(speed.report): f"{_REPORTS}/{quote(self._card.name)}"}
        with suppress(BadInput, OSError):  # the run may be pruned, or another box's
            copy = read_card(self._card.parent / _REPORTS / self._card.name)
            if hash_of(copy.text) == speed.report:
                return link
            if not copy.text or hash_of(copy.text) in self._report_hashes():
                original = self._project.state.run(entry.run_id).entry(entry.name).bench_markdown
                self._new_report = (copy, original.read_text(encoding="utf-8", errors="replace"))
                return link
        return {}

    def _report_hashes(self) -> set[str | None]:
        hashes: set[str | None] = set()
        for entry in self.history.entries:
            hashes.update(step.speed.report for step in entry.contributions if step.speed)
        return hashes


def _card_paths(project: Project, names: list[str]) -> list[Path]:
    registry = project.registry
    card_names = dict.fromkeys(registry.entry(name).card_name for name in names or registry.entries)
    paths = [project.cards / f"{name}.md" for name in card_names]
    if not names:
        paths = [path for path in paths if path.exists()]
    for path in paths:
        require_card_name(path.stem)
    return paths
