"""Whole tables added to a registry's text, and taken out of it again. No other line is touched."""

from collections.abc import Callable, Collection, Iterator
from itertools import count
from typing import Any

import tomlkit

from orchestrator.errors import BadInput
from orchestrator.host.ports import is_taken
from orchestrator.registry.edit import edit
from orchestrator.registry.schema import INNER_TABLES, NOTHINK, Registry
from orchestrator.registry.source import Keys, Source

Tables = dict[str, dict[str, Any]]

_FIRST_PORT = 8080
_LINE_LENGTH = 100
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
        raise BadInput("duplicate", f"{taken} is already at {registry.models[taken].where}.", "Choose another name.")
    return edit(registry, lambda text: text.removesuffix("\n") + "\n" + as_toml(models, engines or {}), check, save)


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
    """Takes out these entries, and an engine that was added for them alone. Returns the text that went, too."""
    in_use = {model.engine for name, model in registry.models.items() if name not in names}
    in_use.add(registry.defaults.get("engine"))
    engines = {registry.models[name].engine for name in names} - in_use
    removed: list[str] = []

    def change(text: str) -> str:
        source, lines = Source(registry.path, text), text.split("\n")
        for name, own in _written(source).items():
            if own.get("extends") in names and name not in names:
                raise BadInput("usage", f"{name} extends {own['extends']}.", f"Remove {name} too, or change it.")
        going: set[int] = set()
        for (number, keys), end in zip(source.headers.items(), [*source.headers, len(lines) + 1][1:], strict=True):
            is_ours = lines[number - 1].endswith(_GOES_WITH_ITS_ENTRIES) and keys[-1] in engines
            if is_ours or _is_part_of(keys, names):
                going.update(_span(lines, number - 1, end - 1))
        removed.extend(lines[index] for index in sorted(going))
        return "\n".join(line for index, line in enumerate(lines) if index not in going) or "\n"

    def check(edited: Registry) -> None:
        for name in edited.models.keys() & names:
            raise BadInput("usage", f"{name} has no table of its own.", f"Edit {edited.models[name].where} by hand.")

    return edit(registry, change, check), "\n".join(removed).strip()


def _written(source: Source) -> Tables:
    """Each entry's own keys, as far as they stand under a header."""
    document, found = source.parse(), {}
    for keys in (keys for keys in source.headers.values() if keys[0] == "models"):
        table = document
        for key in keys:
            table = table.get(key, {})
        found[".".join(keys[1:])] = table
    return found


def _is_part_of(keys: Keys, names: list[str]) -> bool:
    inner = next((at for at, key in enumerate(keys) if at > 1 and key in (*INNER_TABLES, "env", "node_env")), None)
    return keys[0] == "models" and ".".join(keys[1:inner]) in names


def _span(lines: list[str], start: int, end: int) -> range:
    """A table with the comments right above it and the gap before those, less what leads up to the next table."""
    while not lines[end - 1].strip() or lines[end - 1].lstrip().startswith("#"):
        end -= 1
    while start and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return range(start - (start > 0 and not lines[start - 1].strip()), end)
