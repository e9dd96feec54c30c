"""Changes to a registry that keep its comments, encoding and line ends. None is saved unless the result loads."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomlkit

from orchestrator.errors import BadInput
from orchestrator.registry.load import resolve
from orchestrator.registry.schema import NOTHINK, Registry
from orchestrator.registry.source import MAX_REGISTRY_BYTES, Source, packaged_registry
from orchestrator.runs.locks import locked
from orchestrator.textfile import read_text_file, write_atomically

_COMMENTED = re.compile(r"""((?:"(?:\\.|[^"\\])*"|'[^']*'|[^#"'])*)#(.*)""")


def write_starter(path: Path, halo: bool) -> None:
    if path.exists():
        raise BadInput("exists", f"{path} already exists.", "Add to it with `orchestrator add`, or move it away.")
    write_atomically(path, packaged_registry(halo).read_bytes())


def set_values(
    registry: Registry,
    name: str,
    values: dict[str, Any],
    check: Callable[[Registry], None] = lambda _: None,
    *,
    save: bool = True,
) -> Registry:
    """None takes a key away. An implicit twin has no table of its own, so its base entry takes the change."""
    if name not in registry.models:
        name = name.removesuffix(NOTHINK)

    def change(text: str) -> str:
        document: Any = tomlkit.parse(text)
        table = document["models"]
        for part in [name] if name in table else name.split("."):
            table = table[part]
        _lay_over(table, values)
        return tomlkit.dumps(document)

    return edit(registry, change, check, save)


def _lay_over(table: Any, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            if not isinstance(table.get(key), dict):
                inner = tomlkit.inline_table()
                inner.update({"method": table[key]} if key in table else {})  # speculative = "ngram"
                table[key] = inner
            _lay_over(table[key], value)
        elif isinstance(value, list) and isinstance(table.get(key), list):
            table[key] = _with_comments_of(table.item(key), value)
        elif value is not None:
            table[key] = value
        elif key in table:
            comment = table.item(key).trivia.comment
            del table[key]
            if comment:
                table.add(tomlkit.comment(f"{key}: {comment.lstrip('# ')}"))


def _with_comments_of(old: Any, values: list[str]) -> Any:
    """A list that first has the comments from inside the old one, each with the words that it stood beside."""
    new = tomlkit.array()
    for line in old.as_string().split("\n"):
        if found := _COMMENTED.fullmatch(line):
            words, comment = found[1].strip("[], \t"), found[2].strip()
            new.add_line(comment=f"{words}: {comment}" if words else comment)
    if "#" not in new.as_string():
        return values
    new.add_line(*values)
    new.add_line(indent="")
    return new


def edit(
    registry: Registry,
    change: Callable[[str], str],
    check: Callable[[Registry], None] = lambda _: None,
    save: bool = True,
) -> Registry:
    if registry.packaged and save:
        raise BadInput("no_registry", "There is no registry here to change.", "Run `orchestrator init` first.")
    with locked("registry", "editing a registry"):
        file = read_text_file(registry.path, "registry", MAX_REGISTRY_BYTES)
        text = change(file.unix_text)
        edited = resolve(Source(registry.path, text), registry.vocabulary)
        check(edited)
        if file.storable(text) != text or len(text.encode()) > MAX_REGISTRY_BYTES:
            message = f"{registry.path} cannot hold this: it would be too large, or its encoding lacks a character."
            raise BadInput("bad_value", message, "Save it as UTF-8, or use another registry.")
        if not registry.packaged:
            file.require_writable()
        if save:
            file.save(text.replace("\n", file.newline))
    return edited
