"""llama.cpp's preset INI, read and written. It has no quoting, and configparser does not read it as the engine does."""

import re
from collections.abc import Sequence

from orchestrator.configs.original import Config, Original, not_a_config, read_each
from orchestrator.engines.flags import Flags, unusable
from orchestrator.engines.llama_cpp.argv import ORIGINS, canonical
from orchestrator.engines.llama_cpp.engine import LlamaCpp
from orchestrator.engines.llama_cpp.flag_table import flag_of, words_of
from orchestrator.files import quoted

ENGINE = LlamaCpp

_EVERY_MODEL, _UNNAMED = "*", "default"
_COMMENT = re.compile("[;#].*")
_HEADER = re.compile(r"\[([^\]]+)\]")
_SETTING = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=(.*)")
_FOR_THE_ROUTER = ("--host", "--port", "--alias", "--load-on-startup", "--stop-timeout")


def looks_like_one(text: str) -> bool:
    first = next(filter(None, _lines(text)), "")
    return bool(_HEADER.fullmatch(first) or _SETTING.fullmatch(first))


def read(text: str) -> Config:
    sections = _sections(text)
    shared = sections.pop(_EVERY_MODEL, [])
    return Config("preset", read_each(sections, lambda name, own: _model(name, [*shared, *own])))


def _lines(text: str) -> list[str]:
    return [_COMMENT.sub("", line).strip() for line in text.split("\n")]


def _sections(text: str) -> dict[str, list[tuple[str, str]]]:
    sections: dict[str, list[tuple[str, str]]] = {}
    name = _UNNAMED
    for number, line in enumerate(_lines(text), start=1):
        if header := _HEADER.fullmatch(line):
            name = header[1].strip()
            sections[name] = []  # a repeated section starts again
        elif setting := _SETTING.fullmatch(line):
            if setting[1] != "version":
                sections.setdefault(name, []).append((setting[1], setting[2].strip()))
        elif line:
            raise not_a_config(f"Line {number} is neither a [section] nor a key = value")
    return sections


def _model(name: str, settings: list[tuple[str, str]]) -> Original:
    by_flag: dict[str, list[str]] = {}
    left_out = []
    for key, value in settings:
        flag = canonical(flag_of(key))
        if flag in _FOR_THE_ROUTER:
            left_out.append(key)
        else:
            by_flag[flag] = words_of(key, value)
    if not by_flag.keys() & {"-m", "--hf-repo", "--model-url"}:
        if "/" not in name:
            raise unusable("it names no model: the router finds that in its --models-dir", "Give the section a model.")
        by_flag["--hf-repo"] = ["-hf", name]
    words = [word for flag_words in by_flag.values() for word in flag_words]
    return Original(name=name, words=[ENGINE.server, *words], left_out=list(dict.fromkeys(left_out)))


def router_flags(arguments: Sequence[str]) -> tuple[str, ...]:
    """Return the router's own flags. With no host, a variable or llama.cpp's config.ini would choose one."""
    origins = Flags(arguments, canonical, "a preset").find(ORIGINS)
    return ("--host", "127.0.0.1", *(origins.words if origins else ()))


def section(name: str, arguments: Sequence[str], remarks: Sequence[str]) -> str:
    lines = {}
    for flag in Flags(arguments, canonical, name).without(*_FOR_THE_ROUTER, ORIGINS).items:
        key = flag.words[0].partition("=")[0].lstrip("-").replace("_", "-")
        is_a_switch = len(flag.words) == 1 and "=" not in flag.words[0]
        if len(flag.words) > 2 or flag.name in lines:
            raise unusable(f"a preset cannot give {flag.words[0]} two values")
        if re.search(r"[;#\n\r]", flag.value) or flag.value != flag.value.strip():
            raise unusable(f"a preset cannot hold {quoted(flag.value)}: it has no way to quote")
        lines[flag.name] = f"{key} = {'true' if is_a_switch else flag.value}"
    return "\n".join([*(f"; {' '.join(remark.split())}" for remark in remarks), f"[{name}]", *lines.values(), ""])
