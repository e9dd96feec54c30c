"""The GGUF models that other tools have downloaded to this machine."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from orchestrator.weights.choose import gguf_models, shard_names
from orchestrator.weights.files import WeightFile
from orchestrator.weights.other_caches import hub_caches, llama_cache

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
