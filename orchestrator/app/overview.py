"""list: each entry, and whether it is downloaded, running and gated.

show: what would be launched, worked out without installing, downloading or starting anything.
"""

from contextlib import suppress

from msgspec import Struct

from orchestrator.app.project import Project
from orchestrator.engines.command import Command
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import OrchestratorError
from orchestrator.serving.server import running_servers
from orchestrator.weights.store import bytes_to_download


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
    for target in map(project.target, project.registry.entries):
        weights = target.known_weights()
        downloaded = weights is not None and not any(part.missing for part in weights.parts)
        last_gate = _last_verdict(project, target.name) if target.name in with_a_past else None
        found.append(Overview(target, downloaded, target.name in running, last_gate))
    return found


def _names_with_a_past(project: Project) -> set[str]:
    """Those that a run or a card's status may have a verdict on."""
    names = {entry.path.name for run in project.state.runs() for entry in run.entries()}
    for model in project.registry.entries.values():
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


class Preview(Struct, frozen=True):
    target: Target
    command: Command
    download_bytes: int | None
    notes: list[str]


def preview(target: Target) -> Preview:
    spec, notes = target.entry.engine_spec, []
    if target.installation is None:
        notes.append(f'Engine "{spec.name}" is not installed yet, so the flags are spelled for a current build.')
        if spec.git and not spec.commit:
            notes.append(f"Its commit is not known: set commit or bin_dir at {spec.where}.")
    weights = allowance = download_bytes = None
    try:
        weights = target.weights
        download_bytes = sum(map(bytes_to_download, weights.parts))
        if target.engine.takes_allowance:
            box = target.read_box()
            allowance = Allowance.on(box, target.engine.size(weights, None, box))
    except OrchestratorError as error:
        notes.append(f"{error.message} {error.hint or ''}".strip())
    command = target.command(weights, allowance).without_secrets()
    return Preview(target, command, download_bytes, notes + command.warnings)
