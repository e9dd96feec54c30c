"""The files that must stay: those that a process uses, and those that a registry names.

All that we have put on the disk, each with the reason why it stays, if there is one.

List the items, and remove those that have no reason to stay.
"""

import os
import re
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, Literal

import psutil
from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.history import run_with_newest_verdict
from orchestrator.app.project import Project, folders_of, paths_written_in, repos_of
from orchestrator.app.run.record import Run
from orchestrator.app.run.steps import products
from orchestrator.causes import Cause
from orchestrator.engines.pins import store as engines
from orchestrator.engines.pins.store import manifest_in
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.runs import seen
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.records import is_locked, read_if_sound
from orchestrator.serving.server import all_servers
from orchestrator.weights import bookkeeping, caches, convert, store
from orchestrator.weights.files import Weights, shard_names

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
        for model in project.registry.entries.values():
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
        model, weights = target.entry, target.known_weights()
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


Kind = Literal["runs", "engines", "weights", "partial"]
NOT_OURS = "not ours"
_DAY_S = 24 * 3600
_FINGERPRINT = "[0-9a-f]" * 16


class Item(Struct, frozen=True):
    kind: Kind
    name: str
    path: Path  # the folder that holds its files
    files: list[Path]
    kept: str | None


def files_in(folder: Path) -> list[Path]:
    """A link is listed, and never followed."""
    return sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def _is_recent(files: Iterable[Path], days: int) -> bool:
    return any(file.lstat().st_mtime > time.time() - days * _DAY_S for file in files)


def runs(project: Project, needed: Needed, days: int) -> Iterator[Item]:
    folders = project.state.run_folders()
    names = {entry.path.name for folder in folders for entry in folder.entries()}
    verdicts = {run.id for name in names if (run := run_with_newest_verdict(project, name))}
    for folder in folders:
        files = files_in(folder.path)
        kept = needed.reason_for_folder(folder.path)
        if folder.id in verdicts:
            kept = kept or "it holds an entry's newest verdict"
        if _is_recent(files, days):
            kept = kept or f"it is less than {days} days old"
        if folder.path.is_symlink() or not set(files) <= _written_by_us(folder):
            kept = "it holds a file that is not ours"
        yield Item("runs", folder.id, folder.path, files, kept)


def _written_by_us(run: RunFolder) -> set[Path]:
    ours = {run.record, run.console_log}
    for entry in (EntryFolder(path) for path in run.path.rglob("*") if path.is_dir()):
        ours |= {*entry.records, *(entry.result(step.name) for step in products())}
    return ours | set(run.path.rglob(".*.tmp"))


def installed_engines(needed: Needed) -> Iterator[Item]:
    for folder in sorted(engines.engines_dir().glob(_FINGERPRINT)):
        kept = needed.reason_for_folder(folder) or _doubt(needed)
        if is_locked(engines.lock_name(folder)):
            kept = "it is being installed"
        if folder.is_symlink():
            kept = NOT_OURS
        pin = engines.pin_in(folder)
        yield Item("engines" if pin else "partial", pin or "an unfinished install", folder, files_in(folder), kept)


def _doubt(needed: Needed) -> str | None:
    return "a registry that cannot be read may name it" if needed.doubts else None


def weights(needed: Needed, days: int) -> Iterator[Item]:
    ours = [*_downloads(needed), *_partial_files(needed, days), *_conversions(needed)]
    yield from ours
    root = settings.models_dir()
    listed = {file for item in ours for file in item.files}
    listed |= {*files_in(caches.holds_folder()), *files_in(settings.models_records_dir())}
    if others := [file for file in files_in(root) if file not in listed]:
        yield Item("weights", f"other files in {root}", root, others, NOT_OURS)


def _item(kind: Kind, name: str, folder: Path, files: list[Path], needed: Needed, lock: Path) -> Item:
    reasons = [*map(needed.reason_for_file, files), _doubt(needed)]
    if kind == "weights":
        reasons += map(bookkeeping.doubt_about, files)
    if is_locked(lock):
        reasons.insert(0, "it is being written")
    return Item(kind, name, folder, files, next(filter(None, reasons), None))


