"""What a user wrote in a registry or after --set: its syntax, the line of each key, and the type of each value.

A spelling that can mean only one thing is accepted, such as "128K" for 131072.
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
from orchestrator.registry.schema import EngineSettings, GateSettings, Table, Vocabulary, is_alias
from orchestrator.units import MIB, parse_count

MAX_REGISTRY_BYTES = 1 * MIB
MAX_DEPTH = 64  # leaves room for the longest name, which can have 50 dotted parts
TOO_DEEP = f"this is nested over {MAX_DEPTH} levels deep."
TOO_DEEP_HINT = "Use fewer dots in the key, or fewer brackets in the value."
IMAGE = re.compile(r"\w[\w.:/-]*(?:@sha256:[0-9a-f]{64})?", re.ASCII)

_KEY = r"""(?:[\w+-]++|"[^"]*+"|'[^']*+')"""
_DOTTED_KEY = rf"{_KEY}(?:\s*+\.\s*+{_KEY})*+"
_HEADER = re.compile(rf"\s*\[\s*({_DOTTED_KEY})\s*\]\s*(?:#|$)")
_ASSIGNMENT = re.compile(rf"\s*({_DOTTED_KEY})\s*=")
_OVERLONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_DEPTH}}}")
# An unclosed string runs to the end of its line or of the file, so that a broken file is scanned only once.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\"]|"(?!""))*+"{0,5}|"(?:\\.|[^"\\\n])*+"?|'''
    r"""'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*?$""",
    re.DOTALL | re.MULTILINE,
)
_CURLY_QUOTE_OR_NO_BREAK_SPACE = re.compile("[\u201c\u201d\u2018\u2019\u00a0]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
_ORIGIN = re.compile(r"\*|[a-z][\w+.-]*://[\w.:\[\]-]+")
_VOLUME = re.compile(r"\w[\w.-]+", re.ASCII)
_WINDOWS_PATH = re.compile(r"""(?:^|[\s"=])(?:[A-Za-z]:|\.{1,2})\\\w""")
_BACKSLASH_HINT = r"In double quotes a backslash starts an escape. Use single quotes: 'C:\models\new.gguf'"
_PACKAGED_PREFIX = "packaged:"
_BOOLEANS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_SWITCH_WORDS = {True: "on", False: "off"}
_COMMAND_LINE_KEYS = ("extra_args", "cmake_args", "ssh_args", "container_args")
_MULTI_LINE_KEYS = ("system_prompt", *_COMMAND_LINE_KEYS)

Keys = tuple[str, ...]  # the way to a value, such as ("models", "qwen3-8b", "ctx_size")


class Source:
    """A Source is the text of a registry. It parses that text, and says on which line a key stands."""

    def __init__(self, path: Path, text: str | None = None) -> None:
        if text is None:
            text = read_text_file(path, "registry", MAX_REGISTRY_BYTES).unix_text
        self.path = path
        self.text = text
        if line := line_of_overlong_key(text):
            raise BadInput(Cause.BAD_TOML, f"{path}:{line}: {TOO_DEEP}", TOO_DEEP_HINT)

        self._written_keys = _keys_with_lines(text)
        self._lines: dict[Keys, int] = {}
        for keys, line in reversed(self._written_keys):  # backwards, so that the first mention wins
            for length in range(1, len(keys)):
                self._lines[keys[:length]] = line
        self._lines.update(reversed(self._written_keys))

    def parse(self) -> dict[str, Any]:
        """Return the registry as plain values. Raise if it is not valid TOML."""
        try:
            document = tomllib.loads(self.text)
        except (ValueError, RecursionError):
            document = self._parse_with_tomlkit()
        if keys := keys_nested_too_deep(document):
            raise self.error(keys, Cause.BAD_TOML, TOO_DEEP, TOO_DEEP_HINT)
        return document

    def line(self, keys: Keys) -> int:
        """Return the line of a key, or else of the nearest table around it."""
        while keys and keys not in self._lines:
            keys = keys[:-1]
        return self._lines.get(keys, 1)

    def where(self, keys: Keys) -> str:
        """Return the place of a key, such as "models.toml:12"."""
        return f"{self.path.name}:{self.line(keys)}"

    def error(self, keys: Keys, cause: Cause, message: str, hint: str) -> BadInput:
        """Return an error that starts with the path and line of a key."""
        return BadInput(cause, f"{self.path}:{self.line(keys)}: {message}", hint)

    def _parse_with_tomlkit(self) -> dict[str, Any]:
        """Parse with tomlkit, which is several times slower, but reads TOML 1.1 and gives the line of a mistake."""
        import tomlkit
        from tomlkit.exceptions import ParseError, TOMLKitError

        try:
            return tomlkit.parse(self.text).unwrap()
        except (TOMLKitError, RecursionError) as error:
            self._require_no_duplicate()
            line = error.line if isinstance(error, ParseError) else 1
            reason = str(error).rsplit(" at line ", 1)[0]
            message = f"{self.path}:{line}: this is not valid TOML: {reason}."
            raise BadInput(Cause.BAD_TOML, message, self._syntax_hint(line)) from None

    def _require_no_duplicate(self) -> None:
        """Raise if a key is written twice. tomlkit notices that too, but does not say where the first one is."""
        for keys, line in self._written_keys:
            if line != self._lines[keys]:
                message = f"{self.path}:{line}: {'.'.join(keys)} is already defined on line {self._lines[keys]}."
                raise BadInput(Cause.DUPLICATE, message, "Remove or rename one of them.") from None

    def _syntax_hint(self, line: int) -> str:
        text = "".join(self.text.split("\n")[line - 1 : line]).strip()[:200]
        if "\\" in text:
            return _BACKSLASH_HINT
        if _CURLY_QUOTE_OR_NO_BREAK_SPACE.search(text):
            return "Retype its curly quotes or no-break spaces as plain ones."
        return f"Correct the line: {text}"


class Checker(msgspec.Struct, frozen=True):
    """A Checker holds the keys and values that a user wrote to the types in `schema.py`."""

    vocabulary: Vocabulary
    folder: Path  # where relative paths start
    error: Callable[[Keys, Cause, str, str], BadInput]  # given the keys, a cause, a message and a hint
    commas_make_lists: bool = False

    def table(self, keys: Keys, raw: object, table: type[Table]) -> dict[str, Any]:
        """Return the keys that `raw` sets, with typed values. Inner tables stay dicts, so that they can be merged."""
        if not isinstance(raw, dict):
            raise self.error(keys, Cause.WRONG_TYPE, f"{keys[-1]} must be a table.", f"Write it as [{'.'.join(keys)}].")
        for key in raw:
            if key not in fields_of(table):
                hint = did_you_mean(key, fields_of(table))
                raise self.error((*keys, key), Cause.UNKNOWN_KEY, f"unknown key {key}.", hint)
        return {key: self._value((*keys, key), value, table) for key, value in raw.items()}

    def _value(self, keys: Keys, value: Any, table: type[Table]) -> Any:
        """Return the typed value of one key of a table."""
        if value is None:  # TOML cannot say this: it is how --set takes a key away
            return None
        key = keys[-1]
        annotation, kinds = fields_of(table)[key]
        if isinstance(kinds[0], types.StructType) and issubclass(kinds[0].cls, Table):
            if key == "speculative" and isinstance(value, str | bool):
                value = {"method": value}
            return self.table(keys, value, kinds[0].cls)

        # A Windows path such as "D:\new\test.gguf" is valid TOML, with a line feed and a tab in it.
        if isinstance(value, str) and key not in _MULTI_LINE_KEYS and _CONTROL_CHARACTER.search(value):
            raise self.error(keys, Cause.BAD_VALUE, f"{key} holds a control character.", _BACKSLASH_HINT)
        if table is EngineSettings and key == "kind":
            return self._one_of(keys, value, self.vocabulary.engine_sources)
        if table is GateSettings and key == "corpus":
            return self._one_of(keys, value, self.vocabulary.corpora)

        typed = self._convert(keys, value, annotation, kinds)
        if key == "image" and not IMAGE.fullmatch(typed):
            hint = "Give a tag, an id or NAME@sha256:DIGEST."
            raise self.error(keys, Cause.BAD_ENGINE, f"{typed!r} is not the name of an image.", hint)
        if key == "allowed_origins":
            return tuple(self._origin(keys, text) for text in typed)
        if key == "aliases":
            return tuple(self._alias(keys, text) for text in typed)
        if key == "mounts":
            return tuple(self._mount(keys, text) for text in typed)
        if isinstance(typed, dict):
            return value | typed  # keeps the None of a variable that --set takes away
        return typed

    def _convert(self, keys: Keys, value: Any, annotation: Any, kinds: list[types.Type]) -> Any:
        """Return a value as the annotated type, or raise with the values that the key takes."""
        key = keys[-1]
        is_list = isinstance(kinds[0], types.VarTupleType) and key not in _COMMAND_LINE_KEYS
        if is_list and self.commas_make_lists and isinstance(value, str):
            value = [item.strip() for item in value.split(",")]
        try:
            return msgspec.convert(_respell(key, value, kinds), annotation, dec_hook=self._path)
        except ValueError as error:
            raise self._wrong_type(keys, value, _type_hint(value, kinds, error)) from None

    def _alias(self, keys: Keys, text: str) -> str:
        if not is_alias(text):
            hint = "Give each name by itself, with no comma in it, no dash before it and no space around it."
            raise self.error(keys, Cause.BAD_VALUE, f"{text!r} cannot be an alias.", hint)
        return text

    def _origin(self, keys: Keys, text: str) -> str:
        """Return a page's origin as a browser spells it."""
        origin = text.strip().removesuffix("/").lower()
        if not _ORIGIN.fullmatch(origin):
            hint = 'Write it like "https://chat.example.com", with no path; "*" is every page.'
            raise self.error(keys, Cause.BAD_VALUE, f"{text!r} is not the origin of a web page.", hint)
        return origin

    def _mount(self, keys: Keys, text: str) -> str:
        """Return a mount as --volume takes it. A path alone is mounted in its own place, read-only."""
        source, *place_and_mode = text.split(":")
        has_relative_place = bool(place_and_mode) and not place_and_mode[0].startswith("/")
        if not source or len(place_and_mode) > 2 or has_relative_place:
            hint = "Write PATH, or PATH:/PLACE with :ro if it is not to be written to."
            raise self.error(keys, Cause.BAD_VALUE, f"{text!r} is not a mount.", hint)

        if place_and_mode and _VOLUME.fullmatch(source) and not (self.folder / source).exists():
            return text  # a volume, which the runtime knows by its name
        path = os.path.normpath(local_path(source, self.folder))
        if not place_and_mode:
            return f"{path}:{path}:ro"
        return ":".join([path, *place_and_mode])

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


def packaged_registry(halo: bool) -> Path:
    """Return the path of one of the two registries that we ship."""
    name = "models.halo.toml" if halo else "models.toml"
    in_a_wheel = settings.DATA_DIR / name
    if in_a_wheel.exists():
        return in_a_wheel
    return settings.DATA_DIR.parents[1] / name  # in a checkout they lie at the top


@cache
def fields_of(table: type[Table]) -> dict[str, tuple[Any, list[types.Type]]]:
    """Return the annotation of each key of a table, and the kinds of value that the key takes."""
    fields = {}
    for field in msgspec.structs.fields(table):
        info = types.type_info(field.type)
        kinds = getattr(info, "types", [info])  # only a union has `types`
        fields[field.name] = (field.type, list(kinds))
    return fields


def local_path(text: str, folder: Path) -> Path:
    """Return the path that a registry in `folder` means by this text, on whichever system it was typed."""
    if text.startswith(_PACKAGED_PREFIX):
        return settings.DATA_DIR / text.removeprefix(_PACKAGED_PREFIX)
    if "\\" in text:
        text = PureWindowsPath(text).as_posix()
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:  # ~NAME, where there is no such user
        return folder / text


def split_command_line(text: str, *, keep_backslashes: bool = False) -> list[str]:
    """Split a command line into words. Raise ValueError if a quote is never closed.

    The rules are those of a POSIX shell, or those of Windows if the text has a Windows path. With `keep_backslashes`
    they are POSIX's, except that a backslash escapes nothing.
    """
    is_for_windows = not keep_backslashes and _WINDOWS_PATH.search(text)
    if is_for_windows:
        text = re.sub(r'\\(?!")', r"\\\\", text)  # there a backslash escapes only a double quote
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.whitespace += "\N{NO-BREAK SPACE}"  # which a command gets when it is pasted from a web page
    lexer.commenters = ""
    if is_for_windows:
        lexer.quotes = '"'
    if keep_backslashes:
        lexer.escape = ""
    return list(lexer)


def comments_in(text: str) -> list[re.Match[str]]:
    """Return the comments in TOML text. A # inside a string starts none."""
    return [match for match in _STRING_OR_COMMENT.finditer(text) if match[0].startswith("#")]


def line_of_overlong_key(text: str) -> int | None:
    """Return the line of the first key in TOML text that has too many dotted parts.

    This is asked before parsing, since the parser's time grows with the square of the number of parts.
    """
    bare_text = _STRING_OR_COMMENT.sub(lambda match: "_" + _line_ends_of(match[0]), text)
    if key := _OVERLONG_KEY.search(bare_text):
        return bare_text.count("\n", 0, key.start()) + 1
    return None


def keys_nested_too_deep(value: object, keys: Keys = ()) -> Keys:
    """Return the way to the first value that lies deeper than MAX_DEPTH in tables and lists, or () if none does."""
    if len(keys) > MAX_DEPTH:
        return keys
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            if deep_keys := keys_nested_too_deep(inner, (*keys, str(key))):
                return deep_keys
    return ()


def _keys_with_lines(text: str) -> list[tuple[Keys, int]]:
    """Return the full keys of each header and assignment, with its line. Neither TOML parser keeps positions."""
    # The lines of a multi-line string could pass for keys, so only their ends are kept.
    text = _STRING_OR_COMMENT.sub(lambda match: _line_ends_of(match[0]) or match[0], text)
    written = []
    table: Keys = ()
    for number, line in enumerate(text.split("\n"), start=1):
        if header := _HEADER.match(line):
            table = _split_key(header[1])
            written.append((table, number))
        elif assignment := _ASSIGNMENT.match(line):
            written.append((table + _split_key(assignment[1]), number))
    return written


def _split_key(dotted_key: str) -> Keys:
    return tuple(part.strip("\"'") for part in re.findall(_KEY, dotted_key))


def _line_ends_of(text: str) -> str:
    return "\n" * text.count("\n")


def _respell(key: str, value: Any, kinds: list[types.Type]) -> Any:
    """Return a value as its type spells it, such as 131072 for "128K" and "on" for true."""
    for kind in kinds:
        match kind, value:
            case types.LiteralType(), bool():
                return _SWITCH_WORDS[value]
            case types.LiteralType(values=choices), str():
                word = value.strip().lower()
                if word in _BOOLEANS:
                    word = _SWITCH_WORDS[_BOOLEANS[word]]
                if word in choices:
                    return word
            case types.BoolType(), str():
                return _BOOLEANS.get(value.lower(), value)
            case types.IntType(), str():
                may_be_a_word = len(kinds) > 2  # the key takes something besides a number and None, such as "auto"
                if not may_be_a_word or re.match(r"-?\d", value):
                    return parse_count(value)
            case types.FloatType(), str():
                return float(value)
            case types.StrType(), str():
                return value
            case types.VarTupleType(), str() if key in _COMMAND_LINE_KEYS:
                # A backslash inside a word belongs to a Windows path. One before a quote or a space is the shell's.
                has_a_path = re.search(r"\\\w", value) is not None
                return split_command_line(value.replace("\\\n", " "), keep_backslashes=has_a_path)
            case types.VarTupleType(), str():
                return [value]
            case types.VarTupleType(), list():
                return [_numbers_as_text(item) for item in value]
            case types.DictType(), dict():
                return {name: _numbers_as_text(item) for name, item in value.items() if item is not None}
    return value


def _numbers_as_text(value: object) -> object:
    if isinstance(value, dict):
        return {name: _numbers_as_text(inner) for name, inner in value.items()}
    if type(value) in (int, float):  # isinstance would take in true and false
        return str(value)
    return value


def _type_hint(value: object, kinds: list[types.Type], error: ValueError) -> str:
    """Return the fix for a value of the wrong type: the nearest word that the key takes, or else msgspec's reason."""
    choices: list[str] = []
    for kind in kinds:
        if isinstance(kind, types.LiteralType):
            choices.extend(map(str, kind.values))
    if choices:
        return did_you_mean(str(value), choices)
    reason = str(error).replace(" | null", "").replace("`", "")
    return f"{reason[0].upper()}{reason[1:]}."
