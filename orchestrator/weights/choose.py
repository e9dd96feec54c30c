"""Which of a repository's files make up the model that an entry names."""

import re
from collections import Counter
from pathlib import PurePosixPath

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.weights.files import WeightFile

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
