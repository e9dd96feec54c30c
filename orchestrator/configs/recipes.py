"""The recipes of sparkrun (version 2) and of eugr's spark-vllm-docker (version 1)."""

import json
import re
from typing import Any

from orchestrator.configs import original
from orchestrator.configs.original import Config, Original, field, read_each
from orchestrator.engines.flags import unusable
from orchestrator.secrets import words_without_secrets

_KEY = re.compile(r"\{(\w+)\}")
_KEY_OR_DOUBLED_BRACE = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_NEVER_RUN = ("mods", "build_args", "builder", "pre_exec", "post_exec", "post_commands", "executor_config", "benchmark")
_VLLM_FLAGS = {"tensor_parallel": "-tp", "pipeline_parallel": "-pp", "data_parallel": "-dp"}
_LLAMA_FLAGS = {"max_model_len": "-c", "served_model_name": "--alias", "tensor_parallel": ""}
_LONGEST_CHAIN = 10


def is_one(document: dict[str, Any]) -> bool:
    return "recipe_version" in document or "model" in document or {"command", "container"} <= document.keys()


def read(document: dict[str, Any], name: str) -> Config:
    return Config("recipe", read_each({name: document}, _recipe))


def _recipe(name: str, recipe: dict[str, Any]) -> Original:
    runtime, model = field(recipe, "runtime", str), field(recipe, "model", str)
    if runtime and "vllm" not in runtime and runtime != "llama-cpp":
        raise unusable(f"its runtime is {runtime}, and only llama.cpp and vLLM are launched here", "Use `gate --url`.")
    defaults = {key: _text(value) for key, value in field(recipe, "defaults", dict).items() if value is not None}
    if command := field(recipe, "command", str):
        argv = original.shell_words(_rendered(command, {"model": model} | defaults, _doubles_its_braces(recipe)))
    else:
        argv = _from_defaults(runtime, model, defaults)
    env = {key: original.with_variables(_text(value), _VARIABLE) for key, value in field(recipe, "env", dict).items()}
    revision = field(recipe, "model_revision", str)
    return Original(
        name=name,
        words=argv,
        env=env,
        image=field(recipe, "container", str) or None,
        keys={"revision": revision} if revision else {},
        left_out=[_described(key, recipe[key]) for key in _NEVER_RUN if recipe.get(key)],
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(_typed(value))


def _typed(value: Any) -> Any:
    """A mapping among the defaults stands for JSON, in which numbers and truths are not quoted."""
    if isinstance(value, dict):
        return {key: _typed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    return (
        json.loads(value)
        if value and re.fullmatch(r"true|false|-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+)?", value)
        else value
    )


def _described(key: str, value: Any) -> str:
    is_a_few_names = key in ("mods", "build_args") and isinstance(value, list)
    return f"{key} ({', '.join(words_without_secrets(map(_text, value)))[:200]})" if is_a_few_names else key


def _doubles_its_braces(recipe: dict[str, Any]) -> bool:
    """eugr's own recipes often give no version, and never a runtime."""
    version = recipe.get("recipe_version")
    return version == "1" or (version is None and "runtime" not in recipe and "{{" in recipe["command"])


def _rendered(command: str, values: dict[str, str], doubled: bool) -> str:
    def value_of(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0][0]
        if not values.get(found[1]) and (found[1] == "model" or found[1] not in values):
            raise unusable(f"its command uses {found[0]}, to which its defaults give no value")
        return values[found[1]]

    if doubled:
        return original.substituted(_KEY_OR_DOUBLED_BRACE, value_of, command)
    for _ in range(_LONGEST_CHAIN):
        if not _KEY.search(command):
            return command
        command = original.substituted(_KEY, value_of, command)
    raise unusable("its defaults go in a circle")


def _from_defaults(runtime: str, model: str, defaults: dict[str, str]) -> list[str]:
    if not model:
        raise unusable("it has neither a command nor a model")
    is_llama = runtime == "llama-cpp"
    argv = ["llama-server", "-hf", model] if is_llama else ["vllm", "serve", model]
    for key, value in defaults.items():
        flag = (_LLAMA_FLAGS if is_llama else _VLLM_FLAGS).get(key, f"--{key.replace('_', '-')}")
        if flag and value.lower() != "false":
            argv += [flag] if value.lower() == "true" else [flag, value]
    return argv
