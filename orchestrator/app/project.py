"""A registry, and the folders of runs and cards that belong to it."""

from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.engines.kinds import KINDS
from orchestrator.engines.target import Target
from orchestrator.host.amd import is_halo
from orchestrator.measure.suites import SUITES
from orchestrator.registry.load import resolve
from orchestrator.registry.overrides import Overrides, dotted, overridden
from orchestrator.registry.schema import Registry, Vocabulary
from orchestrator.registry.source import Source, packaged_registry
from orchestrator.runs.folders import StateFolder

DEFAULT_MODEL = "smollm2-135m"


def vocabulary() -> Vocabulary:
    return Vocabulary({kind: engine.sources for kind, engine in KINDS.items()}, SUITES)


def _registry_in_this_folder() -> Path | None:
    if Path("models.halo.toml").exists() and is_halo():
        return Path("models.halo.toml")
    return Path("models.toml") if Path("models.toml").exists() else None


class Project:
    def __init__(self, registry_path: Path | None = None) -> None:
        own = registry_path or settings.models_toml() or _registry_in_this_folder()
        self.packaged = own is None  # the user has no registry, so ours is read and nothing is written beside it
        self.path = (own or packaged_registry(halo=is_halo())).expanduser().absolute()
        self.state = StateFolder(settings.state_dir(None if self.packaged else self.path.parent))
        self.cards = (self.state.path if self.packaged else self.path.parent) / "cards"

    @cached_property
    def registry(self) -> Registry:
        return resolve(Source(self.path), vocabulary(), self.packaged)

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
