"""Find the user's project: a registry, and the folders of runs, cards and baselines that belong to it.

A project also records which repositories and files its registry names, so that `prune` keeps them. That goes by the
registry's own words, and needs no listing from the hub and no engine.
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
from orchestrator.engines.pins.choice import shipped_for_this_box
from orchestrator.engines.target import KINDS, Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.host.box import is_halo
from orchestrator.measure.suites import SUITES
from orchestrator.registry.load import resolve
from orchestrator.registry.overrides import Overrides, flatten_overrides, with_overrides
from orchestrator.registry.schema import NOTHINK, EngineSpec, Entry, Registry, Vocabulary
from orchestrator.registry.shipped import shipped_text, tables_in
from orchestrator.registry.source import Source, packaged_registry
from orchestrator.runs import seen
from orchestrator.runs.folders import StateFolder

DEFAULT_MODEL = "smollm2-135m"


class Project:
    """A Project is a registry with its folders. The registry is read only when it is first needed."""

    def __init__(self, registry_path: Path | None = None) -> None:
        given = registry_path or settings.models_toml()
        own = given or _nearest_registry()
        self.packaged = own is None  # the user has no registry, so ours is read and nothing is written beside it
        self.path = (own or packaged_registry(halo=is_halo())).expanduser().absolute()
        self.is_above = own is not None and given is None and self.path.parent != Path.cwd()
        if self.packaged:
            self.state = StateFolder(settings.state_dir(None).resolve(), None)
            folder = self.state.path
        else:
            folder = self.path.parent
            self.state = StateFolder(settings.state_dir(folder).resolve(), self.path)
        self.cards = folder / "cards"
        self.baselines = folder / "baselines"

    @classmethod
    def of(cls, state: StateFolder) -> "Project":
        """Return the project that a state folder was seen to belong to."""
        project = cls(state.registry or packaged_registry(halo=is_halo()))
        project.packaged = state.registry is None
        project.state = state
        return project

    @cached_property
    def registry(self) -> Registry:
        return self.read_registry()

    @property
    def is_nowhere(self) -> bool:
        """Return True outside any project, where `status` speaks for all of the user's servers."""
        return self.packaged and not settings.has_state_dir()

    def read_registry(self) -> Registry:
        """Return the registry as it now is on disk, where another command may have changed it."""
        text = None
        if self.packaged:
            text = shipped_for_this_box(halo=is_halo())
        return resolve(Source(self.path, text), vocabulary(), self.packaged)

    def target(self, name: str, overrides: Overrides | None = None) -> Target:
        """Return the named entry, with these overrides, resolved into its engine and weights."""
        entry = self.registry.entry(name)
        if not overrides:
            return Target(entry)
        return Target(with_overrides(self.registry, entry, overrides), flatten_overrides(overrides))

    def owns(self, home: StateFolder) -> bool:
        """Return True if what was started from that state folder is this project's.

        Two projects may share a state folder, so the registry's folder decides where it is known.
        """
        if home.registry and not self.packaged:
            return home.registry.parent.resolve() == self.path.parent.resolve()
        if home.registry and not home.registry.exists() and self.is_nowhere:  # it was deleted while its server ran
            with suppress(FileNotFoundError):
                return Path.cwd().is_relative_to(home.registry.parent.resolve())
        return home.path == self.state.path

    def remember(self) -> "Project":
        """Record what the registry names, for `prune`, and close a state folder that others could read."""
        with suppress(OrchestratorError):  # a mistake in the registry is for its reader to report
            seen.remember(self.state, _named_by(self.registry))
        with suppress(OSError):
            if (self.state.path / "runs").is_dir():
                self.state.make_private()
        return self

    def adopt(self, edited: Registry) -> None:
        """Go on with the registry as an edit has left it."""
        self.registry = edited
        self.remember()

    def add_default_pair(self) -> None:
        """Add the tiny default entry and its twin, in memory only, so that `smoke` with no names always works."""
        if DEFAULT_MODEL in self.registry.entries:
            return
        packaged = resolve(Source(packaged_registry(halo=False)), vocabulary())
        pair = {entry.name: entry for entry in packaged.with_twins([DEFAULT_MODEL])}
        self.registry = replace(self.registry, entries=pair | self.registry.entries)


