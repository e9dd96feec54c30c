"""Work out the table that `add` writes for some weights or for a shipped entry.

`fit` sizes weights that have no entry from the same table, so that what it judged is what `add` then registers.
"""

import tomllib
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.base import COMMON_KEYS
from orchestrator.engines.pins.choice import WITHOUT_A_GPU, engine_for, has_no_gpu_here
from orchestrator.engines.target import KINDS, Target
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.host.box import is_halo
from orchestrator.registry.edit import Tables, free_ports
from orchestrator.registry.load import inherit, make_entry
from orchestrator.registry.overrides import Overrides, checked_overrides
from orchestrator.registry.paths import written_path
from orchestrator.registry.schema import NEW_CONTEXT, NOTHINK, VECTOR_KINDS, EngineSpec, Entry, Registry
from orchestrator.registry.shipped import shipped_text, tables_in
from orchestrator.settings import DATA_DIR
from orchestrator.weights.convert import planned_header
from orchestrator.weights.locate import Wanted, locate

NO_ENTRY = "not in the registry"  # in place of the line at which an entry stands


class NewEntry(Struct, frozen=True):
    """A NewEntry holds an entry that is not written yet: its own keys, any engine that it needs, and notes on both."""

    keys: dict[str, Any]  # typed, as a registry's are once it is read
    engines: Tables
    notes: list[str]

    def resolved(self, registry: Registry, name: str) -> Entry:
        """Return the entry that the registry would have."""
        engines = dict(registry.engines)
        for engine_name, table in self.engines.items():
            engines[engine_name] = EngineSpec(name=engine_name, where=NO_ENTRY, **table)
        own = dict(self.keys)
        unset = own.pop("unset", ())
        defaults = {key: value for key, value in registry.defaults.items() if key not in unset}
        return make_entry(name, NO_ENTRY, registry.path.parent, inherit(defaults, own), engines)

    def table(self, registry: Registry) -> dict[str, Any]:
        """Return the keys as they are written."""
        return {key: _written(value, registry.path.parent) for key, value in self.keys.items()}


class ShippedEntry(Struct, frozen=True):
    """This holds the text of a shipped entry and its twin, and what to change in it for one registry."""

    names: list[str]
    text: str
    changes: dict[str, Any]  # to the entry's own table, where None takes a key away
    engines: Tables
    notes: list[str]


def entry_for_weights(registry: Registry, name: str, given: Overrides, overrides: Overrides, thinks: bool) -> NewEntry:
    """Return a new entry. `given` are the keys from the options of `add`, and the overrides win over them."""
    own = checked_overrides(registry, overrides)
    keys: dict[str, Any] = given | {"n_parallel": 1}
    keys.setdefault("port", next(free_ports(registry)))
    if (keys | own).get("kind") not in VECTOR_KINDS:
        keys.setdefault("ctx_size", NEW_CONTEXT)
        if thinks:
            keys["reasoning"] = "on"
    asked = keys.pop("engine", None)
    if "engine" in own:
        asked = own["engine"]
    if not asked and _needs_vllm(registry, keys):
        asked = "vllm"
    new = _with_engine(registry, asked, keys, own)
    return _without_contradicting_flags(registry, name, new, winning=(*given, *own))


