"""What a run is to do. It is stored with the run, so that a resumed one does the same."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.bench.grid import Grid
from orchestrator.endpoint.values import Endpoint
from orchestrator.gate.values import Claims
from orchestrator.registry.load import DEFAULT_MODEL, packaged_registry, resolve
from orchestrator.registry.source import Source
from orchestrator.registry.values import GateSettings, Model, Registry
from orchestrator.serving.start import StartOptions


class Remote(Struct, frozen=True, kw_only=True):
    """A server that someone else started, and what its user says of it."""

    endpoint: Endpoint
    claims: Claims = Claims()
    hosted: bool = False
    speculative: str | None = None


class Plan(Struct, frozen=True, kw_only=True):
    verb: str
    names: list[str] = []
    remote: Remote | None = None
    gate: bool = False
    eval: bool = False
    grid: Grid | None = None
    probe: list[str] = []
    gate_overrides: dict[str, Any] = {}
    ignore_gate: bool = False
    start: StartOptions = StartOptions()

    def gate_settings(self, model: Model | None) -> GateSettings:
        return replace(model.gate if model else GateSettings(), **self.gate_overrides)


def with_default_pair(registry: Registry) -> Registry:
    """A user's own registry need not hold the tiny pair for `smoke` with no names to work."""
    if DEFAULT_MODEL in registry.models:
        return registry
    pair = resolve(Source(packaged_registry(halo=False))).with_twins([DEFAULT_MODEL])
    return replace(registry, models={model.name: model for model in pair} | registry.models)
