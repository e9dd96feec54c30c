"""What an engine tells the rest of the package."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from orchestrator import settings
from orchestrator.registry.values import Switch

_SECRET_NAME = re.compile("KEY|TOKEN$|SECRET|PASSWORD", re.IGNORECASE)
_ENGINE_VARIABLES = ("GGML_", "CUDA_", "HIP_", "VLLM_", "NCCL_", "OMP_")


class Installation(Struct, frozen=True):
    """`pin` says exactly what was installed."""

    pin: str
    bin_dir: Path
    pinned: bool = True


class Knobs(Struct, frozen=True, kw_only=True):
    """The settings in force once `extra_args` has had the last word. None is the engine's own choice."""

    host: str
    port: int
    model_id: str
    reasoning: Switch = "auto"
    reasoning_budget: int | None = None
    ctx_size: int | None = None
    ctx_per_slot: int | None = None
    slots: int | None = None
    kv_types: tuple[str, ...] = ()
    gpu_layers: int | None = None
    template_file: str | None = None
    speculative: str = "off"

    @property
    def thinking(self) -> str:
        return self.reasoning + ("" if self.reasoning_budget is None else f", budget {self.reasoning_budget}")


class Sizing(Struct, frozen=True, kw_only=True):
    """Memory in MiB. With `unknowns` the sum is only a lower bound."""

    method: Literal["engine", "formula"]
    weights_mib: float
    kv_mib: float | None = None
    state_mib: float | None = None
    compute_mib: float | None = None
    draft_mib: float = 0
    projector_mib: float = 0
    unknowns: tuple[str, ...] = ()

    # These grow after the load, in host memory.
    prompt_cache_mib: float = 0
    checkpoints_mib: float = 0

    host_mib: float = 0  # the part that stays in host memory beside a discrete card
    card_mib: tuple[float, ...] = ()  # each card's part, where the engine has said
    ctx_size: int | None = None
    native_ctx: int | None = None
    active_bytes: int | None = None  # read for each token
    reread_tokens: int | None = None  # of a cached prompt, by a model that can only go back to a checkpoint

    @property
    def need_mib(self) -> float:
        parts = (self.weights_mib, self.kv_mib, self.state_mib, self.compute_mib, self.draft_mib, self.projector_mib)
        return sum(part or 0 for part in parts)

    @property
    def growth_mib(self) -> float:
        return self.prompt_cache_mib + self.checkpoints_mib


class Allowance(Struct, frozen=True):
    """What the fit grants an engine that would otherwise take all it sees."""

    sizing: Sizing
    pool_total_mib: float


class RemoteRank(Struct, frozen=True):
    """`argv` runs here. It holds the rank alive for as long as lines reach its standard input."""

    node: str
    argv: list[str]


class Command(Struct, frozen=True, kw_only=True):
    argv: list[str]
    tuning: dict[str, str] = {}  # see `Flags.tuning`
    env: dict[str, str] = {}
    unset: tuple[str, ...] = ()  # inherited variables that would change the run behind the registry's back
    key_variables: dict[str, str] = {}  # the engine's variable, and ours that holds its value
    request_fields: dict[str, Any] = {}
    remote_ranks: list[RemoteRank] = []
    cleanup_argv: list[str] = []  # for a server that is not our descendant, as in a container
    warnings: list[str] = []

    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name not in self.unset}
        return inherited | self.env | {name: settings.api_key(ours) or "" for name, ours in self.key_variables.items()}

    def recorded_environment(self) -> dict[str, str]:
        """The variables that bear on the run, less their secrets."""
        inherited = {n: v for n, v in os.environ.items() if n.startswith(_ENGINE_VARIABLES) and n not in self.unset}
        return {name: "[hidden]" if is_secret(name) else value for name, value in (inherited | self.env).items()}


def is_secret(variable: str) -> bool:
    return _SECRET_NAME.search(variable) is not None