def _downloads(needed: Needed) -> Iterator[Item]:
    """Yield each model in our folders for commits: a GGUF with its shards, or the files of a safetensors model."""
    for repo, folder in store.commit_folders():
        models = defaultdict(list)
        for path in filter(Path.is_file, files_in(folder)):
            if path.suffix == ".gguf":
                models[shard_names(path.relative_to(folder).as_posix())[0]].append(path)
            elif path.suffix == ".safetensors" or bookkeeping.read_receipt(path):
                models["safetensors"].append(path)
        for name, files in models.items():
            label = f"{repo}@{folder.name} {Path(name).name}"
            yield _item("weights", label, folder, files, needed, store.lock_file(repo))


def _partial_files(needed: Needed, days: int) -> Iterator[Item]:
    for repo, folder in store.partial_folders():
        downloads = defaultdict(list)
        for path in files_in(folder):
            if found := re.fullmatch(r"\.?([0-9a-f]{16,64})(?:\.json.*)?", path.name):
                downloads[found[1]].append(path)
        for digest, files in downloads.items():
            item = _item("partial", f"{repo} {digest[:12]}", folder, files, needed, store.lock_file(repo))
            if not item.kept and repo in needed.repos and _is_recent(files, days):
                item = replace(item, kept="a pull of a newer commit may go on with it")
            yield item


def _conversions(needed: Needed) -> Iterator[Item]:
    for path in sorted(convert.conversions_dir().glob(f"{_FINGERPRINT}/*{convert.SUFFIX}")):
        item = _item("weights", f"{path.name}, converted", path.parent, [path], needed, convert.lock_file(path))
        receipt = bookkeeping.read_receipt(path)
        if receipt and receipt.repo and not item.kept:
            item = replace(item, kept=needed.whole_repos.get(receipt.repo))
        yield item


class Usage(Struct, frozen=True):
    """`kept` is why it stays, or None if it may go."""

    kind: Kind
    name: str
    path: Path
    size_bytes: int
    kept: str | None


class Pruned(Struct, frozen=True):
    """`freed_bytes` leaves out a file that another name keeps on the disk."""

    items: list[Usage]
    freed_bytes: int
    removed: bool
    notes: list[str]


def forget(registry: Path) -> None:
    """Drop the records of a registry that is gone, so that it no longer keeps anything."""
    registry = registry.expanduser().absolute()
    records = [path for path, one in seen.records().items() if one and one.registry == registry and one.is_gone]
    if not records:
        message = f"{registry} is not a registry that was known and is now gone."
        raise BadInput(Cause.USAGE, message, "`orchestrator prune` names those.")
    for path in records:
        path.unlink()


def prune(project: Project, *, remove: bool, days: int) -> Pruned:
    needed = Needed(project)
    found = [*weights(needed, days), *installed_engines(needed), *runs(project, needed, days)]
    usages = [Usage(item.kind, item.name, item.path, _size_bytes(item.files), item.kept) for item in found]
    spare = [item for item in found if item.kept is None]
    freed_bytes = _freed_bytes([file for item in spare for file in item.files])
    for item in spare if remove else ():
        _remove(item)
    notes = [f"{doubt}, so all weights and engines stay." for doubt in needed.doubts]
    for path in sorted(needed.gone):
        if needed.doubts or any(str(path) in (item.kept or "") for item in found):
            command = f"orchestrator prune --forget {shlex.quote(str(path))}"
            notes.append(f"A project that had {path} is gone. To let go of what it named: {command}")
    return Pruned(usages, freed_bytes, remove, notes)


def _size_bytes(files: list[Path]) -> int:
    total = 0
    for file in files:
        with suppress(FileNotFoundError):  # of work that is under way
            total += file.lstat().st_size
    return total


def _freed_bytes(files: list[Path]) -> int:
    stats = [file.lstat() for file in files]
    names = Counter((stat.st_dev, stat.st_ino) for stat in stats)
    last = {(stat.st_dev, stat.st_ino): stat for stat in stats}
    return sum(stat.st_size for inode, stat in last.items() if names[inode] >= stat.st_nlink)


def _remove(item: Item) -> None:
    """What vouches for the rest goes first, so that a prune that is cut short leaves nothing that looks whole."""
    first = RunFolder(item.path).record, manifest_in(item.path)
    for file in sorted(item.files, key=lambda file: file not in first):
        file.unlink(missing_ok=True)
        if item.kind == "weights":
            bookkeeping.discard_receipt(file)
    for folder in sorted([item.path, *item.path.rglob("*")], reverse=True):
        with suppress(OSError):  # it is not empty
            folder.rmdir()
