"""What an engine asks to have run, and the command that a launcher makes of it.

Other machines, reached with the user's own OpenSSH.
"""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import Failure
from orchestrator.host import processes
from orchestrator.registry.schema import Entry
from orchestrator.secrets import variables_without_secrets, words_without_secrets


class Rank(Struct, frozen=True):
    """One process of a server. Only a server that spans several machines has more than one."""

    arguments: list[str]
    env: dict[str, str]
    passed_on: tuple[str, ...] = ()  # variables that get their values only at the launch
    reads: tuple[Path, ...] = ()  # what its container must be given, beside what every rank reads


class Invocation(Struct, frozen=True, kw_only=True):
    """An engine's program and its arguments, with no word on where it runs."""

    server: str
    tool: str | None = None  # another of its programs, to be run in the server's place
    ranks: list[Rank]  # this machine's first, then one for each other node
    folder: Path | None = None  # where relative paths start
    # What a container must be given.
    reads: list[Path] = []
    named_files: list[Path] = []  # which the user may have named by a relative path
    caches: tuple[str, ...] = ()  # where it keeps compiled code, under the home folder
    tuning: dict[str, str] = {}  # see `Flags.tuning`
    unset: tuple[str, ...] = ()  # inherited variables that would change the run behind the registry's back
    key_variables: dict[str, str] = {}  # the engine's variable, and ours that holds its value
    request_fields: dict[str, Any] = {}
    warnings: list[str] = []

    @property
    def program(self) -> str:
        return self.tool or self.server


class RemoteRank(Struct, frozen=True):
    """A rank on another node. `argv` runs here, and keeps it alive while lines reach its standard input."""

    node: str
    argv: list[str]

    def without_secrets(self) -> "RemoteRank":
        return RemoteRank(self.node, words_without_secrets(self.argv))


class Command(Struct, frozen=True, kw_only=True):
    """What the supervisor runs."""

    invocation: Invocation
    argv: list[str]
    env: dict[str, str]  # what we set for `argv`
    engine_env: dict[str, str]  # the variables that bear on the run, as the engine gets them
    remote_ranks: list[RemoteRank] = []
    runtime: str | None = None  # if `argv` runs a container
    warnings: list[str] = []

    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name not in self.invocation.unset}
        keys = {name: settings.api_key(ours) or "" for name, ours in self.invocation.key_variables.items()}
        return inherited | self.env | keys

    def without_secrets(self) -> "Command":
        """Return the command as it may be shown."""
        return replace(
            self,
            argv=words_without_secrets(self.argv),
            env=variables_without_secrets(self.env),
            engine_env=variables_without_secrets(self.engine_env),
            remote_ranks=[rank.without_secrets() for rank in self.remote_ranks],
        )


# Never prompt, and notice a dead link within ten seconds. ssh keeps the first value given, so the user's come first.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=3", "ServerAliveCountMax=3")


def _ssh_argv(model: Entry, node: str, remote_argv: list[str]) -> list[str]:
    options = [word for option in _OPTIONS for word in ("-o", option)]
    return ["ssh", *model.ssh_args, *options, "-T", "--", node, shlex.join(remote_argv)]


def hold_argv(model: Entry, node: str, argv: list[str], env: dict[str, str], runtime: str | None) -> list[str]:
    """Run `argv` on the node, under a memory guard, until our heartbeat stops. A container's has its `env` in it."""
    holder = (settings.DATA_DIR / "remote-rank.sh").read_text(encoding="utf-8")
    floor_kib = str(model.memory_floor_mib * 1024)
    variables = [] if runtime else ["env", *map("=".join, env.items())]
    return _ssh_argv(model, node, ["bash", "-c", holder, "rank", floor_kib, runtime or "", argv[0], *variables, *argv])


def ask(model: Entry, node: str, *remote_argv: str | Path) -> list[str]:
    """The lines that a command on the node prints."""
    lines: list[str] = []
    if processes.stream(_ssh_argv(model, node, list(map(str, remote_argv))), lines.append) == processes.SSH_FAILED:
        hint = f"`ssh {node} true` must work without a prompt."
        raise Failure(Cause.NODE_UNREACHABLE, f"Cannot reach the node {node}.", hint, said="".join(lines[-1:]).strip())
    return [line.strip() for line in lines]


def host_name(model: Entry, node: str) -> str:
    """What ssh would connect to: a node's name may be an alias in the user's configuration."""
    with suppress(Failure):
        settings_in_force = processes.capture(["ssh", *model.ssh_args, "-G", "--", node]).stdout
        if found := re.search(r"^hostname (\S+)", settings_in_force, re.MULTILINE):
            return found[1]
    return node.rpartition("@")[2]
