"""Store each verdict the moment that it is reached, and find an entry's newest one.

A verdict is stored twice: in its run, and in the log beside its card. So it outlives both a run that is pruned and a
log that is deleted or reverted. A verdict that the log lacks is imported from its run, or else from the card's text.
"""

from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import NOTHINK, portable_fingerprint
from orchestrator.reports.cards import status
from orchestrator.reports.cards.regions import read_card, regions_of
from orchestrator.reports.cards.verdict_log import Standing, Verdict, extend_log, log_beside, read_log
from orchestrator.runs.folders import EntryFolder, RunFolder, iso_time, started_at
from orchestrator.runs.records import fingerprint, locked, read_if_sound, read_record, write_record
from orchestrator.serving.launch import Launch
from orchestrator.serving.setup import changes_on_disk

NO_FINGERPRINT = "other"  # it stands in for an entry's fingerprint that is not known, and equals none


class RunHead(Struct, frozen=True):
    """This is the part of a run's record that is needed to tell whether the rest must be read."""

    finished: str | None = None
    times_finished: int = 0
    stores_verdicts: bool = False


def card_of(project: Project, name: str) -> Path:
    return project.cards / f"{name.removesuffix(NOTHINK)}.md"


def configuration_in(project: Project, entry_fingerprint: str) -> str:
    """Return an entry's fingerprint as a verdict holds it. It names the registry too, since registries share cards."""
    return f"{fingerprint(project.path.name)[:4]}:{entry_fingerprint[:8]}"


def store_verdict(project: Project, folder: EntryFolder, verdict: Verdict, progress: Progress) -> None:
    """Store a verdict as its entry's newest. If the log cannot be written, the copy in the run still counts."""
    with locked("cards", "updating a card"):
        earlier = Verdicts(project).all_on(verdict.entry)
        verdict = verdict.placed_after(earlier)
        write_record(folder.verdict, verdict)
        try:
            extend_log(card_of(project, verdict.entry), [*_worth_logging(earlier), verdict])
        except (OrchestratorError, OSError) as error:
            progress.warn(f"the verdict is stored in its run, but not beside its card: {error}")


