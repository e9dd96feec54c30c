"""Files that flags and variables name, beside the weights: adapters, which we can size, and others, which we cannot."""

import os
from collections.abc import Callable
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.implied import without_implied
from orchestrator.errors import BadInput
from orchestrator.registry.schema import Model
from orchestrator.units import MIB, format_bytes

_ADAPTERS = ("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled")
_SIZED_OR_NOT_LOADED = (*_ADAPTERS, "-m", "-md", "--mmproj", "--log-file")
_FOLDERS_AND_OUTPUTS = ("--slot-save-path", "--path", "--media-path", "--log-file", "--lookup-cache-dynamic", "-lcd")
_LARGE_BYTES = 256 * MIB


def adapters_mib(model: Model, flags: Flags) -> float:
    total = 0
    for flag in flags.items:
        for text in flag.value.split(",") if flag.name in _ADAPTERS else ():
            path = _file(model, text)
            if path is None:
                raise BadInput(
                    Cause.MISSING_FILE, f"{model.label}: the adapter {text} is not there.", "Correct its path."
                )
            total += path.stat().st_size
    return total / MIB


def unsized_files(model: Model, flags: Flags, sized: list[Path]) -> dict[str, float]:
    """Each other large file that the server may load: its description, and its MiB."""
    env = without_implied(model.env)
    named = [(flag.name, word) for flag in flags.items if flag.name not in _SIZED_OR_NOT_LOADED for word in flag.words]
    named += [(name, value) for name, value in env.items() if not name.startswith(("LD_", "DYLD_"))]
    found = {}
    for name, value in named:
        for path in filter(None, (_file(model, text) for text in value.split(","))):
            size_bytes = path.stat().st_size
            if size_bytes >= _LARGE_BYTES and path.resolve() not in map(Path.resolve, sized):
                found[f"{path.name} ({format_bytes(size_bytes)}), which {name} names"] = size_bytes / MIB
    return found


def all_named(model: Model, flags: Flags) -> list[Path]:
    """Every file that it reads, apart from the weights."""
    read = flags.without("-m", "-md", "--mmproj", "--alias", "--log-file").items
    texts = [text for flag in read for text in dict.fromkeys([flag.value, *flag.value.split(",")])]
    return [path for text in texts if (path := _file(model, text))]


def with_whole_paths(flags: Flags, place_of: Callable[[str], str | None]) -> Flags:
    """Flags that mean the same from any folder. `place_of` gives a path as this machine knows it."""

    def whole(text: str) -> str:
        place = place_of(text)
        return place if place and os.path.isfile(place) else text  # noqa: PTH113 - Path's raises on a long name

    def adapter(text: str) -> str:
        file, colon, scale = text.rpartition(":")
        return whole(file) + colon + scale if whole(file) != file else whole(text)

    def value_of(name: str, value: str) -> str:
        if name in _ADAPTERS:
            return ",".join(map(adapter, value.split(",")))
        if name in _FOLDERS_AND_OUTPUTS:
            return value if value.startswith("/") else place_of(value) or value
        return value if name == "--alias" else whole(value)

    return flags.with_values(value_of)


def _file(model: Model, text: str) -> Path | None:
    """The file that FILE or FILE:SCALE names."""
    paths = model.folder / text, model.folder / text.rpartition(":")[0]
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113 - Path's raises on a long name
