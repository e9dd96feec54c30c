"""list: each entry, and whether it is downloaded, running and gated."""

from msgspec import Struct

from orchestrator.app.project import Project
from orchestrator.engines.target import Target
from orchestrator.serving.discovery import running_servers


class LastVerdict(Struct, frozen=True):
    verdict: str
    passed: bool
    date: str
    run: str
    outdated: bool  # the entry, its weights or its engine has changed since


class Overview(Struct, frozen=True):
    target: Target
    downloaded: bool
    running: bool
    last_gate: LastVerdict | None


def overview(project: Project) -> list[Overview]:
    """Nothing is asked of the network."""
    running = {server.name for server in running_servers() if project.owns(server.home)}
    has_runs = bool(project.state.runs())
    found = []
    for target in map(project.target, project.registry.models):
        weights = target.known_weights()
        downloaded = weights is not None and not any(part.missing for part in weights.parts)
        last_gate = _last_verdict(project, target.name) if has_runs else None
        found.append(Overview(target, downloaded, target.name in running, last_gate))
    return found


def _last_verdict(project: Project, name: str) -> LastVerdict | None:
    from orchestrator.app import history  # it imports every step, which a project with no runs need not wait for

    newest = history.newest_verdict(project, name)
    if newest is None:
        return None
    run, entry = newest
    return LastVerdict(str(entry.verdict), entry.passed, run.date, run.id, history.is_outdated(project, entry))
