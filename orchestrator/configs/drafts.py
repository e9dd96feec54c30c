"""Turning another tool's servers into tables for a registry.

Each entry runs the flags that its original did. It is never open to more clients than the original was, and it holds
none of the original's secrets.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.configs.commands import ServerCommand, server_command_of
from orchestrator.configs.container_run import ContainerRun
from orchestrator.configs.flag_file import with_flag_file_read
from orchestrator.configs.original import ANY_PORT, VARIABLE_REFERENCE, Original, entry_name
from orchestrator.engines.base import COMMON_KEYS
from orchestrator.engines.flags import HUB_TOKEN, CommandLine, Flags, not_importable, without_thinking
from orchestrator.engines.pins.choice import engine_for
from orchestrator.engines.pins.image import container_flags_in, require_usable_container_args
from orchestrator.engines.target import KINDS, Target
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.host.ports import is_loopback
from orchestrator.registry.edit import Tables, add_tables, free_ports, with_twin
from orchestrator.registry.load import unused_name
from orchestrator.registry.paths import written_path
from orchestrator.registry.schema import NOTHINK, EngineSettings, EngineSpec, Entry, EntrySettings, Registry, is_alias
from orchestrator.secrets import is_secret, setting_holds_a_secret

# A new entry may inherit these keys from [defaults]. They change nothing that a server computes, and open it to no one.
_HARMLESS_DEFAULTS = set(COMMON_KEYS) - {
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
_ROUTER_KEY_VARIABLE = "ROUTER_API_KEY"
_FLAGS_THAT_HIDE_A_SERVER = ("--api-prefix", "--ssl-cert-file", "--ssl-key-file", "--ssl-certfile")
_VARIABLES_THAT_HIDE_A_SERVER = ("LLAMA_ARG_API_PREFIX", "LLAMA_ARG_SSL_CERT_FILE", "LLAMA_ARG_SSL_KEY_FILE")
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
_PLACEHOLDER_PORT = 1  # until `Drafts.write` chooses a free one


class Draft(Struct, frozen=True):
    """A Draft holds the new tables for one original, and notes for the user on what was changed."""

    models: Tables
    engines: Tables
    notes: list[str]


class Drafts:
    """This holds the tables that have been drafted for one registry, until they are written together.

    `folder` is where the originals' relative paths start. `engine` names an engine for all the entries, in place of
    their own programs and images.
    """

    def __init__(self, registry: Registry, folder: Path, engine: str | None = None) -> None:
        if engine and engine not in registry.engines:
            hint = did_you_mean(engine, registry.engines)
            raise BadInput(Cause.UNKNOWN_ENGINE, f"There is no engine {engine}.", hint)
        self.models: Tables = {}
        self.engines: Tables = {}
        self._registry = registry
        self._folder = folder
        self._engine = engine
        self._tables_without_a_port: list[dict[str, Any]] = []

    def add(self, original: Original) -> Draft:
        """Draft the tables for an original. Raise, and add nothing, unless its entry would load."""
        _require_text(original)
        command = with_flag_file_read(server_command_of(original, self._folder))
        _require_text(replace(original, words=command.arguments))  # a file may have added to them
        line = _adopt_command(original, command)
        engine, new_engines = self._choose_engine(command, line.notes)
        self._make_paths_portable(line, command)
        table = self._entry_table(line, engine)
        models = {original.name: table}
        if original.has_twin:
            models = with_twin(original.name, table)
            _keep_twin_names(original, models, line.notes)

        for name in models:
            if name in self.models:
                raise not_importable(f"the file has {name} twice")
        if secret := VARIABLE_REFERENCE.search(repr([models, new_engines])):
            raise not_importable(f"the value of {secret[1]} would be written to the registry, and may be a secret")
        drafted_engines = self.engines | new_engines
        self._require_loadable(models, {name: values for name, values in drafted_engines.items() if name == engine})

        self.models |= models
        self.engines |= new_engines
        if not line.keys.get("port"):
            self._tables_without_a_port.append(table)
        return Draft(models, new_engines, line.notes)

    def write(self, *, save: bool) -> Registry:
        """Add the drafted tables to the registry, and return the edited registry.

        Free ports are chosen only now, when all those that the originals name are known.
        """
        if not self.models:
            return self._registry
        ports = free_ports(self._registry, [table.get("port", 0) for table in self.models.values()])
        for table in self._tables_without_a_port:
            table["port"] = next(ports)
        return add_tables(self._registry, self.models, self.engines, save=save)

    def _make_paths_portable(self, line: CommandLine, command: ServerCommand) -> None:
        """Write the paths inside the project as relative ones, which start at the registry."""
        folder = self._registry.path.parent
        for key in ("file", "mmproj", "chat_template_file"):
            if os.path.isabs(line.keys.get(key, "")):  # noqa: PTH117
                line.keys[key] = written_path(Path(line.keys[key]), folder)
        draft = line.keys.get("speculative", {}).get("draft", "")
        if os.path.isabs(draft) and os.path.exists(draft):  # noqa: PTH110, PTH117 - else it could read as a repository
            line.set("speculative.draft", written_path(Path(draft), folder))

        # A server starts in the registry's folder, and a container does not.
        spec = self._registry.engines.get(self._engine or self._registry.defaults.get("engine", ""))
        if not command.container and not (spec and spec.container_image):
            line.flags = _with_relative_paths(line.flags, command.kind, Path(os.path.normpath(folder)))

    def _entry_table(self, line: CommandLine, engine: str | None) -> dict[str, Any]:
        """Return the table of an entry. It unsets each default that would make it differ from its original."""
        defaults = self._registry.defaults
        values = line.keys | {"env": line.env, "extra_args": line.flags.words}
        values.setdefault("port", _PLACEHOLDER_PORT)
        if engine != defaults.get("engine"):
            values["engine"] = engine
        table = {key: values[key] for key in EntrySettings.__struct_fields__ if values.get(key) not in (None, {}, [])}

        unset = []
        for key in defaults:
            would_be_inherited = key not in table or isinstance(table[key], dict)  # inner tables are merged
            if would_be_inherited and key not in _HARMLESS_DEFAULTS:
                unset.append(key)
        if unset:
            table["unset"] = unset
        return table

    def _choose_engine(self, command: ServerCommand, notes: list[str]) -> tuple[str | None, Tables]:
        """Return the name of the engine for a command, and its table if the engine is new."""
        if self._engine:
            if self._registry.engines[self._engine].kind != command.kind:
                raise not_importable(f"it is for {command.kind}, which the engine {self._engine} is not")
            if command.container and (command.container.mounts or command.container.arguments):
                notes.append(f"its container's mounts and options are not copied to the engine {self._engine}")
            return self._engine, {}
        if command.container:
            table = _container_engine_table(command.kind, command.container)
            return self._find_or_name_engine(table, named_after=command.container.image)
        if bin_dir := command.bin_dir():
            table = {"kind": command.kind, "bin_dir": written_path(bin_dir, self._registry.path.parent)}
            return self._find_or_name_engine(table, named_after=f"own-{command.kind}")

        name, new_engines = engine_for(self._registry, command.kind, notes)
        if command.program != KINDS[command.kind].server:
            notes.append(f"{command.program} cannot be used here, so it gets the engine {name or 'on PATH'}")
        return name, new_engines

    def _find_or_name_engine(self, table: dict[str, Any], named_after: str) -> tuple[str, Tables]:
        """Return the name of an engine that has exactly this table, or else a new name with the table to add."""
        folder = self._registry.path.parent
        known = {name: _engine_table(spec, folder) for name, spec in self._registry.engines.items()} | self.engines
        for name, known_table in known.items():
            if known_table == table:
                return name, {}
        without_digest = named_after.partition("@")[0]
        short_name = without_digest.rpartition("/")[2].removesuffix(":latest")
        name = unused_name(entry_name(short_name), known)
        return name, {name: table}

    def _require_loadable(self, models: Tables, engines: Tables) -> None:
        """Raise unless the registry would load with these tables, and each entry would resolve into a target."""

        def check(registry: Registry) -> None:
            entries = [registry.entry(name) for name in models]
            for entry in entries:
                require_usable_container_args(entry.engine_spec)
                Target(entry)
            # Under another name the entry gets no help with turning its thinking off.
            if entries[0].name.endswith(NOTHINK) and Target(replace(entries[0], name="other")).knobs.reasoning != "off":
                message = f"Its name ends in {NOTHINK}, and no flag of its own stops its thinking."
                raise BadInput(Cause.NOTHINK_THINKS, message)

        try:
            add_tables(self._registry, models, engines, check, save=False)
        except BadInput as error:
            # The message starts with a line of the registry that was never written.
            place = rf"^.*?{re.escape(self._registry.path.name)}:\d+\)?:? "
            raise BadInput(error.cause, re.sub(place, "", error.message), error.hint) from None


def _adopt_command(original: Original, command: ServerCommand) -> CommandLine:
    """Return a server's command line with each flag that has a registry key moved into that key."""
    engine = KINDS[command.kind]
    flags = Flags(command.arguments, engine.canonical, original.name)
    _require_servable(flags, command.env)
    line = CommandLine(original.name, flags, dict(command.env), command.place_of)
    line.keys["needs"] = dict(original.needs)
    line.notes += [*original.notes, *command.notes]
    _take_api_key(line, original, command)
    line.keep_names(original.served_names)
    engine.adopt(line)
    _drop_secrets(line, command)
    if command.container:
        _take_address_outside(line, command.container)
    _close_if_fenced(line, original.fenced_by)
    _close_if_keyless(line)
    line.drop_if("--port", ANY_PORT, f"--port={ANY_PORT}")
    line.keys |= original.keys
    if "reasoning" in original.keys:
        _drop_thinking_switches(line)
    if copied := [name for name in original.from_env_files if name in line.env]:
        line.notes.append(f"{', '.join(copied)} came from an env file into env: delete any that is secret or unneeded")

    is_local = "file" in line.keys and "repo" not in line.keys
    if is_local and not os.path.exists(line.keys["file"]):  # noqa: PTH110 - Path's raises on a long name
        line.notes.append(f"{line.keys['file']} is not on this machine")
    return line


