"""The command of a recipe: its `command` with the placeholders filled in, or else one made from its `defaults`."""

import json
import re
from typing import Any

from orchestrator.configs.original import field, substitute
from orchestrator.configs.shell import shell_words
from orchestrator.engines.flags import not_importable

RECIPE_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDER_OR_DOUBLED_BRACE = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_MAX_PLACEHOLDER_DEPTH = 10
_JSON_NUMBER_OR_BOOLEAN = re.compile(r"true|false|-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+)?")
# These defaults have a flag that is not spelled like their key. An empty flag means that the engine has none.
_VLLM_FLAGS = {"tensor_parallel": "-tp", "pipeline_parallel": "-pp", "data_parallel": "-dp"}
_LLAMA_FLAGS = {
    "max_model_len": "-c",
    "served_model_name": "--alias",
    "temperature": "--temp",
    "tensor_parallel": "",
    "pipeline_parallel": "",
    "gpu_memory_utilization": "",
}
# An engine has these on unless it is given --no-FLAG.
_ON_BY_DEFAULT = (
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "async_scheduling",
    "enable_flashinfer_autotune",
    "scheduler_reserve_full_isl",
    "mmap",
    "webui",
    "jinja",
)
_SWITCH_WORDS = {"true": "on", "false": "off"}


def defaults_of(recipe: dict[str, Any]) -> dict[str, str]:
    """Return a recipe's defaults, each as it would stand in a command."""
    return {key: as_text(value) for key, value in field(recipe, "defaults", dict).items() if value is not None}


def command_of(recipe: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the words of a recipe's command, and the names of the defaults that have no part in it."""
    runtime = field(recipe, "runtime", str)
    if runtime and "vllm" not in runtime and runtime != "llama-cpp":
        reason = f"its runtime is {runtime}, and only llama.cpp and vLLM are launched here"
        raise not_importable(reason, "Use `gate --url`.")
    model = field(recipe, "model", str)
    defaults = defaults_of(recipe)
    command = field(recipe, "command", str)
    if not command:
        return _command_from_defaults(runtime, model, defaults)

    words = shell_words(_fill_placeholders(command, {"model": model} | defaults, _doubles_its_braces(recipe)))
    used = set(_PLACEHOLDER.findall(" ".join([command, *defaults.values()])))
    if "served_model_name" in defaults and not re.search(r"--served.model.name|--alias", command):
        is_llama_cpp = any(word.endswith("llama-server") for word in words)
        words += ["--alias" if is_llama_cpp else "--served-model-name", defaults["served_model_name"]]
        used.add("served_model_name")  # sparkrun appends it too
    return words, [key for key in defaults if key not in used]


def _command_from_defaults(runtime: str, model: str, defaults: dict[str, str]) -> tuple[list[str], list[str]]:
    if not model:
        raise not_importable("it has neither a command nor a model")
    if runtime == "llama-cpp":
        words = ["llama-server", "-m" if model.startswith("/") else "-hf", model]
        special_flags = _LLAMA_FLAGS
    else:
        words = ["vllm", "serve", model]
        special_flags = _VLLM_FLAGS

    unused = []
    for key, value in defaults.items():
        flag = special_flags.get(key, f"--{key.replace('_', '-')}")
        if flag:
            words += _words_of_default(key, flag, value)
        else:
            unused.append(key)
    return words, unused


def _words_of_default(key: str, flag: str, value: str) -> list[str]:
    switch = _SWITCH_WORDS.get(value.lower())
    if switch is None:
        return [flag, value]
    if key == "flash_attn":
        return [flag, switch]
    if switch == "on":
        return [flag]
    if key in _ON_BY_DEFAULT:
        return [f"--no-{flag.removeprefix('--')}"]
    return []


def _doubles_its_braces(recipe: dict[str, Any]) -> bool:
    """Return True if the command writes {{ for a brace, as version 1 does, and as a command copied from it does."""
    version = recipe.get("recipe_version")
    if version is None and "runtime" not in recipe:  # eugr's own recipes often give no version, and never a runtime
        return "{{" in recipe["command"]
    return version in ("1", "1.0") or '{{"' in recipe["command"]


def _fill_placeholders(command: str, values: dict[str, str], has_doubled_braces: bool) -> str:
    """Return the command with its placeholders filled in. In version 2 a value may hold more placeholders."""

    def value_of(match: re.Match[str]) -> str:
        key = match[1]
        if key is None:  # a doubled brace
            return match[0][0]
        if key not in values or (key == "model" and not values[key]):
            raise not_importable(f"its command uses {match[0]}, to which its defaults give no value")
        return values[key]

    if has_doubled_braces:
        return substitute(_PLACEHOLDER_OR_DOUBLED_BRACE, value_of, command)
    for _ in range(_MAX_PLACEHOLDER_DEPTH):
        if not _PLACEHOLDER.search(command):
            return command
        command = substitute(_PLACEHOLDER, value_of, command)
    raise not_importable("its defaults go in a circle")


def is_set(table: dict[str, Any], key: str) -> bool:
    """Return True if a key has one of YAML's words for true."""
    return as_text(table.get(key)).lower() in ("true", "yes", "on")


def items_of(table: dict[str, Any], key: str) -> list[str]:
    """Return the items of a list as text. A lone value is a list of one."""
    value = table.get(key) or []
    if not isinstance(value, list):
        value = [value]
    return [as_text(item) for item in value if item]


def as_text(value: Any) -> str:
    """Return a YAML value as it stands in a command. A mapping or a list stands for JSON."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(_with_json_types(value))


def _with_json_types(value: Any) -> Any:
    """Return a YAML value with its numbers and booleans no longer as text, so that JSON does not quote them."""
    if isinstance(value, dict):
        return {key: _with_json_types(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_json_types(inner) for inner in value]
    if value and _JSON_NUMBER_OR_BOOLEAN.fullmatch(value):
        return json.loads(value)
    return value
