"""Which entries are exported, and what is said of each."""

from pathlib import Path

from msgspec import Struct

from orchestrator.app.history import standing_of
from orchestrator.app.project import Project
from orchestrator.configs.original import Skipped
from orchestrator.engines.command_line import unusable
from orchestrator.engines.launchers.command import Command
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.registry.schema import NOTHINK
from orchestrator.settings import is_secret
from orchestrator.textfile import read_text_file, write_atomically

HEADER = "Written by `orchestrator export`."
_PULL = "`orchestrator pull NAME` fetches them."


class Chosen(Struct, frozen=True):
    target: Target
    is_gated: bool
    standing: str

    @property
    def mark(self) -> str:
        return (
            f"{self.target.name} {self.standing}."
            if self.is_gated
            else f"NOT GATED: {self.target.name} {self.standing}."
        )


class Export(Struct, kw_only=True):
    format: str
    exported: list[str] = []
    not_gated: list[str] = []  # those of `exported`
    skipped: list[Skipped] = []
    warnings: list[str] = []
    sets: list[list[str]] = []
    text: str = ""

    def include(self, one: Chosen) -> None:
        self.exported.append(one.target.name)
        if not one.is_gated:
            self.not_gated.append(one.target.name)


def choose(project: Project, names: list[str], everything: bool, export: Export) -> list[Chosen]:
    """Those that are passed over go into `export`. A twin with no entry of its own is taken if it has been gated."""
    declared, chosen = project.registry.models, []
    for name in dict.fromkeys(twin for one in names or declared for twin in (one, one.removesuffix(NOTHINK) + NOTHINK)):
        is_implied = name not in declared and name not in names
        try:
            one = _judged(project, name)
        except BadInput as error:
            if name in names:
                raise
            export.skipped += [Skipped.by(name, error)] * (not is_implied)
            continue
        if one.is_gated or (everything and not is_implied):
            chosen.append(one)
        elif not is_implied:
            export.skipped.append(Skipped(name, f"It {one.standing}."))
    return chosen


def _judged(project: Project, name: str) -> Chosen:
    target, found = project.target(name), standing_of(project, name)
    if found is None:
        return Chosen(target, False, "has no verdict yet")
    if not found.passed:
        return Chosen(target, False, f"did not pass on {found.date}")
    if not found.is_current:
        doubt = "has changed" if found.is_outdated else "is not known to be unchanged"
        return Chosen(target, False, f"{doubt} since it passed on {found.date}")
    return Chosen(target, True, f"passed the gate on {found.date}")


def bare_command(target: Target, allowance: Allowance | None = None) -> Command:
    """The server's own command, for a launcher that will install, download and convert nothing."""
    weights = target.known_weights()
    if target.installation is None or weights is None or any(part.missing for part in weights.parts):
        raise unusable("its engine or its weights are not here", _PULL)
    command = target.command(weights, allowance)
    if command.remote_ranks:
        raise unusable("it spans several machines, which only the guard can start")
    if any(
        word.startswith("<") and word.endswith(">") and word not in target.model.extra_args for word in command.argv
    ):
        raise unusable("its command line is not known yet", _PULL)
    return command


def variables_of(command: Command) -> dict[str, str]:
    """With those of this shell that bear on the run, such as the choice of cards, and with no secret."""
    variables = command.env if command.runtime else command.engine_env
    return {name: value for name, value in variables.items() if not is_secret(name, value)}


def save(text: str, path: Path) -> None:
    if path.exists() and HEADER not in read_text_file(path, "file", 2**26).text[:200] and path.stat().st_size:
        message = f"{path} is there already, and was not written by `export`."
        raise BadInput("exists", message, "Name a new file: llama-swap's -config-dir reads several.")
    write_atomically(path, text.encode())
