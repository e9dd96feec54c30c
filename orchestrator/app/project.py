"""A registry, and the folders of runs and cards that belong to it."""

from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from orchestrator.engines.kinds import KINDS
from orchestrator.engines.target import Target
from orchestrator.measure.suites import SUITES
from orchestrator.registry.load import resolve
from orchestrator.registry.locate import find_registry, packaged_registry
from orchestrator.registry.overrides import Overrides, dotted, overridden
from orchestrator.registry.schema import Registry, Vocabulary
from orchestrator.registry.source import Source

DEFAULT_MODEL = "smollm2-135m"


def vocabulary() -> Vocabulary:
    return Vocabulary({kind: engine.sources for kind, engine in KINDS.items()}, SUITES)


class Project:
    def __init__(self, registry_path: Path | None = None) -> None:
        self.location = find_registry(registry_path)
        self.state = self.location.state

    @cached_property
    def registry(self) -> Registry:
        return resolve(Source(self.location.path), vocabulary(), self.location.packaged)

    def target(self, name: str, overrides: Overrides | None = None) -> Target:
        model = self.registry.model(name)
        if not overrides:
            return Target(model)
        return Target(overridden(self.registry, model, overrides), dotted(overrides))

    def add_default_pair(self) -> None:
        """So that `smoke` with no names works, whether or not the user's own registry has the tiny pair."""
        if DEFAULT_MODEL not in self.registry.models:
            pair = resolve(Source(packaged_registry(halo=False)), vocabulary()).with_twins([DEFAULT_MODEL])
            self.registry = replace(self.registry, models={model.name: model for model in pair} | self.registry.models)
