"""One TOML table, checked against its type. Spellings that can mean only one thing are accepted."""

import re
import shlex
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
from msgspec import inspect as types

from orchestrator import settings
from orchestrator.errors import did_you_mean
from orchestrator.registry.source import Keys, Source
from orchestrator.registry.values import Table
from orchestrator.units import parse_count

_PACKAGED = "packaged:"
_TRUTH = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_FREE_TEXT = ("system_prompt",)
_COMMAND_LINES = ("extra_args", "cmake_args", "ssh_args")


@cache
def fields_of(table: type[Table]) -> dict[str, tuple[Any, list[types.Type]]]:
    """Each key's annotation, and the kinds of value that it takes."""
    fields = {}
    for field in msgspec.structs.fields(table):
        info = types.type_info(field.type)
        fields[field.name] = (field.type, list(info.types) if isinstance(info, types.UnionType) else [info])
    return fields


def check_table(source: Source, keys: Keys, raw: object, table: type[Table]) -> dict[str, Any]:
    """The keys that `raw` sets, with typed values. Inner tables stay dicts, so that they can be merged."""
    if not isinstance(raw, dict):
        raise source.error(keys, "wrong_type", f"{keys[-1]} must be a table.", f"Write it as [{'.'.join(keys)}].")
    fields = fields_of(table)
    for key in raw:
        if key not in fields:
            raise source.error((*keys, key), "unknown_key", f"unknown key {key}.", did_you_mean(key, fields))
    return {key: _check_value(source, (*keys, key), value, *fields[key]) for key, value in raw.items()}


def local_path(text: str, folder: Path) -> Path:
    """A path as typed in the registry, on whichever system it was typed."""
    if text.startswith(_PACKAGED):
        return settings.DATA_DIR / text.removeprefix(_PACKAGED)
    path = Path(PureWindowsPath(text).as_posix() if "\\" in text else text)
    try:
        return folder / path.expanduser()
    except RuntimeError:  # ~nobody
        return folder / path


def _check_value(source: Source, keys: Keys, value: Any, annotation: Any, kinds: list[types.Type]) -> Any:
    if isinstance(kinds[0], types.StructType) and issubclass(kinds[0].cls, Table):
        if keys[-1] == "speculative" and isinstance(value, str | bool):
            value = {"method": value}
        return check_table(source, keys, value, kinds[0].cls)
    if isinstance(value, str) and keys[-1] not in _FREE_TEXT + _COMMAND_LINES:
        source.refuse_escapes(keys, value)
    try:
        return msgspec.convert(
            _respell(keys[-1], value, kinds), annotation, dec_hook=lambda _, text: _path(text, source.path.parent)
        )
    except ValueError as error:
        choices = [str(choice) for kind in kinds if isinstance(kind, types.LiteralType) for choice in kind.values]
        reason = str(error).replace(" | null", "").replace("`", "")
        hint = did_you_mean(str(value), choices) if choices else f"{reason[0].upper()}{reason[1:]}."
        raise source.error(keys, "wrong_type", f"{keys[-1]} cannot be {repr(value)[:80]}.", hint) from None


def _path(text: object, folder: Path) -> Path:
    if not isinstance(text, str):
        raise ValueError("expected a path in quotes")
    return local_path(text, folder)


def _respell(key: str, value: Any, kinds: list[types.Type]) -> Any:
    for kind in kinds:
        match kind, value:
            case types.LiteralType(), bool():
                return "on" if value else "off"
            case types.LiteralType(values=choices), str():
                word = value.strip().lower()
                word = ("off", "on")[_TRUTH[word]] if word in _TRUTH else word
                if word in choices:
                    return word
            case types.BoolType(), str():
                return _TRUTH.get(value.lower(), value)
            case types.IntType(), str() if len(kinds) <= 2 or re.match(r"-?\d", value):
                return parse_count(value)
            case types.FloatType(), str():
                return float(value)
            case types.VarTupleType(), str():
                return _split_command_line(value) if key in _COMMAND_LINES else [value]
            case types.VarTupleType(), list():
                return [str(item) if type(item) in (int, float) else item for item in value]
            case types.DictType(), dict():
                return {name: str(item) if type(item) in (int, float) else item for name, item in value.items()}
    return value


def _split_command_line(text: str) -> list[str]:
    # A backslash inside a word belongs to a Windows path; one before a quote or a space is the shell's.
    words = shlex.shlex(text.replace("\\\n", " "), posix=True)
    words.whitespace_split, words.commenters = True, ""
    if re.search(r"\\\w", text):
        words.escape = ""
    return list(words)
