"""Who could reach an original server. Its entry is never more open than it was, and holds none of its secrets.

Originals turned into tables for one registry, so that each entry runs the flags that its original did.
"""

import os
import re
from collections.abc import Container
from itertools import chain, count
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.configs.commands import ContainerRun, Launch, launch_of
from orchestrator.configs.original import ANY_PORT, HELD_BACK, Original, entry_name
from orchestrator.engines.base import COMMON_KEYS
from orchestrator.engines.flags import HUB_TOKEN, CommandLine, Flags, unusable
from orchestrator.engines.pins.image import flags_in, require_usable
from orchestrator.engines.target import KINDS, Target
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.host.ports import is_loopback
from orchestrator.registry.edit import Tables, add_tables, free_ports, with_twin
from orchestrator.registry.schema import NOTHINK, EngineSettings, EngineSpec, EntrySettings, Registry
from orchestrator.secrets import is_secret, setting_holds_a_secret


def take_key(line: CommandLine, original: Original, launch: Launch) -> None:
    """Give the entry an `api_key_env` if the original had a key, wherever that came from."""
    engine = KINDS[launch.kind]
    variables = [engine.key_variable, *engine.other_key_variables]
    given = [line.pop("--api-key"), line.pop("--api-key-file"), *(line.env.pop(name, None) for name in variables)]
    given.append(original.key)
    if not launch.container:  # which inherits nothing from this shell
        given += [os.environ.get(name) or None for name in variables]
    key = next((one for one in given if one is not None), None)
    if key is None:
        return
    variable = _holder_of(key)
    if variable is None:
        variable = re.sub(r"\W", "_", f"KEY_OF_{line.name}", flags=re.ASCII).upper()
        line.notes.append(f"its API key is not copied: put it in the variable {variable}")
    line.keys["api_key_env"] = variable


def drop_secrets(line: CommandLine, launch: Launch) -> None:
    """Take out every other variable and flag that holds a secret, and note each."""
    if line.pop(HUB_TOKEN) is not None:
        line.env["HF_TOKEN"] = ""
    variables = [name for name, value in line.env.items() if is_secret(name, HELD_BACK.sub("", value))]
    for variable in variables:
        del line.env[variable]
        line.notes.append(f"{variable} is not copied: export it if it is needed")
    line.flags = line.flags.without(*_flags_with_secrets(line.flags, line.notes))
    if launch.container:
        flags = flags_in(launch.container.arguments)
        if names := _flags_with_secrets(flags, line.notes):
            launch.container.arguments = flags.without(*names).words
        for variable in variables:  # so that the container gets it from the shell
            launch.container.arguments += ["--env", variable]


def close_if_keyless(line: CommandLine) -> None:
    """Bring a server that other machines could reach with no key in on loopback."""
    host = line.keys.get("host")
    if host and not is_loopback(host) and "api_key_env" not in line.keys:
        del line.keys["host"]
        how = f'to open it, set host = "{host}" with api_key_env, or with allow_keyless = true'
        line.notes.append(f"it has no API key, so it listens on this machine only: {how}")


def require_none_held_back(written: object) -> None:
    if found := HELD_BACK.search(repr(written)):
        raise unusable(f"the value of {found[1]} would be written to the registry, and may be a secret")


def _flags_with_secrets(flags: Flags, notes: list[str]) -> list[str]:
    names = list(dict.fromkeys(flag.name for flag in flags.items if setting_holds_a_secret(flag.words)))
    notes += [f"{name} is not copied, since it holds a secret" for name in names]
    return names


def _holder_of(key: str) -> str | None:
    """Return the name of the variable that the key was taken from, if there is one."""
    if named := HELD_BACK.fullmatch(key):
        return named[1]
    return next((name for name, value in sorted(os.environ.items()) if key and value == key and is_secret(name)), None)


