"""The files that make up a model, and how names pick them out.

An entry picks its files from a repository by quant or by file name. A person names weights on a command line by a
path, a repository or the address of a page, which becomes registry keys here. Nothing here asks the hub.
"""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.files import quoted, unreadable

Format = Literal["gguf", "safetensors"]

SAFETENSORS_INDEX = "model.safetensors.index.json"
LATEST_QUANT = "latest"  # llama.cpp's tag for the quant that -hf takes when it is given none

_USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # what LATEST means, in order of preference
_MOST_NAMES_SHOWN = 12
_SHA256 = re.compile(r"[0-9a-f]{64}")

# The names of files
_SHARD = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.(?:gguf|safetensors)$)", re.IGNORECASE)
_QUANT = re.compile(
    r"""
    (?<![A-Z0-9])
    (?:UD-)?  # Unsloth's dynamic quants
    (?: [IT]?Q\d\w* | [MN][XV]FP4\w* | BF16 | F16 | F32 )
    (?![A-Z0-9])
    """,
    re.VERBOSE,
)
_NOT_A_MODEL = re.compile(r"mmproj|(?:^|[-_./])imatrix(?:_\w+)?\.gguf$", re.IGNORECASE)
_DRAFTING_METHODS = ("mtp", "eagle3", "dflash", "dspark")
_DRAFTING_METHOD = re.compile(rf"(?:^|[-_./])({'|'.join(_DRAFTING_METHODS)})(?=[-_./])", re.IGNORECASE)
_SIDE_FILE_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
# These folders hold the modules of a sentence-transformers model, such as 1_Pooling, and further chat templates.
_FOLDER_OF_THE_MODEL = re.compile(r"(?:(?:[a-z]+_)?\d+_[A-Za-z]\w*|additional_chat_templates)/")

# Addresses on the hub
_HUB_PREFIX = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co|hf-mirror\.com)/|hf://", re.IGNORECASE)
_REPOSITORY = re.compile(
    r"""
    (?P<repo> \w[\w.-]{0,95} / \w[\w.-]{0,95} )
    (?: : (?P<quant> [\w.-]+ ) | / (?P<path> .+ ) )?
    """,
    re.VERBOSE | re.ASCII,
)
_PAGE_OF_A_COMMIT = re.compile(r"(?:tree|blob|resolve|raw)/(?P<revision>refs/pr/\d+|[^/]+)/?(?P<path>.*)")
_NOT_OWNERS = ("datasets", "spaces", "collections")  # sections of the hub that hold no models


class WeightFile(Struct, frozen=True):
    """A WeightFile is one file of a model.

    `name` is relative to its repository or folder, and `sha256` is the hub's if the hub gives one.
    """

    name: str
    size_bytes: int
    sha256: str | None = None


class Weights(Struct, frozen=True):
    """This holds a model's files and the folder where they belong, whether they have been downloaded yet or not."""

    format: Format
    folder: Path
    files: tuple[WeightFile, ...]
    repo: str | None = None
    revision: str | None = None
    licence: str | None = None  # as the hub lists it
    choice: str | None = None  # the fingerprint of what was asked for, under which its revision is held

    @property
    def path(self) -> Path:
        """Return what an engine is given: the first shard of a GGUF, or the folder of a safetensors model."""
        if self.format == "gguf":
            return self.folder / self.files[0].name
        return self.folder

    @property
    def paths(self) -> list[Path]:
        return [self.folder / file.name for file in self.files]

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def has(self, file: WeightFile) -> bool:
        """Return True if this file is in the folder, with the right size, and we may read it."""
        return has_size(self.folder / file.name, file.size_bytes)

    @property
    def missing(self) -> list[WeightFile]:
        """Return the files that are not in the folder, that have the wrong size or that we may not read."""
        return [file for file in self.files if not self.has(file)]

    @property
    def label(self) -> str:
        """Return a short name for people: the repository, commit and file, or the name of a local file or folder."""
        if not self.repo:
            return self.path.name
        commit = (self.revision or "")[:12]
        name = self.path.name if self.format == "gguf" else "safetensors"
        return f"{self.repo}@{commit} {name}"


class Bundle(Struct, frozen=True):
    """A Bundle is all the weights that one server loads."""

    main: Weights
    draft: Weights | None = None
    projector: Weights | None = None

    @property
    def parts(self) -> list[Weights]:
        return [part for part in (self.main, self.draft, self.projector) if part]

    @property
    def paths(self) -> list[Path]:
        paths = []
        for part in self.parts:
            paths += part.paths
        return paths


# What a file is


def has_size(path: Path, size_bytes: int) -> bool:
    """Return True if there is a file of this size at the path, and we may read it."""
    return size_of(path) == size_bytes and os.access(path, os.R_OK)


