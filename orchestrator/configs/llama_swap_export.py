"""Writing entries as a YAML configuration for llama-swap.

llama-swap merges the files of its -config-dir. It refuses to start if two give a setting different values, or if
both have a matrix, or one a matrix and the other groups. So only a standalone file holds anything but `models`.
"""

import math
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import yaml
from msgspec import Struct

from orchestrator.configs.llama_swap import GUARDED_COMMAND
from orchestrator.engines.flags import not_importable
from orchestrator.fit.sets import FittingSet
from orchestrator.host.ports import url_for

_PORT_MACRO = "${PORT}"
_MIN_HEALTH_TIMEOUT_S = 15
_STOP_TIMEOUT_S = 200  # unmapping 100 GB takes far longer than llama-swap's own 10 seconds
_DEFAULT_CONCURRENCY = 10  # llama-swap answers 429 to any request beyond its limit
_MOST_SLOTS_AN_ENGINE_CHOOSES = 1024  # vLLM's number for a large GPU
_MAX_WORDS_ON_ONE_LINE = 8
_MAX_DESCRIPTION_LENGTH = 1024


class Start(Struct, frozen=True):
    """A Start is a command for llama-swap to run. llama-swap fills in its last --port or --set=port=."""

    argv: list[str]
    env: dict[str, str]
    key_variables: dict[str, str] = {}  # for each variable of the engine, the user's variable that holds its value


class Swappable(Struct, frozen=True, kw_only=True):
    """This holds all that llama-swap is told about one entry."""

    name: str
    model_id: str
    host: str
    server: Start | None  # the engine's own command, or None if only the guard can work it out
    guard: Start | None  # our command, which starts the engine and watches its memory
    aliases: list[str] = []
    twin_names: list[str] = []  # the name and the aliases of a twin that the same server serves
    slots: int | None = None  # None if the engine chooses
    system_prompt: str | None
    api_key_env: str | None
    remarks: list[str]


def can_carry(text: str) -> bool:
    """Return True if llama-swap would leave this text alone. It takes any ${...} for a macro, and has no escape."""
    return "${" not in text


def table_of(swappable: Swappable) -> dict[str, Any]:
    """Return an entry's table under `models`."""
    start = swappable.guard or swappable.server
    assert start is not None
    description = " ".join(swappable.remarks)[:_MAX_DESCRIPTION_LENGTH]
    table = {
        "description": description.replace("${", "$ {"),
        **_start_table(start),
        "proxy": url_for(swappable.host, 0).removesuffix("0") + _PORT_MACRO,
        "useModelName": swappable.model_id,
        "concurrencyLimit": max(swappable.slots or _MOST_SLOTS_AN_ENGINE_CHOOSES, _DEFAULT_CONCURRENCY),
        "unloadTimeout": _STOP_TIMEOUT_S,
    }
    if swappable.aliases:
        table["aliases"] = swappable.aliases
    if swappable.twin_names:  # llama-swap makes an alias of each of these ids
        parameters = {name: {"chat_template_kwargs": {"enable_thinking": False}} for name in swappable.twin_names}
        table["filters"] = {"setParamsByID": parameters}
    if metadata := _metadata_of(swappable):
        table["metadata"] = metadata
    return table


def file_text(
    header: Sequence[str],
    tables: dict[str, dict[str, Any]],
) -> str:
    """Return a file of models alone, with the lines of `header` as its first comments."""
    comments = "".join(f"# {line}\n" for line in header)
    return comments + _to_yaml({"models": tables})


def timeout_setting(health_timeout_s: float) -> str:
    """Return the line that lets a load take this long. llama-swap has no such setting for one model."""
    return f"healthCheckTimeout: {max(math.ceil(health_timeout_s), _MIN_HEALTH_TIMEOUT_S)}"


def matrix_text(names: Sequence[str], sets: Sequence[FittingSet]) -> str:
    """Return the part of a file that says which models may run together. Without it, one model runs at a time."""
    if not sets:
        return ""
    # The expression of a set takes only letters and digits, so each model gets a short name.
    short_names = [f"m{number}" for number in range(1, len(names) + 1)]
    matrix = {"vars": dict(zip(short_names, names, strict=True))}
    lines = [_to_yaml({"routing": {"router": {"use": "matrix", "settings": {"matrix": matrix}}}}), "        sets:\n"]
    # These are written by hand, since there can be 180,000 of them, which would take PyYAML a minute.
    for number, together in enumerate(sets, start=1):
        label = "tight" if together.is_tight else "fits"
        members = " & ".join([short_names[index] for index in together.members])
        lines.append(f"          {label}{number}: {members}\n")
    return "".join(lines)


def _metadata_of(swappable: Swappable) -> dict[str, Any]:
    """Return what an import of the file will need, though llama-swap itself does not."""
    metadata: dict[str, Any] = {}
    if swappable.system_prompt:
        metadata["system_prompt"] = swappable.system_prompt
    if swappable.guard and swappable.server:
        env = {name: value for name, value in swappable.server.env.items() if _can_carry_variable(name, value)}
        guarded = _start_table(Start(swappable.server.argv, env))
        if swappable.api_key_env:  # by its name alone, since llama-swap would fill in a macro and show it to clients
            guarded["api_key_env"] = swappable.api_key_env
        metadata[GUARDED_COMMAND] = guarded
    return metadata


def _start_table(start: Start) -> dict[str, Any]:
    """Return the keys `cmd` and `env` for a command."""
    env = []
    for name, value in start.env.items():
        if not _can_carry_variable(name, value):
            raise not_importable(f"llama-swap cannot be given the variable {name}", "Export it with the guard.")
        env.append(f"{name}={value}")
    for name, holder in start.key_variables.items():
        env.append(f"{name}=${{env.{holder}}}")

    table: dict[str, Any] = {"cmd": _command_text(start.argv)}
    if env:
        table["env"] = env
    return table


def _can_carry_variable(name: str, value: str) -> bool:
    return bool(re.fullmatch(r"[A-Z_][A-Z0-9_]*", name)) and can_carry(value) and "\n" not in value


def _command_text(argv: list[str]) -> str:
    """Return a command with the macro for its port. A long command has a line for each flag."""
    words = [_quote_word(word) for word in argv]
    port_index = max(index for index, word in enumerate(argv) if word.startswith(("--port", "--set=port=")))
    if argv[port_index] == "--port":
        del words[port_index + 1]
    if argv[port_index].startswith("--set"):
        words[port_index] = f"--set=port={_PORT_MACRO}"
    else:
        words[port_index] = f"--port {_PORT_MACRO}"

    is_long = len(words) > _MAX_WORDS_ON_ONE_LINE
    text = words[0]
    for word in words[1:]:
        separator = "\n" if is_long and word.startswith("-") else " "
        text += separator + word
    return text + "\n"


def _quote_word(word: str) -> str:
    """Return a word as llama-swap must be given it.

    llama-swap reads macros and line ends before it reads quotes. So the quotes are closed and opened again in the
    middle of each ${, and around each line end.
    """
    if sys.platform == "win32":
        if not can_carry(word) or "\n" in word:
            raise not_importable("its command holds ${ or a line break, which llama-swap would change")
        return subprocess.list2cmdline([word])
    return shlex.quote(word).replace("${", "$''{").replace("\n", "''\n''")


def _to_yaml(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)


class _Dumper(yaml.SafeDumper):
    """This writer quotes all but the plainest text, since readers of YAML differ on what a bare word means."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style: str | None = '"'
        if re.fullmatch(r"[A-Za-z][\w.-]+", text):
            style = None
        elif "\n" in text and text.replace("\n", "").isprintable():
            style = "|"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
