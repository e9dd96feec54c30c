"""Refuse an adapter or a projector whose own header shows that it cannot go with the weights.

The engine opens these files only once the weights are loaded, and b9222 then crashes, often before it has logged why.
Only what every build refuses is refused here. All else is left to the engine.
"""

from functools import partial
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.implied import lora_files
from orchestrator.errors import BadInput
from orchestrator.files import unreadable
from orchestrator.registry.schema import Entry
from orchestrator.units import MIB
from orchestrator.weights.files import Bundle
from orchestrator.weights.gguf_header import Header, read_header
from orchestrator.weights.read import whole_header

# A projector has at least one key or tensor of these kinds. So has a model's file that also holds its projector.
_PROJECTOR_KEY_WORDS = ("clip", "vision", "audio")
_PROJECTOR_TENSORS = ("v.", "a.", "mm.")
# Each half of an adapted tensor shares one side with that tensor. The table of embeddings has them the other way.
_SHARED_SIDE = {"lora_a": 0, "lora_b": 1}
_EMBEDDINGS = "token_embd.weight"
_OR_FORCE = "If this engine does take it, load it with --force."


def check_companions(entry: Entry, flags: Flags, bundle: Bundle) -> None:
    """Raise if the projector or one of the adapters is not what its flag takes."""
    projector = bundle.projector
    is_loaded = "--no-mmproj" not in flags.words and "--no-mmproj-auto" not in flags.words
    if projector and is_loaded and projector.format == "gguf" and not _is_a_projector(whole_header(projector)):
        message = f"{entry.name} cannot start: {projector.files[0].name} is not a projector."
        hint = f"Name the mmproj file that was published with these weights ({entry.where}). {_OR_FORCE}"
        raise BadInput(Cause.BAD_PROJECTOR, message, hint)

    for path in lora_files(entry, flags):
        if problem := _adapter_problem(path, flags, bundle):
            hint = (
                f"Name a GGUF adapter that was made for these weights ({entry.where}); "
                f"llama.cpp's convert_lora_to_gguf.py makes one. {_OR_FORCE}"
            )
            raise BadInput(Cause.BAD_ADAPTER, f"{entry.name} cannot start: {problem}.", hint)


def _is_a_projector(header: Header) -> bool:
    keys = " ".join([header.architecture, *header.metadata])
    if any(word in keys for word in _PROJECTOR_KEY_WORDS):
        return True
    return any(tensor.name.startswith(_PROJECTOR_TENSORS) for tensor in header.tensors)


def _adapter_problem(path: Path, flags: Flags, bundle: Bundle) -> str | None:
    """Return why no build would apply this file to the weights, or None if its header shows no reason."""
    try:
        with path.open("rb") as file:
            adapter = read_header(iter(partial(file.read, MIB), b""), path.stat().st_size, path.name)
    except OSError as error:
        raise unreadable(f"the adapter {path}", error) from None
    except BadInput as error:
        return error.message.removesuffix(".")
    if adapter.metadata.get("general.type") != "adapter":
        return f"{path.name} is not an adapter"
    if bundle.main.format != "gguf":  # its tensors are known only once it is converted
        return None

    model = whole_header(bundle.main)
    is_overridden = any("general.architecture=" in word for word in flags.words)
    if adapter.architecture != model.architecture and not is_overridden:
        return f"{path.name} is an adapter for {adapter.architecture}, and the weights are {model.architecture}"
    if name := _tensor_of_another_size(adapter, model):
        return f"{path.name} is an adapter for a model of another size, as its {name} shows"
    return None


def _tensor_of_another_size(adapter: Header, model: Header) -> str | None:
    """Return the name of an adapter's tensor that does not match the model's tensor which it adapts."""
    shapes = {tensor.name: tensor.shape for tensor in model.tensors if tensor.name != _EMBEDDINGS}
    for tensor in adapter.tensors:
        adapted, _, half = tensor.name.rpartition(".")
        side = _SHARED_SIDE.get(half)
        if side is None or min(len(tensor.shape), len(shapes.get(adapted, ()))) <= side:
            continue
        if tensor.shape[side] != shapes[adapted][side]:
            return tensor.name
    return None
