"""Our folder of weights. A file is known by its sha256, so one that is anywhere on this machine is not fetched again.

OWNER/REPO/COMMIT/NAME      a hard link, wherever two commits or another tool's cache have the same file
OWNER/REPO/.partial/SHA256  a download under way, which no new commit disturbs

A small file for which the hub gives no sha256, such as config.json, cannot be known again, and is always downloaded.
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
from orchestrator.weights.files import WeightFile, Weights, has_size, size_of

_SPARE_DISK_BYTES = 1 * GIB
_PARTIAL_FOLDER = ".partial"
_COMMIT_FOLDER_GLOB = "[0-9a-f]" * 12


# Fetching


def fetch_missing(weights: Weights, progress: Progress) -> Weights:
    """Download or link the missing files, and return the weights.

    A file with the wrong sha256 is an error in our own folder, and is passed over in another tool's.
    The commit is recorded last, so that a failed pull keeps the old one.
    """
    if wrong_file := _first_wrong_file(weights, progress):
        own_folder = folder_of(str(weights.repo), str(weights.revision))
        if weights.folder == own_folder:
            message = f"{wrong_file} is not the file that {weights.repo} has there: its sha256 differs."
            hint = "Delete it. If the file is your own, move it elsewhere and set the entry's file to it."
            raise Failure(Cause.CHECKSUM_MISMATCH, message, hint)
        progress.warn(f"{wrong_file} does not have its sha256, so it is not used")
        return fetch_missing(replace(weights, folder=own_folder), progress)

    if weights.missing:
        with locked(lock_file(str(weights.repo)), f"downloading {weights.repo}", progress):
            for file in weights.missing:
                if not _adopt_copy(weights, file, progress):
                    _warn_of_unreadable_copy(weights, file, progress)
                    _adopt_old_partial(weights, file)
            _require_disk_space(weights)
            for file in weights.missing:
                _download(weights, file, progress)

    for file in weights.files:
        path = weights.folder / file.name
        if bookkeeping.is_verified(path, file.sha256):
            bookkeeping.write_receipt(path, weights.repo)
    caches.hold_commit(weights)
    return weights


def bytes_to_download(weights: Weights) -> int:
    """Return how much would have to be fetched, leaving out the files that seem to be on this machine already."""
    total_bytes = 0
    for file in weights.missing:
        if not likely_copies(weights, file):
            total_bytes += _bytes_left(weights, file)
    return total_bytes


def _first_wrong_file(weights: Weights, progress: Progress) -> Path | None:
    """Return the first file that is here but does not have its sha256, or None.

    A file is read only if it has never been verified, or has been written to since.
    """
    for file in weights.files:
        path = weights.folder / file.name
        if file.sha256 and weights.has(file) and not bookkeeping.is_verified(path, file.sha256):
            progress.working(f"verifying {file.name}")
            if not bookkeeping.has_sha256(path, file.sha256):
                return path
            bookkeeping.remember_verified(path, file.sha256)
    return None


def _adopt_copy(weights: Weights, file: WeightFile, progress: Progress) -> bool:
    """Link a missing file to a copy that is already on this machine. Return False if there is no true copy."""
    path = weights.folder / file.name
    copies_by_inode = {copy.stat().st_ino: copy for copy in likely_copies(weights, file)}
    for copy in copies_by_inode.values():
        progress.working(f"verifying {file.name}, which is already at {copy.parent}")
        if _is_true_copy(copy, file):
            _link_or_copy(copy.resolve(), path)
            bookkeeping.remember_verified(path, file.sha256)
            _partial_file(weights, file).discard()
            return True
    return False


def _is_true_copy(copy: Path, file: WeightFile) -> bool:
    """Return True if the copy has the file's sha256.

    A name proves nothing: a user who deletes a damaged file must not get it back.
    """
    return bookkeeping.is_verified(copy, file.sha256) or bookkeeping.has_sha256(copy, file.sha256)


def _warn_of_unreadable_copy(weights: Weights, file: WeightFile, progress: Progress) -> None:
    """Name a copy that would spare the download, if its owner let us read it."""
    for path in caches.possible_copies(str(weights.repo), file):
        if size_of(path) == file.size_bytes and not os.access(path, os.R_OK):
            progress.warn(f"{file.name} is downloaded again, since you may not read its copy at {path}")
            return


def _adopt_old_partial(weights: Weights, file: WeightFile) -> None:
    """Resume from a partial download in the older stored form, NAME.partial in a commit's folder, if there is one."""
    if not file.sha256:
        return
    for place in _own_places(str(weights.repo), file):
        old_partial = old_partial_path(place)
        if old_partial.is_file() and not partial_path(weights, file).exists():
            _partial_file(weights, file).begin_with(old_partial)


