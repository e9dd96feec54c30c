"""Flags that llama-server takes without their being on its command line: from variables, and from config.ini."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from orchestrator.engines.llama_cpp.argv import canonical
from orchestrator.engines.llama_cpp.install import holds_text
from orchestrator.engines.llama_cpp.settings import words_of
from orchestrator.engines.pins.container_args import variables_in, variables_in_files
from orchestrator.engines.pins.store import Installation
from orchestrator.registry.schema import Model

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


def implied_words(model: Model, installation: Installation | None) -> list[str]:
    """Weakest first: the files, and then the variables."""
    settings = [setting for path in config_files(model, installation) for setting in read_config(path).items()]
    if installation and installation.image:
        baked_in = dict(text.split("=", 1) for text in installation.image.variables if "=" in text)
        settings += [(name, value) for name, value in baked_in.items() if name.startswith(_VARIABLE)]
    return [word for key, value in settings for word in _words(key, value)] + variable_words(model)


def variable_words(model: Model) -> list[str]:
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


def config_files(model: Model, installation: Installation | None) -> list[Path]:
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
