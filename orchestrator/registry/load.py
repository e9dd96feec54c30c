"""Resolving a registry's text into its engines, entries and boxes, with `[defaults]` and `extends` applied."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.causes import Cause
from orchestrator.errors import did_you_mean
from orchestrator.registry.schema import (
    CONTAINER_KEYS,
    INNER_TABLES,
    BoxSettings,
    EngineSettings,
    EngineSpec,
    Entry,
    EntrySettings,
    Registry,
    Table,
    Vocabulary,
)
from orchestrator.registry.source import Checker, Keys, Source, fields_of
from orchestrator.units import parse_size

NAME = re.compile(r"\w[\w.+-]{0,99}")

_SECTIONS = ("defaults", "engines", "models", "boxes")
# Changing a key on the left drops the inherited key on the right. An entry that names other weights, or another
# engine, must not keep half of its parent's choice.
_DROPS_INHERITED = {"repo": "revision", "quant": "file", "file": "quant", "engine": "image"}
# The form of each key that must name one exact build, and the fix if it does not.
_EXACT_PINS = {
    "commit": (r"[0-9a-f]{7,64}", "A branch or a tag can move: give the commit's hash."),
    "pip": (r"\w[\w.\[\],-]*==\w[\w.+!-]*", 'Pin one version, like "vllm==0.33.0".'),
}


class WrittenTable(NamedTuple):
    """This holds one table as it is written: the keys that lead to it, and its own values."""

    keys: Keys
    values: dict[str, Any]


class _WrittenEntry(EntrySettings, frozen=True):
    """This holds the keys of an entry's table, with the two that say what it inherits."""

    extends: str | None = None
    unset: tuple[str, ...] = ()


def resolve(source: Source, vocabulary: Vocabulary, packaged: bool = False) -> Registry:
    """Return the registry that a source describes. Raise at its first mistake, naming the line."""
    document = source.parse()
    for key in document:
        if key not in _SECTIONS:
            raise source.error((key,), Cause.UNKNOWN_KEY, f"unknown table {key}.", did_you_mean(key, _SECTIONS))
    checker = Checker(vocabulary, source.path.parent, source.error)
    defaults = checker.table(("defaults",), document.get("defaults", {}), EntrySettings)
    if "aliases" in defaults:
        message = "aliases cannot be a default, since an alias names one model."
        raise source.error(("defaults", "aliases"), Cause.BAD_VALUE, message, "Move it into that model's entry.")

    engines = {}
    for name, (keys, raw) in _named_tables(source, document, "engines", EngineSettings).items():
        engines[name] = EngineSpec(name=name, where=source.where(keys), **checker.table(keys, raw, EngineSettings))
        _check_pin(source, keys, engines[name], vocabulary)

    tables = {}
    for name, (keys, raw) in _named_tables(source, document, "models", _WrittenEntry).items():
        tables[name] = WrittenTable(keys, checker.table(keys, raw, _WrittenEntry))
    inherited = _apply_inheritance(source, tables, defaults)
    entries = {}
    for name, table in tables.items():
        entries[name] = _checked_entry(source, name, table.keys, inherited[name], engines)

    boxes = {}
    for name, (keys, raw) in _named_tables(source, document, "boxes", BoxSettings).items():
        boxes[name] = BoxSettings(**checker.table(keys, raw, BoxSettings))
        _check_box(source, keys, boxes[name])
    return Registry(source.path, vocabulary, entries, engines, packaged, boxes, defaults)


def written_tables(source: Source) -> dict[tuple[str, str], WrittenTable]:
    """Return each table as it is written, by its section and name."""
    document = source.parse()
    tables = {("defaults", ""): WrittenTable(("defaults",), document.get("defaults", {}))}
    for section, schema in (("engines", EngineSettings), ("models", _WrittenEntry), ("boxes", BoxSettings)):
        for name, table in _named_tables(source, document, section, schema).items():
            tables[section, name] = table
    return tables


