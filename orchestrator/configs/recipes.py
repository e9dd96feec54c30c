"""Reading the recipes of sparkrun (version 2) and of eugr's spark-vllm-docker (version 1).

A recipe describes one server. Its `command` has placeholders such as {port}, which its `defaults` fill in.
"""

import json
import re
from typing import Any

from orchestrator.configs.original import Config, Original, field, read_each, substitute
from orchestrator.configs.shell import shell_words
from orchestrator.configs.variables import expand_variables
from orchestrator.engines.flags import not_importable
from orchestrator.secrets import words_without_secrets

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDER_OR_DOUBLED_BRACE = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_MAX_PLACEHOLDER_DEPTH = 10
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_JSON_NUMBER_OR_BOOLEAN = re.compile(r"true|false|-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+)?")
# We run none of these, so an import reports them as left out.
_NEVER_RUN = ("mods", "build_args", "builder", "pre_exec", "post_exec", "post_commands", "executor_config", "benchmark")
# These defaults have a flag that is not spelled like their key. An empty flag means that the engine has none.
_VLLM_FLAGS = {"tensor_parallel": "-tp", "pipeline_parallel": "-pp", "data_parallel": "-dp"}
_LLAMA_FLAGS = {"max_model_len": "-c", "served_model_name": "--alias", "tensor_parallel": ""}


def is_recipe(document: dict[str, Any]) -> bool:
    """Return True if a YAML document is a recipe."""
    return "recipe_version" in document or "model" in document or {"command", "container"} <= document.keys()


def read(document: dict[str, Any], name: str) -> Config:
    """Return the one server of a recipe, under this name."""
    return Config("recipe", read_each({name: document}, _read_recipe))


def _read_recipe(name: str, recipe: dict[str, Any]) -> Original:
    words = _command_words(recipe)
    env = {}
    for variable, value in field(recipe, "env", dict).items():
        env[variable] = expand_variables(_as_text(value), _VARIABLE)
    keys = {}
    if revision := field(recipe, "model_revision", str):
        keys["revision"] = revision
    image = field(recipe, "container", str) or None
    left_out = [_describe_left_out(key, recipe[key]) for key in _NEVER_RUN if recipe.get(key)]
    return Original(name=name, words=words, env=env, image=image, keys=keys, left_out=left_out)


def _command_words(recipe: dict[str, Any]) -> list[str]:
    """Return the words of a recipe's command, which is made from its defaults if it gives none."""
    runtime = field(recipe, "runtime", str)
    model = field(recipe, "model", str)
    if runtime and "vllm" not in runtime and runtime != "llama-cpp":
        raise not_importable(
            f"its runtime is {runtime}, and only llama.cpp and vLLM are launched here", "Use `gate --url`."
        )
    defaults = {key: _as_text(value) for key, value in field(recipe, "defaults", dict).items() if value is not None}

    command = field(recipe, "command", str)
    if not command:
        return _words_from_defaults(runtime, model, defaults)
    values = {"model": model} | defaults
    return shell_words(_fill_placeholders(command, values, _doubles_its_braces(recipe)))


def _words_from_defaults(runtime: str, model: str, defaults: dict[str, str]) -> list[str]:
    if not model:
        raise not_importable("it has neither a command nor a model")
    if runtime == "llama-cpp":
        words = ["llama-server", "-hf", model]
        special_flags = _LLAMA_FLAGS
    else:
        words = ["vllm", "serve", model]
        special_flags = _VLLM_FLAGS

    for key, value in defaults.items():
        flag = special_flags.get(key, f"--{key.replace('_', '-')}")
        if not flag or value.lower() == "false":
            continue
        words.append(flag)
        if value.lower() != "true":
            words.append(value)
    return words


def _doubles_its_braces(recipe: dict[str, Any]) -> bool:
    """Return True if the command writes {{ for a brace, as version 1 does."""
    version = recipe.get("recipe_version")
    if version is None:  # eugr's own recipes often give no version, and never a runtime
        return "runtime" not in recipe and "{{" in recipe["command"]
    return bool(version == "1")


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


def _as_text(value: Any) -> str:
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


def _describe_left_out(key: str, value: Any) -> str:
    """Return a key that is left out, with its items if they are only a few names."""
    if key in ("mods", "build_args") and isinstance(value, list):
        names = ", ".join(words_without_secrets(map(_as_text, value)))
        return f"{key} ({names[:200]})"
    return key
