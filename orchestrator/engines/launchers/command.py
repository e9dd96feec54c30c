"""What an engine asks to have run, and the command that a launcher makes of it."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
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
