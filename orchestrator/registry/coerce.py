"""Keys and values, checked against their types. Spellings that can mean only one thing are accepted."""

import os
import re
import shlex
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
from msgspec import inspect as types

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.registry.schema import EngineSettings, GateSettings, Table, Vocabulary
from orchestrator.registry.source import BACKSLASH_HINT, Keys
from orchestrator.units import parse_count

_PACKAGED = "packaged:"
_TRUTH = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_SWITCH = {True: "on", False: "off"}
_FREE_TEXT = ("system_prompt",)
_COMMAND_LINES = ("extra_args", "cmake_args", "ssh_args", "container_args")
IMAGE = re.compile(r"\w[\w.:/-]*(?:@sha256:[0-9a-f]{64})?", re.ASCII)
_VOLUME = re.compile(r"\w[\w.-]+", re.ASCII)


@cache
def fields_of(table: type[Table]) -> dict[str, tuple[Any, list[types.Type]]]:
    """Each key's annotation, and the kinds of value that it takes."""
    fields = {}
    for field in msgspec.structs.fields(table):
        info = types.type_info(field.type)
        fields[field.name] = (field.type, list(getattr(info, "types", [info])))  # only a union has `types`
    return fields


class Checker(msgspec.Struct, frozen=True):
    """Checks what a user wrote, in a registry or after --set."""

    vocabulary: Vocabulary
    folder: Path  # where relative paths start
    error: Callable[[Keys, Cause, str, str], BadInput]  # given the keys, a cause, a message and a hint
    commas_make_lists: bool = False

    def table(self, keys: Keys, raw: object, table: type[Table]) -> dict[str, Any]:
        """The keys that `raw` sets, with typed values. Inner tables stay dicts, so that they can be merged."""
        if not isinstance(raw, dict):
            raise self.error(keys, Cause.WRONG_TYPE, f"{keys[-1]} must be a table.", f"Write it as [{'.'.join(keys)}].")
        for key in raw:
            if key not in fields_of(table):
                hint = did_you_mean(key, fields_of(table))
                raise self.error((*keys, key), Cause.UNKNOWN_KEY, f"unknown key {key}.", hint)
        return {key: self._value((*keys, key), value, table) for key, value in raw.items()}

    def _value(self, keys: Keys, value: Any, table: type[Table]) -> Any:
        key = keys[-1]
        annotation, kinds = fields_of(table)[key]
        if value is None:  # TOML cannot say this: it is how --set takes a key away
            return None
        if isinstance(kinds[0], types.StructType) and issubclass(kinds[0].cls, Table):
            if key == "speculative" and isinstance(value, str | bool):
                value = {"method": value}
            return self.table(keys, value, kinds[0].cls)
        if isinstance(value, str) and key not in _FREE_TEXT + _COMMAND_LINES and re.search(r"[\x00-\x1f]", value):
            # A Windows path such as "D:\new\test.gguf" is valid TOML, with a line feed and a tab in it.
            raise self.error(keys, Cause.BAD_VALUE, f"{key} holds a control character.", BACKSLASH_HINT)
        if (table, key) == (EngineSettings, "kind"):
            return self._one_of(keys, value, self.vocabulary.engine_sources)
        if (table, key) == (GateSettings, "corpus"):
            return self._one_of(keys, value, self.vocabulary.corpora)
        is_list = isinstance(kinds[0], types.VarTupleType) and key not in _COMMAND_LINES
        if is_list and self.commas_make_lists and isinstance(value, str):
            value = [item.strip() for item in value.split(",")]
        try:
            typed = msgspec.convert(_respell(key, value, kinds), annotation, dec_hook=self._path)
        except ValueError as error:
            choices = [str(choice) for kind in kinds if isinstance(kind, types.LiteralType) for choice in kind.values]
            reason = str(error).replace(" | null", "").replace("`", "")
            hint = did_you_mean(str(value), choices) if choices else f"{reason[0].upper()}{reason[1:]}."
            raise self._wrong_type(keys, value, hint) from None
        if key == "image" and not IMAGE.fullmatch(typed):
            raise self.error(
                keys, Cause.BAD_ENGINE, f"{typed!r} is no image.", "Give a tag, an id or NAME@sha256:DIGEST."
            )
        if key == "allowed_origins":
            return tuple(self._origin(keys, text) for text in typed)
        if key == "mounts":
            return tuple(self._mount(keys, text) for text in typed)
        return value | typed if isinstance(typed, dict) else typed  # a variable set to None stays so

    def _origin(self, keys: Keys, text: str) -> str:
        """Return a page's origin as a browser spells it."""
        origin = text.strip().removesuffix("/").lower()
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[\w.:\[\]-]+", origin):
            hint = 'Write it like "https://chat.example.com", with no path; "*" is every page.'
            raise self.error(keys, Cause.BAD_VALUE, f"{text!r} is not the origin of a web page.", hint)
        return origin

    def _mount(self, keys: Keys, text: str) -> str:
        """As --volume takes it. A path alone is mounted in its own place, read-only."""
        source, *rest = text.split(":")
        if not source or len(rest) > 2 or (rest and not rest[0].startswith("/")):
            hint = "Write PATH, or PATH:/PLACE with :ro if it is not to be written to."
            raise self.error(keys, Cause.BAD_VALUE, f"{text!r} is no mount.", hint)
        is_a_volume = rest and _VOLUME.fullmatch(source) and not (self.folder / source).exists()
        if not is_a_volume:
            source = os.path.normpath(local_path(source, self.folder))
        return ":".join([source, *(rest or (source, "ro"))])

    def _one_of(self, keys: Keys, value: object, names: Collection[str]) -> str:
        name = str(value).strip().lower()
        if name not in names:
            raise self._wrong_type(keys, value, did_you_mean(name, names))
        return name

    def _wrong_type(self, keys: Keys, value: object, hint: str) -> BadInput:
        return self.error(keys, Cause.WRONG_TYPE, f"{keys[-1]} cannot be {repr(value)[:80]}.", hint)

    def _path(self, _: type, text: object) -> Path:
        if not isinstance(text, str | Path):
            raise ValueError("expected a path in quotes")
        return local_path(str(text), self.folder)