def size_of(path: Path) -> int | None:
    """Return a file's size, or None if it is no file or lies in a folder that is closed to us."""
    with suppress(OSError):
        if path.is_file():
            return path.stat().st_size
    return None


def require_readable(path: Path) -> None:
    """Raise if we may not read this file or folder, or may not look for it. One that is simply absent passes."""
    try:
        is_forbidden = path.exists() and not os.access(path, os.R_OK)
    except PermissionError:
        is_forbidden = True
    if is_forbidden:
        hint = "Have its owner give you access to it and to its folders, as with chown or chmod."
        raise BadInput(Cause.UNREADABLE_FILE, f"You may not read {path}.", hint)


def is_sha256(text: str) -> bool:
    return _SHA256.fullmatch(text) is not None


def is_gguf(path: Path) -> bool:
    """Return True if the file begins as a GGUF does, whatever its name."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise unreadable(path, error) from None


def shard_names(name: str) -> list[str]:
    """Return the names of all the shards of the model that this file belongs to. An unsharded file is its only one."""
    shard = _SHARD.search(name)
    if not shard:
        return [name]
    count = shard["count"]
    names = [_SHARD.sub(f"-{number:05}-of-{count}", name) for number in range(1, int(count) + 1)]
    return names or [name]


def named_quant(name: str) -> str | None:
    """Return the quant that a GGUF's name gives, in capitals, or None if it gives none."""
    quants: list[str] = _QUANT.findall(_stem_of(name))
    return quants[-1] if quants else None


def quant_of(name: str) -> str:
    """Return what tells a GGUF from the others in its repository: its quant, or else its name without the suffix."""
    return named_quant(name) or PurePosixPath(_stem_of(name)).name


def _stem_of(name: str) -> str:
    return _SHARD.sub("", name).upper().removesuffix(".GGUF")


def bits_of(name: str) -> int:
    """Return roughly how many bits each weight takes, by the name of the file's quant, or 0 if that does not say."""
    quant = _QUANT.search(quant_of(name))
    if quant is None:
        return 0
    return int(re.findall(r"\d+", quant[0])[0])


# Choosing among a repository's files


def gguf_models(files: list[WeightFile], *, drafting: bool = False) -> list[str]:
    """Return the name of the first shard of each GGUF model among these files.

    A drafter that lies beside its model is listed only for `drafting`.
    """
    sizes: Counter[str] = Counter()
    for file in files:
        if file.name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file.name):
            first_shard = shard_names(file.name)[0]
            sizes[first_shard] += file.size_bytes

    main_sizes = [size for name, size in sizes.items() if not _DRAFTING_METHOD.search(name)]
    if drafting or not main_sizes:
        return sorted(sizes)
    smallest_main_bytes = min(main_sizes)
    models = []
    for name in sorted(sizes):
        if not _is_drafter(name, sizes[name], smallest_main_bytes):
            models.append(name)
    return models


def choose_gguf(
    repo: str, files: list[WeightFile], name: str | None, quant: str | None, drafts_by: str | None = None
) -> tuple[WeightFile, ...]:
    """Return the shards of the one GGUF model that a file name or a quant picks out. Raise unless there is just one.

    `drafts_by` is the method of speculation, if the model is wanted as a drafter.
    """
    by_name = {file.name: file for file in files}
    models = gguf_models(files, drafting=drafts_by is not None)
    if name:
        matches = _files_named(name, list(by_name))
        if not matches:
            raise BadInput(Cause.MISSING_FILE, f"{repo} has no file {name}.", did_you_mean(name, models))
    elif quant == LATEST_QUANT:
        matches = _usual_models(models)[:1]
    elif quant:
        matches = _models_of_quant(quant, models)
        if not matches:
            known_quants = ", ".join(sorted({quant_of(model) for model in models})) or "no GGUF files"
            raise BadInput(Cause.MISSING_QUANT, f"{repo} has no quant {quant}.", f"It has {known_quants}.")
    else:
        matches = models
    if drafts_by:
        matches = _drafters_by(drafts_by, matches) or matches

    if len(matches) != 1:
        message = f"{len(matches)} models in {repo} match {name or quant or 'an entry with no quant or file'}."
        raise BadInput(Cause.AMBIGUOUS_QUANT, message, f"Set file to one of: {', '.join(matches[:_MOST_NAMES_SHOWN])}")
    shards = []
    for shard in shard_names(matches[0]):
        if shard not in by_name:
            hint = "Pin a revision that has every shard."
            raise BadInput(Cause.MISSING_SHARD, f"{repo} lacks the shard {shard}.", hint)
        shards.append(by_name[shard])
    return tuple(shards)


