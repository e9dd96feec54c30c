"""Reading the YAML configuration of llama-swap."""

import re
from typing import Any

from orchestrator.configs.original import (
    ANY_PORT,
    Config,
    Original,
    command_words,
    field,
    join_continued_lines,
    read_each,
    substitute,
)
from orchestrator.configs.variables import expand_variables
from orchestrator.engines.flags import not_importable
from orchestrator.registry.schema import NOTHINK

# Under this key of `metadata`, an export holds the command that our guard launched when the file was written.
GUARDED_COMMAND = "orchestrator"
_MACRO = re.compile(r"\$\{([\w-]+)\}")
_MAX_MACRO_DEPTH = 64
# An import lists every other key as left out.
_CARRIED_FILE_KEYS = ("models", "macros", "apiKeys")
_CARRIED_MODEL_KEYS = ("cmd", "env", "macros", "aliases", "filters", "metadata")
_CARRIED_METADATA = ("system_prompt", GUARDED_COMMAND)


def read(document: dict[str, Any]) -> Config:
    """Return the servers of a llama-swap file."""
    macros = field(document, "macros", dict)
    api_keys = field(document, "apiKeys", list)
    api_key = str(api_keys[0]) if api_keys else None
    tables = field(document, "models", dict)
    originals = read_each(tables, lambda name, table: _read_model(name, table, macros, api_key))
    left_out = _other_keys(document, _CARRIED_FILE_KEYS)
    if len(api_keys) > 1:
        left_out.append("apiKeys after the first")
    return Config("llama-swap", originals, left_out)


def _read_model(name: str, table: Any, file_macros: dict[str, Any], api_key: str | None) -> Original:
    if not isinstance(table, dict) or not table.get("cmd"):
        raise not_importable("it has no cmd")
    macros = file_macros | field(table, "macros", dict) | {"PORT": ANY_PORT, "MODEL_ID": name}
    metadata = field(table, "metadata", dict)
    start = field(metadata, GUARDED_COMMAND, dict) or table

    command = _expand_macros(_without_comments(field(start, "cmd", str)), macros)
    command = _without_comments(command)  # a macro may have brought more of them
    words = command_words(join_continued_lines(command))
    env = {}
    for assignment in field(start, "env", list):
        variable, _, value = _expand_macros(str(assignment), macros).partition("=")
        env[variable] = value
    if key_variable := field(start, "api_key_env", str):
        api_key = f"${{env.{key_variable}}}"

    keys = {}
    if isinstance(metadata.get("system_prompt"), str):
        keys["system_prompt"] = metadata["system_prompt"]
    twin_names, unused_filters = _read_filters(name, field(table, "filters", dict))
    left_out = _other_keys(table, _CARRIED_MODEL_KEYS) + unused_filters
    left_out += [f"metadata.{key}" for key in _other_keys(metadata, _CARRIED_METADATA)]
    aliases = [_expand_macros(str(alias), macros) for alias in field(table, "aliases", list)]
    return Original(
        name=name,
        words=words,
        env=env,
        keys=keys,
        api_key=api_key,
        served_names=[served for served in (name, *aliases) if served not in twin_names],
        has_twin=bool(twin_names),
        twin_names=twin_names,
        left_out=left_out,
    )


def _other_keys(table: dict[str, Any], carried: tuple[str, ...]) -> list[str]:
    return sorted(key for key, value in table.items() if value and key not in carried)


def _read_filters(name: str, filters: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the ids under which a model's filters serve a twin that does not think, and the filters that do more."""
    parameters_by_id = {}
    for model_id, parameters in field(filters, "setParamsByID", dict).items():
        parameters_by_id[model_id.replace("${MODEL_ID}", name)] = parameters
    twin_names = []
    if _only_stops_thinking(parameters_by_id.get(name + NOTHINK)):
        twin_names = [model_id for model_id, given in parameters_by_id.items() if _only_stops_thinking(given)]
    for model_id in twin_names:
        del parameters_by_id[model_id]
    remaining = filters | {"setParamsByID": parameters_by_id}
    return twin_names, [f"filters.{key}" for key, value in remaining.items() if value]


def _only_stops_thinking(parameters: object) -> bool:
    return any(parameters == {"chat_template_kwargs": {"enable_thinking": no}} for no in ("false", "False", "FALSE"))


def _without_comments(text: str) -> str:
    return "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#"))


def _expand_macros(text: str, macros: dict[str, Any]) -> str:
    """Fill in the macros, which may use other macros, and then the environment's variables."""

    def value_of(macro: re.Match[str]) -> str:
        value = macros.get(macro[1])
        if not isinstance(value, str):
            raise not_importable(f"it uses the macro {macro[1]}, which is not defined as text or a number")
        return value

    for _ in range(_MAX_MACRO_DEPTH):
        if not _MACRO.search(text):
            return expand_variables(text)
        text = substitute(_MACRO, value_of, text)
    raise not_importable("its macros go in a circle")
