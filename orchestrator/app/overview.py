"""What `list` and `show` say of entries. Nothing is installed, downloaded or started."""

from contextlib import suppress

from msgspec import Struct

from orchestrator.app.project import Project
from orchestrator.app.verdicts import Verdicts
from orchestrator.engines.command import Command
from orchestrator.engines.needs import steps_left
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.registry.schema import NOTHINK
from orchestrator.reports.cards.verdict_log import Standing
from orchestrator.serving.server import running_servers
from orchestrator.weights.store import bytes_to_download


class LastVerdict(Struct, frozen=True):
    """A LastVerdict is an entry's newest verdict, as `list` shows it."""

    verdict: str
    passed: bool
    date: str
    run: str
    outdated: bool  # the entry, its weights or its engine has changed since
    waived: list[str]

    @classmethod
    def of(cls, standing: Standing) -> "LastVerdict":
        verdict = standing.verdict
        return cls(verdict.in_words, verdict.passed, verdict.date, verdict.run, standing.is_outdated, verdict.waived)


class Overview(Struct, frozen=True):
    """An Overview is one entry's row in `list`."""

    target: Target
    downloaded: bool
    running: bool
    last_gate: LastVerdict | None
    steps_left: list[str]


class Preview(Struct, frozen=True):
    """A Preview is the command that would be launched for a target, and what must be fetched first."""

    target: Target
    command: Command
    download_bytes: int | None
    notes: list[str]


def overview(project: Project) -> list[Overview]:
    """Return whether each entry is downloaded, running and gated. Nothing is asked of the network."""
    running = {server.name for server in running_servers() if project.owns(server.home)}
    verdicts = Verdicts(project)
    rows = []
    for name in _names_to_list(project, verdicts):
        target = project.target(name)
        weights = target.known_weights()
        downloaded = weights is not None and not any(part.missing for part in weights.parts)
        standing = None
        with suppress(PermissionError):  # its runs are another user's, so its newest verdict is not known
            standing = verdicts.standing_of(target)
        last_gate = LastVerdict.of(standing) if standing else None
        rows.append(Overview(target, downloaded, name in running, last_gate, steps_left(target.entry)))
    return rows


def _names_to_list(project: Project, verdicts: Verdicts) -> list[str]:
    """Return the entries' names. A twin with no table of its own follows its entry once it has a verdict."""
    entries = project.registry.entries
    names = []
    for name in entries:
        names.append(name)
        twin = name + NOTHINK
        if not name.endswith(NOTHINK) and twin not in entries and _has_a_verdict(verdicts, twin):
            with suppress(BadInput):  # the entry can no longer have such a twin
                names.append(project.target(twin).name)
    return names


def _has_a_verdict(verdicts: Verdicts, name: str) -> bool:
    try:
        return verdicts.newest_on(name) is not None
    except PermissionError:
        return False


def preview(target: Target) -> Preview:
    spec = target.entry.engine_spec
    notes = []
    if steps := steps_left(target.entry):
        notes += [f"{target.name} cannot start yet.", *steps]
    if target.installation is None:
        notes.append(f'Engine "{spec.name}" is not installed yet, so the flags are spelled for a current build.')
        if spec.git and not spec.commit:
            notes.append(f"Its commit is not known: set commit or bin_dir at {spec.where}.")
    weights = None
    allowance = None
    download_bytes = None
    try:
        weights = target.weights
        download_bytes = sum(bytes_to_download(part) for part in weights.parts)
        if target.engine.takes_allowance:
            box = target.read_box()
            allowance = Allowance.on(box, target.engine.size(weights, None, box))
    except OrchestratorError as error:
        notes.append(f"{error.message} {error.hint or ''}".strip())
    command = target.command(weights, allowance).without_secrets()
    return Preview(target, command, download_bytes, notes + command.warnings)
