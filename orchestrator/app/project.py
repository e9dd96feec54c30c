"""What a registry names, as far as its own words say. This needs no listing from the hub and no engine.

A registry, and the folders of runs and cards that belong to it.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.engines.flags import wanted_draft
from orchestrator.engines.target import KINDS, Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.host.box import is_halo
from orchestrator.measure.suites import SUITES
from orchestrator.registry.load import resolve
from orchestrator.registry.overrides import Overrides, dotted, overridden
from orchestrator.registry.schema import EngineSpec, Entry, Registry, Vocabulary
from orchestrator.registry.source import Source, packaged_registry
from orchestrator.runs import seen
from orchestrator.runs.folders import StateFolder
from orchestrator.runs.seen import Named


def named_by(registry: Registry) -> Named:
    """Return the repositories that it names, and the paths that it names among our weights and engines."""
    repos, paths = set(), set()
    weights = settings.models_dir().resolve()
    for model in registry.entries.values():
        repos |= repos_of(model)
        for path in paths_written_in(model):
            for place in (path.parent.resolve() / path.name, path.resolve()):  # a link, and its target
                if place.is_relative_to(weights):
                    paths.add(place.relative_to(weights))
    for spec in registry.engines.values():
        paths.update(folders_of(spec))
    return Named(sorted(repos), sorted(paths))


def repos_of(model: Entry) -> set[str]:
    repos = [model.repo]
    with suppress(BadInput):  # its speculation is wrong, which its own commands report
        draft = wanted_draft(model)
        repos.append(draft.repo if draft else None)
    return set(filter(None, repos))


def paths_written_in(model: Entry) -> Iterator[Path]:
    """Yield each file or folder that one of the entry's words could mean."""
    words = [model.file, model.mmproj, model.speculative.draft, *model.extra_args, *model.env.values()]
    for word in filter(None, words):
        for text in word.rpartition("=")[2].split(","):
            for name in {text, text.rpartition(":")[0] or text}:  # an adapter may be FILE:SCALE
                for base in (model.folder, settings.models_dir()):
                    yield from filter(os.path.exists, [base / os.path.expanduser(name)])  # noqa: PTH111 - never raises
    yield from filter(None, [model.chat_template_file])


def folders_of(spec: EngineSpec) -> Iterator[Path]:
    if spec.bin_dir:
        yield spec.bin_dir
    with suppress(BadInput):  # it has no pin for this platform
        if recipe := KINDS[spec.kind].recipe(spec):
            yield recipe.folder


DEFAULT_MODEL = "smollm2-135m"


def vocabulary() -> Vocabulary:
    return Vocabulary({kind: engine.sources for kind, engine in KINDS.items()}, SUITES)


def _registry_in(folder: Path) -> Path | None:
    if (folder / "models.halo.toml").exists() and is_halo():
        return folder / "models.halo.toml"
    return folder / "models.toml" if (folder / "models.toml").exists() else None


def _nearest_registry() -> Path | None:
    """In this folder or one above it. A registry names programs to run, so another user's is not taken from above."""
    try:
        here = Path.cwd()
    except FileNotFoundError:  # it has been deleted
        return None
    for folder in (here, *here.parents):
        with suppress(PermissionError):
            path = _registry_in(folder)
            if path and (folder == here or sys.platform == "win32" or path.stat().st_uid in (os.getuid(), 0)):
                return path
    return None


class Project:
    def __init__(self, registry_path: Path | None = None) -> None:
        given = registry_path or settings.models_toml()
        own = given or _nearest_registry()
        self.packaged = own is None  # the user has no registry, so ours is read and nothing is written beside it
        self.path = (own or packaged_registry(halo=is_halo())).expanduser().absolute()
        self.is_above = own is not None and given is None and self.path.parent != Path.cwd()
        registry = None if self.packaged else self.path
        self.state = StateFolder(settings.state_dir(registry and registry.parent).resolve(), registry)
        folder = self.state.path if self.packaged else self.path.parent
        self.cards = folder / "cards"
        self.baselines = folder / "baselines"

    @classmethod
    def of(cls, state: StateFolder) -> "Project":
        """The project that a state folder was seen to belong to."""
        project = cls(state.registry or packaged_registry(halo=is_halo()))
        project.packaged, project.state = state.registry is None, state
        return project

    def remember(self) -> "Project":
        """Record what its registry names, for `prune`, and close a state folder that was made open."""
        with suppress(OrchestratorError):  # a mistake in the registry is for its reader to report
            seen.remember(self.state, named_by(self.registry))
        with suppress(OSError):
            if (self.state.path / "runs").is_dir():
                self.state.make_private()
        return self

    def adopt(self, edited: Registry) -> None:
        """Go on with the registry as an edit has left it."""
        self.registry = edited
        self.remember()

    @property
    def is_nowhere(self) -> bool:
        """True outside any project, where `status` speaks for all of the user's servers."""
        return self.packaged and not settings.has_state_dir()

    def owns(self, home: StateFolder) -> bool:
        """Whether what was started from there is this project's. Two projects may share a state folder."""
        if home.registry and not self.packaged:
            return home.registry.parent.resolve() == self.path.parent.resolve()
        if home.registry and not home.registry.exists() and self.is_nowhere:  # it was deleted while its server ran
            with suppress(FileNotFoundError):
                return Path.cwd().is_relative_to(home.registry.parent.resolve())
        return home.path == self.state.path

    @cached_property
    def registry(self) -> Registry:
        return resolve(Source(self.path), vocabulary(), self.packaged)

    def target(self, name: str, overrides: Overrides | None = None) -> Target:
        model = self.registry.entry(name)
        if not overrides:
            return Target(model)
        return Target(overridden(self.registry, model, overrides), dotted(overrides))

    def add_default_pair(self) -> None:
        """So that `smoke` with no names works, whether or not the user's own registry has the tiny pair."""
        if DEFAULT_MODEL not in self.registry.entries:
            pair = resolve(Source(packaged_registry(halo=False)), vocabulary()).with_twins([DEFAULT_MODEL])
            self.registry = replace(self.registry, models={model.name: model for model in pair} | self.registry.entries)
