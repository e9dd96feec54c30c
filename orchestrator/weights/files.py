"""Model files, whether they are here yet or not.

Which of a repository's files make up the model that an entry names.

Weights as people name them on a command line, turned into registry keys. Nothing here asks the hub.
"""

import os
import re
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Literal
from urllib.parse import parse_qs, unquote, urlsplit

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.files import quoted, unreadable

Format = Literal["gguf", "safetensors"]


def has_size(path: Path, size_bytes: int) -> bool:
    return path.is_file() and path.stat().st_size == size_bytes


class WeightFile(Struct, frozen=True):
    """One file. `name` is relative to its repository or folder, and `sha256` is the hub's if it gives one."""

    name: str
    size_bytes: int
    sha256: str | None = None


class Weights(Struct, frozen=True):
    format: Format
    folder: Path
    files: tuple[WeightFile, ...]
    repo: str | None = None
    revision: str | None = None
    licence: str | None = None  # as the hub lists it
    choice: str | None = None  # the fingerprint of what was asked for, under which its revision is held

    @property
    def path(self) -> Path:
        """What an engine is given: the first shard, or the folder of a safetensors model."""
        return self.folder / self.files[0].name if self.format == "gguf" else self.folder

    @property
    def paths(self) -> list[Path]:
        return [self.folder / file.name for file in self.files]

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def has(self, file: WeightFile) -> bool:
        return has_size(self.folder / file.name, file.size_bytes)

    @property
    def missing(self) -> list[WeightFile]:
        return [file for file in self.files if not self.has(file)]

    @property
    def label(self) -> str:
        name = Path(self.files[0].name).name if self.format == "gguf" else "safetensors"
        return f"{self.repo}@{(self.revision or '')[:12]} {name}" if self.repo else self.path.name


class Bundle(Struct, frozen=True):
    """All that one server loads."""

    main: Weights
    draft: Weights | None = None
    projector: Weights | None = None

    @property
    def parts(self) -> list[Weights]:
        return [part for part in (self.main, self.draft, self.projector) if part]

    @property
    def paths(self) -> list[Path]:
        return [path for part in self.parts for path in part.paths]


LATEST = "latest"  # llama.cpp's tag for the quant that -hf takes when it is given none
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.(?:gguf|safetensors)$)", re.IGNORECASE)
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d\w*|[MN][XV]FP4\w*|BF16|F16|F32)(?![A-Z0-9])")
_NO_MODEL = re.compile(r"mmproj|(?:^|[-_./])imatrix(?:_\w+)?\.gguf$", re.IGNORECASE)
_DRAFTER = re.compile(r"(?:^|[-_./])(mtp|eagle3|dflash|dspark)(?=[-_./])", re.IGNORECASE)
_SIDE_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
# The modules of a sentence-transformers model, such as 1_Pooling, and further chat templates.
_FOLDER_OF_THE_MODEL = re.compile(r"(?:(?:[a-z]+_)?\d+_[A-Za-z]\w*|additional_chat_templates)/")


def shard_names(name: str) -> list[str]:
    shard = _SHARD.search(name)
    if not shard:
        return [name]
    return [_SHARD.sub(f"-{index:05}-of-{shard[2]}", name) for index in range(1, int(shard[2]) + 1)] or [name]


def quant_of(name: str) -> str:
    stem = _SHARD.sub("", name).upper().removesuffix(".GGUF")
    return str((_QUANT.findall(stem) or [PurePosixPath(stem).name])[-1])


def bits_of(name: str) -> int:
    """Of a weight, roughly, by the name of its quant. 0 if that does not say."""
    number = re.search(r"\d+", "".join(_QUANT.findall(quant_of(name))))
    return int(number[0]) if number else 0


def projector_among(names: list[str], model: str) -> str | None:
    """The one whose precision is nearest to the model's, as llama.cpp chooses."""
    projectors = sorted(name for name in names if "mmproj" in name.lower() and name.lower().endswith(".gguf"))
    return min(projectors, key=lambda name: abs(bits_of(name) - bits_of(model)), default=None)


