"""Weights that Hugging Face's tools or llama.cpp have downloaded. Nothing here writes to their folders."""

import os
import re
import sys
from pathlib import Path

from orchestrator.weights.files import WeightFile
from orchestrator.weights.listings import Listing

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
