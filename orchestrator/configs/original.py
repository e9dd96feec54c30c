"""What another tool's file says, in one shape for every format, and the safe ways to read its YAML and its commands.

Such a file may come from anywhere. So its size is bounded, no YAML tag is obeyed, and no shell is ever run.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.engines.flags import not_importable
from orchestrator.errors import BadInput
from orchestrator.files import read_text_file
from orchestrator.registry.source import split_command_line
from orchestrator.units import MIB

ANY_PORT = "0"  # stands for a port that the other tool would choose
# This is how llama-swap names a variable. A secret one is left in this form, so that its value is never read.
VARIABLE_REFERENCE = re.compile(r"\$\{env\.(\w+)\}")

_MAX_MODELS = 500
_MAX_VALUE_LENGTH = 65_536
_MAX_YAML_DEPTH = 40
_MAX_YAML_SIZE = 16_000_000  # in characters, with every alias written out
_SIZE_OF_A_NODE = 50
_MERGE_TAG = "tag:yaml.org,2002:merge"
_NULL_TAG = "tag:yaml.org,2002:null"
_MAX_CONFIG_BYTES = 1 * MIB
_HINTS_FOR_PASTED_YAML = {
    "^```": "Take out the lines of backticks around it.",
    "\N{NO-BREAK SPACE}": "It has no-break spaces, as text from a web page does. Replace them with plain ones.",
    "^ *\t": "Indent with spaces, and not with tabs.",
}
_KIND_NAMES: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}
_LINE_CONTINUATION = re.compile(r"\\[ \t]*(?:\n|$)")

T = TypeVar("T")


class Original(Struct, frozen=True, kw_only=True):
    """An Original is one server, as the other tool would have started it."""

    name: str
    words: list[str]
    env: dict[str, str] = {}
    image: str | None = None  # the container image in which the words run
    container_options: list[str] = []  # those of `docker run`, for that image
    keys: dict[str, Any] = {}  # registry keys that are not on its command line
    needs: dict[str, Any] = {}  # its entry's `needs` table, for what we cannot carry
    api_key: str | None = None  # a key of its own that is not on its command line
    router_key: str | None = None  # a key that its router asked of every client
    fenced_by: list[str] = []  # the settings that limited who could reach it, whatever address it listened on
    from_env_files: list[str] = []  # the variables that it got from files, which other programs may share
    served_names: list[str] = []  # the names under which its router offered it to clients
    has_twin: bool = False
    twin_names: list[str] = []  # the same for its twin
    inherited: dict[str, str] | None = None  # the variables that it has besides `env`; None stands for our own
    has_any_runtime: bool = False  # its `docker run` is our spelling of a file that podman could run as well
    notes: list[str] = []
    left_out: list[str] = []  # its settings for which a registry has no place


class Skipped(Struct, frozen=True):
    """This holds a model that could not be imported or exported, and the reason."""

    name: str
    reason: str

    @classmethod
    def by(cls, name: str, error: BadInput) -> "Skipped":
        """Return a Skipped whose reason is the message and the hint of an error."""
        return cls(name, f"{error.message} {error.hint or ''}".strip())


class Config(Struct, frozen=True):
    """A Config is another tool's whole file: its format, its servers, and the settings that we do not take over."""

    format: str
    entries: list[Original | Skipped]
    left_out: list[str] = []


def read_each(tables: Mapping[str, Any], read: Callable[[str, Any], Original]) -> list[Original | Skipped]:
    """Read each model's table. A bad one is skipped, and the others are still read."""
    if len(tables) > _MAX_MODELS:
        raise BadInput(Cause.TOO_LARGE, f"The file has over {_MAX_MODELS} models.", "Split it.")
    originals: list[Original | Skipped] = []
    for name, table in tables.items():
        try:
            originals.append(read(name, table))
        except BadInput as error:
            originals.append(Skipped.by(name, error))
    return originals


def entry_name(text: str) -> str:
    """Return the nearest name to this text that a registry allows."""
    name = re.sub(r"[^\w.+-]+", "-", text).strip("-.+")
    return name[:80] or "model"


def read_config_text(path: Path) -> str:
    """Return the text of another tool's file."""
    return read_text_file(path, "configuration", _MAX_CONFIG_BYTES).unix_text


def is_true(value: object) -> bool:
    """Return True if a YAML value is true to the tools that are written in Go, such as compose and llama-swap."""
    return str(value).lower() in ("true", "yes", "on", "y")


def not_a_config(problem: str, hint: str | None = None) -> BadInput:
    """Return the error for a file of which nothing can be imported."""
    return BadInput(Cause.BAD_CONFIG, f"{problem}.", hint or "Correct the file, or check that it is the right one.")


# YAML