def gguf_models(files: list[WeightFile], *, drafting: bool = False) -> list[str]:
    """The first shard of each model. A drafter that lies beside its model is listed only for `drafting`."""
    sizes: Counter[str] = Counter()
    for file in files:
        if file.name.lower().endswith(".gguf") and not _NO_MODEL.search(file.name):
            sizes[shard_names(file.name)[0]] += file.size_bytes
    smallest_model = min((size for name, size in sizes.items() if not _DRAFTER.search(name)), default=None)

    def is_drafter(name: str) -> bool:
        if smallest_model is None or not _DRAFTER.search(name):
            return False
        # Further into a name, "MTP" may also mark a whole model that has kept that layer.
        return bool(_DRAFTER.match(PurePosixPath(name).name)) or sizes[name] < smallest_model / 2

    return sorted(name for name in sizes if drafting or not is_drafter(name))


def _narrowed_to(method: str, names: list[str]) -> list[str]:
    """The drafters of this method of speculation, or all of the names if there is none."""
    return [name for name in names if method.lower() in map(str.lower, _DRAFTER.findall(name))] or names


def choose_gguf(
    repo: str, files: list[WeightFile], name: str | None, quant: str | None, drafts_by: str | None = None
) -> tuple[WeightFile, ...]:
    """`drafts_by` is the method of speculation, if the file is wanted as a drafter."""
    by_name = {file.name: file for file in files}
    candidates = gguf_models(files, drafting=drafts_by is not None)
    if name:
        in_any_folder = [path for path in by_name if PurePosixPath(path).name.lower() == name.lower()]
        matches = [name] if name in by_name else in_any_folder
        if not matches:
            raise BadInput(Cause.MISSING_FILE, f"{repo} has no file {name}.", did_you_mean(name, candidates))
    elif quant == LATEST:
        usual = ([n for n in candidates if quant_of(n) == wanted] for wanted in _USUAL_QUANTS)
        matches = next(filter(None, usual), candidates)[:1]
    elif quant:
        word = re.compile(rf"(?:^|[-._/]){re.escape(quant)}(?:$|[-./])", re.IGNORECASE)
        matches = [n for n in candidates if quant_of(n) == quant.upper()] or [n for n in candidates if word.search(n)]
        if not matches:
            known = ", ".join(sorted(set(map(quant_of, candidates)))) or "no GGUF files"
            raise BadInput(Cause.MISSING_QUANT, f"{repo} has no quant {quant}.", f"It has {known}.")
    else:
        matches = candidates
    if drafts_by:
        matches = _narrowed_to(drafts_by, matches)
    if len(matches) != 1:
        message = f"{len(matches)} models in {repo} match {name or quant or 'an entry with no quant or file'}."
        raise BadInput(Cause.AMBIGUOUS_QUANT, message, f"Set file to one of: {', '.join(matches[:12])}")
    for shard in shard_names(matches[0]):
        if shard not in by_name:
            raise BadInput(
                Cause.MISSING_SHARD, f"{repo} lacks the shard {shard}.", "Pin a revision that has every shard."
            )
    return tuple(by_name[shard] for shard in shard_names(matches[0]))


def choose_safetensors(where: str, files: list[WeightFile]) -> tuple[WeightFile, ...]:
    top = [file for file in files if "/" not in file.name]
    tensors = [file for file in top if file.name.endswith(".safetensors")]
    # Mistral's repositories hold the same weights twice.
    tensors = [file for file in tensors if not file.name.startswith("consolidated")] or tensors
    if not tensors or not any(file.name == "config.json" for file in top):
        message = f"{where} holds no model that this engine can load."
        raise BadInput(
            Cause.NO_WEIGHTS, message, "It needs config.json with .safetensors files, or a GGUF for llama.cpp."
        )
    return (*tensors, *(file for file in top if file.name.endswith(_SIDE_FILES)), *_in_folders(files))