def inherit(parent: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return an entry's `own` values laid over its parent's.

    Inner tables merge key by key, and None takes a key away.
    """
    not_inherited = {"primary"}
    for key, dropped_key in _DROPS_INHERITED.items():
        if own.get(key) not in (None, parent.get(key)):
            not_inherited.add(dropped_key)
    values = _merge(_without(parent, not_inherited), own)
    if "reasoning" in own or "extra_args" in own:
        values["reasoning_beats_args"] = "extra_args" not in own
    return values


def make_entry(name: str, where: str, folder: Path, values: dict[str, Any], engines: dict[str, EngineSpec]) -> Entry:
    """Return the entry that has these checked values. If it names no engine, it gets the llama-server on PATH."""
    inner_tables: dict[str, Any] = {key: table(**values.get(key, {})) for key, table in INNER_TABLES.items()}
    spec = engines.get(values.get("engine") or "")
    if spec is None:
        spec = EngineSpec(name="llama-server", where=where)
    if values.get("image"):
        spec = spec.with_image(values["image"])
    return Entry(name=name, where=where, folder=folder, engine_spec=spec, **(values | inner_tables))


def _named_tables(
    source: Source, document: dict[str, Any], section: str, schema: type[Table]
) -> dict[str, WrittenTable]:
    """Return the tables of a section by name.

    TOML reads [models.qwen3.5-27b] as a table "5-27b" inside a table "qwen3", so such parts are joined again.
    """
    tables: dict[str, WrittenTable] = {}

    def require_table(keys: Keys, raw: object) -> dict[str, Any]:
        if not isinstance(raw, dict):
            hint = f"Put it under [{section}.NAME]."
            raise source.error(keys, Cause.WRONG_TYPE, f"{keys[-1]} must be a table.", hint)
        return raw

    def add(keys: Keys, values: dict[str, Any]) -> None:
        name = ".".join(keys[1:])
        if name in tables:
            message = f"{name} is already defined on line {source.line(tables[name].keys)}."
            raise source.error(keys, Cause.DUPLICATE, message, "Remove or rename one of them.")
        if not NAME.fullmatch(name):
            raise source.error(keys, Cause.BAD_NAME, f"{name!r} cannot be a name.", "Use letters, digits and . _ + -")
        tables[name] = WrittenTable(keys, values)

    def collect(keys: Keys, raw: dict[str, Any]) -> None:
        longer_names = _parts_of_longer_names(raw, schema)
        own = _without(raw, longer_names)
        if own or not longer_names:
            add(keys, own)
        for key, inner in longer_names.items():
            collect((*keys, key), inner)

    for key, raw in require_table((section,), document.get(section, {})).items():
        collect((section, key), require_table((section, key), raw))
    return tables


def _parts_of_longer_names(table: dict[str, Any], schema: type[Table]) -> dict[str, dict[str, Any]]:
    """Return the inner tables whose keys continue a dotted name, unlike the misspelt one in [models.x.gaet]."""
    holds_only_tables = all(isinstance(value, dict) for value in table.values())
    parts = {}
    for key, value in table.items():
        is_unknown_table = isinstance(value, dict) and key not in fields_of(schema)
        if is_unknown_table and (key[:1].isdigit() or holds_only_tables):
            parts[key] = value
    return parts


def _apply_inheritance(
    source: Source, tables: dict[str, WrittenTable], defaults: dict[str, Any]
) -> dict[str | None, dict[str, Any]]:
    """Return the values of each entry, with all that it inherits."""
    known_keys = fields_of(EntrySettings)
    resolved: dict[str | None, dict[str, Any]] = {None: defaults}  # an entry that extends nothing takes the defaults
    for last_name in tables:
        for name in reversed(_unresolved_lineage(source, last_name, tables, resolved)):
            own = dict(tables[name].values)
            parent = resolved[own.pop("extends", None)]
            unset = own.pop("unset", ())
            for key in unset:
                if key not in known_keys:
                    hint = did_you_mean(key, known_keys)
                    raise source.error((*tables[name].keys, "unset"), Cause.UNKNOWN_KEY, f"unknown key {key}.", hint)
            # An alias names one model, so it is never passed on.
            resolved[name] = inherit(_without(parent, [*unset, "aliases"]), own)
    return resolved


def _unresolved_lineage(
    source: Source, name: str, tables: dict[str, WrittenTable], resolved: Container[str | None]
) -> list[str]:
    """Return the names of an entry and its ancestors, nearest first, up to the first that is already resolved."""
    lineage: list[str] = []
    while name not in resolved:
        lineage.append(name)
        keys = (*tables[name].keys, "extends")
        parent: Any = tables[name].values.get("extends")
        if parent in lineage:
            message = f"extends goes in a circle: {' -> '.join([*lineage, parent])}."
            raise source.error(keys, Cause.CYCLE, message, "Remove one of these extends.")
        if parent is not None and parent not in tables:
            raise source.error(keys, Cause.UNKNOWN_MODEL, f"there is no model {parent}.", did_you_mean(parent, tables))
        name = parent
    return lineage


def _merge(parent: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = parent | own
    for key, value in own.items():
        if value is None:
            del merged[key]
        elif isinstance(value, dict):
            merged[key] = _merge(parent.get(key) or {}, value)
    return merged


def _without(values: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _checked_entry(
    source: Source, name: str, keys: Keys, values: dict[str, Any], engines: dict[str, EngineSpec]
) -> Entry:
    """Return an entry. Raise if its engine is not defined, or if it names no weights."""
    engine = values.get("engine")
    if engine is not None and engine not in engines:
        engine_keys = (*keys, "engine")
        if source.line(engine_keys) == source.line(keys):  # the entry has no line that sets it
            engine_keys = ("defaults", "engine")
        message = f"{name} uses the engine {engine}, which is not defined."
        raise source.error(engine_keys, Cause.UNKNOWN_ENGINE, message, did_you_mean(engine, engines))

    entry = make_entry(name, source.where(keys), source.path.parent, values, engines)
    if not entry.has_weights:
        raise source.error(keys, Cause.NO_WEIGHTS, f"{name} names no weights.", "Give it a repo, a file or an extends.")
    return entry


def _check_box(source: Source, keys: Keys, box: BoxSettings) -> None:
    """Raise if a box has no memory, or a size that cannot be read."""
    sizes = [("gpus", size) for size in box.gpus]
    if box.host_memory:
        sizes.append(("host_memory", box.host_memory))
    if not sizes:
        raise source.error(keys, Cause.BAD_VALUE, "this box has no memory.", "Give it gpus, host_memory or both.")
    for key, size in sizes:
        try:
            parse_size(size)
        except ValueError as error:
            raise source.error((*keys, key), Cause.BAD_VALUE, f"{key} cannot be {size!r}.", f"{error}.") from None


def _check_pin(source: Source, keys: Keys, spec: EngineSpec, vocabulary: Vocabulary) -> None:
    """Raise unless an engine has at most one source, which suits its kind and names one exact build."""
    given: list[str] = []
    for source_keys in vocabulary.engine_sources.values():
        given += [key for key in source_keys if getattr(spec, key) is not None and key not in given]
    allowed = vocabulary.engine_sources[spec.kind]
    if len(given) > 1 or not set(given) <= set(allowed):
        message = f"the {spec.kind} engine {spec.name} has {' and '.join(given)}."
        raise source.error(keys, Cause.BAD_ENGINE, message, f"Give it one of {', '.join(allowed)} or bin_dir.")

    for key in CONTAINER_KEYS:
        if getattr(spec, key) and given not in ([], ["image"]):
            message = f"the engine {spec.name} has {key}, and runs in no container."
            raise source.error((*keys, key), Cause.BAD_ENGINE, message, f"Give it an image in place of {given[0]}.")

    for key, (pattern, hint) in _EXACT_PINS.items():
        value = getattr(spec, key)
        if value is not None and not re.fullmatch(pattern, value):
            raise source.error((*keys, key), Cause.BAD_ENGINE, f"{key} = {value!r} is not a pin.", hint)


def engine_of_kind(registry: Registry, kind: str) -> tuple[str | None, dict[str, dict[str, Any]]]:
    """Return the name of an engine of this kind, and its table if the engine is new.

    The default engine is preferred, and then any other in the registry. A new one is found on PATH.
    """
    default = registry.defaults.get("engine")
    if default is None and kind == EngineSettings().kind:
        return None, {}
    for name in sorted(registry.engines, key=lambda name: name != default):
        if registry.engines[name].kind == kind:
            return name, {}
    name = unused_name(kind, registry.engines)
    return name, {name: {"kind": kind}}


def unused_name(name: str, taken: Container[str]) -> str:
    """Return the name, with a number after it if it is taken."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{number}"
    return candidate
