"""A registry's text, resolved into entries: defaults, `extends` and engines."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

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
    Vocabulary,
)
from orchestrator.registry.source import Checker, Keys, Source, fields_of
from orchestrator.units import parse_size

NAME = re.compile(r"\w[\w.+-]{0,99}")

_SECTIONS = ("defaults", "engines", "models", "boxes")
# An entry that names other weights, or another engine, must not keep half of its parent's choice.
_REPLACES = {"repo": "revision", "quant": "file", "file": "quant", "engine": "image"}


class _Entry(EntrySettings, frozen=True):
    extends: str | None = None
    unset: tuple[str, ...] = ()


def resolve(source: Source, vocabulary: Vocabulary, packaged: bool = False) -> Registry:
    document = source.parse()
    for key in document:
        if key not in _SECTIONS:
            raise source.error((key,), Cause.UNKNOWN_KEY, f"unknown table {key}.", did_you_mean(key, _SECTIONS))
    check = Checker(vocabulary, source.path.parent, source.error)
    defaults = check.table(("defaults",), document.get("defaults", {}), EntrySettings)
    engines = {}
    for name, (keys, raw) in _named_tables(source, "engines", document, EngineSettings).items():
        engines[name] = EngineSpec(name=name, where=source.where(keys), **check.table(keys, raw, EngineSettings))
        _check_pin(source, keys, engines[name], vocabulary)
    tables = _named_tables(source, "models", document, _Entry)
    entries = {name: (keys, check.table(keys, raw, _Entry)) for name, (keys, raw) in tables.items()}
    merged: dict[str | None, dict[str, Any]] = {None: defaults}  # an entry that extends nothing takes the defaults
    for name in entries:
        for link in reversed(_lineage(source, name, entries, merged)):
            own = dict(entries[link][1])
            parent, unset = merged[own.pop("extends", None)], own.pop("unset", ())
            for key in set(unset) - fields_of(EntrySettings).keys():
                hint = did_you_mean(key, fields_of(EntrySettings))
                raise source.error((*entries[link][0], "unset"), Cause.UNKNOWN_KEY, f"unknown key {key}.", hint)
            merged[link] = inherit({key: value for key, value in parent.items() if key not in unset}, own)
    models = {}
    for name, (keys, _) in entries.items():
        engine = merged[name].get("engine")
        if engine is not None and engine not in engines:
            set_in = keys if source.line((*keys, "engine")) != source.line(keys) else ("defaults",)
            message = f"{name} uses the engine {engine}, which is not defined."
            raise source.error((*set_in, "engine"), Cause.UNKNOWN_ENGINE, message, did_you_mean(engine, engines))
        models[name] = make_model(name, source.where(keys), source.path.parent, merged[name], engines)
        if not models[name].has_weights:
            raise source.error(
                keys, Cause.NO_WEIGHTS, f"{name} names no weights.", "Give it a repo, a file or an extends."
            )
    boxes = {}
    for name, (keys, raw) in _named_tables(source, "boxes", document, BoxSettings).items():
        boxes[name] = BoxSettings(**check.table(keys, raw, BoxSettings))
        _check_box(source, keys, boxes[name])
    return Registry(source.path, vocabulary, models, engines, packaged, boxes, defaults)


def written_tables(source: Source) -> dict[tuple[str, str], tuple[Keys, dict[str, Any]]]:
    """Return each table as it is written, by its section and name, with the keys that lead to it."""
    document = source.parse()
    tables: dict[tuple[str, str], tuple[Keys, dict[str, Any]]] = {}
    tables["defaults", ""] = ("defaults",), document.get("defaults", {})
    for section, table in (("engines", EngineSettings), ("models", _Entry), ("boxes", BoxSettings)):
        for name, found in _named_tables(source, section, document, table).items():
            tables[section, name] = found
    return tables


def _named_tables(source: Source, section: str, document: dict[str, Any], table: type) -> dict[str, tuple[Keys, Any]]:
    """A section's tables by name. TOML nests [models.qwen3.5-27b] in "qwen3", so such parts are joined again."""
    found: dict[str, tuple[Keys, Any]] = {}
    known = fields_of(table)

    def collect(keys: Keys, raw: object) -> None:
        if not isinstance(raw, dict):
            raise source.error(
                keys, Cause.WRONG_TYPE, f"{keys[-1]} must be a table.", f"Put it under [{section}.NAME]."
            )
        inner = {
            key: value
            for key, value in raw.items()
            if len(keys) == 1 or (key not in known and isinstance(value, dict) and _continues_name(key, raw))
        }
        own = {key: value for key, value in raw.items() if key not in inner}
        if len(keys) > 1 and (own or not inner):
            name = ".".join(keys[1:])
            if name in found:
                message = f"{name} is already defined on line {source.line(found[name][0])}."
                raise source.error(keys, Cause.DUPLICATE, message, "Remove or rename one of them.")
            if not NAME.fullmatch(name):
                raise source.error(
                    keys, Cause.BAD_NAME, f"{name!r} cannot be a name.", "Use letters, digits and . _ + -"
                )
            found[name] = (keys, own)
        for key, value in inner.items():
            collect((*keys, key), value)

    collect((section,), document.get(section, {}))
    return found