def _in_folders(files: list[WeightFile]) -> list[WeightFile]:
    """Without its pooling and its dense layers, an embedding model gives vectors that are plausible and wrong."""
    inner = [file for file in files if _FOLDER_OF_THE_MODEL.match(file.name)]
    names = {file.name for file in inner}

    def is_needed(name: str) -> bool:
        folder, _, base = name.rpartition("/")
        is_the_only_copy = base == "pytorch_model.bin" and f"{folder}/model.safetensors" not in names
        return is_the_only_copy or name.endswith((".safetensors", *_SIDE_FILES))

    return [file for file in inner if is_needed(file.name)]


_HUB = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co|hf-mirror\.com)/|hf://", re.IGNORECASE)
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.-]+)|/(.+))?", re.ASCII)
_PAGE_OF_A_COMMIT = re.compile(r"(?:tree|blob|resolve|raw)/(refs/pr/\d+|[^/]+)/?(.*)")
_NO_OWNERS = ("datasets", "spaces", "collections")


def keys_of(text: str) -> dict[str, str]:
    """For a file, a folder, OWNER/REPO[:QUANT] or a page of the hub."""
    is_a_path = text.startswith(("/", ".", "~")) or (text.lower().endswith(".gguf") and text.count("/") < 2)
    if is_a_path or os.path.exists(text):  # noqa: PTH110 - Path's raises on a long name
        return {"file": str(model_at(Path(os.path.expanduser(text))))}  # noqa: PTH111 - and on ~nobody
    return hub_keys(text)


def hub_keys(text: str) -> dict[str, str]:
    on_the_hub = _HUB.match(text.strip())
    address = urlsplit("/" + text.strip()[on_the_hub.end() :].lstrip("/")) if on_the_hub else None
    found = _REPOSITORY.fullmatch(unquote(address.path).strip("/") if address else text.strip())
    if not found or found[1].partition("/")[0] in _NO_OWNERS:
        hint = "Write OWNER/REPO or OWNER/REPO:QUANT, or paste the address of a model's page."
        raise BadInput(Cause.BAD_REPO, f"{quoted(text, 120)} names no model on the hub.", hint)
    repo, quant, path = found[1], found[2], found[3] or ""
    revision = None
    if page := _PAGE_OF_A_COMMIT.fullmatch(path):
        revision, path = page.groups()
    if address:
        path = parse_qs(address.query).get("show_file_info", [path])[0]
    file = shard_names(path)[0] if path.lower().endswith(".gguf") else None
    if path and not file and not address:
        raise BadInput(Cause.MISSING_FILE, f"There is no file or folder {text}.", "Check the path.")
    if page and path and not file and "." not in path:  # a large quant has a folder of its own
        quant = path.rpartition("/")[2]
    keys = {"repo": repo, "quant": quant, "file": file, "revision": None if revision == "main" else revision}
    return {key: value for key, value in keys.items() if value}


def model_at(path: Path) -> Path:
    """The GGUF or the safetensors folder that a path means."""
    path = path.absolute()
    if not path.exists():
        raise BadInput(Cause.MISSING_FILE, f"There is no file or folder {path}.", "Check the path.")
    if path.is_dir():
        return _model_in(path)
    if path.suffix in (".safetensors", ".json") and (path.parent / "config.json").is_file():
        return path.parent
    if not is_gguf(path):
        raise BadInput(Cause.BAD_GGUF, f"{path} is not a GGUF file.", "Name a .gguf file, or a model's folder.")
    if "mmproj" in path.name.lower():
        raise BadInput(Cause.NO_WEIGHTS, f"{path.name} is a projector, not a model.", "Name the model beside it.")
    return path.with_name(shard_names(path.name)[0])


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise unreadable(path, error) from None


def _model_in(folder: Path) -> Path:
    found = [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file()]
    names = gguf_models([WeightFile(path.relative_to(folder).as_posix(), path.stat().st_size) for path in found])
    if (folder / "config.json").is_file() and any(folder.glob("*.safetensors")):
        return folder
    if not names:
        raise BadInput(
            Cause.NO_WEIGHTS, f"{folder} holds no model.", "It needs a GGUF, or config.json with safetensors."
        )
    if len(names) > 1:
        raise BadInput(
            Cause.AMBIGUOUS_QUANT, f"{folder} holds {len(names)} models.", f"Name one: {', '.join(names[:12])}"
        )
    return model_at(folder / names[0])