def choose_safetensors(where: str, files: list[WeightFile]) -> tuple[WeightFile, ...]:
    """Return the files of a safetensors model: its tensors first, then its configuration and its other parts."""
    top_level = [file for file in files if "/" not in file.name]
    tensors = [file for file in top_level if file.name.endswith(".safetensors")]
    has_config = any(file.name == "config.json" for file in top_level)
    if not (tensors and has_config):
        hint = "It needs config.json with .safetensors files, or a GGUF for llama.cpp."
        raise BadInput(Cause.NO_WEIGHTS, f"{where} holds no model that this engine can load.", hint)

    # Mistral's repositories hold the same weights twice.
    tensors = [file for file in tensors if not file.name.startswith("consolidated")] or tensors
    if not any(file.name == SAFETENSORS_INDEX for file in top_level):  # an index knows better than the names do
        _require_numbered_shards(where, [file.name for file in tensors])
    side_files = [file for file in top_level if file.name.endswith(_SIDE_FILE_SUFFIXES)]
    return (*tensors, *side_files, *_needed_in_folders(files))


def projector_among(names: list[str], model: str) -> str | None:
    """Return the projector whose precision is nearest to that of the model's file, as llama.cpp chooses, or None."""
    projectors = sorted(name for name in names if "mmproj" in name.lower() and name.lower().endswith(".gguf"))
    return min(projectors, key=lambda name: abs(bits_of(name) - bits_of(model)), default=None)


def drafter_among(names: list[str], model: str, method: str) -> str | None:
    """Return the drafter that llama.cpp would fetch with the model's file for this method of speculation, or None.

    It has METHOD- in its path, in lower case, and lies in the model's folder or above it. The nearest folder wins, then
    the model's own quant, then the nearest precision.
    """
    mark = f"{method}-"
    model_path = PurePosixPath(model)
    # A model that has the mark itself has kept that layer, and the other marked files are its other quants.
    if method not in _DRAFTING_METHODS or mark in model_path.name:
        return None
    drafters = []
    for name in sorted(names):
        if mark in name and name.endswith(".gguf") and PurePosixPath(name).parent in model_path.parents:
            drafters.append(name)

    def distance(name: str) -> tuple[int, bool, int]:
        folders_up = model.count("/") - name.count("/")
        return folders_up, quant_of(name) != quant_of(model), abs(bits_of(name) - bits_of(model))

    return min(drafters, key=distance, default=None)


def _is_drafter(name: str, size_bytes: int, smallest_main_bytes: int) -> bool:
    if not _DRAFTING_METHOD.search(name):
        return False
    if _DRAFTING_METHOD.match(PurePosixPath(name).name):
        return True
    # Further into a name, "MTP" may also mark a whole model that has kept that layer.
    return size_bytes < smallest_main_bytes / 2


def _files_named(name: str, paths: list[str]) -> list[str]:
    """Return the path that is exactly this name, or else the files of that name in any folder and in any case."""
    if name in paths:
        return [name]
    return [path for path in paths if PurePosixPath(path).name.lower() == name.lower()]


def _usual_models(models: list[str]) -> list[str]:
    """Return the models of the most usual quant that there is, or all the models if none has a usual quant."""
    for quant in _USUAL_QUANTS:
        matches = [model for model in models if quant_of(model) == quant]
        if matches:
            return matches
    return models


def _models_of_quant(quant: str, models: list[str]) -> list[str]:
    """Return the models of exactly this quant, or else the models that have it as a whole word in their names."""
    exact = [model for model in models if quant_of(model) == quant.upper()]
    if exact:
        return exact
    whole_word = re.compile(rf"(?:^|[-._/]){re.escape(quant)}(?:$|[-./])", re.IGNORECASE)
    return [model for model in models if whole_word.search(model)]


def _drafters_by(method: str, models: list[str]) -> list[str]:
    """Return the models whose names have this method of speculation."""
    return [model for model in models if method.lower() in _DRAFTING_METHOD.findall(model.lower())]


def _require_numbered_shards(where: str, names: list[str]) -> None:
    """Raise if there are fewer shards than their names count. Some publishers number them from 0."""
    counts = Counter(shard_names(name)[0] for name in names)
    for first_shard, count in counts.items():
        expected = shard_names(first_shard)
        if count < len(expected):
            message = f"{where} lacks the shard {min(set(expected) - set(names))}."
            raise BadInput(Cause.MISSING_SHARD, message, "Use a copy or a revision that has every shard.")