# The keys of [defaults] that change nothing in what a server computes, and open it to no one.
_HARMLESS = set(COMMON_KEYS) - {
    "image",
    "kind",
    "repo",
    "revision",
    "file",
    "env",
    "extra_args",
    "allowed_origins",
    "allow_keyless",
}
_OUT_OF_REACH = ("--api-prefix", "--ssl-cert-file", "--ssl-certfile")
_NO_TEXT = re.compile(r"[\0\ud800-\udfff]")


class Draft(Struct, frozen=True):
    models: Tables
    engines: Tables
    notes: list[str]


class Drafts:
    """Those made so far. `engine` names the engine for all of them, in place of their own programs and images."""

    def __init__(self, registry: Registry, folder: Path, engine: str | None = None) -> None:
        if engine and engine not in registry.engines:
            raise BadInput(
                Cause.UNKNOWN_ENGINE, f"There is no engine {engine}.", did_you_mean(engine, registry.engines)
            )
        self._registry, self._folder, self._engine = registry, folder, engine
        self.models: dict[str, dict[str, Any]] = {}
        self.engines: dict[str, dict[str, Any]] = {}
        self._wanting_a_port: list[dict[str, Any]] = []

    def add(self, original: Original) -> Draft:
        """Raises, and adds nothing, unless the entry would load."""
        if _NO_TEXT.search("".join([*original.words, *original.env, *original.env.values(), *original.keys.values()])):
            raise unusable("it holds a character that is no text")
        launch = launch_of(original, self._folder)
        line = _adopted(original, launch)
        engine, new_engines = self._engine_for(launch, line.notes)
        keys = self._table(line, engine)
        models = with_twin(original.name, keys) if original.has_twin else {original.name: keys}
        for name in models.keys() & self.models.keys():
            raise unusable(f"the file has {name} twice")
        require_none_held_back([models, new_engines])
        self._require_loadable(
            models, {name: table for name, table in (self.engines | new_engines).items() if name == engine}
        )
        self.models |= models
        self.engines |= new_engines
        if not line.keys.get("port"):
            self._wanting_a_port.append(keys)
        return Draft(models, new_engines, line.notes)

    def write(self, *, save: bool) -> Registry:
        """Ports are chosen last, when those that the originals name are known."""
        ports = free_ports(self._registry, [keys.get("port", 0) for keys in self.models.values()])
        for keys in self._wanting_a_port:
            keys["port"] = next(ports)
        return add_tables(self._registry, self.models, self.engines, save=save) if self.models else self._registry

    def _table(self, line: CommandLine, engine: str | None) -> dict[str, Any]:
        defaults = self._registry.defaults
        keys = line.keys | {"env": line.env, "extra_args": line.flags.words, "port": line.keys.get("port", 1)}
        if engine != defaults.get("engine"):
            keys["engine"] = engine
        keys = {key: keys[key] for key in EntrySettings.__struct_fields__ if keys.get(key) not in (None, {}, [])}
        would_show = (key for key in defaults if key not in keys or isinstance(keys[key], dict))
        unset = [key for key in would_show if key not in _HARMLESS]
        return keys | {"unset": unset} if unset else keys

    def _engine_for(self, launch: Launch, notes: list[str]) -> tuple[str | None, Tables]:
        if self._engine:
            if self._registry.engines[self._engine].kind != launch.kind:
                raise unusable(f"it is for {launch.kind}, which the engine {self._engine} is not")
            return self._engine, {}
        if launch.container:
            return self._named(launch.container.image, _in_a_container(launch.kind, launch.container))
        if bin_dir := launch.bin_dir():
            return self._named(f"own-{launch.kind}", {"kind": launch.kind, "bin_dir": str(bin_dir)})
        name, new = engine_of_kind(self._registry, launch.kind)
        if launch.program != KINDS[launch.kind].server:
            notes.append(f"{launch.program} cannot be used here, so it gets the engine {name or 'on PATH'}")
        return name, new

    def _named(self, after: str, keys: dict[str, Any]) -> tuple[str, Tables]:
        """An engine that is already there is used again."""
        known = {name: _as_written(spec) for name, spec in self._registry.engines.items()} | self.engines
        for name in (name for name, other in known.items() if other == keys):
            return name, {}
        name = unused(entry_name(after.partition("@")[0].rpartition("/")[2].removesuffix(":latest")), known)
        return name, {name: keys}

    def _require_loadable(self, models: Tables, engines: Tables) -> None:
        def check(registry: Registry) -> None:
            for model in map(registry.entry, models):
                require_usable(model.engine_spec)
                Target(model)
            name = next(iter(models))
            if name.endswith(NOTHINK) and Target(replace(registry.entry(name), name="other")).knobs.reasoning != "off":
                raise BadInput(
                    Cause.NOTHINK_THINKS, f"Its name ends in {NOTHINK}, and no flag of its own stops its thinking."
                )

        try:
            add_tables(self._registry, models, engines, check, save=False)
        except BadInput as error:  # it points at a line that was never written
            place = rf"^.*?{re.escape(self._registry.path.name)}:\d+\)?:? "
            raise BadInput(error.cause, re.sub(place, "", error.message), error.hint) from None


