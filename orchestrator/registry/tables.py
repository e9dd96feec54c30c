"""Whole tables added to a registry, and taken out of it again. No other line is touched."""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import count
from typing import Any

import tomlkit
from tomlkit.container import Container
from tomlkit.items import InlineTable, Item, Key, Table, Whitespace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.host.ports import is_taken
from orchestrator.registry.edit import Change, cannot_edit, edit, end_of_keys
from orchestrator.registry.load import written_tables
from orchestrator.registry.schema import NOTHINK, Registry
from orchestrator.registry.source import Keys, Source
from orchestrator.secrets import setting_holds_a_secret

Tables = dict[str, dict[str, Any]]

_FIRST_PORT = 8080
_LINE_LENGTH = 100
_CUT = "\0"  # marks where a table stood. No TOML file can hold it
_GOES_WITH_ITS_ENTRIES = "# `remove` takes this away with its last entry"


def free_ports(registry: Registry, also_used: Collection[int] = ()) -> Iterator[int]:
    used = {*(model.port for model in registry.models.values()), *also_used}
    return (port for port in count(_FIRST_PORT) if port not in used and not is_taken("127.0.0.1", port))


def with_twin(name: str, keys: dict[str, Any]) -> Tables:
    return {name: keys, name + NOTHINK: {"extends": name, "reasoning": "off"}}


def add_tables(
    registry: Registry,
    models: Tables,
    engines: Tables | None = None,
    check: Callable[[Registry], None] = lambda _: None,
    *,
    save: bool = True,
) -> Registry:
    for taken in sorted(models.keys() & registry.models.keys()):
        raise BadInput(
            Cause.DUPLICATE, f"{taken} is already at {registry.models[taken].where}.", "Choose another name."
        )
    new = {"models": models, "engines": engines or {}}
    if setting_holds_a_secret([*models.values(), *new["engines"].values()]):
        raise BadInput(Cause.BAD_VALUE, "That would write a secret to the registry.", "Keep it in a variable instead.")

    def change(document: tomlkit.TOMLDocument, source: Source) -> Change:
        for section, tables in new.items():
            if tables and isinstance(document.get(section), InlineTable):
                raise cannot_edit(registry, f"its {section} are written as one inline table")
        text = document.as_string().removesuffix("\n") + "\n" + as_toml(models, new["engines"])
        return Change(text, [(section, name) for section, tables in new.items() for name in tables])

    return edit(registry, change, check, save)


def as_toml(models: Tables, engines: Tables) -> str:
    tables = [_table("engines", name, keys, f"  {_GOES_WITH_ITS_ENTRIES}") for name, keys in engines.items()]
    return "".join([*tables, *(_table("models", name, keys) for name, keys in models.items())])


def _table(section: str, name: str, keys: dict[str, Any], comment: str = "") -> str:
    lines = [line for key, value in keys.items() for line in _assignments(key, value)]
    return "\n".join(["", f"[{section}.{_toml(name)}]{comment}", *lines, ""])


def _assignments(key: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [line for inner in value for line in _assignments(f"{key}.{tomlkit.key(inner)}", value[inner])]
    line = f"{key} = {_toml(value)}"
    if len(line) <= _LINE_LENGTH or isinstance(value, str):
        return [line]
    rows: list[str] = []
    for word in value:  # a flag to a line, with its value
        if word.startswith("-") or not rows or key == "mounts":
            rows.append("   ")
        rows[-1] += f" {_toml(word)},"
    return [f"{key} = [", *rows, "]"]


def _toml(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    is_clearer_bare = isinstance(value, str) and value.isprintable() and '"' in value and "'" not in value
    return f"'{value}'" if is_clearer_bare else str(tomlkit.item(value).as_string())


def remove_tables(registry: Registry, names: list[str]) -> tuple[Registry, str]:
    """Take out these entries, and an engine that was added for them alone. Return the text that went, too.

    Comments above a table and below its last key stay, since they may be about something else.
    """
    in_use = {model.engine for name, model in registry.models.items() if name not in names}
    in_use.add(registry.defaults.get("engine"))
    engines = {registry.models[name].engine or "" for name in names} - in_use
    removed: list[str] = []

    def change(document: tomlkit.TOMLDocument, source: Source) -> Change:
        tables, lines = written_tables(source), source.text.split("\n")
        going = [("models", name) for name in names]
        for (section, name), (keys, own) in tables.items():
            if section == "models" and own.get("extends") in names and name not in names:
                raise BadInput(Cause.USAGE, f"{name} extends {own['extends']}.", f"Remove {name} too, or change it.")
            is_unused_engine = section == "engines" and name in engines
            if is_unused_engine and lines[source.line(keys) - 1].endswith(_GOES_WITH_ITS_ENTRIES):
                going.append((section, name))
        removed.extend(_cut_within(document, (), dict(tables[one] for one in going)))
        text = re.sub(rf"(?:(?<=[\n{_CUT}])\n)?{_CUT}", "", document.as_string())  # with the gap before each table
        return Change(text, list(going), "".join(removed))

    def check(edited: Registry) -> None:
        for name in edited.models.keys() & names:
            raise BadInput(
                Cause.USAGE, f"{name} has no table of its own.", f"Edit {edited.models[name].where} by hand."
            )

    return edit(registry, change, check), "".join(removed).strip()


def _cut_within(container: Container, place: Keys, going: dict[Keys, dict[str, Any]]) -> Iterator[str]:
    """Take the `going` tables out of a part of the document, given with their own keys. Yield the text of each."""
    for index, (key, item) in enumerate(container.body):
        if key is None:
            continue
        keys = (*place, key.key)
        # Below a table that goes, one that is none of its keys is another entry, as qwen3.5-27b is below qwen3.
        is_going = keys in going or any(
            keys[:length] in going and keys[length] in going[keys[:length]] for length in range(len(keys))
        )
        if isinstance(item, Table) and not (is_going and key.is_dotted()):
            if is_going and not item.is_super_table():
                item, text = _without_header_and_keys(item)
                container.body[index] = key, item
                yield text
            yield from _cut_within(item.value, keys, going)
        elif is_going:
            container.body[index] = None, Whitespace("")
            yield _text_of([(key, item)])


def _without_header_and_keys(table: Table) -> tuple[Table, str]:
    """Return what is left of a table, which is its last comments and the tables below it, and the text that went."""
    body, end = table.value.body, end_of_keys(table)
    left = tomlkit.table(is_super_table=True)
    left.value.body.append((None, Whitespace(_CUT)))
    for key, item in body[end:]:
        # As plain text, since tomlkit would print the header again for a table that holds a comment.
        left.value.body.append((key, item if key else Whitespace(item.as_string())))
    header = f"[{table.display_name}]{table.trivia.comment_ws}{table.trivia.comment}"
    return left, f"\n{header}\n{_text_of(body[:end])}"


def _text_of(body: list[tuple[Key | None, Item]]) -> str:
    container = Container()
    container.body.extend(body)
    return container.as_string()
