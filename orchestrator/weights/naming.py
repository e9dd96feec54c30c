"""Weights as people name them on a command line, turned into registry keys. Nothing here asks the hub."""

import os
import re
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.textfile import quoted, unreadable
from orchestrator.weights.choose import gguf_models, shard_names
from orchestrator.weights.files import WeightFile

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
