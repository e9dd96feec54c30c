"""What another tool's file says, in one shape for every format.

YAML from anywhere: bounded, with no tag obeyed, and every scalar left as the text that was typed.

Commands as text, split into words. No shell is ever asked.
"""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import yaml
from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.engines.flags import unusable
from orchestrator.errors import BadInput
from orchestrator.files import quoted
from orchestrator.secrets import is_secret

ANY_PORT = "0"  # in place of a port that the other tool would choose
MOST_MODELS = 500


class Original(Struct, frozen=True, kw_only=True):
    """One server, as it would have been started."""

    name: str
    words: list[str]
    env: dict[str, str] = {}
    image: str | None = None  # in which the words run
    keys: dict[str, Any] = {}  # registry keys that are not on its command line
    key: str | None = None  # an API key that its router asked of every client
    has_twin: bool = False
    left_out: list[str] = []


class Skipped(Struct, frozen=True):
    name: str
    reason: str

    @classmethod
    def by(cls, name: str, error: BadInput) -> "Skipped":
        return cls(name, f"{error.message} {error.hint or ''}".strip())


class Config(Struct, frozen=True):
    format: str
    entries: list[Original | Skipped]
    left_out: list[str] = []


def read_each(tables: Mapping[str, Any], read: Callable[[str, Any], Original]) -> list[Original | Skipped]:
    """One bad entry costs only itself."""
    if len(tables) > MOST_MODELS:
        raise BadInput(Cause.TOO_LARGE, f"The file has over {MOST_MODELS} models.", "Split it.")
    entries: list[Original | Skipped] = []
    for name, table in tables.items():
        try:
            entries.append(read(name, table))
        except BadInput as error:
            entries.append(Skipped.by(name, error))
    return entries


def entry_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).strip("-.+")[:80] or "model"


def not_a_config(problem: str, hint: str = "Correct the file, or check that it is the right one.") -> BadInput:
    return BadInput(Cause.BAD_CONFIG, f"{problem}.", hint)


T = TypeVar("T")

_DEEPEST = 40
_MOST_EXPANDED = 16_000_000  # in characters, with every alias written out
_COST_OF_A_NODE = 50
_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"
_KINDS: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}


def read_yaml(text: str) -> Any:
    try:
        _require_bounded(text)
        documents = [_plain(node) for node in yaml.compose_all(text, yaml.SafeLoader)]
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two are from an escape such as \\U99999999
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise not_a_config(f"{f'Line {mark.line + 1}' if mark else 'The file'} is not YAML: {problem}") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise not_a_config("The file holds several YAML documents", "Put each in a file of its own.")
    return documents[0] if documents else None


def field(table: dict[str, Any], key: str, kind: type[T]) -> T:
    """Empty if it is not there."""
    value = table.get(key) or kind()
    if not isinstance(value, kind):
        raise unusable(f"its {key} is not {_KINDS[kind]}")
    return value


