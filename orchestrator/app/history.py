"""The recorded runs, as evidence about each entry: what counts as a verdict, and whether it still holds."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.app.run.record import EntryResult, Run, read_entries, read_run
from orchestrator.app.run.steps import products
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure, OrchestratorError
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import NOTHINK, configuration_of, portable_configuration_of
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions
from orchestrator.reports.cards.card import read_card
from orchestrator.reports.cards.material import CardEntry, CardRun, History
from orchestrator.reports.cards.status import Standing, standings
from orchestrator.runs.folders import RunFolder, started_at
from orchestrator.runs.records import fingerprint
from orchestrator.serving.setup import other_files_or_pin

# Endings that come from the person, the machine or us, and so say nothing about the model.
_STOPPED = ("stopped", "owner_gone")
_SET_UP = (
    *("port_taken", "bind_failed", "bad_argument", "disk_full", "os_error", "supervisor_died", "engine_broken"),
    "runtime_failed",
)
_DID_NOT_FIT = "not launched, since it did not fit"
_OTHER = "other"  # in place of a fingerprint, and equal to none
_DAMAGED = "unknown, since the run's records are damaged"


def ended_runs(project: Project, progress: Progress) -> list[CardRun]:
    """Oldest first."""
    runs = (_as_evidence(project, folder, progress) for folder in project.state.runs())
    return sorted(filter(None, runs), key=lambda run: run.ended)


def run_with_newest_verdict(project: Project, name: str) -> CardRun | None:
    """It reads no more runs than it must."""
    folders = [folder for folder in project.state.runs() if folder.entry(name).path.exists()]
    found: list[CardRun] = []
    for folder in reversed(folders):
        # One that began earlier can have ended later only if it was still being written to.
        if found and max(_outcome_times(folder), default="") < started_at(found[0].id):
            continue
        run = _as_evidence(project, folder, SILENT)
        if run and any(entry.name == name and entry.verdict for entry in run.entries):
            found.append(run)
    return max(found, key=lambda run: run.ended, default=None)


def standing_of(project: Project, name: str) -> Standing | None:
    """What its card's status would say. The card itself remembers the verdicts of runs that have been deleted."""
    card_name, run = name.removesuffix(NOTHINK), run_with_newest_verdict(project, name)
    on_the_card = ""
    with suppress(BadInput):
        on_the_card = regions.bodies(read_card(project.cards / f"{card_name}.md").text).get("status", "")
    history = history_of(project, [run] if run else [], card_name)
    return standings(history, on_the_card).get(markdown.escape(name))


def _as_evidence(project: Project, folder: RunFolder, progress: Progress) -> CardRun | None:
    try:
        run = read_run(folder)
        return _for_card(project, folder, run) if run.is_about_its_entries else None
    except BadInput as error:
        if error.cause == Cause.NEWER_FORMAT:
            raise
        progress.warn(f"{error.message} {error.hint}")
        # It may have been a failure, so an older pass must not stand as the newest verdict.
        entries = [CardEntry(name=entry.path.name, failure=_DAMAGED) for entry in folder.entries()]
        return CardRun(folder.id, folder.id, f"{started_at(folder.id)}.999", entries, is_whole=False)


def _for_card(project: Project, folder: RunFolder, run: Run) -> CardRun:
    results = read_entries(folder, run.names)
    lost = [result for result in results if run.plan.gate and not (result.gate or result.outcome.error)]
    if run.finished and (lost or len(results) < len(run.names)):
        raise BadInput(Cause.BAD_RECORD, f"{folder.path} lacks some of its records.", "Restore them, or move it away.")
    entries = [
        replace(entry, configuration=_configuration_then(project, run, entry.name))
        for entry in map(entry_of, results)
        if entry.contributions or entry.failure or entry.remark == _DID_NOT_FIT
    ]
    citation = folder.id
    if run.times_finished > 1:  # it failed, was resumed and ended again, which is a second event
        citation += f"+{run.times_finished - 1}"
    ended = run.finished or max(_outcome_times(folder), default=run.started)
    return CardRun(folder.id, citation, ended, entries, is_whole=run.finished is not None)


def _outcome_times(folder: RunFolder) -> Iterator[str]:
    for outcome in (entry.outcome for entry in folder.entries() if entry.outcome.exists()):
        yield datetime.fromtimestamp(outcome.stat().st_mtime, UTC).isoformat(timespec="milliseconds")


def entry_of(result: EntryResult) -> CardEntry:
    contributions = [step.describe(result.steps[step.name]) for step in products() if step.name in result.steps]
    entry = CardEntry(name=result.name, launch=result.launch, contributions=contributions)
    error = result.outcome.error
    if error is None:
        return entry
    if error.cause == Cause.DOES_NOT_FIT:
        return replace(entry, remark=_DID_NOT_FIT)
    if error.cause in _STOPPED:
        return replace(entry, remark="stopped before its end")
    if result.launch is None or error.cause in _SET_UP or result.outcome.exit_code != Failure.exit_code:
        return replace(entry, remark=f"not completed ({error.cause})")
    return replace(entry, failure=f"FAILED ({error.cause})")


def _as_held(project: Project, configuration: str) -> str:
    return f"{fingerprint(project.path.name)[:4]}:{configuration[:8]}"


def _configuration_then(project: Project, run: Run, name: str) -> str:
    if name in run.portable:
        return _as_held(project, run.portable[name])
    with suppress(BadInput):  # the first release kept only the fingerprint that a resume goes by
        model = project.target(name).entry
        if run.configuration.get(name) == configuration_of(model, with_gate=True):
            return _as_held(project, portable_configuration_of(model))
    return _as_held(project, _OTHER)


def _configuration_now(project: Project, name: str) -> str | None:
    with suppress(BadInput):  # a twin that is not there, or an entry that is wrong
        return _as_held(project, portable_configuration_of(project.target(name).entry))
    return None


def _files_or_pin_differ(project: Project, entry: CardEntry) -> bool:
    """A pull or a rebuild leaves the registry as it was, and yet the verdict is then about something else."""
    try:
        return entry.launch is not None and bool(other_files_or_pin(entry.launch, project.target(entry.name)))
    except OrchestratorError:  # such as an engine that is no longer its pin
        return True


def history_of(project: Project, runs: list[CardRun], card_name: str) -> History:
    """A model's and its twin's part of the runs."""
    names, own, judged = (card_name, card_name + NOTHINK), [], set()
    for run in reversed(runs):
        entries = []
        for entry in (entry for entry in run.entries if entry.name in names):
            if entry.verdict and entry.name not in judged and _files_or_pin_differ(project, entry):
                entry = replace(entry, configuration=_as_held(project, _OTHER))
            if entry.verdict:
                judged.add(entry.name)
            entries.append(entry)
        if entries:
            own.append(replace(run, entries=entries))
    return History(own[::-1], {name: now for name in names if (now := _configuration_now(project, name))})
