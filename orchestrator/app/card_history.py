"""Gather what a card is drawn from: the records in its log, and those that its runs and its entries add."""

from contextlib import suppress

from msgspec.structs import replace

from orchestrator.app.card_serving import can_be_sized, plan_for, serving_of
from orchestrator.app.project import Project
from orchestrator.app.run.descriptions import verdict_on, with_its_answers
from orchestrator.app.run.record import EntryResult, Run, read_entries, read_run
from orchestrator.app.run.steps import BENCH, EVAL, GATE, products
from orchestrator.app.verdicts import NO_FINGERPRINT, RunHead, configuration_in
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.measure.suites.suite import Row
from orchestrator.progress import Progress
from orchestrator.registry.schema import NOTHINK, entry_fingerprint, portable_fingerprint
from orchestrator.reports.cards.material import CardEntry, Contribution, PlannedEntry
from orchestrator.reports.cards.regions import hash_of
from orchestrator.reports.cards.verdict_log import Verdict
from orchestrator.runs.folders import EntryFolder, RunFolder, iso_time
from orchestrator.runs.records import read_record, read_rows


def describe_entry(result: EntryResult) -> CardEntry:
    """Return what an entry did in a run, in a card's words."""
    contributions = [step.describe(result.steps[step.name]) for step in products() if step.name in result.steps]
    return CardEntry(name=result.name, contributions=contributions, failure=result.failure, remark=_remark_on(result))


def newest_of(records: list[CardEntry]) -> list[CardEntry]:
    """Return one record for each entry in each run, in the order in which they ended."""
    by_run = {}
    for record in sorted(records, key=lambda record: record.is_finished):
        by_run[record.name, record.run] = record
    return sorted(by_run.values(), key=lambda record: (record.ended, record.name))


def unlogged_entries(
    project: Project, name: str, runs: list[RunFolder], logged: list[CardEntry], progress: Progress
) -> list[CardEntry]:
    """Return what an entry did in those of its runs that its card's log lacks. The others are hardly read."""
    finished = {record.run for record in logged if record.name == name and record.is_finished}
    entries = []
    for folder in runs:
        try:
            head = read_record(folder.record, RunHead)
            if head and head.finished and _citation(folder, head) in finished:
                continue
            entries += _entries_in(project, folder, name)
        except BadInput as error:
            if error.cause is Cause.NEWER_FORMAT:
                raise
            progress.warn(f"{error.message} {error.hint}")
    return [entry for entry in entries if entry not in logged]


def unlogged_plans(project: Project, card_name: str, logged: list[PlannedEntry]) -> list[PlannedEntry]:
    """Return a new plan for each of a card's entries that has changed, or that can now be sized.

    Any other plan stands, so that a prediction does not move with the memory that happens to be free.
    """
    own_prefix = configuration_in(project, "")
    newest = {plan.name: plan for plan in logged if plan.configuration.startswith(own_prefix)}
    plans = []
    for name in (card_name, card_name + NOTHINK):
        if name not in project.registry.entries:
            continue
        with suppress(OrchestratorError):  # a wrong entry has no plan, and every verb that uses it says why
            target = project.target(name)
            configuration = configuration_in(project, portable_fingerprint(target.entry))
            old = newest.get(name)
            if old and old.configuration == configuration and (old.prediction or not can_be_sized(target)):
                continue
            plans.append(plan_for(target, configuration))
    return [plan for plan in plans if plan != newest.get(plan.name)]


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


def _entries_in(project: Project, folder: RunFolder, name: str) -> list[CardEntry]:
    """Return what an entry did in a run. The list is empty if that does not belong on its card."""
    run = read_run(folder)
    if not run.is_about_its_entries or name not in run.names:
        return []
    entries = []
    for result in _whole_results(folder, run, [name]):
        steps = _contributions_of(result, folder.entry(name), run.changed_gate_keys_of(name))
        did_not_fit = result.outcome.error and result.outcome.error.cause is Cause.DOES_NOT_FIT
        if not (steps or result.failure or did_not_fit):
            continue
        entry = CardEntry(
            name=name,
            run=_citation(folder, run),
            ended=_end_of(folder, run),
            is_finished=run.finished is not None,
            contributions=steps,
            failure=result.failure,
            remark=_remark_on(result),
        )
        if launch := result.launch:
            fingerprint = _fingerprint_then(project, run, name)
            serving = serving_of(launch, None if fingerprint == NO_FINGERPRINT else fingerprint)
            entry = replace(entry, serving=serving, was_ready=launch.observed is not None)
        entries.append(entry)
    return entries


def _contributions_of(result: EntryResult, folder: EntryFolder, changed_gate_keys: list[str]) -> list[Contribution]:
    """Describe each of an entry's steps, but for a gate that is an earlier run's or not the entry's own.

    A gate that differs only in its corpus is a fair measurement, so it keeps a row under a task of its own.
    """
    contributions = []
    for step in products():
        if step.name not in result.steps:
            continue
        described = step.describe(result.steps[step.name])
        if step is GATE:
            if result.gate is None or described.row is None or changed_gate_keys not in ([], ["corpus"]):
                continue
            if changed_gate_keys:
                row = replace(described.row, task=f"gate on {result.gate.corpus}, not the entry's corpus")
                event = f"{described.event} on {result.gate.corpus} (not the entry's corpus, so no verdict)"
                described = replace(described, row=row, event=event, figures=[], gate=None)
            described = with_its_answers(described, read_rows(folder.gate_rows, Row))
        elif step is EVAL:
            described = with_its_answers(described, read_rows(folder.eval_rows, Row))
        elif step is BENCH and described.speed and folder.bench_markdown.exists():
            report = hash_of(folder.bench_markdown.read_text(encoding="utf-8", errors="replace"))
            described = replace(described, speed=replace(described.speed, report=report))
        contributions.append(described)
    return contributions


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


def _citation(folder: RunFolder, run: Run | RunHead) -> str:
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
