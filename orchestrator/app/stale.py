"""Find the entries that `smoke --stale` gates: those that have no verdict on their present set-up."""

from pathlib import Path

from msgspec import Struct

from orchestrator.app.baselines import with_its_baseline
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Plan, Verb
from orchestrator.app.run.steps import BaselineResult
from orchestrator.app.verdicts import Verdicts
from orchestrator.engines.target import Target
from orchestrator.errors import OrchestratorError
from orchestrator.measure.fidelity import read_baseline
from orchestrator.measure.gate.result import GateResult
from orchestrator.registry.schema import NOTHINK
from orchestrator.reports.cards.verdict_log import Standing, Verdict
from orchestrator.runs.records import read_if_sound


class Survey(Struct, frozen=True):
    """A Survey sorts the entries that have no current pass, by name."""

    stale: dict[str, str]  # those to gate, each with the reason
    failing: dict[str, str]  # those that failed and have not changed since, each with its verdict
    absent: list[str]  # those that were never gated, and that would first have to be downloaded


def survey_entries(project: Project, names: list[str]) -> Survey:
    """Survey the named entries and their twins, or with no name all entries. Nothing is asked of the network."""
    verdicts = Verdicts(project)
    survey = Survey({}, {}, [])
    for name in _names_to_survey(project, names, verdicts):
        try:
            target = project.target(name)
            standing = verdicts.standing_of(target)
            if standing is None and not _is_on_this_machine(target):
                survey.absent.append(name)
            elif reason := _reason_to_gate(project, target, standing):
                survey.stale[name] = reason
            elif standing and not standing.verdict.passed:
                survey.failing[name] = f"{standing.verdict.in_words}, on {standing.verdict.date}"
        except OrchestratorError:  # the run then reports the mistake, and goes on with the others
            survey.stale[name] = "it cannot be held against its verdict"
    return survey


def _names_to_survey(project: Project, names: list[str], verdicts: Verdicts) -> list[str]:
    """Return the entries' names. A twin with no table of its own counts once it has a verdict."""
    registry = project.registry
    surveyed = []
    for entry in registry.with_twins(names or list(registry.entries)):
        surveyed.append(entry.name)
        twin = entry.name + NOTHINK
        if twin not in registry.entries and verdicts.newest_on(twin):
            surveyed.append(twin)
    return list(dict.fromkeys(surveyed))


def _is_on_this_machine(target: Target) -> bool:
    """Return True if an entry's weights are here. Another tool may have downloaded them, so the engine must be too."""
    weights = target.known_weights()
    if weights is None or any(part.missing for part in weights.parts):
        return False
    return not target.entry.repo or target.installation is not None


def _reason_to_gate(project: Project, target: Target, standing: Standing | None) -> str | None:
    if standing is None:
        return "it has never been gated"
    if standing.is_outdated:
        return f"it has changed since its verdict of {standing.verdict.date}"
    if not standing.is_current:
        return "it is not known what its verdict was about"
    if _has_lost_its_baseline(project, target, standing.verdict):
        return "the baseline that it was held to has been replaced or removed"
    return None


def _has_lost_its_baseline(project: Project, target: Target, verdict: Verdict) -> bool:
    """Return True if the baseline that a verdict's load recorded, or else was held to, is no longer the entry's.

    Only the verdict's run says which that was, so nothing is known once that run is gone.
    """
    folder = project.state.run(verdict.run_id).entry(verdict.entry)
    known_ids = []
    gate = read_if_sound(folder.result("gate"), GateResult)
    if gate and gate.fidelity:
        known_ids.append(gate.fidelity.baseline_id)
    recorded = read_if_sound(folder.result("baseline"), BaselineResult)
    if recorded and recorded.file.parent == project.baselines:
        known_ids.append(recorded.id)
    if not known_ids:
        return False
    file = with_its_baseline(project, Plan(verb=Verb.GATE), target.name, target.entry.gate).baseline
    return file is None or read_baseline(Path(file)).id not in known_ids
