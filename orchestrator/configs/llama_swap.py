"""llama-swap's YAML, read.

llama-swap's YAML, written.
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

from orchestrator.configs import original
from orchestrator.configs.original import ANY_PORT, Config, Original, field, read_each
from orchestrator.engines.flags import unusable
from orchestrator.fit.sets import Together
from orchestrator.host.ports import url_for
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
        words=original.split_words(original.joined_lines(_without_comments(cmd))),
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
            return original.with_variables(text)
        text = original.substituted(_MACRO, value_of, text)
    raise unusable("its macros go in a circle")


def _only_stops_thinking(parameters: object) -> bool:
    return any(parameters == {"chat_template_kwargs": {"enable_thinking": no}} for no in ("false", "False", "FALSE"))


_PORT = "${PORT}"
_LLAMA_SWAP_EXPORT_MACRO = re.compile(r"\$\{")
_LEAST_HEALTH_TIMEOUT_S = 15
_WORDS_ON_ONE_LINE = 9
_STOP_TIMEOUT_S = 200  # unmapping 100 GB takes far longer than llama-swap's 10


class Start(Struct, frozen=True):
    """A command whose last --port or --set=port= is llama-swap's to fill in."""

    argv: list[str]
    env: dict[str, str]
    key_variables: dict[str, str] = {}  # the engine's variable, and the user's that holds its value


class Swappable(Struct, frozen=True, kw_only=True):
    name: str
    model_id: str
    host: str
    server: Start | None  # None if only the guard can work it out
    guard: Start | None
    twin: str | None
    system_prompt: str | None
    api_key_env: str | None
    remarks: list[str]


def can_carry(text: str) -> bool:
    """llama-swap takes ${...} for a macro wherever it stands, and has no escape for it."""
    return not _LLAMA_SWAP_EXPORT_MACRO.search(text)


def table_of(model: Swappable) -> dict[str, Any]:
    start = model.guard or model.server
    assert start is not None
    table = {"description": " ".join(model.remarks)[:1024].replace("${", "$ {"), **_launch(start)}
    table |= {"proxy": url_for(model.host, 0).removesuffix("0") + _PORT, "useModelName": model.model_id}
    if model.twin:
        table["filters"] = {"setParamsByID": {model.twin: {"chat_template_kwargs": {"enable_thinking": False}}}}
    metadata: dict[str, Any] = {"system_prompt": model.system_prompt} if model.system_prompt else {}
    if model.guard and model.server:
        metadata[GUARDED] = _launch(
            Start(model.server.argv, {k: v for k, v in model.server.env.items() if _is_plain(k, v)})
        )
        if model.api_key_env:  # by its name alone, since llama-swap would fill in a macro and show it to clients
            metadata[GUARDED]["api_key_env"] = model.api_key_env
    return table | {"metadata": metadata} if metadata else table


def file_text(header: Sequence[str], tables: dict[str, dict[str, Any]], health_timeout_s: float) -> str:
    timeouts = {"healthCheckTimeout": max(math.ceil(health_timeout_s), _LEAST_HEALTH_TIMEOUT_S)}
    document = timeouts | {"unloadTimeout": _STOP_TIMEOUT_S, "models": tables}
    return "".join(f"# {line}\n" for line in header) + _dumped(document)


def matrix_text(names: Sequence[str], sets: Sequence[Together]) -> str:
    """Short names stand in the sets, whose expressions take only letters and digits."""
    if not sets:
        return ""  # then one model runs at a time
    short = [f"m{number}" for number in range(1, len(names) + 1)]
    matrix = {"vars": dict(zip(short, names, strict=True))}
    lines = [_dumped({"routing": {"router": {"use": "matrix", "settings": {"matrix": matrix}}}}) + "        sets:"]
    for number, one in enumerate(sets, start=1):  # there can be 180,000, which PyYAML would take a minute over
        lines.append(
            f"          {'tight' if one.is_tight else 'fits'}{number}: {' & '.join([short[at] for at in one.members])}"
        )
    return "\n".join(lines) + "\n"


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Readers of YAML differ on what a bare word means, so only the plainest go unquoted."""
        style = "|" if "\n" in text else None if re.fullmatch(r"[A-Za-z][\w.-]+", text) else '"'
        return self.represent_scalar(
            "tag:yaml.org,2002:str", text, style if text.replace("\n", "").isprintable() else '"'
        )


_Dumper.add_representer(str, _Dumper.represent_text)


def _dumped(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)


def _launch(start: Start) -> dict[str, Any]:
    for name in (name for name, value in start.env.items() if not _is_plain(name, value)):
        raise unusable(f"llama-swap cannot be given the variable {name}", "Export it with the guard.")
    env = [f"{name}={value}" for name, value in start.env.items()]
    env += [f"{name}=${{env.{holder}}}" for name, holder in start.key_variables.items()]
    return {"cmd": _command(start.argv)} | ({"env": env} if env else {})


def _is_plain(name: str, value: str) -> bool:
    return bool(re.fullmatch(r"[A-Z_][A-Z0-9_]*", name)) and can_carry(value) and "\n" not in value


def _command(argv: list[str]) -> str:
    """A long one has a flag to a line."""
    words = list(map(_quoted, argv))
    at = max(at for at, word in enumerate(argv) if word.startswith(("--port", "--set=port=")))
    words[at : at + 1 + (argv[at] == "--port")] = [f"--set=port={_PORT}" if "--set" in argv[at] else f"--port {_PORT}"]
    if len(words) < _WORDS_ON_ONE_LINE:
        return " ".join(words) + "\n"
    return "".join(f"\n{word}" if word.startswith("-") else f" {word}" for word in words).lstrip() + "\n"


def _quoted(word: str) -> str:
    """Quotes are closed and opened again inside a macro's ${ and round a line's end, which llama-swap reads first."""
    if sys.platform == "win32":
        if not can_carry(word) or "\n" in word:
            raise unusable("its command holds ${ or a line break, which llama-swap would change")
        return subprocess.list2cmdline([word])
    return shlex.quote(word).replace("${", "$''{").replace("\n", "''\n''")
