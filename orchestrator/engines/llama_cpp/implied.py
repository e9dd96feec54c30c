"""Find what llama-server takes in beside the flags and the weights that we give it.

It reads more flags from variables and from config.ini. Its flags and variables can also name more files: adapters,
which we can size, and others, which we cannot.
"""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.build import NO_BUILD, Build, words_for_setting
from orchestrator.engines.llama_cpp.flag_table import (
    Trait,
    canonical,
    is_unsized,
    may_name_a_file,
    names_with,
    one_name,
    row_of,
)
from orchestrator.engines.llama_cpp.install import holds_text
from orchestrator.engines.pins.image import variables_in, variables_in_files
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput
from orchestrator.files import UNNAMED_SECTION, parse_ini, read_text_file
from orchestrator.registry.schema import Entry
from orchestrator.units import MIB, format_bytes

VARIABLE_PREFIX = "LLAMA_ARG_"
_LARGEST_CONFIG_BYTES = 1 * MIB
_LARGE_FILE_BYTES = 256 * MIB


def implied_words(entry: Entry, installation: Installation | None, build: Build = NO_BUILD) -> list[str]:
    """Return the counted flags that the server reads from elsewhere than its command line, the weakest first.

    The order is each config.ini, the image's own variables, and the entry's variables.
    """
    words = []
    for path in config_files(entry, installation):
        for key, value in read_config(path).items():
            words += _counted_words(key, value, build)
    if installation and installation.image:
        built_in = dict(text.split("=", 1) for text in installation.image.variables if "=" in text)
        words += _words_of_variables(built_in, build)
    return words + variable_words(entry, build)


def variable_words(entry: Entry, build: Build = NO_BUILD) -> list[str]:
    """Return the counted flags that come from the entry's `env` and from its container's arguments."""
    container_args = entry.engine_spec.container_args
    variables = variables_in_files(container_args, entry.folder) | entry.env | variables_in(container_args)
    return _words_of_variables(variables, build)


def without_implied(env: Mapping[str, str], build: Build) -> dict[str, str]:
    """Return these variables without those that give a counted flag."""
    return {name: value for name, value in env.items() if not _words_of_variables({name: value}, build)}


def config_files(entry: Entry, installation: Installation | None) -> list[Path]:
    """Return each config.ini that this build reads. Nothing turns that off, so we count and record them."""
    if _runs_in_a_container(entry, installation):
        return []
    env = os.environ | entry.env
    if sys.platform == "win32":
        folders = [env.get("PROGRAMDATA"), env.get("APPDATA")]
    else:
        folders = ["/etc", env.get("XDG_CONFIG_HOME") or f"{env.get('HOME')}/.config"]
    paths = []
    for folder in folders:
        if not folder:
            continue
        path = Path(folder, "llama.cpp", "config.ini")
        if os.access(path, os.R_OK) and path.is_file():
            paths.append(path)
    if paths and installation and not holds_text(installation, b"config.ini"):
        return []  # the build is too old to read them
    return paths


def read_config(path: Path) -> dict[str, str]:
    """Return the settings of a config.ini that apply to every model: those before any section, and under [*]."""
    text = read_text_file(path, "llama.cpp config", _LARGEST_CONFIG_BYTES).unix_text
    settings: dict[str, str] = {}
    for name, section in parse_ini(text).sections.items():
        if name in (UNNAMED_SECTION, "*"):
            settings.update(section)
    return settings


def adapters_mib(entry: Entry, flags: Flags) -> float:
    """Return the size of all the adapters that the flags name. Raise if one of them is missing."""
    total_bytes = 0
    for flag in flags.items:
        if flag.name not in names_with(Trait.ADAPTER):
            continue
        for text in flag.value.split(","):
            path = _file_named(entry, text)
            if path is None:
                message = f"{entry.label}: the adapter {text} is not there."
                raise BadInput(Cause.MISSING_FILE, message, "Correct its path.")
            total_bytes += path.stat().st_size
    return total_bytes / MIB


def lora_files(entry: Entry, flags: Flags) -> list[Path]:
    """Return the adapters that the flags name, without the control vectors."""
    paths = []
    for flag in flags.items:
        if flag.name in ("--lora", "--lora-scaled"):
            paths += _files_named(entry, flag.value.split(","))
    return paths


def unsized_files(entry: Entry, flags: Flags, sized: list[Path], build: Build) -> dict[str, float]:
    """Return the MiB of each large file that the server may load and that we have not sized, by its description."""
    mib_by_description = {}
    for name, value in _values_that_may_name_files(entry, flags, build):
        for path in _files_named(entry, value.split(",")):
            size_bytes = path.stat().st_size
            if size_bytes >= _LARGE_FILE_BYTES and path.resolve() not in map(Path.resolve, sized):
                description = f"{path.name} ({format_bytes(size_bytes)}), which {name} names"
                mib_by_description[description] = size_bytes / MIB
    return mib_by_description