def _link_or_copy(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with suppress(OSError):
        path.hardlink_to(source)
        return
    with suppress(OSError):
        path.symlink_to(source)  # unlike a hard link, this reaches another disk
        return
    shutil.copyfile(source, path)  # if this is cut short, the size shows it


def _require_disk_space(weights: Weights) -> None:
    needed = sum(_bytes_left(weights, file) for file in weights.missing)
    spare = min(needed, _SPARE_DISK_BYTES)
    free = free_bytes(weights.folder)
    if needed + spare > free:
        message = f"{weights.repo} needs {format_bytes(needed)} of disk, and {format_bytes(free)} is free."
        hint = f"Free space at {settings.models_dir()} (see `orchestrator prune`), or set LOCAL_LLM_MODELS_DIR."
        raise Failure(Cause.DISK_FULL, message, hint)


def _download(weights: Weights, file: WeightFile, progress: Progress) -> None:
    from orchestrator.weights import hub

    hub.fetch(weights, file, partial_path(weights, file), progress)
    path = weights.folder / file.name
    bookkeeping.remember_verified(path, file.sha256)
    bookkeeping.write_receipt(path, weights.repo)


def _bytes_left(weights: Weights, file: WeightFile) -> int:
    return file.size_bytes - _partial_file(weights, file).done_bytes


def _partial_file(weights: Weights, file: WeightFile) -> PartialFile:
    return PartialFile(partial_path(weights, file), file.size_bytes)


# Copies of a file


def likely_copies(weights: Weights, file: WeightFile) -> list[Path]:
    """Return the files on this machine whose places and sizes suggest that they are this file. None is read."""
    if not (weights.repo and file.sha256):
        return []
    places = _own_places(weights.repo, file) + caches.possible_copies(weights.repo, file)
    return [path for path in places if has_size(path, file.size_bytes)]


def same_file_elsewhere(file: WeightFile) -> Path | None:
    """Return a copy that we verified when it came, whose header therefore need not be fetched, or None."""
    for path in _listed_places(file):
        if has_size(path, file.size_bytes) and not bookkeeping.was_replaced(path):
            return path
    return None


def _own_places(repo: str, file: WeightFile) -> list[Path]:
    """Return every place in our folder where this file may be.

    That includes the repository's commits that have no listing. Weights in the older stored form have those, since
    that form keeps only a repository's newest listing.
    """
    listings = caches.listings_by_folder_name()
    places = _listed_places(file)
    for folder_repo, folder in commit_folders():
        if folder_repo == repo and folder.name not in listings:
            places.append(folder / file.name)
    return places


def _listed_places(file: WeightFile) -> list[Path]:
    """Return where the recorded listings say that we would have put this file, under any commit, repository or name."""
    if not file.sha256:
        return []
    listings = caches.listings_by_folder_name()
    places = []
    for _, folder in commit_folders():
        if listing := listings.get(folder.name):
            places += [folder / other.name for other in listing.files if other.sha256 == file.sha256]
    return places


# The layout of the folder


def folder_of(repo: str, commit: str) -> Path:
    """Return the folder for the files of one commit."""
    return settings.models_dir() / repo / commit[:12]


def partial_path(weights: Weights, file: WeightFile) -> Path:
    """Return where a file lies while it is being downloaded."""
    name = file.sha256 or fingerprint(weights.revision, file.name)
    return settings.models_dir() / str(weights.repo) / _PARTIAL_FOLDER / name


def old_partial_path(path: Path) -> Path:
    """Return where the older stored form keeps a partial download of this file: beside it, as NAME.partial."""
    return path.with_name(f"{path.name}.partial")


def lock_file(repo: str) -> Path:
    """Return the lock that is held while this repository's files are being downloaded."""
    return settings.models_records_dir() / "locks" / f"{fingerprint(repo)}.lock"


def commit_folders() -> Iterator[tuple[str, Path]]:
    """Yield each commit's folder, after the name of its repository."""
    return _in_each_repository(_COMMIT_FOLDER_GLOB)


def partial_folders() -> Iterator[tuple[str, Path]]:
    """Yield each folder of partial downloads, after the name of its repository."""
    return _in_each_repository(_PARTIAL_FOLDER)


def _in_each_repository(folder_glob: str) -> Iterator[tuple[str, Path]]:
    root = settings.models_dir()
    for pattern in (f"*/*/{folder_glob}", f"*/{folder_glob}"):  # the hub's oldest repositories have no owner
        for folder in sorted(root.glob(pattern)):
            yield folder.parent.relative_to(root).as_posix(), folder