def engine_of_kind(registry: Registry, kind: str) -> tuple[str | None, Tables]:
    """The default engine, another of this kind, or a new one that is found on PATH. Returns the tables to add too."""
    default = registry.defaults.get("engine")
    if default is None and kind == EngineSettings().kind:
        return None, {}
    for name in sorted(registry.engines, key=lambda name: name != default):
        if registry.engines[name].kind == kind:
            return name, {}
    name = unused(kind, registry.engines)
    return name, {name: {"kind": kind}}


def unused(name: str, taken: Container[str]) -> str:
    return next(one for one in chain([name], (f"{name}-{number}" for number in count(2))) if one not in taken)


def _adopted(original: Original, launch: Launch) -> CommandLine:
    engine = KINDS[launch.kind]
    flags = Flags(launch.arguments, engine.canonical, original.name)
    _require_servable(flags)
    line = CommandLine(original.name, flags, dict(launch.env), launch.place_of)
    take_key(line, original, launch)
    engine.adopt(line)
    drop_secrets(line, launch)
    if launch.container:
        port_inside = int(ANY_PORT) if "--port" in line.flags else line.keys.get("port")
        line.keys["host"], port = launch.container.outside(line.keys.get("host"), port_inside)
        if port:
            line.keys.pop("port", None)
            line.flags = line.flags.then("--port", port)
            line.take("port", "--port")
    close_if_keyless(line)
    line.drop_if("--port", ANY_PORT, f"--port={ANY_PORT}")
    line.keys |= original.keys
    if "file" in line.keys and "repo" not in line.keys and not os.path.exists(line.keys["file"]):  # noqa: PTH110
        line.notes.append(f"{line.keys['file']} is not on this machine")
    return line


def _require_servable(flags: Flags) -> None:
    for flag in flags.items:
        if flag.name in _OUT_OF_REACH:
            hint = "Take that flag out, or check the running server with `gate --url`."
            raise unusable(f"it has {flag.name}, and we watch a server by plain HTTP at its root", hint)
        if "#" in flag.words and len(flag.words) > 2:
            hint = "Put the comment on a line of its own."
            raise unusable(f"the # after {flag.words[0]} would reach the server as an argument", hint)


def _in_a_container(kind: str, run: ContainerRun) -> dict[str, Any]:
    keys: dict[str, Any] = {"kind": kind, "image": run.image, "runtime": run.runtime}
    keys |= {"container_args": run.arguments, "mounts": run.mounts}
    return {key: value for key, value in keys.items() if value}


def _as_written(spec: EngineSpec) -> dict[str, Any]:
    values = {key: getattr(spec, key) for key in EngineSettings.__struct_fields__}
    return {key: list(value) if isinstance(value, tuple) else str(value) for key, value in values.items() if value}
