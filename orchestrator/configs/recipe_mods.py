"""The mods of a recipe, and the templates and parser plug-ins that they bring.

A mod is a folder whose `run.sh` is run in the container before the server starts. We only read that script. If all that
it does is to copy or fetch files that the command names, the entry takes those files and needs no more of the mod. Any
other mod, like a patch or a `pre_exec`, becomes a step for the user.
"""

import os
import posixpath
import re
import shlex
from pathlib import Path
from typing import Any

from msgspec import Struct

from orchestrator.configs.original import join_continued_lines
from orchestrator.configs.recipe_command import items_of
from orchestrator.engines.flags import Flags
from orchestrator.errors import BadInput
from orchestrator.files import read_text_file
from orchestrator.secrets import without_secrets
from orchestrator.units import MIB

_TEMPLATE_FLAGS = ("--chat-template", "--chat-template-file")
_FILE_FLAGS = (*_TEMPLATE_FLAGS, "--reasoning-parser-plugin", "--tool-parser-plugin")
_FILE_NAME = re.compile(r"[^{}\s]*[\w-]\.(?:jinja2?|j2|py|txt|tmpl)")  # and not a template's own text, or a module
_LEVELS_UP = 4  # eugr's mods lie beside the folder of recipes, which has folders of its own
_CHANGES_NOTHING = re.compile(r"set [-+\w ]+|cd [\w$/{}\".-]+|echo (?:\"[^\"`$]*\"|'[^']*'|[\w .:-]*)|#.*|")
_SHELL_SYNTAX = re.compile(r"[;&|<>`(]")
_URL = re.compile(r"https?://\S+")


class Carried(Struct):
    """This holds a recipe's command with its files found, and what is still missing for it."""

    flags: Flags
    keys: dict[str, str] = {}
    missing: dict[str, str] = {}  # as `needs.files` has them
    not_applied: list[str] = []  # the mods that do more than bring the command's files
    steps: list[str] = []
    notes: list[str] = []


class _Mod(Struct):
    """This holds what a mod's script shows. Files go by the name that they get in the container."""

    name: str
    folder: Path | None = None  # None if the mod is not on this machine
    copies: dict[str, Path] = {}
    downloads: dict[str, str] = {}
    does_more: bool = True

    def file(self, name: str) -> Path | None:
        """Return the mod's own file that the container would have under this name. A link may not lead out."""
        if self.folder is None:
            return None
        path = self.copies.get(name, self.folder / name)
        if os.path.isfile(path) and path.resolve().is_relative_to(self.folder.resolve()):  # noqa: PTH113
            return path
        return None

    def brings_only(self, names: list[str]) -> bool:
        """Return True if the mod does nothing but bring some of these files."""
        return not self.does_more and {*self.copies, *self.downloads} <= set(names)


def carry_mods(recipe: dict[str, Any], flags: Flags, folder: Path, mounted: list[str]) -> Carried:
    """Find the files that a recipe's command names. `mounted` are the places of its volumes, which need no help."""
    mods = [_read_mod(name, folder) for name in items_of(recipe, "mods")]
    carried = Carried(flags)
    names = []
    for flag in _FILE_FLAGS:
        path = flags.get(flag) or ""
        if not _FILE_NAME.fullmatch(path) or any(path.startswith(f"{place}/") for place in mounted):
            continue
        name = posixpath.basename(path)
        names.append(name)
        found = next((file for mod in reversed(mods) if (file := mod.file(name))), None)  # a later mod overwrites
        if found:
            carried.notes.append(f"{name} is taken from {found}")
            _use_file(carried, flag, found)
        elif origin := _origin_of(name, mods, recipe):
            carried.missing[name] = origin
            # A file that a flag names by a relative path is looked for beside the registry, and mounted.
            carried.flags = carried.flags.then(flag, name)
        elif flag not in _TEMPLATE_FLAGS:  # the engine has its own note for a template
            carried.notes.append(f"its plug-in, {path}, is not on this machine: the image must have it")
    if carried.missing and any(mod.folder is None for mod in mods):
        carried.notes.append("its mods are not here: imported from a clone of its repository, it brings their files")

    carried.not_applied = [mod.name for mod in mods if not mod.brings_only(names)]
    changes = [without_secrets(change) for change in (*carried.not_applied, *items_of(recipe, "patches"))]
    if recipe.get("pre_exec"):
        changes.append("the recipe's pre_exec")
    for change in changes:
        carried.steps.append(f"Set image to one that has {change} applied")
    return carried


def _use_file(carried: Carried, flag: str, path: Path) -> None:
    """Give a flag a file of this machine. A template has a key, so that verdicts cover its text."""
    if flag in _TEMPLATE_FLAGS:
        carried.keys["chat_template_file"] = str(path)
        carried.flags = carried.flags.without(flag)
    else:
        carried.flags = carried.flags.then(flag, path)


def _origin_of(name: str, mods: list[_Mod], recipe: dict[str, Any]) -> str | None:
    """Return where the user can get a file, in words, or None if nothing but the image could have brought it."""
    for mod in mods:
        if name in mod.downloads:
            return f"from {without_secrets(mod.downloads[name])}"
    makers = [without_secrets(mod.name) for mod in mods if mod.does_more or name in mod.copies]
    makers += [key for key in ("patches", "pre_exec") if recipe.get(key)]
    if not makers:
        return None
    return f"the recipe gets it from {' or '.join(makers)}"


def _read_mod(name: str, recipe_folder: Path) -> _Mod:
    folder = _find_mod(name, recipe_folder)
    if folder is None:
        return _Mod(name)
    try:
        script = read_text_file(folder / "run.sh", "mod's script", MIB).unix_text
    except BadInput:
        return _Mod(name, folder)
    mod = _Mod(name, folder, does_more=False)
    for line in join_continued_lines(script).splitlines():
        if not _CHANGES_NOTHING.fullmatch(line.strip()) and not _take_file(mod, folder, line):
            mod.does_more = True
    return mod


def _find_mod(name: str, recipe_folder: Path) -> Path | None:
    for base in [recipe_folder, *recipe_folder.parents][:_LEVELS_UP]:
        for folder in (base / name, base / "mods" / name):
            if os.path.isfile(folder / "run.sh"):  # noqa: PTH113 - Path's raises on a long name
                return Path(os.path.normpath(folder))
    return None


def _take_file(mod: _Mod, folder: Path, line: str) -> bool:
    """Record the file that a line of a script copies or fetches, and return False if it does anything else."""
    if _SHELL_SYNTAX.search(line):
        return False
    try:
        program, *arguments = shlex.split(line, comments=True) or [""]
    except ValueError:
        return False
    operands = [word for word in arguments if not word.startswith("-")]
    if program == "cp" and len(operands) == 2:
        source = re.sub(r"^\$\{?\w*DIR\}?/", "", operands[0])  # a script names its own folder so
        name = posixpath.basename(operands[1])
        if not _FILE_NAME.fullmatch(name):  # it is copied into a folder
            name = posixpath.basename(source)
        mod.copies[name] = folder / source
        return "-packages/" not in operands[1]  # there it would replace a part of the engine
    if program in ("wget", "curl") and len(operands) == 1 and _URL.fullmatch(operands[0]):
        mod.downloads[posixpath.basename(operands[0])] = operands[0]
        return True
    return False
