"""Reading the recipes of sparkrun (version 2) and of eugr's spark-vllm-docker (version 1).

A recipe describes one server on one or more DGX Sparks. What its entry cannot carry goes into that entry's `needs`, and
every key that is not read is reported.
"""

import math
import re
from pathlib import Path
from typing import Any

from orchestrator.configs.original import Config, Original, field, read_each, substitute
from orchestrator.configs.recipe_command import RECIPE_VARIABLE, as_text, command_of, defaults_of, is_set
from orchestrator.configs.recipe_container import container_of
from orchestrator.configs.recipe_mods import carry_mods
from orchestrator.configs.variables import expand_variables
from orchestrator.engines.flags import Flags, not_importable
from orchestrator.engines.target import KINDS
from orchestrator.secrets import words_without_secrets

_DEFAULT_IN_ENV = re.compile(r"(?<!\{)\{config\.(\w+)\}")
_KNOWN_AT_LAUNCH = re.compile(r"(?<!\{)\{launch\.\w+\}")
_FLAGS_THAT_FETCH = ("--tokenizer", "--hf-config-path")
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")
_KEYS_READ = (
    "recipe_version",
    "runtime",
    "model",
    "model_revision",
    "command",
    "defaults",
    "env",
    "container",
    "volumes",
    "executor_config",
    "mode",
    "min_nodes",
    "max_nodes",
    "cluster_only",
    "solo_only",
    "mods",
)
_KEYS_SHOWN_WITH_ITEMS = ("mods", "patches", "build_args")  # other values may be long, or hold a secret
_MAX_ITEMS_LENGTH = 200


def is_recipe(document: dict[str, Any]) -> bool:
    """Return True if a YAML document is a recipe."""
    if isinstance(document.get("include"), str):
        return True
    return "recipe_version" in document or "model" in document or {"command", "container"} <= document.keys()


def read(document: dict[str, Any], name: str, folder: Path) -> Config:
    """Return the one server of a recipe, under this name. `folder` is where the recipe lies."""
    return Config("recipe", read_each({name: document}, lambda name, recipe: _read_recipe(name, recipe, folder)))


def _read_recipe(name: str, recipe: dict[str, Any], folder: Path) -> Original:
    if recipe.get("include"):
        hint = "Import what `sparkrun export recipe` makes of it."
        raise not_importable("it includes another recipe, and is not whole without it", hint)
    words, unused_defaults = command_of(recipe)
    flags = Flags(words, KINDS["vllm"].canonical, "its command")  # llama.cpp's flags only pass through
    env, env_steps = _variables_of(recipe)
    container = container_of(recipe, folder)
    mods = carry_mods(recipe, flags, folder, container.places)

    needs = {
        "image": container.image if container.is_local else None,
        "build": container.build,
        "files": container.missing | mods.missing,
        "nodes": _nodes_needed(recipe, flags),
        "steps": [*container.steps, *mods.steps, *env_steps, *_steps_for_other_repositories(flags)],
    }
    keys = dict(mods.keys)
    if revision := field(recipe, "model_revision", str):
        keys["revision"] = revision

    not_read = {key: value for key, value in recipe.items() if key not in _KEYS_READ} | {"mods": mods.not_applied}
    left_out = [_describe_left_out(key, value) for key, value in not_read.items() if value]
    used_in_env = _DEFAULT_IN_ENV.findall(as_text(recipe.get("env")))
    left_out += [f"defaults.{key}" for key in unused_defaults if key not in used_in_env]
    return Original(
        name=name,
        words=mods.flags.words,
        env=env,
        image=container.image,
        container_options=container.options,
        keys=keys,
        needs={key: value for key, value in needs.items() if value},
        notes=container.notes + mods.notes,
        left_out=left_out + container.left_out,
    )


def _variables_of(recipe: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Return a recipe's variables, and a step for each one that only sparkrun's launch could fill in."""
    values = {"model": field(recipe, "model", str)} | defaults_of(recipe)

    def default_of(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise not_importable(f"its env uses {match[0]}, to which its defaults give no value")
        return values[match[1]]

    env = {}
    steps = []
    for variable, value in field(recipe, "env", dict).items():
        text = as_text(value)
        if unknown := _KNOWN_AT_LAUNCH.search(text):
            steps.append(f"Set {variable} in env or node_env, where the recipe has {unknown[0]}")
        else:
            env[variable] = expand_variables(substitute(_DEFAULT_IN_ENV, default_of, text), RECIPE_VARIABLE)
    return env, steps


def _steps_for_other_repositories(flags: Flags) -> list[str]:
    """Return a step for each repository that vLLM would fetch by itself, which it cannot since we run it offline."""
    steps = []
    for flag in _FLAGS_THAT_FETCH:
        if _REPOSITORY.fullmatch(repository := flags.get(flag) or ""):
            steps.append(f"Download {repository}, and give its folder to {flag} in extra_args")
    return steps


def _nodes_needed(recipe: dict[str, Any], flags: Flags) -> int | None:
    """Return how many boxes a recipe needs, or None if one will do. A Spark has one GPU, so each rank is a box."""
    most = _count(recipe, "max_nodes")
    if is_set(recipe, "solo_only") or recipe.get("mode") == "solo":
        most = 1
    least = _count(recipe, "min_nodes") or 1
    if is_set(recipe, "cluster_only"):
        least = max(least, 2)

    if recipe.get("runtime") == "llama-cpp":
        defaults = defaults_of(recipe)
        ranks = math.prod(_count(defaults, key) or 1 for key in ("tensor_parallel", "pipeline_parallel"))
    else:
        ranks = math.prod(flags.number(f"--{kind}-parallel-size") or 1 for kind in ("tensor", "pipeline", "data"))
    nodes = max(least, min(ranks, most or ranks))
    return nodes if nodes > 1 else None


def _count(table: dict[str, Any], key: str) -> int | None:
    text = as_text(table.get(key))
    if not text:
        return None
    if not re.fullmatch(r"[0-9]{1,6}", text):
        raise not_importable(f"its {key} is not a whole number")
    return int(text)


def _describe_left_out(key: str, value: Any) -> str:
    """Return a key that is left out, with its items if they are only a few names."""
    if key in _KEYS_SHOWN_WITH_ITEMS and isinstance(value, list):
        names = ", ".join(words_without_secrets(map(as_text, value)))
        return f"{key} ({names[:_MAX_ITEMS_LENGTH]})"
    return key
