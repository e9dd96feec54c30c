"""From the names in a registry entry to files: on this disk if they are here, else as the hub lists them."""

import re
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.errors import BadInput, Failure
from orchestrator.progress import Progress
from orchestrator.registry.coerce import local_path
from orchestrator.runs.records import fingerprint, read_record, write_record
from orchestrator.weights.choose import choose_gguf, choose_safetensors, gguf_models, shard_names
from orchestrator.weights.files import WeightFile, Weights


class Wanted(Struct, frozen=True):
    base: Path  # where a relative `file` starts
    repo: str | None = None
    file: str | None = None
    quant: str | None = None
    revision: str | None = None


class Listing(Struct, frozen=True):
    commit: str
    files: list[WeightFile]


def wanted_from(text: str, base: Path) -> Wanted:
    """A local path, OWNER/REPO, OWNER/REPO:QUANT or OWNER/REPO/FILE.gguf."""
    hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?::([\w-]+)|/(.+\.gguf))?", text)
    if not hub or hub[1].endswith(".gguf") or find_local(Wanted(base, file=text)):
        return Wanted(base, file=text)
    return Wanted(base, repo=hub[1], quant=hub[2], file=hub[3])


def find_local(wanted: Wanted) -> Path | None:
    if not wanted.file:
        return None
    places = [wanted.base, settings.models_dir(), settings.models_dir() / (wanted.repo or "")]
    return next((path for place in places if (path := local_path(wanted.file, place)).exists()), None)


def locate(wanted: Wanted, *, prefer_gguf: bool = True, refresh: bool = False) -> Weights:
    """Find the files. Downloaded weights stay at their revision until `refresh` asks the hub again."""
    if path := find_local(wanted):
        return local_weights(path)
    if not wanted.repo:
        hint = f"Put it in {wanted.base} or {settings.models_dir()}, or correct file."
        raise BadInput("missing_file", f"There is no file {wanted.file}.", hint)
    if not refresh and (known := read_record(_listing_path(wanted), Listing)):
        with suppress(BadInput):  # the file may have been added since
            weights = from_listing(wanted, known, prefer_gguf)
            if not weights.missing:
                return weights
    return from_listing(wanted, listing(wanted), prefer_gguf)


def fetch_missing(weights: Weights, progress: Progress) -> Weights:
    if weights.missing:
        from orchestrator.weights import hub

        hub.fetch(weights, progress)
    return weights


def listing(wanted: Wanted) -> Listing:
    known = read_record(_listing_path(wanted), Listing)
    if known and known.commit == wanted.revision:
        return known
    from orchestrator.weights import hub

    try:
        fresh = Listing(*hub.list_files(str(wanted.repo), wanted.revision))
    except Failure:
        if known:
            return known
        raise
    write_record(_listing_path(wanted), fresh)
    return fresh


def _listing_path(wanted: Wanted) -> Path:
    return settings.cache_dir() / "listings" / f"{fingerprint(wanted.repo, wanted.revision)}.json"


def from_listing(wanted: Wanted, listed: Listing, prefer_gguf: bool = True) -> Weights:
    from huggingface_hub.constants import HF_HUB_CACHE

    repo = str(wanted.repo)
    own = settings.models_dir() / repo / listed.commit[:12]
    if prefer_gguf and (wanted.file or wanted.quant or gguf_models(listed.files)):
        weights = Weights("gguf", own, choose_gguf(repo, listed.files, wanted.file, wanted.quant), repo, listed.commit)
    else:
        weights = Weights("safetensors", own, choose_safetensors(repo, listed.files), repo, listed.commit)
    # 97 GB that another tool has already fetched is not fetched again.
    elsewhere = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots", listed.commit)
    copies = (replace(weights, folder=folder) for folder in (own, elsewhere))
    return next((copy for copy in copies if not copy.missing), weights)


def local_weights(path: Path) -> Weights:
    if path.is_dir():
        files = [WeightFile(file.name, file.stat().st_size) for file in sorted(path.iterdir()) if file.is_file()]
        return Weights("safetensors", path, choose_safetensors(str(path), files))
    shards = [path.with_name(name) for name in shard_names(path.name)]
    for shard in shards:
        if not shard.is_file():
            raise BadInput("missing_shard", f"The shard {shard} is missing.", "Put every shard in the same folder.")
    return Weights("gguf", path.parent, tuple(WeightFile(shard.name, shard.stat().st_size) for shard in shards))
