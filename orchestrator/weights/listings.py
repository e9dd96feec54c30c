"""What the hub has said that a repository holds, and the commit at which each downloaded model is held."""

import errno
from pathlib import Path

from msgspec import Struct

from orchestrator import settings
from orchestrator.runs.records import fingerprint, read_if_sound, write_record
from orchestrator.weights.files import WeightFile, Weights


class Listing(Struct, frozen=True):
    commit: str
    files: list[WeightFile]
    licence: str | None = None


class _Hold(Struct, frozen=True):
    repo: str
    commit: str


def _folder() -> Path:
    return settings.cache_dir() / "listings"


def _path(repo: str, revision: str | None, prefix: str = "") -> Path:
    return _folder() / f"{prefix}{fingerprint(repo, revision)}.json"


def recorded(repo: str, revision: str | None) -> Listing | None:
    """A commit's listing. For a branch it is the one that the first release downloaded by, which is never rewritten."""
    return read_if_sound(_path(repo, revision), Listing)


def last_seen(repo: str, revision: str | None) -> Listing | None:
    return read_if_sound(_path(repo, revision, "last-"), Listing)


def everything_recorded() -> dict[str, Listing]:
    """By the first 12 characters of the commit, which name its folder of weights."""
    listings = (read_if_sound(path, Listing) for path in _folder().glob("*.json"))
    return {listing.commit[:12]: listing for listing in listings if listing}


def from_hub(repo: str, revision: str | None) -> Listing:
    known = recorded(repo, revision)
    if known and known.commit == revision:
        return known
    from orchestrator.weights import hub

    listing = Listing(*hub.list_files(repo, revision))
    write_record(_path(repo, listing.commit), listing)
    write_record(_path(repo, revision, "last-"), listing)
    return listing


def holds_folder() -> Path:
    return settings.models_dir() / ".revisions"  # with the weights, which may outlive the cache


def _hold_path(choice: str) -> Path:
    return holds_folder() / f"{choice}.json"


def held_commit(choice: str) -> str | None:
    held = read_if_sound(_hold_path(choice), _Hold)
    return held.commit if held else None


def hold(weights: Weights) -> None:
    """Make this commit the one that the same names mean from now on."""
    if weights.choice and weights.repo and weights.revision and held_commit(weights.choice) != weights.revision:
        try:
            write_record(_hold_path(weights.choice), _Hold(weights.repo, weights.revision))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):  # a shared folder, which only its owner pulls into
                raise
