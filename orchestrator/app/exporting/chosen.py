"""Which entries are exported, and what is said of each."""

from msgspec import Struct

from orchestrator.app.environment import carried_variables
from orchestrator.app.history import standing_of
from orchestrator.app.project import Project
from orchestrator.configs.original import Skipped
from orchestrator.engines.command_line import unusable
from orchestrator.engines.launchers.command import Command
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.host.ports import is_loopback
from orchestrator.registry.schema import NOTHINK
from orchestrator.secrets import is_secret, setting_holds_a_secret
from orchestrator.units import listed

HEADER = "Written by `orchestrator export`."
_LOOPBACK = "127.0.0.1"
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
    missing: list[str] = []  # those of the models not exported that were named, or that the old file holds
    warnings: list[str] = []
    sets: list[list[str]] = []
    text: str = ""

    @property
    def passed(self) -> bool:
        return bool(self.exported) and not self.missing

    def include(self, one: Chosen) -> None:
        self.exported.append(one.target.name)
        if not one.is_gated:
            self.not_gated.append(one.target.name)


def wanted_names(project: Project, names: list[str]) -> list[str]:
    """Return the names, or those of all entries, each with its twin."""
    pairs = ((name, name.removesuffix(NOTHINK) + NOTHINK) for name in names or project.registry.models)
    return list(dict.fromkeys(name for pair in pairs for name in pair))


def choose(project: Project, names: list[str], everything: bool, export: Export) -> list[Chosen]:
    """Those that are passed over go into `export`. A twin with no entry of its own is taken if it has been gated."""
    declared, chosen = project.registry.models, []
    for name in wanted_names(project, names):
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
    if not is_loopback(target.knobs.host):  # clients come through the router, which has its own address and keys
        target = target.varied(host=_LOOPBACK)
    target.require_closed()
    if found is None:
        return Chosen(target, False, "has no verdict yet")
    if not found.passed:
        return Chosen(target, False, f"did not pass on {found.date}")
    if not found.is_current:
        doubt = "has changed" if found.is_outdated else "is not known to be unchanged"
        return Chosen(target, False, f"{doubt} since it passed on {found.date}")
    waiver = f", with {listed(found.waived)} waived" if found.waived else ""
    return Chosen(target, True, f"passed the gate on {found.date}{waiver}")


def bare_command(target: Target, allowance: Allowance | None = None) -> Command:
    """The server's own command, for a launcher that will install, download and convert nothing."""
    weights = target.known_weights()
    if target.installation is None or weights is None or any(part.missing for part in weights.parts):
        raise unusable("its engine or its weights are not here", _PULL)
    command = target.command(weights, allowance)
    if setting_holds_a_secret(command.argv):
        raise unusable("its flags hold a secret, which the file would show", "Use llama-swap with the guard.")
    if command.remote_ranks:
        raise unusable("it spans several machines, which only the guard can start")
    if any(
        word.startswith("<") and word.endswith(">") and word not in target.model.extra_args for word in command.argv
    ):
        raise unusable("its command line is not known yet", _PULL)
    return command


def variables_of(command: Command) -> dict[str, str]:
    """Return the variables that may be written out: the entry's, and this shell's that bear on the run."""
    inherited = {} if command.runtime else carried_variables()
    variables = {name: value for name, value in command.engine_env.items() if name in inherited} | command.env
    return {name: value for name, value in variables.items() if not is_secret(name, value)}


def secret_variables_of(target: Target) -> dict[str, str]:
    """Return each secret variable that the server needs, and the one in the router's environment that must hold it."""
    own = {name: name for name, value in target.model.env.items() if is_secret(name, value)}
    return own | target.engine.key_variables
