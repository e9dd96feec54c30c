"""Reading and writing llama.cpp's presets: INI files with a section of flags for each model, and no quoting."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile

from orchestrator.configs.original import Config, Original, not_a_config, read_each
from orchestrator.configs.shell import shell_words
from orchestrator.engines.flags import Flag, Flags, not_importable
from orchestrator.engines.llama_cpp.argv import ORIGINS
from orchestrator.engines.llama_cpp.build import flag_for_setting, words_for_setting
from orchestrator.engines.llama_cpp.engine import LlamaCpp
from orchestrator.engines.llama_cpp.flag_table import canonical, row_of
from orchestrator.files import UNNAMED_SECTION, parse_ini, quoted

ENGINE = LlamaCpp

_SHARED_SECTION = "*"
_ROUTER_FLAGS = ("--host", "--port", "--alias", "--load-on-startup", "--stop-timeout")
_WEIGHTS_FLAGS = {"-m", "--hf-repo", "--model-url"}
# A router passes none of these on to its models.
_FLAGS_OF_THE_ROUTER_ALONE = re.compile(r"--(?:no-)?models-.*")
_NO_ROUTER_FLAGS = "flags on the router's own command line, which --router-flags can give"


def looks_like_preset(text: str) -> bool:
    """Return True if the first line, apart from comments, is a [section] or a key = value."""
    for line in text.split("\n"):
        ini = parse_ini(line)
        if ini.sections or ini.bad_lines:
            return bool(ini.sections)
    return False


def read(text: str, router_command: str | None = None) -> Config:
    """Return the servers of a preset. `router_command` has the router's flags, with or without its program."""
    ini = parse_ini(text)
    if ini.bad_lines:
        raise not_a_config(f"Line {ini.bad_lines[0]} is neither a [section] nor a key = value")
    sections = {}
    for name, settings in ini.sections.items():
        flags = [(key, value) for key, value in settings if key != "version"]  # that is the version of the format
        if flags or name != UNNAMED_SECTION:
            sections[name] = flags
    shared = sections.pop(_SHARED_SECTION, [])
    program, passed_on, left_out = _read_router(router_command)
    originals = read_each(sections, lambda name, own: _read_model(name, [*shared, *own], program, passed_on))
    return Config("preset", originals, left_out)


def can_carry(text: str) -> bool:
    """Return True if a preset can hold this text as a value. It has no quoting, and a comment can start anywhere."""
    return not re.search(r"[;#\n\r]", text) and text == text.strip()


def section(name: str, arguments: Sequence[str], remarks: Sequence[str], aliases: Sequence[str] = ()) -> str:
    """Return the section for a server with these arguments, after the remarks as comments."""
    settings = {}
    for flag in Flags(arguments, canonical, name).without(*_ROUTER_FLAGS, ORIGINS).items:
        if len(flag.words) > 2 or flag.name in settings:
            raise not_importable(f"a preset cannot give {flag.words[0]} two values")
        if not can_carry(flag.value):
            raise not_importable(f"a preset cannot hold {quoted(flag.value)}: it has no way to quote")
        spelling, equals, _ = flag.words[0].partition("=")
        key = spelling.lstrip("-").replace("_", "-")
        if len(flag.words) == 1 and not equals:
            settings[flag.name] = f"{key} = true"
        else:
            settings[flag.name] = f"{key} = {flag.value}"
    if aliases:
        settings["--alias"] = f"alias = {','.join(aliases)}"
    comments = [f"; {' '.join(remark.split())}" for remark in remarks]
    return "\n".join([*comments, f"[{name}]", *settings.values(), ""])


def router_flags(arguments: Sequence[str]) -> tuple[str, ...]:
    """Return the flags for the router that serves a preset.

    They always give the host, since otherwise a variable or llama.cpp's config.ini would choose one.
    """
    flags = ("--host", "127.0.0.1")
    if origins := Flags(arguments, canonical, "a preset").find(ORIGINS):
        return (*flags, *origins.words)
    return flags


def _read_router(command: str | None) -> tuple[list[str], list[Flag], list[str]]:
    """Return the words before a router's flags, the flags that it gives to every model, and what is left out."""
    if command is None:
        return [ENGINE.server], [], [_NO_ROUTER_FLAGS]
    words = shell_words(command, os.environ) if command.strip() else []
    program = list(takewhile(lambda word: not word.startswith("-"), words))
    passed_on = []
    left_out = []
    for flag in Flags(words[len(program) :], canonical, "--router-flags").items:
        if flag.name in (*_ROUTER_FLAGS, *_WEIGHTS_FLAGS) or _FLAGS_OF_THE_ROUTER_ALONE.fullmatch(flag.name):
            left_out.append(flag.name)
        else:
            passed_on.append(flag)
    return program or [ENGINE.server], passed_on, left_out


def _read_model(name: str, settings: list[tuple[str, str]], program: list[str], of_the_router: list[Flag]) -> Original:
    words_by_flag: dict[str, list[str]] = {}  # a later setting replaces an earlier one, however each is spelled
    left_out = []
    for key, value in settings:
        flag = canonical(flag_for_setting(key))
        if not row_of(flag) and row_of(flag_for_setting(key.lower())):
            raise not_importable(f"llama.cpp does not know its key {key}", f"Write {key.lower()}.")
        if flag == "--alias" or flag not in _ROUTER_FLAGS:
            words_by_flag[flag] = words_for_setting(key, value)
        elif key not in left_out:
            left_out.append(key)
    router_key = None
    for router_flag in of_the_router:  # these win over the file's
        words_by_flag[router_flag.name] = list(router_flag.words)
        if router_flag.name in ("--api-key", "--api-key-file"):
            router_key = router_flag.value

    if _WEIGHTS_FLAGS.isdisjoint(words_by_flag):
        if "/" not in name:
            raise not_importable(
                "it names no model: the router finds that in its --models-dir", "Give the section a model."
            )
        words_by_flag["--hf-repo"] = ["-hf", name]
    words = list(program)
    for flag_words in words_by_flag.values():
        words += flag_words
    return Original(name=name, words=words, router_key=router_key, served_names=[name], left_out=left_out)
