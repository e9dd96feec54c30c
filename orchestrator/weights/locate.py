"""From the names in a registry entry to files: on this disk if they are here, else as the hub lists them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure
from orchestrator.registry.source import local_path
from orchestrator.runs.records import fingerprint
from orchestrator.weights import caches, store
from orchestrator.weights.caches import Listing
from orchestrator.weights.files import (
    Format,
    WeightFile,
    Weights,
    choose_gguf,
    choose_safetensors,
    gguf_models,
    projector_among,
    shard_names,
)


class Wanted(Struct, frozen=True):
    base: Path  # where a relative `file` starts
    repo: str | None = None
    file: str | None = None
    quant: str | None = None
    revision: str | None = None
    drafts_by: str | None = None  # the method of speculation, for a drafter
    prefer_gguf: bool = True

    @property
    def choice(self) -> str:
        """The same for every entry that names the same weights."""
        quant = self.quant and self.quant.upper()
        return fingerprint(self.repo, self.revision, self.file, quant, self.drafts_by, self.prefer_gguf)


class AskHub(Enum):
    NEVER = auto()
    IF_NEEDED = auto()  # a model that has been downloaded stays at its commit
    ALWAYS = auto()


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


def locate(wanted: Wanted, ask_hub: AskHub = AskHub.IF_NEEDED) -> Weights:
    """Find the files. Downloads none of them."""
    if path := find_local(wanted):
        return local_weights(path)
    if not wanted.repo:
        hint = f"Put it in {wanted.base} or {settings.models_dir()}, or correct file."
        raise BadInput(Cause.MISSING_FILE, f"There is no file {wanted.file}.", hint)
    repo = wanted.repo
    if ask_hub is AskHub.ALWAYS:
        return from_listing(wanted, caches.listing_from_hub(repo, wanted.revision))
    held = caches.held_commit(wanted.choice)
    revision = held or wanted.revision
    known = list(filter(None, (caches.recorded_listings(repo, revision), caches.last_listing(repo, revision))))
    for weights in _choices(wanted, known):
        if held or not weights.missing:
            return weights
    try:
        if ask_hub is AskHub.NEVER:
            raise Failure(Cause.HUB_UNREACHABLE, f"{repo} has not been downloaded.", "Pull it.")
        return from_listing(wanted, caches.listing_from_hub(repo, revision))
    except Failure:
        # A model that is only listed comes last: it can still be sized, from the headers that were kept.
        for weights in (*_in_other_caches(wanted, revision), *_choices(wanted, reversed(known))):
            return weights
        raise


def projector_of(model: Weights) -> str | None:
    """The `file` of the projector in a model's repository, or else in its folder."""
    if listed := model.repo and caches.recorded_listings(model.repo, model.revision):
        return projector_among([file.name for file in listed.files], model.files[0].name)
    name = projector_among([path.name for path in model.folder.glob("*")], model.files[0].name)
    return name and str(model.folder / name)


def newest_listing(wanted: Wanted) -> Listing:
    repo, revision = str(wanted.repo), wanted.revision
    try:
        return caches.listing_from_hub(repo, revision)
    except Failure:
        if known := caches.last_listing(repo, revision) or caches.recorded_listings(repo, revision):
            return known
        raise


def _choices(wanted: Wanted, known: Iterable[Listing]) -> Iterator[Weights]:
    for listing in known:
        with suppress(BadInput):  # this commit does not have it
            yield from_listing(wanted, listing)


def _in_other_caches(wanted: Wanted, revision: str | None) -> Iterator[Weights]:
    repo = str(wanted.repo)
    for weights in _choices(wanted, caches.snapshots(repo, revision)):
        if weights.format == "gguf" or _is_whole_model([file.name for file in weights.files]):
            yield weights
    flat = caches.flat_files(repo) if wanted.prefer_gguf and not revision else []
    if wanted.file:
        shards = tuple(f"_{caches.flat_name(name)}" for name in shard_names(wanted.file))
        flat = [path for path in flat if path.name.endswith(shards)]
    by_name = {path.name.removeprefix(f"{caches.flat_name(repo)}_"): path for path in flat}
    files = [WeightFile(name, path.stat().st_size) for name, path in by_name.items()]
    with suppress(BadInput):
        name = files[0].name if files and wanted.file else None
        yield local_weights(by_name[choose_gguf(repo, files, name, wanted.quant, wanted.drafts_by)[0].name])


def _is_whole_model(names: list[str]) -> bool:
    """A cache holds only the files that someone asked for."""
    has_tokenizer = any(name.startswith(("tokenizer.", "vocab.", "tekken.", "tiktoken.")) for name in names)
    return has_tokenizer and all(shard in names for name in names for shard in shard_names(name))


def from_listing(wanted: Wanted, listed: Listing) -> Weights:
    repo = str(wanted.repo)
    kind: Format
    if wanted.prefer_gguf and (wanted.file or wanted.quant or gguf_models(listed.files)):
        kind, files = "gguf", choose_gguf(repo, listed.files, wanted.file, wanted.quant, wanted.drafts_by)
    else:
        kind, files = "safetensors", choose_safetensors(repo, listed.files)
    own = Weights(kind, store.folder_of(repo, listed.commit), files, repo, listed.commit, listed.licence, wanted.choice)
    # A whole copy of this commit in another tool's cache is used where it lies.
    elsewhere = [replace(own, folder=folder) for folder in caches.snapshot_folders(repo, listed.commit)]
    return next((copy for copy in (own, *elsewhere) if not copy.missing), own)


def local_weights(path: Path) -> Weights:
    if path.is_dir():
        found = [file for file in sorted([*path.glob("*"), *path.glob("*/*")]) if file.is_file()]
        files = [WeightFile(file.relative_to(path).as_posix(), file.stat().st_size) for file in found]
        return Weights("safetensors", path, choose_safetensors(str(path), files))
    shards = [path.with_name(name) for name in shard_names(path.name)]
    for shard in shards:
        if not shard.is_file():
            raise BadInput(Cause.MISSING_SHARD, f"The shard {shard} is missing.", "Put every shard in the same folder.")
    return Weights("gguf", path.parent, tuple(WeightFile(shard.name, shard.stat().st_size) for shard in shards))
