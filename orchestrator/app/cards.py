"""Bring cards and their index up to date with the recorded runs."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.app.run.descriptions import verdict_on
from orchestrator.app.run.record import EntryResult, Run, read_entries, read_run
from orchestrator.app.run.steps import GATE, products
from orchestrator.app.verdicts import NO_FINGERPRINT, Verdicts, configuration_in
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import NOTHINK, entry_fingerprint, portable_fingerprint
from orchestrator.reports.cards.card import CardUpdate, regenerate, regenerate_index, require_card_name
from orchestrator.reports.cards.material import CardEntry, CardRun, Contribution, History
from orchestrator.reports.cards.regions import read_card
from orchestrator.reports.cards.verdict_log import Verdict, read_log
from orchestrator.runs.folders import RunFolder, iso_time
from orchestrator.runs.records import locked


def update_cards(
    project: Project, names: list[str], progress: Progress = SILENT, *, write: bool = True
) -> list[CardUpdate]:
    """Return an update for each card, and then one for the index. No name means every card that exists."""
    project.add_default_pair()
    paths = _card_paths(project, names)
    with locked("cards", "updating a card"):
        runs = _runs_for_cards(project, progress)
        verdicts = Verdicts(project, progress)
        updates = []
        for path in paths:
            read_log(path)  # which refuses a damaged log
            history = History(_parts_about(runs, path.stem), verdicts.standings_on(path))
            updates.append(regenerate(read_card(path), history))
        updates.append(regenerate_index(project.cards, updates, verdicts.standings_on, progress))
        if write:
            for path in paths:
                verdicts.complete_log(path)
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


def describe_entry(result: EntryResult) -> CardEntry:
    """Return what an entry did in a run, in a card's words."""
    contributions = [step.describe(result.steps[step.name]) for step in products() if step.name in result.steps]
    return CardEntry(
        name=result.name,
        launch=result.launch,
        contributions=contributions,
        failure=result.failure,
        remark=_remark_on(result),
    )


def verdicts_in_records(project: Project, folder: RunFolder, name: str) -> list[Verdict]:
    """Work out an entry's verdict from a run that did not store it. The list is empty if the run reached none."""
    run = read_run(folder)
    if not run.is_about_its_entries or name not in run.names:
        return []
    verdicts = []
    for result in _whole_results(folder, run, [name]):
        gate = result.gate
        if gate and (gate.reused_from or run.changed_gate_keys_of(name)):
            gate = None
        if gate or result.failure:
            verdict = verdict_on(name, _citation(folder, run), result.launch, gate, result.failure)
            configuration = configuration_in(project, _fingerprint_then(project, run, name))
            verdicts.append(replace(verdict, time=_end_of(folder, run), configuration=configuration))
    return verdicts


def _card_paths(project: Project, names: list[str]) -> list[Path]:
    registry = project.registry
    card_names = dict.fromkeys(registry.entry(name).card_name for name in names or registry.entries)
    paths = [project.cards / f"{name}.md" for name in card_names]
    if not names:
        paths = [path for path in paths if path.exists()]
    for path in paths:
        require_card_name(path.stem)
    return paths


def _runs_for_cards(project: Project, progress: Progress) -> list[CardRun]:
    """Return the runs that belong on cards, in the order in which they ended."""
    runs = []
    for folder in project.state.runs():
        try:
            run = read_run(folder)
            if run.is_about_its_entries:
                runs.append(_card_run(folder, run))
        except BadInput as error:
            if error.cause is Cause.NEWER_FORMAT:
                raise
            progress.warn(f"{error.message} {error.hint}")
    return sorted(runs, key=lambda run: run.ended)


def _parts_about(runs: list[CardRun], card_name: str) -> list[CardRun]:
    """Return the runs cut down to a card's entry and its twin."""
    parts = []
    for run in runs:
        entries = [entry for entry in run.entries if entry.name.removesuffix(NOTHINK) == card_name]
        if entries:
            parts.append(replace(run, entries=entries))
    return parts


def _card_run(folder: RunFolder, run: Run) -> CardRun:
    entries = []
    for result in _whole_results(folder, run, run.names):
        entry = _card_entry(result, run.changed_gate_keys_of(result.name))
        did_not_fit = result.outcome.error and result.outcome.error.cause is Cause.DOES_NOT_FIT
        if entry.contributions or entry.failure or did_not_fit:
            entries.append(entry)
    return CardRun(folder.id, _citation(folder, run), _end_of(folder, run), entries, run.finished is not None)


def _card_entry(result: EntryResult, changed_gate_keys: list[str]) -> CardEntry:
    """Describe an entry, without a gate that was not the entry's own.

    A gate that differs only in its corpus is a fair measurement, so it keeps a row under a task of its own.
    """
    gate = result.gate
    if gate is None or not changed_gate_keys:
        return describe_entry(result)
    other_steps = {name: step for name, step in result.steps.items() if name != GATE.name}
    entry = describe_entry(replace(result, steps=other_steps))
    described = GATE.describe(gate)
    if changed_gate_keys != ["corpus"] or described.row is None:
        return entry
    row = replace(described.row, task=f"gate on {gate.corpus}, not the entry's corpus")
    on_another_corpus = Contribution(f"{described.summary} (not the entry's corpus, so no verdict)", row)
    return replace(entry, contributions=[on_another_corpus, *entry.contributions])


def _whole_results(folder: RunFolder, run: Run, names: list[str]) -> list[EntryResult]:
    """Return the results of the entries that have ended. Raise if a finished run has lost any of their records."""
    results = read_entries(folder, names)
    lacks_a_gate = run.plan.gate and any(not (result.gate or result.outcome.error) for result in results)
    if run.finished and (lacks_a_gate or len(results) < len(names)):
        raise BadInput(Cause.BAD_RECORD, f"{folder.path} lacks some of its records.", "Restore them, or move it away.")
    return results


def _remark_on(result: EntryResult) -> str | None:
    """Return the words for an error that is no verdict on the entry."""
    error = result.outcome.error
    if error is None or result.failure:
        return None
    if error.cause is Cause.DOES_NOT_FIT:
        return "not launched, since it did not fit"
    if error.cause in (Cause.STOPPED, Cause.OWNER_GONE):
        return "stopped before its end"
    return f"not completed ({error.cause})"


def _citation(folder: RunFolder, run: Run) -> str:
    return folder.citation(earlier_endings=max(run.times_finished - 1, 0))


def _end_of(folder: RunFolder, run: Run) -> str:
    """Return when a run ended. For one that was cut off, that is when its last entry ended."""
    if run.finished:
        return run.finished
    times = [entry.outcome.stat().st_mtime for entry in folder.entries() if entry.outcome.exists()]
    if not times:
        return run.started
    return iso_time(max(times))


def _fingerprint_then(project: Project, run: Run, name: str) -> str:
    """Return the portable fingerprint that an entry had in a run."""
    if name in run.portable:
        return run.portable[name]
    # Some stored runs have only the fingerprint that a resume goes by. It shows whether the entry is still the same.
    with suppress(BadInput):
        entry = project.target(name).entry
        if run.configuration.get(name) == entry_fingerprint(entry, with_gate=True):
            return portable_fingerprint(entry)
    return NO_FINGERPRINT
