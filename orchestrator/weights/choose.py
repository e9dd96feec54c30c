"""Which of a repository's files make up the model that an entry names."""

import re
from pathlib import PurePosixPath

from orchestrator.errors import BadInput, did_you_mean
from orchestrator.weights.files import WeightFile

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d\w*|[MN][XV]FP4\w*|BF16|F16|F32)(?![A-Z0-9])")
_SIDE_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


def shard_names(name: str) -> list[str]:
    shard = _SHARD.search(name)
    if not shard:
        return [name]
    return [_SHARD.sub(f"-{index:05}-of-{shard[2]}", name) for index in range(1, int(shard[2]) + 1)] or [name]


def quant_of(name: str) -> str:
    stem = _SHARD.sub("", name).upper().removesuffix(".GGUF")
    return str((_QUANT.findall(stem) or [PurePosixPath(stem).name])[-1])


def gguf_models(files: list[WeightFile]) -> list[str]:
    """The first shard of each model, projectors aside."""
    names = (file.name for file in files if file.name.lower().endswith(".gguf") and "mmproj" not in file.name.lower())
    return sorted({shard_names(name)[0] for name in names})


def choose_gguf(repo: str, files: list[WeightFile], name: str | None, quant: str | None) -> tuple[WeightFile, ...]:
    by_name = {file.name: file for file in files}
    candidates = gguf_models(files)
    if name:
        in_any_folder = [path for path in by_name if PurePosixPath(path).name.lower() == name.lower()]
        matches = [name] if name in by_name else in_any_folder
        if not matches:
            raise BadInput("missing_file", f"{repo} has no file {name}.", did_you_mean(name, candidates))
    elif quant:
        word = re.compile(rf"(?:^|[-._/]){re.escape(quant)}(?:$|[-./])", re.IGNORECASE)
        matches = [n for n in candidates if quant_of(n) == quant.upper()] or [n for n in candidates if word.search(n)]
        if not matches:
            known = ", ".join(sorted(set(map(quant_of, candidates)))) or "no GGUF files"
            raise BadInput("missing_quant", f"{repo} has no quant {quant}.", f"It has {known}.")
    else:
        matches = candidates
    if len(matches) != 1:
        message = f"{len(matches)} models in {repo} match {name or quant or 'an entry with no quant or file'}."
        raise BadInput("ambiguous_quant", message, f"Set file to one of: {', '.join(matches[:12])}")
    for shard in shard_names(matches[0]):
        if shard not in by_name:
            raise BadInput("missing_shard", f"{repo} lacks the shard {shard}.", "Pin a revision that has every shard.")
    return tuple(by_name[shard] for shard in shard_names(matches[0]))


def choose_safetensors(where: str, files: list[WeightFile]) -> tuple[WeightFile, ...]:
    top = [file for file in files if "/" not in file.name]
    tensors = [file for file in top if file.name.endswith(".safetensors")]
    # Mistral's repositories hold the same weights twice.
    tensors = [file for file in tensors if not file.name.startswith("consolidated")] or tensors
    if not tensors or not any(file.name == "config.json" for file in top):
        message = f"{where} holds no model that this engine can load."
        raise BadInput("no_weights", message, "It needs config.json with .safetensors files, or a GGUF for llama.cpp.")
    return (*tensors, *(file for file in top if file.name.endswith(_SIDE_FILES)))