def shipped_entry(registry: Registry, name: str, given: Overrides, overrides: Overrides, thinks: bool) -> ShippedEntry:
    """Return a shipped entry, suited to this registry and this box. Raise if none has that name."""
    text = shipped_text(halo=is_halo() or registry.defaults.get("engine") == "halo")
    blocks = tables_in(text, "models")
    if name not in blocks:
        choices = [choice for choice in blocks if not choice.endswith(NOTHINK)]
        hint = f"{did_you_mean(name, choices)} For any other, give --repo, --file, or its command after --."
        raise BadInput(Cause.USAGE, f"No model called {name} is shipped, so it needs weights.", hint)
    document = tomllib.loads(text)
    as_shipped = document["models"][name]
    names = [name]
    if thinks and name + NOTHINK in blocks:
        names.append(name + NOTHINK)

    keys = as_shipped.copy()
    for key, value in document["defaults"].items():
        if key != "engine" and registry.defaults.get(key) != value:
            keys.setdefault(key, value)
    own = given | checked_overrides(registry, overrides)
    asked = own.get("engine") or keys.get("engine")
    keys.pop("engine", None)
    notes = []
    if "port" not in own and any(entry.port == keys["port"] for entry in registry.entries.values()):
        notes.append(f"another entry has its usual port, {keys['port']}")
        keys["port"] = next(free_ports(registry))
    if not thinks:
        keys.pop("reasoning", None)
    if not asked and has_no_gpu_here():
        keys.pop("n_gpu_layers", None)  # an entry that asks for GPU layers is refused where there is no GPU

    new = _with_engine(registry, asked, keys, own)
    if new.keys.get("engine", registry.defaults.get("engine")) in WITHOUT_A_GPU and "n_gpu_layers" not in own:
        new.keys.pop("n_gpu_layers", None)
    changes = _changes(as_shipped, new.table(registry))

    copied = ""
    engines = {}
    shipped_engines = tables_in(text, "engines")
    for engine, engine_table in new.engines.items():
        if document["engines"].get(engine) == engine_table:
            copied += shipped_engines[engine]
        else:
            engines[engine] = engine_table
    copied += "".join(blocks[one] for one in names)
    return ShippedEntry(names, copied.strip() + "\n", changes, engines, notes + new.notes)


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return the values that turn one table into another, with None for a key that goes."""
    changes: dict[str, Any] = {key: None for key in old if key not in new}
    for key, value in new.items():
        if isinstance(value, dict) and key in old:
            changes[key] = _changes(old[key], value)
        elif value != old.get(key):
            changes[key] = value
    return changes


def _with_engine(registry: Registry, asked: str | None, keys: dict[str, Any], own: dict[str, Any]) -> NewEntry:
    """Return the entry that has these keys under the user's `own`, on the engine that was asked for or the default."""
    notes: list[str] = []
    engine, new_engines = _engine_to_name(registry, asked, notes)
    own = own.copy()
    if engine:
        keys = {"engine": engine} | keys
        own["engine"] = engine
    table = inherit(keys, own)
    table.pop("reasoning_beats_args", None)

    unset = [key for key in _defaults_of_another_kind(registry, engine, new_engines) if key not in table]
    for key, value in own.items():
        if key not in registry.defaults:
            continue
        if value is None:
            unset.append(key)
        elif isinstance(value, dict) and None in value.values():  # only a whole table can be unset
            unset.append(key)
            table[key] = inherit(inherit(registry.defaults, keys), own)[key]
    if unset:
        table["unset"] = list(dict.fromkeys(unset))
    return NewEntry(table, new_engines, notes)


def _engine_to_name(registry: Registry, asked: str | None, notes: list[str]) -> tuple[str | None, Tables]:
    """Return the `engine` of a new entry, or None if the default will do, and the engine's table if it is new.

    Where no engine has the name that is asked for, it may be a kind of engine, such as vllm, or a shipped engine.
    """
    default = registry.engines.get(registry.defaults.get("engine", ""))
    if asked in registry.engines or not (asked or default):
        return asked, {}
    if asked and asked not in KINDS:
        shipped = tomllib.loads(shipped_text(halo=asked == "halo"))["engines"]
        if asked not in shipped:
            raise BadInput(Cause.UNKNOWN_ENGINE, f"There is no engine {asked}.", did_you_mean(asked, registry.engines))
        return asked, {asked: shipped[asked]}
    kind = asked or registry.engines[registry.defaults["engine"]].kind
    engine, new_engines = engine_for(registry, kind, notes)
    if default and engine == default.name:
        return None, {}
    return engine, new_engines


def _defaults_of_another_kind(registry: Registry, engine: str | None, new_engines: Tables) -> list[str]:
    """Return the keys of [defaults] that were written for the default engine, and that this one would refuse."""
    if engine is None:
        return []
    kind = new_engines[engine]["kind"] if engine in new_engines else registry.engines[engine].kind
    if kind == registry.default_kind:
        return []
    known = {key.partition(".")[0] for key in (*KINDS[kind].keys, *COMMON_KEYS)} - {"extra_args"}
    return [key for key in registry.defaults if key not in known]


def _needs_vllm(registry: Registry, keys: dict[str, Any]) -> bool:
    """Return True for a local folder of safetensors that cannot be converted for llama.cpp."""
    if "repo" in keys:
        return False
    weights = locate(Wanted(registry.path.parent, file=keys["file"]))
    if weights.format == "gguf":
        return False
    try:
        planned_header(weights)
    except BadInput as error:
        return error.cause == Cause.NOT_CONVERTIBLE
    return False


def _without_contradicting_flags(registry: Registry, name: str, new: NewEntry, winning: tuple[str, ...]) -> NewEntry:
    """Take out of `extra_args` what contradicts the winning keys. It would lose to --set, and win in a registry."""
    entry = new.resolved(registry, name)
    kept = Target(entry, dict.fromkeys(winning)).entry.extra_args
    if kept == entry.extra_args:
        return new
    return replace(new, keys=new.keys | {"extra_args": kept})


def _written(value: Any, folder: Path) -> Any:
    """Return a typed value as a registry has it."""
    if isinstance(value, dict):
        return {key: _written(inner, folder) for key, inner in value.items()}
    if isinstance(value, tuple | list):
        return [_written(inner, folder) for inner in value]
    if not isinstance(value, Path):
        return value
    if value.is_relative_to(DATA_DIR):
        return f"packaged:{value.relative_to(DATA_DIR).as_posix()}"
    return written_path(value, folder)