class Verdicts:
    """This is a project's verdicts as they are stored now. It reads each file once, and only when it is needed."""

    def __init__(self, project: Project, progress: Progress = SILENT) -> None:
        self._project = project
        self._progress = progress
        self._by_entry: dict[str, list[Verdict]] = {}
        self._cards: dict[Path, _Card] = {}

    def all_on(self, name: str) -> list[Verdict]:
        """Return an entry's verdicts, the newest last. Of those that must be worked out, it leaves out the older."""
        if name not in self._by_entry:
            self._by_entry[name] = self._gather(name)
        return self._by_entry[name]

    def newest_on(self, name: str) -> Verdict | None:
        """Return an entry's newest verdict. One on another registry's entry of the same name does not count."""
        for verdict in reversed(self.all_on(name)):
            if not self._is_another_registrys(verdict):
                return verdict
        return None

    def standing_of(self, target: Target) -> Standing | None:
        """Return an entry's newest verdict, and whether the entry has changed since."""
        verdict = self.newest_on(target.name)
        return self._standing(verdict, target) if verdict else None

    def standings_on(self, card: Path) -> list[Standing]:
        """Return the standing of a card's entry, and that of its twin.

        A card is the same for all registries that share it, so it shows the newest verdict from any of them.
        """
        standings = []
        for name in (card.stem, card.stem + NOTHINK):
            target = None
            if verdicts := self.all_on(name):
                with suppress(BadInput):  # the registry has no such entry, or the entry is wrong
                    target = self._project.target(name)
                standings.append(self._standing(verdicts[-1], target))
        return standings

    def runs_of(self, name: str) -> list[RunFolder]:
        """Return the runs that have a folder for an entry, oldest first."""
        return self._runs_by_entry.get(name, [])

    def complete_log(self, card: Path) -> None:
        """Write the verdicts that were imported for a card to its log."""
        extend_log(card, _worth_logging(self.all_on(card.stem) + self.all_on(card.stem + NOTHINK)))

    def _standing(self, verdict: Verdict, target: Target | None) -> Standing:
        is_marked_outdated = self._card(verdict.entry).marks_outdated(verdict)
        if target is None or verdict.configuration is None or self._is_another_registrys(verdict):
            return Standing(verdict, is_outdated=is_marked_outdated)

        gate = target.entry.gate
        if verdict.configuration != configuration_in(self._project, portable_fingerprint(target.entry)):
            is_outdated = True
        elif not set(verdict.waived) <= {*gate.advisory, *gate.checks_with_no_floor}:
            is_outdated = True  # a stored pass may rest on waivers that the entry does not give
        elif launch := self._launch_of(verdict):
            is_outdated = _has_changed_on_disk(launch, target)
        else:  # only the box that has the run can tell, and it says so on the card
            is_outdated = is_marked_outdated
        return Standing(verdict, is_outdated=is_outdated, is_current=not is_outdated)

    def _is_another_registrys(self, verdict: Verdict) -> bool:
        own_prefix = configuration_in(self._project, "")
        return verdict.configuration is not None and not verdict.configuration.startswith(own_prefix)

    def _gather(self, name: str) -> list[Verdict]:
        """Return an entry's verdicts from its log, its runs and its card. Each source adds what those before lack."""
        card = self._card(name)
        verdicts = [verdict for verdict in card.logged if verdict.entry == name]
        logged_runs = {verdict.run_id for verdict in verdicts}

        sound_runs = set()
        damaged_runs = set()
        for run in reversed(self.runs_of(name)):
            try:
                if stored := read_record(run.entry(name).verdict, Verdict):
                    verdicts.append(stored)
                elif run.id not in logged_runs:
                    verdicts += self._verdicts_in_records(run, name, verdicts)
                sound_runs.add(run.id)
            except BadInput as error:
                if error.cause is Cause.NEWER_FORMAT:
                    raise
                damaged_runs.add(run.id)

        # A sound run that gave no verdict is known too: the card is wrong if it cites one.
        verdicts += card.verdicts_beyond(sound_runs | {verdict.run for verdict in verdicts}, name)

        # What is damaged may have been a failure, so an older pass must not stand as the newest verdict.
        for run_id in damaged_runs - {verdict.run_id for verdict in verdicts}:
            end_of_its_first_second = f"{started_at(run_id)}.999"
            verdicts.append(Verdict(entry=name, run=run_id, time=end_of_its_first_second))
        if card.log_damaged_at:
            verdicts.append(Verdict(entry=name, run="unknown", time=card.log_damaged_at))

        by_identity = {}
        for verdict in verdicts:
            placed = verdict if verdict.sequence else verdict.placed_after([])
            by_identity[placed.identity] = placed
        return [by_identity[identity] for identity in sorted(by_identity)]

    def _verdicts_in_records(self, run: RunFolder, name: str, known: list[Verdict]) -> list[Verdict]:
        """Return the verdict of a run that stored none of its own, as worked out from its other records.

        A run that ended before one of the known verdicts is not read.
        """
        head = read_record(run.record, RunHead)
        if head is None or head.stores_verdicts:
            return []
        if head.finished and any(head.finished <= verdict.time for verdict in known):
            return []
        from orchestrator.app.card_history import (
            verdicts_in_records,  # which imports every step, and `list` seldom needs
        )

        return verdicts_in_records(self._project, run, name)

    @cached_property
    def _runs_by_entry(self) -> dict[str, list[RunFolder]]:
        runs = defaultdict(list)
        for run in self._project.state.runs():
            for name in run.entry_folder_names():
                runs[name].append(run)
        return runs

    def _card(self, name: str) -> "_Card":
        path = card_of(self._project, name)
        if path not in self._cards:
            self._cards[path] = _Card(path, self._progress)
        return self._cards[path]

    def _launch_of(self, verdict: Verdict) -> Launch | None:
        folder = self._project.state.run(verdict.run_id).entry(verdict.entry)
        for load in [folder, *reversed(folder.earlier_loads())]:
            if launch := read_if_sound(load.launch, Launch):
                return launch
        return None


class _Card:
    """This is what one card and its log say of verdicts."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self._path = path
        self._text = ""
        with suppress(BadInput):  # `card` reports a card that cannot be read
            self._text = read_card(path).unix_text
        self._lines = status.lines_in(self._text)
        self.logged: list[Verdict] = []
        self.log_damaged_at: str | None = None
        try:
            self.logged = read_log(path)
        except BadInput as error:
            if error.cause is Cause.NEWER_FORMAT:
                raise
            self.log_damaged_at = iso_time(log_beside(path).stat().st_mtime)
            progress.warn(f"{error.message} {error.hint}")

    def marks_outdated(self, verdict: Verdict) -> bool:
        for line in self._lines:
            if line.verdict.entry == verdict.entry and line.verdict.run_id == verdict.run_id:
                return line.is_marked_outdated
        return False

    def verdicts_beyond(self, known_runs: set[str], name: str) -> list[Verdict]:
        """Return the verdicts on an entry that stand in the card's status, and that come from none of these runs."""

        def unknown_among(lines: list[status.StatusLine]) -> list[Verdict]:
            verdicts = [line.verdict for line in lines if line.verdict.entry == name]
            return [verdict for verdict in verdicts if verdict.run not in known_runs]

        if not unknown_among(self._lines):  # which spares the slow search for the region
            return []
        with suppress(BadInput):
            return unknown_among(status.lines_in(regions_of(self._path, self._text).get("status", "")))
        return []


def _has_changed_on_disk(launch: Launch, target: Target) -> bool:
    """Return True if a pull or a rebuild has changed the set-up, which leaves the registry as it was."""
    try:
        return bool(changes_on_disk(launch, target))
    except OrchestratorError:  # such as an engine that is no longer its pin
        return True


def _worth_logging(verdicts: list[Verdict]) -> list[Verdict]:
    """Leave out the unknown verdicts of damaged runs, so that restoring a run brings its verdict back."""
    return [verdict for verdict in verdicts if verdict.gate or verdict.failure]
