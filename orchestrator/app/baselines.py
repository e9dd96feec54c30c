"""Where baselines are kept, and which one a gate is held to."""

import re
from pathlib import Path

from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.app.run.plan import Plan, Recording, Verb
from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.fidelity import read_baseline
from orchestrator.registry.schema import NOTHINK, GateSettings
from orchestrator.registry.source import local_path


def file_for(project: Project, name: str) -> Path:
    return project.baselines / f"{name}.json"


def recording_for(project: Project, plan: Plan, name: str) -> Recording | None:
    """Return what a plan records for one entry. `smoke` keeps a baseline that is there, and records nothing."""
    recording = plan.recording
    if recording is None or recording.file:
        return recording
    own_file = file_for(project, name)
    if plan.verb is Verb.SMOKE and own_file.exists():
        return None
    return replace(recording, file=str(own_file))


def from_here(baseline: str) -> str:
    """Return an entry's name as it is, and a file's path in a form that holds in any folder."""
    if _is_a_path(baseline):
        return str(local_path(baseline, Path.cwd()))
    return baseline


def with_its_baseline(project: Project, plan: Plan, name: str | None, settings: GateSettings) -> GateSettings:
    """Return the settings with `baseline` as the path of a sound file, or as None if there is no baseline.

    `name` is the entry's, and is None for a server at a URL.
    """
    recording = plan.recording
    path = None
    if settings.baseline:
        folder = project.path.parent if name else Path.cwd()
        path = _asked_for(project, settings.baseline, folder, recording)
    elif name and (recording is None or _would_displace_a_twins(recording, file_for(project, name))):
        path = _kept_for(project, name)

    if recording and path in (None, recording.path):  # a baseline is not held to the one that it replaces
        require = tuple(check for check in settings.require if check != "fidelity")
        return replace(settings, baseline=None, require=require)
    if path:
        read_baseline(path)
        return replace(settings, baseline=str(path))
    if settings.max_kl and not plan.is_an_experiment:  # an experiment records a baseline of its own
        message = f"gate.max_kl is set, but {name or 'this server'} has no baseline to be held to."
        hint = "Name one with gate.baseline, or record one: `orchestrator baseline`."
        raise BadInput(Cause.NO_BASELINE, message, hint)
    return replace(settings, baseline=None)


def _is_a_path(baseline: str) -> bool:
    """Return True if this is a file's path, and not an entry's name."""
    return bool(re.search(r"[/\\]|\.json$", baseline))


def _would_displace_a_twins(recording: Recording, own_file: Path) -> bool:
    """Return True if this is to be the entry's first own baseline.

    It will come before its twin's from then on, so the server must first pass the twin's.
    """
    return recording.path == own_file and not recording.overwrite


def _asked_for(project: Project, baseline: str, folder: Path, recording: Recording | None) -> Path:
    """Return the file of the baseline that gate.baseline names. A relative path starts at `folder`."""
    if _is_a_path(baseline):
        return local_path(baseline, folder)
    own_file = file_for(project, baseline)
    if recording and recording.path == own_file:
        return own_file
    if path := _kept_for(project, baseline):
        return path
    kept = ", ".join(sorted(file.stem for file in project.baselines.glob("*.json"))) or "none"
    message = f"There is no baseline {baseline} in {project.baselines}, which has {kept}."
    raise BadInput(Cause.NO_BASELINE, message, f"Record it with `orchestrator baseline {baseline}`, or name a file.")


def _kept_for(project: Project, name: str) -> Path | None:
    """Return an entry's own baseline, or else a twin's.

    A twin's serves as well, since twins have the same weights and a baseline's tokens bypass the chat template.
    """
    entries = project.registry.entries
    names = [name]
    if entry := entries.get(name) or entries.get(name.removesuffix(NOTHINK)):
        twins = [other.name for other in entries.values() if entry.is_twin_of(other)]
        implied_twins = [twin + NOTHINK for twin in twins if twin + NOTHINK not in entries]
        names += twins + implied_twins
    for candidate in names:
        if file_for(project, candidate).exists():
            return file_for(project, candidate)
    return None