def _require_bounded(text: str) -> None:
    """Goes by the parser's events, so that nothing has been built or has recursed yet."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and the height of each
    parents: list[tuple[str | None, int]] = []  # the anchor of each, and the size so far where it began
    deepest = [0]  # for the document, and then for each parent
    size = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        line = f"Line {event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append((event.anchor, size))
            deepest.append(len(parents))
            anchors.pop(event.anchor, None)
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = parents.pop(), deepest.pop()
            anchors[anchor] = size - before, depth - len(parents)
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = len(event.value), 0
            size += len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise not_a_config(f"{line} uses *{event.anchor}, which is not complete before it")
            size += anchors[event.anchor][0]
            deepest[-1] = max(deepest[-1], len(parents) + anchors[event.anchor][1])
        size += _COST_OF_A_NODE
        if deepest[-1] > _DEEPEST:
            raise not_a_config(f"{line} is nested over {_DEEPEST} deep")
        if size > _MOST_EXPANDED:
            raise not_a_config(f"{line} makes the file too large, with its aliases written out")


def _plain(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return list(map(_plain, node.value))
    if not isinstance(node, yaml.MappingNode):
        return None if node.tag == _NULL else node.value
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, inner in node.value:
        line, value = f"Line {key.start_mark.line + 1}", _plain(inner)
        if key.tag == _MERGE:
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise not_a_config(f"{line} merges something that is no mapping")
                merged = source | merged
        elif not isinstance(key, yaml.ScalarNode):
            raise not_a_config(f"{line} has a key in braces or brackets", "Put the value in quotes.")
        elif key.value in own:
            raise not_a_config(f"{line} gives {key.value} a second time")
        else:
            own[key.value] = value
    return merged | own


LONGEST = 65_536
HELD_BACK = re.compile(r"\$\{env\.(\w+)\}")  # what stands in a word for a secret

_ON_WINDOWS = re.compile(r"""(?:^|[\s"=])(?:[A-Za-z]:|\.{1,2})\\\w""")
_CONTINUED = re.compile(r"\\[ \t]*(?:\n|$)")
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<!\S)#[^\n]*""", re.DOTALL)
_BEFORE_A_KEY = re.compile(r"""(?:api.key|hf.token|-hft)[\s="']*$""", re.IGNORECASE)


def bounded(text: str) -> str:
    if len(text) > LONGEST:
        raise unusable(f"it has a value of over {LONGEST:,} characters, once everything in it is expanded")
    return text


def split_words(text: str) -> list[str]:
    """By POSIX's rules for quotes, or by those of Windows if it has paths of that kind."""
    is_for_windows = _ON_WINDOWS.search(bounded(text))
    lexer = shlex.shlex(re.sub(r'\\(?!")', r"\\\\", text) if is_for_windows else text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.whitespace += "\N{NO-BREAK SPACE}"  # as a command is pasted from a web page
    if is_for_windows:
        lexer.quotes = '"'
    try:
        return list(lexer)
    except ValueError:
        raise unusable("its command has a quote that is never closed") from None


def joined_lines(text: str) -> str:
    return _CONTINUED.sub(" ", text)


def shell_words(text: str) -> list[str]:
    """The words of one plain command. Anything that only running it could settle is refused."""

    def without_comment(piece: re.Match[str]) -> str:
        return "" if piece[0].startswith("#") else piece[0]

    def what_a_shell_reads(piece: re.Match[str]) -> str:
        return "_" + "".join(re.findall(r"(?<!\\)[$`]", piece[0] if piece[0].startswith('"') else ""))

    text = _QUOTED_OR_COMMENT.sub(without_comment, joined_lines(bounded(text))).strip()
    if found := re.search(r"[;&|<>`$()\n]", _QUOTED_OR_COMMENT.sub(what_a_shell_reads, HELD_BACK.sub("", text))):
        what = "several commands" if found[0] == "\n" else quoted(found[0])
        raise unusable(f"its command has {what}, which only a shell could work out", "Add the server's own command.")
    return split_words(text)


def with_variables(text: str, pattern: re.Pattern[str] = HELD_BACK) -> str:
    """With the values of this environment, apart from secrets."""

    def value_of(found: re.Match[str]) -> str:
        name = found[found.lastindex or 0]
        if is_secret(name, os.environ.get(name, "")) or _BEFORE_A_KEY.search(
            text[max(found.start() - 40, 0) : found.start()]
        ):
            return f"${{env.{name}}}"
        if name not in os.environ:
            raise unusable(f"it uses the variable {name}, which is not set", "Export it, and import again.")
        return os.environ[name]

    return substituted(pattern, value_of, text)


def substituted(pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str], text: str) -> str:
    """As `re.sub`, but it stops before the text can grow out of bounds."""
    result, position = "", 0
    for found in pattern.finditer(text):
        result = bounded(result + text[position : found.start()] + replacement(found))
        position = found.end()
    return bounded(result + text[position:])
