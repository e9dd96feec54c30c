"""The registry as a TOML file: its syntax, and the line on which each key stands.

Keys and values, checked against their types. Spellings that can mean only one thing are accepted.
"""

import os
import re
import shlex
import tomllib
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
from msgspec import inspect as types

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.files import read_text_file
from orchestrator.registry.schema import EngineSettings, GateSettings, Table, Vocabulary
from orchestrator.settings import DATA_DIR
from orchestrator.units import MIB, parse_count

MAX_REGISTRY_BYTES = 1 * MIB

Keys = tuple[str, ...]

_KEY = r"""(?:[\w+-]+|"[^"]*"|'[^']*')"""
_DOTTED = rf"{_KEY}(?:\s*\.\s*{_KEY})*"
_HEADER = re.compile(rf"\s*\[\s*({_DOTTED})\s*\]\s*(?:#.*)?$")
_ASSIGNMENT = re.compile(rf"\s*({_DOTTED})\s*=")
# An unclosed string runs to the end of its line or of the file, so that a broken file is scanned only once.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\"]|"(?!""))*+"{0,5}|"(?:\\.|[^"\\\n])*+"?|'''
    r"""'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*?$""",
    re.DOTALL | re.MULTILINE,
)
BACKSLASH_HINT = r"In double quotes a backslash starts an escape. Use single quotes: 'C:\models\new.gguf'"


def packaged_registry(halo: bool) -> Path:
    name = "models.halo.toml" if halo else "models.toml"
    # A wheel carries the repository's two registries as package data.
    return next(path for path in (DATA_DIR / name, DATA_DIR.parents[1] / name) if path.exists())


def comments_in(text: str) -> list[re.Match[str]]:
    return [found for found in _STRING_OR_COMMENT.finditer(text) if found[0].startswith("#")]


def _without_long_strings(text: str) -> str:
    """Return the text with only the line ends of each multi-line string, whose lines could pass for keys."""
    return _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n") or found[0], text)


class Source:
    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.text = read_text_file(path, "registry", MAX_REGISTRY_BYTES).unix_text if text is None else text
        self._duplicate: str | None = None
        self._lines: dict[Keys, int] = {}
        self._index_lines()

    def parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except (ValueError, RecursionError):
            return self._parse_with_tomlkit()

    def _parse_with_tomlkit(self) -> dict[str, Any]:
        """Several times slower, but it reads TOML 1.1 and says on which line a mistake is."""
        import tomlkit
        from tomlkit.exceptions import ParseError, TOMLKitError

        try:
            return tomlkit.parse(self.text).unwrap()
        except (TOMLKitError, RecursionError) as error:
            if self._duplicate:
                raise BadInput(Cause.DUPLICATE, self._duplicate, "Remove or rename one of them.") from None
            line = error.line if isinstance(error, ParseError) else 1
            text = "".join(self.text.split("\n")[line - 1 : line]).strip()[:200]
            hint = f"Correct the line: {text}"
            if "\\" in text:
                hint = BACKSLASH_HINT
            elif re.search("[\u201c\u201d\u2018\u2019\u00a0]", text):
                hint = "Retype its curly quotes or no-break spaces as plain ones."
            reason = str(error).rpartition(" at line ")[0] or str(error)
            raise BadInput(Cause.BAD_TOML, f"{self.path}:{line}: this is not valid TOML: {reason}.", hint) from None

    def line(self, keys: Keys) -> int:
        """The line of a key, or of the nearest table around it."""
        return next((self._lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self._lines), 1)

    def where(self, keys: Keys) -> str:
        return f"{self.path.name}:{self.line(keys)}"

    def error(self, keys: Keys, cause: Cause, message: str, hint: str) -> BadInput:
        return BadInput(cause, f"{self.path}:{self.line(keys)}: {message}", hint)

    def _index_lines(self) -> None:
        # tomlkit keeps no positions, and reports a duplicate without saying where the first one was.
        table: Keys = ()
        defined: dict[Keys, int] = {}
        for number, line in enumerate(_without_long_strings(self.text).split("\n"), 1):
            header = _HEADER.match(line)
            match = header or _ASSIGNMENT.match(line)
            if not match:
                continue
            keys = tuple(key.strip("\"'") for key in re.findall(_KEY, match[1]))
            if header:
                table = keys
            else:
                keys = table + keys
            if keys in defined and not self._duplicate:
                self._duplicate = f"{self.path}:{number}: {'.'.join(keys)} is already defined on line {defined[keys]}."
            defined.setdefault(keys, number)
            for length in range(1, len(keys) + 1):
                self._lines.setdefault(keys[:length], number)
        self._lines |= defined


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
