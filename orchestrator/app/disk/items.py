"""All that we have put on the disk, each with the reason why it stays, if there is one."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.disk.needed import Needed
from orchestrator.app.history import run_with_newest_verdict
from orchestrator.app.project import Project
from orchestrator.app.steps import products
from orchestrator.engines.pins import store as engines
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.locks import is_locked
from orchestrator.weights import convert, listings, receipts, store
from orchestrator.weights.choose import shard_names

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
    listed |= {*files_in(listings.holds_folder()), *files_in(settings.models_records_dir())}
    if others := [file for file in files_in(root) if file not in listed]:
        yield Item("weights", f"other files in {root}", root, others, NOT_OURS)


def _item(kind: Kind, name: str, folder: Path, files: list[Path], needed: Needed, lock: Path) -> Item:
    reasons = [*map(needed.reason_for_file, files), _doubt(needed)]
    if kind == "weights":
        reasons += map(receipts.doubt_about, files)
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
            elif path.suffix == ".safetensors" or receipts.read(path):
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
        receipt = receipts.read(path)
        if receipt and receipt.repo and not item.kept:
            item = replace(item, kept=needed.whole_repos.get(receipt.repo))
        yield item