def files_named_by(entry: Entry, flags: Flags) -> list[Path]:
    """Return every file that these flags make the server read, apart from the weights."""
    paths = []
    for flag in flags.items:
        if may_name_a_file(flag.name, flag.value):
            whole_and_parts = dict.fromkeys([flag.value, *flag.value.split(",")])
            paths += _files_named(entry, list(whole_and_parts))
    return paths


def with_variables(flags: Flags, env: Mapping[str, str]) -> Flags:
    """Return the flags in force among these and all that the variables give, each under its one name."""
    words = []
    for name, value in env.items():
        if name.startswith(VARIABLE_PREFIX):
            words += words_for_setting(name, value)
    return Flags(words, one_name, "").then(*flags.words)


def missing_paths(flags: Flags, env: Mapping[str, str], place_of: Callable[[str], str | None]) -> list[str]:
    """Return a clause for each file or folder that the server needs, apart from weights and adapters, and lacks."""
    clauses = []
    for flag in with_variables(flags, env).items:
        if flag.name in names_with(Trait.NEEDS_FOLDER):
            kind = "folder"
        elif flag.name in names_with(Trait.FILE) and flag.name not in names_with(Trait.FOLDER_OR_OUTPUT):
            kind = "file"
        else:
            continue
        is_there = os.path.isdir if kind == "folder" else os.path.exists
        if flag.value and (place := place_of(flag.value)) and not is_there(place):
            clauses.append(f"the {kind} {place}, which {flag.name} names, is not there")
    return clauses


def require_named_paths(entry: Entry, flags: Flags, installation: Installation | None) -> None:
    """Raise if a file or folder that the server needs is missing. A container may have its own, so it is let be."""
    if _runs_in_a_container(entry, installation):
        return
    if missing := missing_paths(flags, entry.env, lambda path: str(entry.folder / path)):
        raise BadInput(Cause.MISSING_FILE, f"{entry.label}: {missing[0]}.", "Create it, or correct its path.")


def with_whole_paths(flags: Flags, place_of: Callable[[str], str | None]) -> Flags:
    """Return flags that mean the same from any folder. `place_of` gives a path as this machine knows it."""

    def whole_file(text: str) -> str:
        place = place_of(text)
        if place and _is_file(place):
            return place
        return text

    def whole_adapter(text: str) -> str:
        file, colon, scale = text.rpartition(":")
        if whole_file(file) != file:
            return whole_file(file) + colon + scale
        return whole_file(text)

    def whole_value(name: str, value: str) -> str:
        if name in names_with(Trait.ADAPTER):
            return ",".join(map(whole_adapter, value.split(",")))
        if name not in names_with(Trait.FOLDER_OR_OUTPUT):
            is_a_file = name in names_with(Trait.WEIGHTS) or may_name_a_file(name, value)
            return whole_file(value) if is_a_file else value
        if value.startswith("/"):
            return value
        return place_of(value) or value

    return flags.with_values(whole_value)


def _words_of_variables(variables: Mapping[str, str], build: Build) -> list[str]:
    words = []
    for name, value in variables.items():
        if name.startswith(VARIABLE_PREFIX) or name == "MTMD_BACKEND_DEVICE":
            words += _counted_words(name, value, build)
    return words


def _counted_words(key: str, value: str, build: Build) -> list[str]:
    """Return a setting as words if it may bear on the fit or the gate. The engine reads the others by itself."""
    words = words_for_setting(key, value, build)
    if not words or words[-1] == "":  # a switch that is off, or an empty value
        return []
    name = canonical(build.known_spelling(words[0]))
    row = row_of(name)
    if (row and Trait.COUNTED in row.traits) or (is_unsized(name) and build.takes(words[0])):
        return words
    return []


def _runs_in_a_container(entry: Entry, installation: Installation | None) -> bool:
    if installation:
        return bool(installation.image)
    return bool(entry.engine_spec.container_image)


def _values_that_may_name_files(entry: Entry, flags: Flags, build: Build) -> list[tuple[str, str]]:
    """Return each word of a flag and each variable's value, with its name, except where the file is accounted for."""
    values = []
    for flag in flags.without(*names_with(Trait.ADAPTER)).items:
        for word in (flag.value, *flag.words[2:]):
            if may_name_a_file(flag.name, word):
                values.append((flag.name, word))
    for name, value in without_implied(entry.env, build).items():
        if not name.startswith(("LD_", "DYLD_")):  # these name libraries
            values.append((name, value))
    return values


def _files_named(entry: Entry, texts: list[str]) -> list[Path]:
    paths = []
    for text in texts:
        if path := _file_named(entry, text):
            paths.append(path)
    return paths


def _file_named(entry: Entry, text: str) -> Path | None:
    """Return the file that FILE or FILE:SCALE names, or None if there is no such file."""
    without_scale = text.rpartition(":")[0]
    for path in (entry.folder / text, entry.folder / without_scale):
        if _is_file(path):
            return path
    return None


def _is_file(path: Path | str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises on a name that is too long
