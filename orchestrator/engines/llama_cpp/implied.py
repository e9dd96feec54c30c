"""Flags that llama-server takes without their being on its command line: from variables, and from config.ini.

Files that flags and variables name, beside the weights: adapters, which we can size, and others, which we cannot.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.argv import canonical
from orchestrator.engines.llama_cpp.flag_table import words_of
from orchestrator.engines.llama_cpp.install import holds_text
from orchestrator.engines.pins.image import variables_in, variables_in_files
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput
from orchestrator.registry.schema import Entry
from orchestrator.units import MIB, format_bytes

_VARIABLE = "LLAMA_ARG_"
# With these a request can read or write files, run commands, or make the server fetch other addresses.
_REACH_WITH_VALUE = {
    "--tools",
    "--mcp-servers-config",
    "--mcp-servers-json",
    "--path",
    "--media-path",
    "--slot-save-path",
}
_REACH_SWITCHES = {"--agent", "-ag", "--ui-mcp-proxy", "--webui-mcp-proxy"}
REACH_FILES_OR_TOOLS = _REACH_WITH_VALUE | _REACH_SWITCHES
# The flags that bear on memory, on access or on what the gate expects. The engine reads the others by itself.
_WITH_VALUE = {
    *("-c", "-np", "-b", "-ub", "-ctk", "-ctv", "-fa", "--cache-ram", "--ctx-checkpoints", "--rpc", "--spec-type"),
    *("-ngl", "-ncmoe", "-ot", "-dev", "-sm", "-ts", "-mg", "--mmproj", "--mmproj-url", "--hf-repo", "--model-url"),
    *("-md", "-ngld", "-ncmoed", "-otd", "-devd", "-ctkd", "-ctvd", "--spec-draft-n-max", "--hf-repo-draft"),
    *("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled"),
    *("--cors-origins", *_REACH_WITH_VALUE),
}
_SWITCHES = {"-cmoe", "-cmoed", "--swa-full", "-kvu", "-nkvo", "--no-mmproj-offload", *_REACH_SWITCHES}


def implied_words(model: Entry, installation: Installation | None) -> list[str]:
    """Weakest first: the files, and then the variables."""
    settings = [setting for path in config_files(model, installation) for setting in read_config(path).items()]
    if installation and installation.image:
        baked_in = dict(text.split("=", 1) for text in installation.image.variables if "=" in text)
        settings += [(name, value) for name, value in baked_in.items() if name.startswith(_VARIABLE)]
    return [word for key, value in settings for word in _words(key, value)] + variable_words(model)


def variable_words(model: Entry) -> list[str]:
    arguments = model.engine_spec.container_args
    variables = variables_in_files(arguments, model.folder) | model.env | variables_in(arguments)
    return [word for name, value in variables.items() if name.startswith(_VARIABLE) for word in _words(name, value)]


def without_implied(env: Mapping[str, str]) -> dict[str, str]:
    """For a tool that is given those flags on its command line."""
    return {name: value for name, value in env.items() if not (name.startswith(_VARIABLE) and _words(name, value))}


def _words(key: str, value: str) -> list[str]:
    words = words_of(key, value)
    flag = canonical(words[0]) if words else None
    return words if flag in _SWITCHES or (flag in _WITH_VALUE and value) else []


def config_files(model: Entry, installation: Installation | None) -> list[Path]:
    """The files that this build reads in silence. Nothing turns that off, so they are counted and recorded."""
    is_in_a_container = installation.image if installation else model.engine_spec.container_image
    if is_in_a_container:
        return []
    env = os.environ | model.env
    if sys.platform == "win32":
        folders = [env.get("PROGRAMDATA"), env.get("APPDATA")]
    else:
        folders = ["/etc", env.get("XDG_CONFIG_HOME") or f"{env.get('HOME')}/.config"]
    paths = [Path(folder, "llama.cpp", "config.ini") for folder in folders if folder]
    found = [path for path in paths if os.access(path, os.R_OK) and path.is_file()]
    is_too_old = found and installation and not holds_text(installation, b"config.ini")
    return [] if is_too_old else found


def read_config(path: Path) -> dict[str, str]:
    """The settings that apply to every model: those before any section, and those under [*]."""
    settings, applies = {}, True
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        line = re.split(r"[;#]", line)[0].strip()
        if line.startswith("["):
            applies = line.strip("[] \t") in ("*", "default")
        elif applies and "=" in line:
            key, _, value = line.partition("=")
            settings[key.strip()] = value.strip()
    return settings


_ADAPTERS = ("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled")
_SIZED_OR_NOT_LOADED = (*_ADAPTERS, "-m", "-md", "--mmproj", "--log-file")
_FOLDERS_AND_OUTPUTS = ("--slot-save-path", "--path", "--media-path", "--log-file", "--lookup-cache-dynamic", "-lcd")
_LARGE_BYTES = 256 * MIB


def adapters_mib(model: Entry, flags: Flags) -> float:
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


def unsized_files(model: Entry, flags: Flags, sized: list[Path]) -> dict[str, float]:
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


def all_named(model: Entry, flags: Flags) -> list[Path]:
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


def _file(model: Entry, text: str) -> Path | None:
    """The file that FILE or FILE:SCALE names."""
    paths = model.folder / text, model.folder / text.rpartition(":")[0]
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113 - Path's raises on a long name