def _drop_thinking_switches(line: CommandLine) -> None:
    """Take out the flags that would overrule the entry's `reasoning`."""
    line.pop("--reasoning")
    for name in [flag.name for flag in line.flags.items if flag.name.endswith("chat-template-kwargs")]:
        line.flags = line.flags.with_json(name, without_thinking(line.flags.json(name)))


def _keep_twin_names(original: Original, models: Tables, notes: list[str]) -> None:
    twin = original.name + NOTHINK
    for name in original.twin_names:
        if not is_alias(name):
            notes.append(f"{name!r} cannot be an alias, so its clients must ask for {twin}")
        elif name != twin:
            models[twin].setdefault("aliases", []).append(name)


def _with_relative_paths(flags: Flags, kind: str, folder: Path) -> Flags:
    """Return flags whose paths inside the folder are relative, as far as an export would make them whole again."""
    spec = EngineSpec(name=kind, where="", kind=kind)
    engine = KINDS[kind](Entry(name=kind, where="", folder=folder, engine_spec=spec))
    inside = re.compile(rf"(?<![^,]){re.escape(f'{folder}{os.sep}')}(?=\w)")

    def relative(flag: str, value: str) -> str:
        shorter = inside.sub("", value)
        if shorter != value and engine.from_anywhere([flag, shorter]) == [flag, value]:
            return shorter
        return value

    return flags.with_values(relative)


