"""Find the registry and resolve it: defaults, `extends` and engines."""

import re
from pathlib import Path
from typing import Any

from orchestrator import settings
from orchestrator.errors import did_you_mean
from orchestrator.registry.coerce import check_table, fields_of
from orchestrator.registry.source import Keys, Source
from orchestrator.registry.values import (
    EngineSettings,
    EngineSpec,
    GateSettings,
    Model,
    ModelSettings,
    Registry,
    Sampling,
    Speculative,
)
from orchestrator.runs.folders import StateFolder

DEFAULT_MODEL = "smollm2-135m"
NAME = re.compile(r"\w[\w.+-]{0,99}")

_SECTIONS = ("defaults", "engines", "models")
_INNER_TABLES: dict[str, type] = {"sampling": Sampling, "speculative": Speculative, "gate": GateSettings}
_ENGINE_SOURCES = {"llama.cpp": ("conda", "git", "archive"), "vllm": ("pip", "image")}


class _Entry(ModelSettings, frozen=True):
    extends: str | None = None


def packaged_registry(halo: bool) -> Path:
    name = "models.halo.toml" if halo else "models.toml"
    # A wheel carries the repository's two registries as package data.
    return next(path for path in (settings.DATA_DIR / name, settings.DATA_DIR.parents[1] / name) if path.exists())


def load_registry(path: Path | None = None) -> Registry:
    if path := path or settings.models_toml():
        return resolve(Source(path.expanduser().absolute()))
    from orchestrator.host.halo import halo_memory

    halo = halo_memory() is not None
    for name in ["models.halo.toml"] * halo + ["models.toml"]:
        if Path(name).exists():
            return resolve(Source(Path(name).absolute()))
    return resolve(Source(packaged_registry(halo)), packaged=True)


def state_folder(registry: Registry) -> StateFolder:
    return StateFolder(settings.state_dir(None if registry.packaged else registry.path.parent))


def cards_folder(registry: Registry) -> Path:
    return (state_folder(registry).path if registry.packaged else registry.path.parent) / "cards"


def resolve(source: Source, packaged: bool = False) -> Registry:
    document = source.parse()
    for key in document:
        if key not in _SECTIONS:
            raise source.error((key,), "unknown_key", f"unknown table {key}.", did_you_mean(key, _SECTIONS))
    defaults = check_table(source, ("defaults",), document.get("defaults", {}), ModelSettings)
    engines = {
        name: _engine(source, name, keys, raw)
        for name, (keys, raw) in _named_tables(source, "engines", document, EngineSettings).items()
    }
    tables = _named_tables(source, "models", document, _Entry)
    entries = {name: (keys, check_table(source, keys, raw, _Entry)) for name, (keys, raw) in tables.items()}
    merged: dict[str, dict[str, Any]] = {}
    for name in entries:
        for link in reversed(_lineage(source, name, entries, merged)):
            own = entries[link][1]
            merged[link] = _inherit(merged[own["extends"]] if "extends" in own else defaults, own)
    models = {name: _model(source, name, keys, merged[name], engines) for name, (keys, _) in entries.items()}
    return Registry(source.path, models, engines, packaged)


def _named_tables(source: Source, section: str, document: dict[str, Any], table: type) -> dict[str, tuple[Keys, Any]]:
    """TOML reads [models.qwen3.5-27b] as a table inside "qwen3", so such parts are joined into one name again."""
    found: dict[str, tuple[Keys, Any]] = {}
    known = fields_of(table)

    def collect(keys: Keys, raw: object) -> None:
        if not isinstance(raw, dict):
            raise source.error(keys, "wrong_type", f"{keys[-1]} must be a table.", f"Put it under [{section}.NAME].")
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
                raise source.error(keys, "duplicate", message, "Remove or rename one of them.")
            if not NAME.fullmatch(name):
                raise source.error(keys, "bad_name", f"{name!r} cannot be a name.", "Use letters, digits and . _ + -")
            found[name] = (keys, own)
        for key, value in inner.items():
            collect((*keys, key), value)

    collect((section,), document.get(section, {}))
    return found


