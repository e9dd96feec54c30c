"""Keys and tokens on a command line or in its environment. The registry gets a variable's name, never a value."""

import os
import re

from orchestrator.configs.words import HELD_BACK
from orchestrator.engines.command_line import CommandLine, unusable
from orchestrator.settings import is_secret


def take_secrets(line: CommandLine, key_variable: str) -> None:
    """`key_variable` is the one in which the engine takes its API key."""
    given = [line.pop("--api-key"), line.env.pop(key_variable, None), line.pop("--api-key-file")]
    key = next((one for one in given if one is not None), None)
    if key is not None:
        variable = _holder_of(key)
        line.keys["api_key_env"] = variable or re.sub(r"\W", "_", f"KEY_OF_{line.name}", flags=re.ASCII).upper()
        if not variable:
            line.notes.append(f"its API key is not copied: put it in the variable {line.keys['api_key_env']}")
    if line.pop("--hf-token") is not None:
        line.env["HF_TOKEN"] = ""
    for variable in [name for name, value in line.env.items() if is_secret(name, value)]:
        del line.env[variable]
        line.notes.append(f"{variable} is not copied: export it if it is needed")


def require_none_held_back(written: object) -> None:
    if found := HELD_BACK.search(repr(written)):
        raise unusable(f"the value of {found[1]} would be written to the registry, and may be a secret")


def _holder_of(key: str) -> str | None:
    if named := HELD_BACK.fullmatch(key):
        return named[1]
    return next((name for name, value in sorted(os.environ.items()) if key and value == key and is_secret(name)), None)