def vocabulary() -> Vocabulary:
    """Return the engine kinds and suites that a registry may name, which the registry's own layer cannot import."""
    return Vocabulary({kind: engine.sources for kind, engine in KINDS.items()}, SUITES, shipped_names)


def shipped_names() -> list[str]:
    """Return the names of the entries that are shipped for this box, without their twins."""
    return [name for name in tables_in(shipped_text(is_halo()), "models") if not name.endswith(NOTHINK)]


def repos_of(entry: Entry) -> set[str]:
    """Return the repositories of an entry's weights and of its draft model."""
    repos = set()
    if entry.repo:
        repos.add(entry.repo)
    with suppress(BadInput):  # its speculation is wrong, which its own commands report
        draft = wanted_draft(entry)
        if draft and draft.repo:
            repos.add(draft.repo)
    return repos


def paths_written_in(entry: Entry) -> Iterator[Path]:
    """Yield each file or folder that one of the entry's words could mean."""
    words = [entry.file, entry.mmproj, entry.speculative.draft, *entry.extra_args, *entry.env.values()]
    for word in words:
        if not word:
            continue
        for name in _file_names_in(word):
            for base in (entry.folder, settings.models_dir()):
                # Unlike Path's methods, these two never raise, whatever the word is.
                path = base / os.path.expanduser(name)  # noqa: PTH111
                if os.path.exists(path):  # noqa: PTH110
                    yield path
    if entry.chat_template_file:
        yield entry.chat_template_file


def folders_of(spec: EngineSpec) -> Iterator[Path]:
    """Yield the folders in which an engine is, or would be, installed."""
    if spec.bin_dir:
        yield spec.bin_dir
    with suppress(BadInput):  # it has no pin for this platform
        if recipe := KINDS[spec.kind].recipe(spec):
            yield recipe.folder


def _nearest_registry() -> Path | None:
    """Return the registry in this folder or in the nearest one above it.

    A registry names programs to run, so another user's is not taken from above.
    """
    try:
        here = Path.cwd()
    except FileNotFoundError:  # it has been deleted
        return None
    for folder in (here, *here.parents):
        with suppress(PermissionError):
            path = _registry_in(folder)
            if path and (folder == here or _is_ours_or_roots(path)):
                return path
    return None


def _registry_in(folder: Path) -> Path | None:
    if (folder / "models.halo.toml").exists() and is_halo():
        return folder / "models.halo.toml"
    if (folder / "models.toml").exists():
        return folder / "models.toml"
    return None


def _is_ours_or_roots(path: Path) -> bool:
    return sys.platform == "win32" or path.stat().st_uid in (os.getuid(), 0)


def _named_by(registry: Registry) -> seen.NamedWeights:
    """Return the repositories that a registry names, and the paths that it names among our weights and engines."""
    repos = set()
    paths = set()
    models_dir = settings.models_dir().resolve()
    for entry in registry.entries.values():
        repos |= repos_of(entry)
        for path in paths_written_in(entry):
            for place in (path.parent.resolve() / path.name, path.resolve()):  # a link, and its target
                if place.is_relative_to(models_dir):
                    paths.add(place.relative_to(models_dir))
    for spec in registry.engines.values():
        paths.update(folders_of(spec))
    return seen.NamedWeights(sorted(repos), sorted(paths))


def _file_names_in(word: str) -> Iterator[str]:
    """Yield each part of a word that could name a file, as in FILE, --flag=FILE,FILE or an adapter's FILE:SCALE."""
    value = word.rpartition("=")[2]
    for name in value.split(","):
        yield name
        if without_scale := name.rpartition(":")[0]:
            yield without_scale
