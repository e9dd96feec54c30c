"""The files that must stay: those that a process uses, and those that a registry names."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import psutil

from orchestrator import settings
from orchestrator.app.disk.named import folders_of, paths_written_in, repos_of
from orchestrator.app.project import Project
from orchestrator.app.run_record import Run
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.runs import seen
from orchestrator.runs.records import read_if_sound
from orchestrator.serving.discovery import all_servers
from orchestrator.weights import store
from orchestrator.weights.choose import shard_names
from orchestrator.weights.files import Weights

_HELD_FILES = [key for key in ("open_files", "memory_maps") if hasattr(psutil.Process, key)]  # macOS lists no maps
_SEEN_OF_A_PROCESS = ["name", "cmdline", "cwd", *_HELD_FILES]


class Needed:
    def __init__(self, project: Project) -> None:
        self._reasons: dict[Path, str] = {}
        self.repos: set[str] = set()
        self.whole_repos: dict[str, str] = {}  # with the reason: which of their files are meant is not known
        self.doubts: list[str] = []  # with any, there is no telling which weights and engines are named
        self.gone: set[Path] = set()  # registries that were seen, and are no longer there
        self._add_what_runs(project)
        records = seen.records()
        self.doubts += [f"{path} is damaged" for path, record in records.items() if record is None]
        known = list(filter(None, records.values()))
        for record in known:
            if record.registry and record.is_gone:
                self._add_gone(record.registry, record.named)
        for state in dict.fromkeys([project.state, *(record.state for record in known if not record.is_gone)]):
            try:
                self._add_project(Project.of(state))
            except (OrchestratorError, OSError) as error:
                self.doubts.append(f"{state.registry} cannot be read ({str(error).splitlines()[0].rstrip('.')})")

    def reason_for_file(self, path: Path) -> str | None:
        """A file is needed if it is named, or a folder that holds it is."""
        path = path.parent.resolve() / path.name
        return next((self._reasons[place] for place in (path, *path.parents) if place in self._reasons), None)

    def reason_for_folder(self, folder: Path) -> str | None:
        """A folder that is used as a whole is needed if anything in it is."""
        folder = folder.resolve()
        return next((reason for path, reason in self._reasons.items() if path.is_relative_to(folder)), None)

    def _add(self, paths: Iterable[Path], reason: str) -> None:
        for path in paths:
            with suppress(OSError, ValueError, RuntimeError):  # a word that is no path
                for shard in (path.with_name(name) for name in shard_names(path.name)):
                    for place in (shard.parent.resolve() / shard.name, shard.resolve()):  # a link, and its target
                        if not settings.models_dir().resolve().is_relative_to(place):  # such as . or a home folder
                            self._reasons.setdefault(place, reason)

    def _add_what_runs(self, project: Project) -> None:
        for server in all_servers(project.state):
            if not server.ending:
                launch = server.known_launch
                self._add([server.path, *(launch.weights.paths if launch else ())], f"{server.name} is being served")
            elif server.has_failed:
                self._add([server.path], f"`status` shows how {server.name} ended")
        for process in psutil.process_iter(_SEEN_OF_A_PROCESS):  # a server started by hand counts too
            self._add(_files_of(process.info), f"{process.info['name']} (pid {process.pid}) uses it")

    def _add_gone(self, registry: Path, named: seen.Named | None) -> None:
        """Keep what it last named, since its project may only have moved, or be on a disk that is not mounted."""
        self.gone.add(registry)
        if named is None:
            self.doubts.append(f"what {registry} named is not known")
            return
        reason = f"{registry} named it, and may have moved"
        self._add((settings.models_dir() / path for path in named.paths), reason)
        self._add_whole_repos(named.repos, reason)

    def _add_whole_repos(self, repos: Collection[str], reason: str) -> None:
        self.repos.update(repos)
        self.whole_repos = dict.fromkeys(repos, reason) | self.whole_repos
        self._add((settings.models_dir() / repo for repo in repos), reason)

    def _add_project(self, project: Project) -> None:
        where = "the packaged registry" if project.packaged else project.path
        for model in project.registry.models.values():
            self._add_target(project.target(model.name), f"{model.name} in {where} names it")
        for spec in project.registry.engines.values():
            self._add(folders_of(spec), f'engine "{spec.name}" in {where} names it')
        project.add_default_pair()
        for folder in project.state.runs():
            run = read_if_sound(folder.record, Run)
            if run and run.is_active:
                self._add([folder.path], "it is running")
                variants = run.plan.trial.variants if run.plan.trial else []
                for name, changes in product(run.names, [{}, *variants]):
                    with suppress(BadInput):  # a variant that its engine refuses
                        target = project.target(name, run.plan.overrides | changes)
                        self._add_target(target, f"run {folder.id} uses it")

    def _add_target(self, target: Target, reason: str) -> None:
        model, weights = target.model, target.known_weights()
        self.repos |= repos_of(model)
        self._add([*paths_written_in(model), *folders_of(model.engine_spec)], reason)
        if weights is None:  # which files it means is not known without the hub
            self._add_whole_repos(repos_of(model), reason)
        for part in weights.parts if weights else ():
            self._add(_makings_of(part), reason)


def _files_of(process: dict[str, Any]) -> set[Path]:
    """Return the files that a process has on its command line, has open or has mapped."""
    words = (word.rpartition("=")[2] for word in process["cmdline"] or ())
    paths = {Path(process["cwd"] or "", word) for word in words if word}
    paths |= {Path(file.path) for key in _HELD_FILES for file in process[key] or ()}
    return set(filter(os.path.exists, paths))


def _makings_of(weights: Weights) -> Iterator[Path]:
    """Its files, and all that spares them a download."""
    yield from weights.paths
    if weights.repo and weights.revision:
        own_folder = store.folder_of(weights.repo, weights.revision)
        if weights.folder != own_folder:  # it was converted from there
            yield own_folder
        for file in weights.missing:
            yield from store.likely_copies(weights, file)
            yield from (store.partial_path(weights, file), store.released_partial(weights.folder / file.name))
