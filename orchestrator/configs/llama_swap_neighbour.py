"""Reading what an export must know of the user's own llama-swap file, with which llama-swap will merge it."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.configs.original import field, is_true, not_a_config, read_config_text, read_yaml
from orchestrator.errors import BadInput

_DEFAULT_HEALTH_TIMEOUT_S = 120


class Neighbour(Struct, frozen=True, kw_only=True):
    """A Neighbour is the user's own file. With no values given, it is one that leaves all to llama-swap's defaults."""

    label: str = "your own file"
    names: frozenset[str] = frozenset()  # every name that a client can ask it for
    health_timeout_s: int = _DEFAULT_HEALTH_TIMEOUT_S
    sharing_groups: tuple[str, ...] = ()  # those whose models llama-swap would run beside an exported one


def read_neighbour(path: Path) -> Neighbour:
    """Return what a llama-swap file has that bears on an export beside it."""
    text = read_config_text(path)
    try:
        document = read_yaml(text) or {}
        if not isinstance(document, dict):
            raise not_a_config("It is not a llama-swap file")
        timeout = field(document, "healthCheckTimeout", str)
        return Neighbour(
            label=str(path),
            names=_names_in(document),
            health_timeout_s=int(timeout) if timeout.isdecimal() else _DEFAULT_HEALTH_TIMEOUT_S,
            sharing_groups=_sharing_groups(document),
        )
    except BadInput as error:
        raise BadInput(Cause.BAD_CONFIG, f"{path}: {error.message}", error.hint or "Correct the file.") from None


def _names_in(document: dict[str, Any]) -> frozenset[str]:
    models = field(document, "models", dict)
    names = {*models, *field(document, "selectors", dict)}
    for model_id in models:
        table = field(models, model_id, dict)
        filtered_ids = field(field(table, "filters", dict), "setParamsByID", dict)
        for alias in (*field(table, "aliases", list), *filtered_ids):
            names.add(str(alias).replace("${MODEL_ID}", model_id))
    return frozenset(names)


def _sharing_groups(document: dict[str, Any]) -> tuple[str, ...]:
    """Return the groups that stay loaded when another model loads, or that load without unloading the others."""
    router = field(field(document, "routing", dict), "router", dict)
    groups = field(document, "groups", dict)
    if router.get("use") != "matrix":
        groups = groups | field(field(router, "settings", dict), "groups", dict)
    sharing = []
    for name in groups:
        group = field(groups, name, dict)
        if is_true(group.get("persistent", "false")) or not is_true(group.get("exclusive", "true")):
            sharing.append(name)
    return tuple(sharing)