def _continues_name(key: str, parent: dict[str, Any]) -> bool:
    """As opposed to a misspelt inner table, such as [models.x.gaet]."""
    return key[:1].isdigit() or all(isinstance(value, dict) for value in parent.values())


def _lineage(source: Source, name: str, entries: dict[str, Any], done: dict[str, Any]) -> list[str]:
    """The entry and those of its ancestors that are not yet resolved, nearest first."""
    chain: list[str] = []
    link: str | None = name
    while link is not None and link not in done:
        if link in chain or link not in entries:
            where = (*entries[chain[-1]][0], "extends")
            if link in chain:
                message = f"extends goes in a circle: {' -> '.join([*chain, link])}."
                raise source.error(where, "cycle", message, "Remove one of these extends.")
            raise source.error(where, "unknown_model", f"there is no model {link}.", did_you_mean(link, entries))
        chain.append(link)
        link = entries[link][1].get("extends")
    return chain


def _inherit(parent: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = {key: value for key, value in parent.items() if key != "primary"}
    # An entry that names other weights must not keep half of its parent's choice.
    for key, stale in (("repo", ("revision",)), ("quant", ("file",)), ("file", ("quant",))):
        if key in own and own[key] != parent.get(key):
            merged = {name: value for name, value in merged.items() if name not in stale}
    for key, value in own.items():
        merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    if "reasoning" in own or "extra_args" in own:
        merged["reasoning_beats_args"] = "extra_args" not in own
    merged.pop("extends", None)
    return merged


def _model(source: Source, name: str, keys: Keys, values: dict[str, Any], engines: dict[str, EngineSpec]) -> Model:
    where = f"{source.path.name}:{source.line(keys)}"
    engine = values.get("engine")
    if engine is not None and engine not in engines:
        set_in = keys if source.line((*keys, "engine")) != source.line(keys) else ("defaults",)
        message = f"{name} uses the engine {engine}, which is not defined."
        raise source.error((*set_in, "engine"), "unknown_engine", message, did_you_mean(engine, engines))
    if not (values.get("repo") or values.get("file")):
        raise source.error(keys, "no_weights", f"{name} names no weights.", "Give it a repo, a file or an extends.")
    inner = {key: table(**values.get(key, {})) for key, table in _INNER_TABLES.items()}
    spec = engines[engine] if engine else EngineSpec(name="llama-server", where=where)
    return Model(name=name, where=where, folder=source.path.parent, engine_spec=spec, **values | inner)


def _engine(source: Source, name: str, keys: Keys, raw: object) -> EngineSpec:
    values = check_table(source, keys, raw, EngineSettings)
    spec = EngineSpec(name=name, where=f"{source.path.name}:{source.line(keys)}", **values)
    allowed = _ENGINE_SOURCES[spec.kind]
    given = [key for sources in _ENGINE_SOURCES.values() for key in sources if key in values]
    if len(given) > 1 or not set(given) <= set(allowed):
        message = f"the {spec.kind} engine {name} has {' and '.join(given)}."
        raise source.error(keys, "bad_engine", message, f"Give it one of {', '.join(allowed)} or bin_dir.")
    for key, pattern, hint in (
        ("commit", r"[0-9a-f]{7,64}", "A branch or a tag can move: give the commit's hash."),
        ("pip", r"\w[\w.\[\],-]*==\w[\w.+!-]*", 'Pin one version, like "vllm==0.33.0".'),
        ("image", r"\w\S*@sha256:[0-9a-f]{64}", "A tag can move: give NAME@sha256:DIGEST (docker images --digests)."),
    ):
        if key in values and not re.fullmatch(pattern, values[key]):
            raise source.error((*keys, key), "bad_engine", f"{key} = {values[key]!r} is not a pin.", hint)
    return spec
