"""Who could reach an original server. Its entry is never more open than it was, and holds none of its secrets."""

import os
import re

from orchestrator.configs.launch import Launch
from orchestrator.configs.original import Original
from orchestrator.configs.words import HELD_BACK
from orchestrator.engines.command_line import CommandLine, unusable
from orchestrator.engines.flags import HUB_TOKEN, Flags
from orchestrator.engines.kinds import KINDS
from orchestrator.engines.pins.container_args import flags_in
from orchestrator.host.ports import is_loopback
from orchestrator.secrets import is_secret, setting_holds_a_secret


def take_key(line: CommandLine, original: Original, launch: Launch) -> None:
    """Give the entry an `api_key_env` if the original had a key, wherever that came from."""
    engine = KINDS[launch.kind]
    variables = [engine.key_variable, *engine.other_key_variables]
    given = [line.pop("--api-key"), line.pop("--api-key-file"), *(line.env.pop(name, None) for name in variables)]
    given.append(original.key)
    if not launch.container:  # which inherits nothing from this shell
        given += [os.environ.get(name) or None for name in variables]
    key = next((one for one in given if one is not None), None)
    if key is None:
        return
    variable = _holder_of(key)
    if variable is None:
        variable = re.sub(r"\W", "_", f"KEY_OF_{line.name}", flags=re.ASCII).upper()
        line.notes.append(f"its API key is not copied: put it in the variable {variable}")
    line.keys["api_key_env"] = variable


def drop_secrets(line: CommandLine, launch: Launch) -> None:
    """Take out every other variable and flag that holds a secret, and note each."""
    if line.pop(HUB_TOKEN) is not None:
        line.env["HF_TOKEN"] = ""
    variables = [name for name, value in line.env.items() if is_secret(name, HELD_BACK.sub("", value))]
    for variable in variables:
        del line.env[variable]
        line.notes.append(f"{variable} is not copied: export it if it is needed")
    line.flags = line.flags.without(*_flags_with_secrets(line.flags, line.notes))
    if launch.container:
        flags = flags_in(launch.container.arguments)
        if names := _flags_with_secrets(flags, line.notes):
            launch.container.arguments = flags.without(*names).words
        for variable in variables:  # so that the container gets it from the shell
            launch.container.arguments += ["--env", variable]


def close_if_keyless(line: CommandLine) -> None:
    """Bring a server that other machines could reach with no key in on loopback."""
    host = line.keys.get("host")
    if host and not is_loopback(host) and "api_key_env" not in line.keys:
        del line.keys["host"]
        how = f'to open it, set host = "{host}" with api_key_env, or with allow_keyless = true'
        line.notes.append(f"it has no API key, so it listens on this machine only: {how}")


def require_none_held_back(written: object) -> None:
    if found := HELD_BACK.search(repr(written)):
        raise unusable(f"the value of {found[1]} would be written to the registry, and may be a secret")


def _flags_with_secrets(flags: Flags, notes: list[str]) -> list[str]:
    names = list(dict.fromkeys(flag.name for flag in flags.items if setting_holds_a_secret(flag.words)))
    notes += [f"{name} is not copied, since it holds a secret" for name in names]
    return names


def _holder_of(key: str) -> str | None:
    """Return the name of the variable that the key was taken from, if there is one."""
    if named := HELD_BACK.fullmatch(key):
        return named[1]
    return next((name for name, value in sorted(os.environ.items()) if key and value == key and is_secret(name)), None)
