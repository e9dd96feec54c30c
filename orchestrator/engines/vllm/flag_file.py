"""Turn the settings in the file of `vllm serve --config` into flags, as vLLM does."""

import json
from typing import Any

from orchestrator.engines.flags import Flags
from orchestrator.engines.vllm.argv import canonical

# vLLM has no --no- form of these switches, and passes over one that is false.
_ONLY_EVER_ON = (
    "aggregate-engine-logging",
    "data-parallel-multi-port-external-lb",
    "disable-log-requests",
    "disable-log-stats",
    "grpc",
    "headless",
)


def with_settings(own: Flags, settings: dict[Any, Any]) -> list[str]:
    """Return a command's own words, and then those of each setting that they do not overrule."""
    overruled = {_setting_of(flag.name) for flag in own.items}
    arguments = own.words
    if arguments and not arguments[0].startswith("-"):
        overruled.add("--model")
    for key, value in settings.items():
        if _setting_of(f"--{key}") not in overruled:
            arguments += _words_for(str(key), value)
    return arguments


def _setting_of(flag: str) -> str:
    """Return the flag that sets the same thing whole. A dotted flag replaces all of the file's JSON."""
    return canonical(flag).partition(".")[0].replace("--no-", "--", 1)


def _words_for(key: str, value: object) -> list[str]:
    """Return the words that vLLM makes of one setting."""
    flag = f"--{key}"
    match value:
        case True:
            return [flag]
        case False:
            has_an_opposite = key not in _ONLY_EVER_ON and "_" not in key and not key.startswith("no-")
            return [f"--no-{key}"] if has_an_opposite else []
        case list():
            return [flag, *map(str, value)] if value else []
        case dict():
            return [flag, json.dumps(value, default=str, skipkeys=True)]
    return [flag, str(value)]
