"""The files that must stay: those that a process uses, and those that a registry names."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.app.run_record import Run
from orchestrator.engines.flags import wanted_draft
from orchestrator.engines.kinds import KINDS
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.registry.schema import Model
from orchestrator.runs import seen
from orchestrator.runs.records import read_if_sound
from orchestrator.serving.discovery import all_servers
from orchestrator.weights import store
from orchestrator.weights.choose import shard_names
from orchestrator.weights.files import Weights


class Needed:
    def __init__(self, project: Project) -> None:
        self._reasons: dict[Path, str] = {}
        self.repos: set[str] = set()
        self.doubts: list[str] = []  # with any, there is no telling which weights and engines are named
        self.gone: list[Path] = []  # registries that were seen, and are no longer there
        self._add_what_runs(project)
        states = seen.records()
        self.doubts += [f"{path} is damaged" for path, state in states.items() if state is None]
        for state in dict.fromkeys([project.state, *filter(None, states.values())]):
            if state.registry and not state.registry.exists():
                self.gone.append(state.registry)
                continue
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
        for process in psutil.process_iter(["pid", "name", "cmdline", "cwd"]):  # a server started by hand counts too
            seen_now = process.info
            words = (word.rpartition("=")[2] for word in seen_now["cmdline"] or ())
            paths = [Path(seen_now["cwd"] or "", word) for word in words if word]
            self._add(filter(os.path.exists, paths), f"{seen_now['name']} (pid {seen_now['pid']}) uses it")

    def _add_project(self, project: Project) -> None:
        where = "the packaged registry" if project.packaged else project.path
        for model in project.registry.models.values():
            self._add(self._paths_of(project.target(model.name)), f"{model.name} in {where} names it")
        for spec in project.registry.engines.values():
            with suppress(BadInput):  # it has no pin for this platform
                recipe = KINDS[spec.kind].recipe(spec)
                folders = spec.bin_dir, recipe.folder if recipe else None
                self._add(filter(None, folders), f'engine "{spec.name}" in {where} names it')
        project.add_default_pair()
        for folder in project.state.runs():
            run = read_if_sound(folder.record, Run)
            if run and run.is_active:
                self._add([folder.path], "it is running")
                variants = run.plan.trial.variants if run.plan.trial else []
                for name, changes in product(run.names, [{}, *variants]):
                    with suppress(BadInput):  # a variant that its engine refuses
                        target = project.target(name, run.plan.overrides | changes)
                        self._add(self._paths_of(target), f"run {folder.id} uses it")

    def _paths_of(self, target: Target) -> Iterator[Path]:
        model, weights = target.model, target.known_weights()
        draft = wanted_draft(model)
        repos = set(filter(None, [model.repo, draft.repo if draft else None]))
        self.repos |= repos
        yield from _written_in(model)
        with suppress(BadInput):
            if recipe := target.engine.recipe(model.engine_spec):
                yield recipe.folder
        if weights is None:  # which files it means is not known without the hub
            yield from (settings.models_dir() / repo for repo in repos)
        for part in weights.parts if weights else ():
            yield from _makings_of(part)


def _written_in(model: Model) -> Iterator[Path]:
    words = [model.file, model.mmproj, model.speculative.draft, *model.extra_args, *model.env.values()]
    for word in filter(None, words):
        for text in word.rpartition("=")[2].split(","):
            for base in (model.folder, settings.models_dir()):
                yield from filter(os.path.exists, [base / os.path.expanduser(text)])  # noqa: PTH111 - never raises
    yield from filter(None, [model.chat_template_file, model.engine_spec.bin_dir])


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