def local_path(text: str, folder: Path) -> Path:
    """A path as typed in the registry, on whichever system it was typed."""
    if text.startswith(_PACKAGED):
        return settings.DATA_DIR / text.removeprefix(_PACKAGED)
    if "\\" in text:
        text = PureWindowsPath(text).as_posix()
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:  # ~nobody
        return folder / text


def _respell(key: str, value: Any, kinds: list[types.Type]) -> Any:
    """The value as its type spells it, such as 131072 for "128K" and "on" for true."""
    for kind in kinds:
        match kind, value:
            case types.LiteralType(), bool():
                return _SWITCH[value]
            case types.LiteralType(values=choices), str():
                word = value.strip().lower()
                if word in _TRUTH:
                    word = _SWITCH[_TRUTH[word]]
                if word in choices:
                    return word
            case types.BoolType(), str():
                return _TRUTH.get(value.lower(), value)
            case types.IntType(), str() if len(kinds) <= 2 or re.match(r"-?\d", value):  # else it may be a word
                return parse_count(value)
            case types.FloatType(), str():
                return float(value)
            case types.StrType(), str():
                return value
            case types.VarTupleType(), str():
                return _split_command_line(value) if key in _COMMAND_LINES else [value]
            case types.VarTupleType(), list():
                return list(map(_number_as_text, value))
            case types.DictType(), dict():
                return {name: _number_as_text(item) for name, item in value.items() if item is not None}
    return value


def _number_as_text(item: object) -> object:
    if isinstance(item, dict):
        return {name: _number_as_text(inner) for name, inner in item.items()}
    return str(item) if type(item) in (int, float) else item


def _split_command_line(text: str) -> list[str]:
    # A backslash inside a word belongs to a Windows path; one before a quote or a space is the shell's.
    words = shlex.shlex(text.replace("\\\n", " "), posix=True)
    words.whitespace_split, words.commenters = True, ""
    if re.search(r"\\\w", text):
        words.escape = ""
    return list(words)
