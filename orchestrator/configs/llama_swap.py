"""llama-swap's YAML, read."""

import re
from typing import Any

from orchestrator.configs import words
from orchestrator.configs.original import ANY_PORT, Config, Original, read_each
from orchestrator.configs.yaml_text import field
from orchestrator.engines.command_line import unusable
from orchestrator.registry.schema import NOTHINK

GUARDED = "orchestrator"  # under `metadata`: what our guard launched when the file was written

_MACRO = re.compile(r"\$\{([\w-]+)\}")
_OF_THE_FILE = ("hooks", "routing", "groups", "matrix", "profiles", "selectors", "peers")
_OF_A_MODEL = ("aliases", "cmdStop", "cmd_stop", "ttl", "concurrencyLimit")
_LONGEST_CHAIN = 64


def read(document: dict[str, Any]) -> Config:
    macros = field(document, "macros", dict)
    api_key = next(map(str, field(document, "apiKeys", list)), None)
    entries = read_each(field(document, "models", dict), lambda name, model: _model(name, model, macros, api_key))
    return Config("llama-swap", entries, [key for key in _OF_THE_FILE if document.get(key)])


def _model(name: str, model: Any, file_macros: dict[str, Any], api_key: str | None) -> Original:
    if not isinstance(model, dict) or not model.get("cmd"):
        raise unusable("it has no cmd")
    macros = file_macros | field(model, "macros", dict) | {"PORT": ANY_PORT, "MODEL_ID": name}
    metadata, filters = field(model, "metadata", dict), dict(field(model, "filters", dict))
    launch = field(metadata, GUARDED, dict) or model
    cmd = _expanded(_without_comments(field(launch, "cmd", str)), macros)
    assignments = (_expanded(str(text), macros).partition("=") for text in field(launch, "env", list))
    by_id = {key.replace("${MODEL_ID}", name): value for key, value in field(filters, "setParamsByID", dict).items()}
    has_twin = _only_stops_thinking(by_id.get(name + NOTHINK))
    filters["setParamsByID"] = by_id.keys() - {name + NOTHINK} if has_twin else by_id
    left_out = [key for key in _OF_A_MODEL if model.get(key)]
    prompt = metadata.get("system_prompt")
    if variable := field(launch, "api_key_env", str):
        api_key = f"${{env.{variable}}}"
    return Original(
        name=name,
        words=words.split(words.joined_lines(_without_comments(cmd))),
        env={variable: value for variable, _, value in assignments},
        keys={"system_prompt": prompt} if isinstance(prompt, str) else {},
        key=api_key,
        has_twin=has_twin,
        left_out=left_out + [f"filters.{key}" for key, value in filters.items() if value],
    )


def _without_comments(text: str) -> str:
    return "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#"))


def _expanded(text: str, macros: dict[str, Any]) -> str:
    def value_of(found: re.Match[str]) -> str:
        value = macros.get(found[1])
        if not isinstance(value, str):
            raise unusable(f"it uses the macro {found[1]}, which is not defined as text or a number")
        return value

    for _ in range(_LONGEST_CHAIN):
        if not _MACRO.search(text):
            return words.with_variables(text)
        text = words.substituted(_MACRO, value_of, text)
    raise unusable("its macros go in a circle")


def _only_stops_thinking(parameters: object) -> bool:
    return any(parameters == {"chat_template_kwargs": {"enable_thinking": no}} for no in ("false", "False", "FALSE"))
