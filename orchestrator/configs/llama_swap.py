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
    router_key = str(api_keys[0]) if api_keys else None
    tables = field(document, "models", dict)
    originals = read_each(tables, lambda name, table: _read_model(name, table, macros, router_key))
    left_out = _other_keys(document, _CARRIED_FILE_KEYS)
    if len(api_keys) > 1:
        left_out.append("apiKeys after the first")
    return Config("llama-swap", originals, left_out)


def _read_model(name: str, table: Any, file_macros: dict[str, Any], router_key: str | None) -> Original:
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
    key_variable = field(start, "api_key_env", str)

    keys = {}
    if isinstance(metadata.get("system_prompt"), str):
        keys["system_prompt"] = metadata["system_prompt"]
    names = [name, *(_expand_macros(str(alias), macros) for alias in field(table, "aliases", list))]
    filters = _Filters(field(table, "filters", dict), names)
    if filters.stop_all_thinking:
        keys["reasoning"] = "off"
    left_out = _other_keys(table, _CARRIED_MODEL_KEYS) + filters.left_out
    left_out += [f"metadata.{key}" for key in _other_keys(metadata, _CARRIED_METADATA)]
    return Original(
        name=name,
        words=words,
        env=env,
        keys=keys,
        api_key=f"${{env.{key_variable}}}" if key_variable else None,
        router_key=router_key,
        served_names=[served for served in names if served not in filters.twin_names],
        has_twin=bool(filters.twin_names),
        twin_names=filters.twin_names,
        notes=filters.notes,
        left_out=left_out,
    )


def _other_keys(table: dict[str, Any], carried: tuple[str, ...]) -> list[str]:
    return sorted(key for key, value in table.items() if value and key not in carried)


class _Filters:
    """This sorts a model's filters into those that only turn thinking off, which we carry, and the rest.

    `names` are the model's own name and then its aliases.
    """

    def __init__(self, filters: dict[str, Any], names: list[str]) -> None:
        by_id = {
            key.replace("${MODEL_ID}", names[0]): value for key, value in field(filters, "setParamsByID", dict).items()
        }
        quiet = [model_id for model_id, parameters in by_id.items() if _only_stops_thinking(parameters)]
        rest = dict(filters)
        self.stop_all_thinking = set(names) <= set(quiet)
        if _only_stops_thinking(rest.get("setParams")):
            self.stop_all_thinking = True
            del rest["setParams"]
        self.twin_names = [model_id for model_id in quiet if model_id != names[0]]
        carried = quiet if self.stop_all_thinking else self.twin_names
        rest["setParamsByID"] = [model_id for model_id in by_id if model_id not in carried]
        self.left_out = [f"filters.{key}" for key, value in rest.items() if value]
        self.notes = []
        for model_id in rest["setParamsByID"]:
            if model_id in names:
                self.notes.append(f"{model_id} still answers, but its clients must send what its filter set")
            else:
                self.notes.append(
                    f"{model_id} is gone: its clients must ask for this entry, and send what its filter set"
                )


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
