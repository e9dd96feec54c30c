"""What an engine asks to have run, and the command that a launcher makes of it."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from orchestrator import settings

_ENGINE_VARIABLES = ("GGML_", "CUDA_", "HIP_", "VLLM_", "NCCL_", "OMP_")


class Rank(Struct, frozen=True):
    """One process of a server. Only a server that spans several machines has more than one."""

    arguments: list[str]
    env: dict[str, str]
    passed_on: tuple[str, ...] = ()  # variables that get their values only at the launch


class Invocation(Struct, frozen=True, kw_only=True):
    """An engine's program and its arguments, with no word on where it runs."""

    program: str
    ranks: list[Rank]  # this machine's first, then one for each other node
    reads: list[Path] = []  # what a container would have to mount
    tuning: dict[str, str] = {}  # see `Flags.tuning`
    unset: tuple[str, ...] = ()  # inherited variables that would change the run behind the registry's back
    key_variables: dict[str, str] = {}  # the engine's variable, and ours that holds its value
    request_fields: dict[str, Any] = {}
    warnings: list[str] = []


class RemoteRank(Struct, frozen=True):
    """A rank on another node. `argv` runs here, and keeps it alive while lines reach its standard input."""

    node: str
    argv: list[str]


class Command(Struct, frozen=True, kw_only=True):
    """What the supervisor runs."""

    invocation: Invocation
    argv: list[str]
    remote_ranks: list[RemoteRank] = []
    cleanup_argv: list[str] = []  # for a server that is not our descendant, as in a container

    @property
    def env(self) -> dict[str, str]:
        """The variables that we set."""
        return self.invocation.ranks[0].env

    def environment(self) -> dict[str, str]:
        keys = {name: settings.api_key(ours) or "" for name, ours in self.invocation.key_variables.items()}
        return self._inherited() | self.env | keys

    def recorded_environment(self) -> dict[str, str]:
        """The variables that bear on the run, with secrets hidden."""
        recorded = {name: value for name, value in self._inherited().items() if name.startswith(_ENGINE_VARIABLES)}
        recorded |= self.env
        return recorded | dict.fromkeys(filter(settings.is_secret, recorded), "[hidden]")

    def _inherited(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name not in self.invocation.unset}
