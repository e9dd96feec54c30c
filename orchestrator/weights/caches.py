"""What the hub has said that a repository holds, and the commit at which each downloaded model is held.

Weights that Hugging Face's tools or llama.cpp have downloaded. Nothing here writes to their folders.

The GGUF models that other tools have downloaded to this machine.
"""

import errno
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator import settings
from orchestrator.runs.records import fingerprint, read_if_sound, write_record
from orchestrator.weights.files import WeightFile, Weights, gguf_models, shard_names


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


def recorded_listings(repo: str, revision: str | None) -> Listing | None:
    """A commit's listing. For a branch it is the one that the first release downloaded by, which is never rewritten."""
    return read_if_sound(_path(repo, revision), Listing)


def last_listing(repo: str, revision: str | None) -> Listing | None:
    return read_if_sound(_path(repo, revision, "last-"), Listing)


def everything_recorded() -> dict[str, Listing]:
    """By the first 12 characters of the commit, which name its folder of weights."""
    listings = (read_if_sound(path, Listing) for path in _folder().glob("*.json"))
    return {listing.commit[:12]: listing for listing in listings if listing}


def listing_from_hub(repo: str, revision: str | None) -> Listing:
    known = recorded_listings(repo, revision)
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


def hold_commit(weights: Weights) -> None:
    """Make this commit the one that the same names mean from now on."""
    if weights.choice and weights.repo and weights.revision and held_commit(weights.choice) != weights.revision:
        try:
            write_record(_hold_path(weights.choice), _Hold(weights.repo, weights.revision))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):  # a shared folder, which only its owner pulls into
                raise


_SHA256 = re.compile(r"[0-9a-f]{64}")


def _setting(*variables: str) -> Path | None:
    return next((Path(os.environ[name]).expanduser() for name in variables if os.environ.get(name)), None)


def _user_cache() -> Path:
    return _setting("XDG_CACHE_HOME") or Path.home() / ".cache"


def hub_caches() -> list[Path]:
    """In the hub's layout, which llama.cpp has also used since March 2026."""
    home = _setting("HF_HOME") or _user_cache() / "huggingface"
    roots = _setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home / "hub", _setting("LLAMA_CACHE")
    return [root for root in roots if root]


def _repository_folders(repo: str) -> list[Path]:
    return [root / f"models--{repo.replace('/', '--')}" for root in hub_caches()]


def llama_cache() -> Path:
    platforms = {"win32": _setting("LOCALAPPDATA"), "darwin": Path.home() / "Library" / "Caches"}
    return _setting("LLAMA_CACHE") or (platforms.get(sys.platform) or _user_cache()) / "llama.cpp"


def flat_name(name: str) -> str:
    return name.replace("/", "_")


def flat_files(repo: str) -> list[Path]:
    """What older llama.cpp builds fetched for -hf, as OWNER_REPO_PATH. These name no commit."""
    folder, prefix = llama_cache(), f"{flat_name(repo)}_"
    # The names cannot tell org/m from org/m_v2, but the manifests beside them can.
    repos = ["_".join(path.name.split("=")[1:3]) + "_" for path in folder.glob("manifest=*=*=*.json")]
    longer_names = tuple(other for other in repos if other.startswith(prefix) and other != prefix)
    files = (path for path in sorted(folder.glob("*.gguf")) if path.name.startswith(prefix))
    return [path for path in files if not path.name.startswith(longer_names)]


def snapshot_folders(repo: str, commit: str) -> list[Path]:
    return [folder / "snapshots" / commit for folder in _repository_folders(repo)]


def possible_copies(repo: str, file: WeightFile) -> list[Path]:
    """Where this file may lie. Only its hash can tell."""
    paths = []
    for folder in _repository_folders(repo):
        paths.append(folder / "blobs" / str(file.sha256))
        # Where links cannot be made, a snapshot holds the file itself.
        paths += [path for each in folder.glob("snapshots/*") if not (path := each / file.name).is_symlink()]
    return [*paths, llama_cache() / flat_name(f"{repo}/{file.name}")]


def snapshots(repo: str, revision: str | None) -> list[Listing]:
    """What is cached of the commits that `revision` may mean, likeliest first. Each lists only the files it has."""
    found: list[Path] = []
    for folder in _repository_folders(repo):
        reference = folder / "refs" / (revision or "main")
        commit = reference.read_text(errors="replace").strip() if reference.is_file() else revision
        newest_first = sorted(folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
        named = [path for path in newest_first if commit and path.name.startswith(commit)]
        found += named if revision else dict.fromkeys(named + newest_first)
    return [_listing_of(snapshot) for snapshot in found]


def _listing_of(snapshot: Path) -> Listing:
    files = []
    for path in sorted(snapshot.rglob("*")):
        if path.is_file():
            blob = path.resolve().name
            sha256 = blob if _SHA256.fullmatch(blob) else None
            files.append(WeightFile(path.relative_to(snapshot).as_posix(), path.stat().st_size, sha256))
    return Listing(snapshot.name, files)


_OLLAMAS_WEIGHTS = "application/vnd.ollama.image.model"
_OLLAMAS_SERVICE = Path("/usr/share/ollama/.ollama/models")


class Found(Struct, frozen=True):
    source: str
    name: str
    path: Path
    size_bytes: int


def found_models() -> list[Found]:
    """Each whole model once, however many commits or tags share its file."""
    by_file: dict[Path, Found] = {}
    for found in (*_hub(), *_in_folder("llama.cpp", llama_cache(), "*"), *_lm_studio(), *_ollama()):
        by_file.setdefault(found.path.resolve(), found)
    return list(by_file.values())


def _hub() -> Iterator[Found]:
    for root in hub_caches():
        for snapshot in sorted(root.glob("models--*/snapshots/*")):
            repo = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
            yield from _in_folder("Hugging Face", snapshot, "**/*", f"{repo}/")


def _lm_studio() -> Iterator[Found]:
    for home in (Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"):
        folder = home / "models"
        with suppress(OSError, ValueError, LookupError, TypeError):
            folder = Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
        yield from _in_folder("LM Studio", folder, "**/*")


def _ollama() -> Iterator[Found]:
    """A blob is a GGUF with no name; a manifest gives it one."""
    chosen = os.environ.get("OLLAMA_MODELS")
    for root in [Path(chosen)] if chosen else [Path.home() / ".ollama/models", _OLLAMAS_SERVICE]:
        for manifest in _files(root.glob("manifests/*/*/*/*")):
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                layers = json.loads(manifest.read_bytes())["layers"]
                (digest,) = (layer["digest"] for layer in layers if layer["mediaType"] == _OLLAMAS_WEIGHTS)
                blob = root / "blobs" / digest.replace(":", "-")
                yield Found("Ollama", f"{manifest.parent.name}:{manifest.name}", blob, blob.stat().st_size)


def _in_folder(source: str, folder: Path, pattern: str, prefix: str = "") -> Iterator[Found]:
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in _files(folder.glob(pattern))}
    for name in gguf_models([WeightFile(*file) for file in sizes.items()]):
        if all(shard in sizes for shard in shard_names(name)):
            yield Found(source, prefix + name, folder / name, sum(sizes[shard] for shard in shard_names(name)))


def _files(paths: Iterable[Path]) -> list[Path]:
    with suppress(PermissionError):  # another user's cache
        return sorted(filter(Path.is_file, paths))
    return []