def _needed_in_folders(files: list[WeightFile]) -> list[WeightFile]:
    """Return the files that a safetensors model needs from its folders.

    Without its pooling and its dense layers, an embedding model gives vectors that are plausible and wrong.
    """
    names = {file.name for file in files}
    needed = []
    for file in files:
        if not _FOLDER_OF_THE_MODEL.match(file.name):
            continue
        folder, _, base_name = file.name.rpartition("/")
        is_the_only_copy = base_name == "pytorch_model.bin" and f"{folder}/model.safetensors" not in names
        if is_the_only_copy or file.name.endswith((".safetensors", *_SIDE_FILE_SUFFIXES)):
            needed.append(file)
    return needed


# Weights as people name them


def keys_for_weights(text: str) -> dict[str, str]:
    """Return the registry keys for a file, a folder, OWNER/REPO[:QUANT] or the address of a page on the hub."""
    is_a_local_gguf = text.lower().endswith(".gguf") and text.count("/") < 2
    # The methods of Path would raise here: `exists` on a very long name, and `expanduser` on ~nobody.
    if text.startswith(("/", ".", "~")) or is_a_local_gguf or os.path.exists(text):  # noqa: PTH110
        path = Path(os.path.expanduser(text))  # noqa: PTH111
        return {"file": str(model_at(path))}
    return hub_keys(text)


def hub_keys(text: str) -> dict[str, str]:
    """Return the registry keys for OWNER/REPO[:QUANT], OWNER/REPO/FILE.gguf or the address of a page on the hub."""
    name = text.strip()
    address = _hub_address(name)
    if address:
        name = unquote(address.path).strip("/")
    match = _REPOSITORY.fullmatch(name)
    if not match or match["repo"].partition("/")[0] in _NOT_OWNERS:
        hint = "Write OWNER/REPO or OWNER/REPO:QUANT, or paste the address of a model's page."
        raise BadInput(Cause.BAD_REPO, f"{quoted(text, 120)} names no model on the hub.", hint)

    path = match["path"] or ""
    page = _PAGE_OF_A_COMMIT.fullmatch(path)
    if page:
        path = page["path"]
    if address:
        path = parse_qs(address.query).get("show_file_info", [path])[0]

    quant = match["quant"]
    file = None
    if path.lower().endswith(".gguf"):
        file = shard_names(path)[0]
    elif path and not address:
        raise BadInput(Cause.MISSING_FILE, f"There is no file or folder {text}.", "Check the path.")
    elif page and path and "." not in path:  # a large quant has a folder of its own
        quant = path.rpartition("/")[2]

    keys = {"repo": match["repo"]}
    if quant:
        keys["quant"] = quant
    if file:
        keys["file"] = file
    if page and page["revision"] != "main":
        keys["revision"] = page["revision"]
    return keys


def model_at(path: Path) -> Path:
    """Return the first shard of the GGUF, or the safetensors folder, that a path means."""
    path = path.absolute()
    require_readable(path)
    if not path.exists():
        raise BadInput(Cause.MISSING_FILE, f"There is no file or folder {path}.", "Check the path.")
    if path.is_dir():
        return _model_in_folder(path)
    if path.suffix in (".safetensors", ".json") and (path.parent / "config.json").is_file():
        return path.parent
    if not is_gguf(path):
        raise BadInput(Cause.BAD_GGUF, f"{path} is not a GGUF file.", "Name a .gguf file, or a model's folder.")
    if "mmproj" in path.name.lower():
        raise BadInput(Cause.NO_WEIGHTS, f"{path.name} is a projector, not a model.", "Name the model beside it.")
    return path.with_name(shard_names(path.name)[0])


def files_in_folder(folder: Path) -> list[WeightFile]:
    """Return the files in a local folder and in the folders directly inside it."""
    files = []
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        size_bytes = size_of(path)
        if size_bytes is not None:
            files.append(WeightFile(path.relative_to(folder).as_posix(), size_bytes))
    return files


def _hub_address(text: str) -> SplitResult | None:
    """Return the path and query of an address on the hub, or None if the text is not such an address."""
    prefix = _HUB_PREFIX.match(text)
    if not prefix:
        return None
    return urlsplit("/" + text[prefix.end() :].lstrip("/"))


def _model_in_folder(folder: Path) -> Path:
    if (folder / "config.json").is_file() and any(folder.glob("*.safetensors")):
        return folder
    models = gguf_models(files_in_folder(folder))
    if not models:
        hint = "It needs a GGUF, or config.json with safetensors."
        raise BadInput(Cause.NO_WEIGHTS, f"{folder} holds no model.", hint)
    if len(models) > 1:
        hint = f"Name one: {', '.join(models[:_MOST_NAMES_SHOWN])}"
        raise BadInput(Cause.AMBIGUOUS_QUANT, f"{folder} holds {len(models)} models.", hint)
    return model_at(folder / models[0])
