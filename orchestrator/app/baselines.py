"""Where baselines are kept, and which one a gate is held to."""

import re
from pathlib import Path

from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.app.run.plan import Plan, Recording
from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.fidelity import read_baseline
from orchestrator.registry.schema import NOTHINK, GateSettings
from orchestrator.registry.source import local_path


def file_for(project: Project, name: str) -> Path:
    return project.baselines / f"{name}.json"


def from_here(baseline: str) -> str:
    """A name as it is, and a file as a path that holds in any folder."""
    return str(local_path(baseline, Path.cwd())) if _is_a_file(baseline) else baseline


def _is_a_file(baseline: str) -> bool:
    """As against the name of an entry."""
    return bool(re.search(r"[/\\]|\.json$", baseline))


def with_its_baseline(project: Project, plan: Plan, name: str | None, settings: GateSettings) -> GateSettings:
    """The settings, with `baseline` as the path of a sound file or None. `name` is None for a server at a URL."""
    path = None
    if settings.baseline:
        folder = project.path.parent if name else Path.cwd()
        path = _asked_for(project, settings.baseline, folder, plan)
    elif name and (not plan.recording or _would_displace(plan.recording, file_for(project, name))):
        path = _kept_for(project, name)
    if plan.recording and path in (None, Path(plan.recording.file)):  # a baseline is not held to the one it replaces
        return replace(settings, baseline=None, require=tuple(one for one in settings.require if one != "fidelity"))
    if path:
        read_baseline(path)
    elif settings.max_kl and not plan.is_a_search:  # which records its own
        message = f"gate.max_kl is set, but {name or 'this server'} has no baseline to be held to."
        raise BadInput(
            Cause.NO_BASELINE, message, "Name one with gate.baseline, or record one: `orchestrator baseline`."
        )
    return replace(settings, baseline=str(path) if path else None)


def _would_displace(recording: Recording, own: Path) -> bool:
    """An entry's own baseline comes before its twin's, so the server must first pass that one."""
    return Path(recording.file) == own and not recording.overwrite


def _asked_for(project: Project, baseline: str, folder: Path, plan: Plan) -> Path:
    if _is_a_file(baseline):
        return local_path(baseline, folder)
    own = file_for(project, baseline)
    path = own if plan.recording and own == Path(plan.recording.file) else _kept_for(project, baseline)
    if path is None:
        kept = ", ".join(sorted(file.stem for file in project.baselines.glob("*.json"))) or "none"
        message = f"There is no baseline {baseline} in {project.baselines}, which has {kept}."
        raise BadInput(
            Cause.NO_BASELINE, message, f"Record it with `orchestrator baseline {baseline}`, or name a file."
        )
    return path


def _kept_for(project: Project, name: str) -> Path | None:
    """An entry's own, or else a twin's. Twins have the same weights, and the tokens are fed past the template."""
    base = name.removesuffix(NOTHINK)
    names = [name]
    if model := project.registry.entries.get(name) or project.registry.entries.get(base):
        twins = [one.name for one in project.registry.entries.values() if model.is_twin_of(one)]
        names += [*twins, *(twin + NOTHINK for twin in twins if twin + NOTHINK not in project.registry.entries)]
    return next((path for one in names if (path := file_for(project, one)).exists()), None)
