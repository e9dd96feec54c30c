"""Our folder of weights. A file is known by its sha256, so one that is anywhere on this machine is not fetched again.

OWNER/REPO/COMMIT/NAME      a hard link, wherever two commits or another tool's cache have the same file
OWNER/REPO/.partial/SHA256  a download under way, which no new commit disturbs
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import Failure
from orchestrator.host.system import free_bytes
from orchestrator.progress import Progress
from orchestrator.runs.records import fingerprint, locked
from orchestrator.units import GIB, format_bytes
from orchestrator.weights import bookkeeping, caches
from orchestrator.weights.bookkeeping import PartialFile
from orchestrator.weights.files import WeightFile, Weights, has_size

_SPARE_DISK_BYTES = 1 * GIB
_PARTIAL = ".partial"
_COMMIT_FOLDERS = "[0-9a-f]" * 12


def folder_of(repo: str, commit: str) -> Path:
    return settings.models_dir() / repo / commit[:12]


def partial_path(weights: Weights, file: WeightFile) -> Path:
    name = file.sha256 or fingerprint(weights.revision, file.name)
    return settings.models_dir() / str(weights.repo) / _PARTIAL / name


def released_partial(path: Path) -> Path:
    """Where the first release kept the start of a file."""
    return path.with_name(f"{path.name}.partial")


def lock_file(repo: str) -> Path:
    return settings.models_records_dir() / "locks" / f"{fingerprint(repo)}.lock"


def commit_folders() -> Iterator[tuple[str, Path]]:
    return _in_each_repository(_COMMIT_FOLDERS)


def partial_folders() -> Iterator[tuple[str, Path]]:
    return _in_each_repository(_PARTIAL)


def _in_each_repository(name: str) -> Iterator[tuple[str, Path]]:
    root = settings.models_dir()
    for pattern in (f"*/*/{name}", f"*/{name}"):  # the oldest repositories have no owner
        for folder in sorted(root.glob(pattern)):
            yield folder.parent.relative_to(root).as_posix(), folder


def _listed_places(file: WeightFile) -> list[Path]:
    """Where we would have put this file, under any commit, repository or name."""
    recorded, places = caches.everything_recorded(), []
    for _, folder in commit_folders():
        if file.sha256 and (listing := recorded.get(folder.name)):
            places += [folder / other.name for other in listing.files if other.sha256 == file.sha256]
    return places


def _own_places(repo: str, file: WeightFile) -> list[Path]:
    """Also under commits whose listings are gone: the first release kept only the newest."""
    recorded = caches.everything_recorded()
    unlisted = [folder for other, folder in commit_folders() if other == repo and folder.name not in recorded]
    return _listed_places(file) + [folder / file.name for folder in unlisted]


def same_file_elsewhere(file: WeightFile) -> Path | None:
    """A copy that we verified when it came, whose header therefore need not be fetched."""
    copies = (path for path in _listed_places(file) if has_size(path, file.size_bytes))
    return next((path for path in copies if not bookkeeping.was_replaced(path)), None)


def likely_copies(weights: Weights, file: WeightFile) -> list[Path]:
    if not (weights.repo and file.sha256):
        return []
    places = _own_places(weights.repo, file) + caches.possible_copies(weights.repo, file)
    return [path for path in places if has_size(path, file.size_bytes)]


def bytes_to_download(weights: Weights) -> int:
    wanted = [file for file in weights.missing if not likely_copies(weights, file)]
    return sum(_bytes_left(weights, file) for file in wanted)


def _bytes_left(weights: Weights, file: WeightFile) -> int:
    return file.size_bytes - PartialFile(partial_path(weights, file), file.size_bytes).done_bytes


def fetch_missing(weights: Weights, progress: Progress) -> Weights:
    """Make the files whole, and only then hold the model at this commit, so that a failed pull moves nothing."""
    if wrong := _first_wrong_file(weights, progress):
        own_folder = folder_of(str(weights.repo), str(weights.revision))
        if weights.folder == own_folder:
            message = f"{wrong} is not the file that {weights.repo} has there: its sha256 differs."
            raise Failure(Cause.CHECKSUM_MISMATCH, message, "Delete it, or move it and name it as file if it is yours.")
        progress.warn(f"{wrong} does not have its sha256, so it is not used")
        return fetch_missing(replace(weights, folder=own_folder), progress)
    if weights.missing:
        with locked(lock_file(str(weights.repo)), f"downloading {weights.repo}", progress):
            for file in weights.missing:
                _adopt(weights, file, progress)
            _require_disk(weights)
            for file in weights.missing:
                from orchestrator.weights import hub

                hub.fetch(weights, file, partial_path(weights, file), progress)
                bookkeeping.remember_verified(weights.folder / file.name, file.sha256)
                bookkeeping.write_receipt(weights.folder / file.name, weights.repo)
    for file, path in zip(weights.files, weights.paths, strict=True):
        if bookkeeping.is_verified(path, file.sha256):
            bookkeeping.write_receipt(path, weights.repo)
    caches.hold_commit(weights)
    return weights


def _first_wrong_file(weights: Weights, progress: Progress) -> Path | None:
    """Among those that are here and that we have not yet read, or that have been written to since."""
    for file, path in zip(weights.files, weights.paths, strict=True):
        if file.sha256 and weights.has(file) and not bookkeeping.is_verified(path, file.sha256):
            progress.working(f"verifying {file.name}")
            if not bookkeeping.reads_as(path, file.sha256):
                return path
            bookkeeping.remember_verified(path, file.sha256)
    return None


def _adopt(weights: Weights, file: WeightFile, progress: Progress) -> None:
    """Take a copy that is already on this machine, or else the start of one."""
    # A name proves nothing: a user who deletes a damaged file must not get it back.
    for copy in {path.stat().st_ino: path for path in likely_copies(weights, file)}.values():
        progress.working(f"verifying {file.name}, which is already at {copy.parent}")
        if bookkeeping.is_verified(copy, file.sha256) or (
            os.access(copy, os.R_OK) and bookkeeping.reads_as(copy, file.sha256)
        ):
            _link(copy.resolve(), weights.folder / file.name)
            bookkeeping.remember_verified(weights.folder / file.name, file.sha256)
            PartialFile(partial_path(weights, file), file.size_bytes).discard()
            return
    for begun in map(released_partial, _own_places(str(weights.repo), file) if file.sha256 else []):
        if begun.is_file() and not partial_path(weights, file).exists():
            PartialFile(partial_path(weights, file), file.size_bytes).begin_with(begun)


def _link(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    for link in (path.hardlink_to, path.symlink_to):  # the second reaches another disk
        with suppress(OSError):
            link(source)
            return
    shutil.copyfile(source, path)  # if this is cut short, the size shows it


def _require_disk(weights: Weights) -> None:
    needed = sum(_bytes_left(weights, file) for file in weights.missing)
    free = free_bytes(weights.folder)
    if needed + min(needed, _SPARE_DISK_BYTES) > free:
        message = f"{weights.repo} needs {format_bytes(needed)} of disk, and {format_bytes(free)} is free."
        hint = f"Free space at {settings.models_dir()} (see `orchestrator prune`), or set LOCAL_LLM_MODELS_DIR."
        raise Failure(Cause.DISK_FULL, message, hint)
