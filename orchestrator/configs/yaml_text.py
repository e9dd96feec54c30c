"""YAML from anywhere: bounded, with no tag obeyed, and every scalar left as the text that was typed."""

from typing import Any, TypeVar

import yaml

from orchestrator.configs.original import not_a_config
from orchestrator.engines.command_line import unusable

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