def _require_text(original: Original) -> None:
    texts = [*original.words, *original.env, *original.env.values(), *original.keys.values()]
    texts += [*original.container_options, json.dumps(original.needs, ensure_ascii=False)]
    if _NOT_TEXT.search("".join(texts)):
        raise not_importable("it holds a character that is not text")


def _require_servable(flags: Flags, env: dict[str, str]) -> None:
    """Raise if we could not watch a server with these flags and variables, or if a comment has got among them."""
    hiding = [name for name in _FLAGS_THAT_HIDE_A_SERVER if name in flags]
    hiding += [name for name in _VARIABLES_THAT_HIDE_A_SERVER if env.get(name)]
    if hiding:
        hint = "Take that out, or check the running server with `gate --url`."
        raise not_importable(f"it has {hiding[0]}, and we watch a server by plain HTTP at its root", hint)
    for flag in flags.items:
        if "#" in flag.words and len(flag.words) > 2:
            hint = "Put the comment on a line of its own."
            raise not_importable(f"the # after {flag.words[0]} would reach the server as an argument", hint)


def _take_api_key(line: CommandLine, original: Original, command: ServerCommand) -> None:
    """Give the entry an `api_key_env` if the original had an API key, wherever that came from."""
    engine = KINDS[command.kind]
    variables = [engine.key_variable, *engine.other_key_variables]
    candidates = [line.pop("--api-key"), line.pop("--api-key-file")]
    for name in variables:
        candidates.append(line.env.pop(name, None))
    candidates += [original.api_key, original.router_key]
    if not command.container:  # a container inherits nothing from this shell
        candidates += [os.environ[name] for name in variables if os.environ.get(name)]
    api_keys = [candidate for candidate in candidates if candidate]
    if not api_keys:
        return

    whose, new_variable = "its", re.sub(r"\W", "_", f"KEY_OF_{line.name}", flags=re.ASCII).upper()
    if api_keys[0] == original.router_key:
        whose, new_variable = "the router's", _ROUTER_KEY_VARIABLE
    variable = _variable_holding(api_keys[0]) or new_variable
    if not os.environ.get(variable):
        line.notes.append(f"{whose} API key is not copied: put it in the variable {variable}")
    line.keys["api_key_env"] = variable
    # The key may have come from one of the server's own variables, under a name that does not give it away.
    line.env = {name: value for name, value in line.env.items() if name != variable and value not in api_keys}


