"""list: each entry, and whether it is downloaded, running and gated."""

from contextlib import suppress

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
    waived: list[str]


class Overview(Struct, frozen=True):
    target: Target
    downloaded: bool
    running: bool
    last_gate: LastVerdict | None


def overview(project: Project) -> list[Overview]:
    """Nothing is asked of the network."""
    running = {server.name for server in running_servers() if project.owns(server.home)}
    with_a_past = _names_with_a_past(project)
    found = []
    for target in map(project.target, project.registry.models):
        weights = target.known_weights()
        downloaded = weights is not None and not any(part.missing for part in weights.parts)
        last_gate = _last_verdict(project, target.name) if target.name in with_a_past else None
        found.append(Overview(target, downloaded, target.name in running, last_gate))
    return found


def _names_with_a_past(project: Project) -> set[str]:
    """Those that a run or a card's status may have a verdict on."""
    names = {entry.path.name for run in project.state.runs() for entry in run.entries()}
    for model in project.registry.models.values():
        with suppress(OSError):
            if b"(run " in (project.cards / f"{model.card_name}.md").read_bytes().replace(b"\0", b""):
                names.add(model.name)
    return names


def _last_verdict(project: Project, name: str) -> LastVerdict | None:
    from orchestrator.app import history  # it imports every step, which a project with no runs need not wait for

    found = history.standing_of(project, name)
    if found is None:
        return None
    return LastVerdict(found.verdict, found.passed, found.date, found.citation, found.is_outdated, found.waived)