def _continues_name(key: str, parent: dict[str, Any]) -> bool:
    """Whether `key` is the rest of a dotted name, and not a misspelt inner table such as [models.x.gaet]."""
    return key[:1].isdigit() or all(isinstance(value, dict) for value in parent.values())


def _lineage(source: Source, name: str, entries: dict[str, Any], resolved: Container[str | None]) -> list[str]:
    """The entry and those of its ancestors that are not yet resolved, nearest first."""
    chain: list[str] = []
    link = name
    while link not in resolved:
        if link in chain or link not in entries:
            where = (*entries[chain[-1]][0], "extends")
            if link in chain:
                message = f"extends goes in a circle: {' -> '.join([*chain, link])}."
                raise source.error(where, Cause.CYCLE, message, "Remove one of these extends.")
            raise source.error(where, Cause.UNKNOWN_MODEL, f"there is no model {link}.", did_you_mean(link, entries))
        chain.append(link)
        link = entries[link][1].get("extends")
    return chain


def inherit(parent: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`own` laid over `parent`. Inner tables merge key by key, and None takes a key away."""
    stale = [_REPLACES[key] for key in _REPLACES if own.get(key) not in (None, parent.get(key))]
    merged = _merged({key: value for key, value in parent.items() if key not in ("primary", *stale)}, own)
    if "reasoning" in own or "extra_args" in own:
        merged["reasoning_beats_args"] = "extra_args" not in own
    return merged


def _merged(parent: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = parent | own
    for key, value in own.items():
        if value is None:
            del merged[key]
        elif isinstance(value, dict):
            merged[key] = _merged(parent.get(key) or {}, value)
    return merged


def make_model(name: str, where: str, folder: Path, values: dict[str, Any], engines: dict[str, EngineSpec]) -> Entry:
    inner: dict[str, Any] = {key: table(**values.get(key, {})) for key, table in INNER_TABLES.items()}
    spec = engines.get(values.get("engine") or "") or EngineSpec(name="llama-server", where=where)
    if values.get("image"):
        spec = spec.with_image(values["image"])
    return Entry(name=name, where=where, folder=folder, engine_spec=spec, **values | inner)


def _check_box(source: Source, keys: Keys, box: BoxSettings) -> None:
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
    allowed = vocabulary.engine_sources[spec.kind]
    every_source = dict.fromkeys(key for sources in vocabulary.engine_sources.values() for key in sources)
    given = [key for key in every_source if getattr(spec, key) is not None]
    if len(given) > 1 or not set(given) <= set(allowed):
        message = f"the {spec.kind} engine {spec.name} has {' and '.join(given)}."
        raise source.error(keys, Cause.BAD_ENGINE, message, f"Give it one of {', '.join(allowed)} or bin_dir.")
    for key in CONTAINER_KEYS:
        if getattr(spec, key) and given not in ([], ["image"]):
            message = f"the engine {spec.name} has {key}, and runs in no container."
            raise source.error((*keys, key), Cause.BAD_ENGINE, message, f"Give it an image in place of {given[0]}.")
    for key, pattern, hint in (
        ("commit", r"[0-9a-f]{7,64}", "A branch or a tag can move: give the commit's hash."),
        ("pip", r"\w[\w.\[\],-]*==\w[\w.+!-]*", 'Pin one version, like "vllm==0.33.0".'),
    ):
        value = getattr(spec, key)
        if value is not None and not re.fullmatch(pattern, value):
            raise source.error((*keys, key), Cause.BAD_ENGINE, f"{key} = {value!r} is not a pin.", hint)