def _variable_holding(api_key: str) -> str | None:
    """Return the name of the variable that a key was taken from, if there is one."""
    if reference := VARIABLE_REFERENCE.fullmatch(api_key):
        return reference[1]
    for name, value in sorted(os.environ.items()):
        if api_key and value == api_key and is_secret(name):
            return name
    return None


def _drop_secrets(line: CommandLine, command: ServerCommand) -> None:
    """Take out every variable and flag that holds a secret, and leave a note for each."""
    if line.pop(HUB_TOKEN) is not None:
        line.env["HF_TOKEN"] = ""  # so that it is dropped and noted with the variables
    # A variable with a harmless name is a secret too, if a secret flag or variable was filled in from it.
    names = VARIABLE_REFERENCE.findall(" ".join(command.arguments))
    names += [name for name, value in line.env.items() if is_secret(name, VARIABLE_REFERENCE.sub("", value))]
    values = {line.env[name] for name in names if line.env.get(name)}
    variables = [name for name, value in line.env.items() if name in names or value in values]
    for variable in variables:
        del line.env[variable]
        line.notes.append(f"{variable} is not copied: export it if it is needed")
    line.flags = line.flags.without(*_note_secret_flags(line.flags, line.notes))

    if container := command.container:
        options = container_flags_in(container.arguments)
        if names := _note_secret_flags(options, line.notes):
            container.arguments = options.without(*names).words
        for variable in variables:  # so that the container gets it from the shell
            container.arguments += ["--env", variable]


def _note_secret_flags(flags: Flags, notes: list[str]) -> list[str]:
    """Return the names of the flags that hold a secret, and add a note for each."""
    names = []
    for flag in flags.items:
        if flag.name not in names and setting_holds_a_secret(flag.words):
            names.append(flag.name)
            notes.append(f"{flag.name} is not copied, since it holds a secret")
    return names


def _take_address_outside(line: CommandLine, container: ContainerRun) -> None:
    """Give the entry the host and the port at which its container was reached."""
    inner_port = line.keys.get("port")
    if "--port" in line.flags:  # the key could not hold its value, so the other tool was to choose it
        inner_port = int(ANY_PORT)
    host, port = container.address_outside(line.keys.get("host"), inner_port)
    line.keys["host"] = host
    if host is None and container.is_published_on_every_address():
        line.notes.append("its port was published to other machines, and now is not: set host to open it")
    if port:
        line.keys.pop("port", None)
        line.flags = line.flags.then("--port", port)
        line.take("port", "--port")


def _close_if_fenced(line: CommandLine, fenced_by: list[str]) -> None:
    """Move a server to loopback if something that we do not carry kept other machines from it."""
    host = line.keys.get("host")
    if host and not is_loopback(host) and fenced_by:
        del line.keys["host"]
        why = f"{' and '.join(fenced_by)} limited who could reach it"
        line.notes.append(f'{why}, so it listens on this machine only: host = "{host}" opens it with no such limit')


def _close_if_keyless(line: CommandLine) -> None:
    """Move a server to loopback if other machines could reach it with no key."""
    host = line.keys.get("host")
    if host and not is_loopback(host) and "api_key_env" not in line.keys:
        del line.keys["host"]
        how = f'to open it, set host = "{host}" with api_key_env, or with allow_keyless = true'
        line.notes.append(f"it has no API key, so it listens on this machine only: {how}")


def _container_engine_table(kind: str, container: ContainerRun) -> dict[str, Any]:
    table = {
        "kind": kind,
        "image": container.image,
        "runtime": container.runtime,
        "container_args": container.arguments,
        "mounts": container.mounts,
    }
    return {key: value for key, value in table.items() if value}


def _engine_table(spec: EngineSpec, folder: Path) -> dict[str, Any]:
    """Return an engine of the registry in the form of a drafted table, so that the two can be compared."""
    table: dict[str, Any] = {}
    for key in EngineSettings.__struct_fields__:
        value = getattr(spec, key)
        if isinstance(value, Path):
            table[key] = written_path(value, folder)
        elif value:
            table[key] = list(value) if isinstance(value, tuple) else str(value)
    return table