def read_yaml(text: str) -> Any:
    """Return a YAML document as dicts and lists, with every scalar left as the text that was typed."""
    try:
        _require_bounded_yaml(text)
        documents = [_plain_value(node) for node in yaml.compose_all(text, yaml.SafeLoader)]
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two are from an escape such as \U99999999
        mark = getattr(error, "problem_mark", None)
        place = f"Line {mark.line + 1}" if mark else "The file"
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise not_a_config(f"{place} is not YAML: {problem}", _hint_for_pasted(text)) from None

    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise not_a_config("The file holds several YAML documents", "Put each in a file of its own.")
    if not documents:
        return None
    return documents[0]


def field(table: dict[str, Any], key: str, kind: type[T]) -> T:
    """Return a value of a YAML mapping, or an empty one if it is not there. Raise if it is of another kind."""
    value = table.get(key) or kind()
    if not isinstance(value, kind):
        hint = _hint_for_pasted(value) if isinstance(value, str) else None
        raise not_importable(f"its {key} is not {_KIND_NAMES[kind]}", hint)
    return value


def _hint_for_pasted(text: str) -> str | None:
    """Return the fix for YAML that was damaged by being pasted, if it shows a sign of that."""
    for sign, hint in _HINTS_FOR_PASTED_YAML.items():
        if re.search(sign, text, re.MULTILINE):
            return hint
    return None


class _OpenCollection(Struct):
    """This holds what is known of a YAML mapping or list whose end has not been reached."""

    anchor: str | None
    size_before: int  # of the document, where this collection began
    depth_reached: int  # by anything inside it so far


def _require_bounded_yaml(text: str) -> None:
    """Raise if a document would be too deep or too large with its aliases written out.

    This goes by the parser's events, so that nothing has been built or has recursed yet.
    """
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and the height of each anchor's value
    stack = [_OpenCollection(None, 0, 0)]  # the document, and then each collection around the current event
    size = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        depth = len(stack) - 1
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            stack.append(_OpenCollection(event.anchor, size, depth))
            anchors.pop(event.anchor, None)
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = stack.pop()
            anchors[ended.anchor] = (size - ended.size_before, ended.depth_reached - depth + 1)
            depth = ended.depth_reached
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (len(event.value), 0)
            size += len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise not_a_config(f"Line {line} uses *{event.anchor}, which is not complete before it")
            alias_size, alias_height = anchors[event.anchor]
            size += alias_size
            depth += alias_height
        stack[-1].depth_reached = max(stack[-1].depth_reached, depth)
        size += _SIZE_OF_A_NODE

        if depth > _MAX_YAML_DEPTH:
            raise not_a_config(f"Line {line} is nested over {_MAX_YAML_DEPTH} deep")
        if size > _MAX_YAML_SIZE:
            raise not_a_config(f"Line {line} makes the file too large, with its aliases written out")


def _plain_value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_plain_value(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _plain_mapping(node)
    if node.tag == _NULL_TAG:
        return None
    return node.value


def _plain_mapping(node: yaml.MappingNode) -> dict[str, Any]:
    """Return a mapping, in which its own keys win over those that `<<` merges in."""
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, inner in node.value:
        line = key.start_mark.line + 1
        value = _plain_value(inner)
        if key.tag == _MERGE_TAG:
            sources = value if isinstance(value, list) else [value]
            for source in sources:
                if not isinstance(source, dict):
                    raise not_a_config(f"Line {line} merges something that is not a mapping")
                merged = source | merged
        elif not isinstance(key, yaml.ScalarNode):
            raise not_a_config(f"Line {line} has a key in braces or brackets", "Put the value in quotes.")
        elif own.get(key.value, value) != value:
            raise not_a_config(f"Line {line} gives {key.value} a second time, with another value")
        else:
            own[key.value] = value
    return merged | own


# Commands


def command_words(text: str) -> list[str]:
    """Return the words of a command that is run with no shell, so that only its quotes mean anything."""
    require_short(text)
    try:
        return split_command_line(text)
    except ValueError:
        raise not_importable("its command has a quote that is never closed") from None


def join_continued_lines(text: str) -> str:
    """Join each line that ends in a backslash to the next."""
    return _LINE_CONTINUATION.sub(" ", text)


def substitute(pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str], text: str) -> str:
    """Do what `re.sub` does, but raise before the text can grow out of bounds."""
    result = ""
    position = 0
    for match in pattern.finditer(text):
        result += text[position : match.start()] + replacement(match)
        require_short(result)
        position = match.end()
    result += text[position:]
    require_short(result)
    return result


def require_short(text: str) -> None:
    """Raise if a value has grown out of bounds."""
    if len(text) > _MAX_VALUE_LENGTH:
        raise not_importable(
            f"it has a value of over {_MAX_VALUE_LENGTH:,} characters, once everything in it is expanded"
        )
