"""Overrides, which change an entry for one command.

`--set KEY=VALUE` gives one set of them, and `--vary KEY=A,B` gives a grid of them for a trial. They are applied by the
same rules as the keys of an entry that extends another.
"""

import math
import re
import tomllib
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.registry.load import inherit, make_entry
from orchestrator.registry.schema import INNER_TABLES, Entry, EntrySettings, GateSettings, Registry, Vocabulary
from orchestrator.registry.source import (
    TOO_DEEP,
    TOO_DEEP_HINT,
    Checker,
    Keys,
    keys_nested_too_deep,
    line_of_overlong_key,
)
from orchestrator.secrets import setting_holds_a_secret

_MAX_VARIANTS = 256
_UNDECODED_BYTE = re.compile("[\ud800-\udfff]")  # how Python passes on the bytes of an argument that are not text
_MAY_HOLD_COMMAS = re.compile(r"extra_args|ssh_args|system_prompt|nodes|rpc|env\..*|.*file|mmproj|speculative\.draft")
_IN_QUOTES_OR_BRACKETS = r""""(?:\\.|[^"\\])*"|'[^']*'|\[[^\]]*\]|\{[^}]*\}"""
_SEPARATOR = re.compile(rf"{_IN_QUOTES_OR_BRACKETS}|(?P<comma>,)")
# In a command line a comma starts another value only if it comes last or a flag follows it. "-ts 3,1" is one value.
_COMMAND_LINE_SEPARATOR = re.compile(rf"""{_IN_QUOTES_OR_BRACKETS}|(?P<comma>,)(?=\s*(?:--?[A-Za-z]|["'\[,]|$))""")

Overrides = dict[str, Any]  # such as {"ctx_size": "8K", "gate.min_accuracy": 0.9}. None takes a key away


def parse_overrides(assignments: list[str]) -> Overrides:
    """Return the overrides that the arguments of --set give."""
    overrides = {}
    for assignment in assignments:
        key, text = _split_assignment(assignment, "--set", form="KEY=VALUE", example="ctx_size=32K")
        overrides[key] = _parse_value("--set", key, text)
    return overrides


def parse_variants(assignments: list[str]) -> list[Overrides]:
    """Return the overrides of each variant: one for every way to choose among the values given to --vary."""
    texts_by_key = defaultdict(list)
    for assignment in assignments:
        key, text = _split_assignment(assignment, "--vary", form="KEY=A,B", example="ubatch_size=256,1K")
        texts_by_key[key].append(text)
    if not texts_by_key:
        return []

    axes = []
    for key, texts in texts_by_key.items():
        if key.partition(".")[0] in ("gate", "kind"):
            message = f"--vary {key} would change how a server is judged, and not the server."
            raise BadInput(Cause.USAGE, message, "Give it to --set, which holds for every variant.")
        axes.append([(key, _parse_value("--vary", key, text)) for text in _split_values(key, texts)])

    count = math.prod(map(len, axes))
    if count > _MAX_VARIANTS:
        raise BadInput(Cause.USAGE, f"That grid has {count:,} variants.", f"Keep to {_MAX_VARIANTS}, or use --auto.")
    return [dict(choice) for choice in product(*axes)]


def with_overrides(registry: Registry, entry: Entry, overrides: Overrides) -> Entry:
    """Return the entry with the overrides applied."""
    own = _checked(overrides, registry.vocabulary, entry.folder)
    engine = own.get("engine")
    if engine and engine not in registry.engines:
        hint = did_you_mean(engine, registry.engines)
        raise _set_error(("engine",), Cause.UNKNOWN_ENGINE, f"there is no engine {engine}.", hint)

    values = {key: getattr(entry, key) for key in (*EntrySettings.__struct_fields__, "reasoning_beats_args")}
    for key in INNER_TABLES:
        values[key] = asdict(values[key])
    changed = make_entry(entry.name, entry.where, entry.folder, inherit(values, own), registry.engines)
    if not changed.has_weights:
        raise BadInput(Cause.NO_WEIGHTS, f"--set leaves {entry.name} with no weights.", "Give it a repo or a file.")
    if "reasoning" in own:
        return replace(changed, reasoning_beats_args=True)
    return changed


def as_written(registry: Registry, entry: Entry, overrides: Overrides) -> dict[str, Any]:
    """Return overrides as they would stand in a registry: typed, in inner tables, and with paths as they were given."""
    typed = _checked(overrides, registry.vocabulary, entry.folder)
    paths = {key: overrides[key] for key, value in typed.items() if isinstance(value, Path)}
    return typed | paths


def checked_overrides(registry: Registry, overrides: Overrides) -> dict[str, Any]:
    """Return overrides as typed values in inner tables. Raise if one is wrong for any entry of this registry."""
    return _checked(overrides, registry.vocabulary, registry.path.parent)


def gate_settings_for_url(overrides: Overrides, vocabulary: Vocabulary) -> GateSettings:
    """Return the gate's settings for a server at a URL. That server has no entry, so any other key is refused."""
    own = _checked(overrides, vocabulary, Path.cwd())
    for key in own:
        if key != "gate":
            message = "a server at a URL is not ours to change."
            raise _set_error((key,), Cause.USAGE, message, "Only gate.KEY can be set for it.")
    return GateSettings(**inherit({}, own).get("gate", {}))


def flatten_overrides(overrides: Overrides, prefix: str = "") -> Overrides:
    """Return overrides with no inner tables: {"gate": {"corpus": "edgar"}} gives {"gate.corpus": "edgar"}."""
    flat: Overrides = {}
    for key, value in overrides.items():
        if keys_nested_too_deep(value):  # the Python API takes values that were never parsed
            raise _too_deep("--set", key)
        if isinstance(value, dict):
            flat |= flatten_overrides(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _split_assignment(assignment: str, flag: str, form: str, example: str) -> tuple[str, str]:
    """Return the key of KEY=TEXT, and the text."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip() or _UNDECODED_BYTE.search(assignment):
        raise BadInput(Cause.USAGE, f"{flag} {assignment!r} is not {form}.", f"Write it like {flag} {example}")
    return key.strip(), text


def _split_values(key: str, texts: list[str]) -> list[str]:
    """Return each value that --vary gives a key, where `texts` has one text for each time that the key was named."""
    if len(texts) > 1 and _MAY_HOLD_COMMAS.fullmatch(key):
        return texts
    separator = _COMMAND_LINE_SEPARATOR if key.endswith("_args") else _SEPARATOR
    values = []
    for text in texts:
        start = 0
        for match in separator.finditer(text):
            if match["comma"]:
                values.append(text[start : match.start()].strip())
                start = match.end()
        values.append(text[start:].strip())
    return values


def _parse_value(flag: str, key: str, text: str) -> Any:
    """Read a list, a table or a quoted text as TOML. Any other text is left for the key's type to interpret."""
    if not text:
        return None
    if not text.startswith(("[", "{", '"', "'")):
        return text
    if line_of_overlong_key(text):
        raise _too_deep(flag, key)
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        return text
    except RecursionError:
        raise _too_deep(flag, key) from None
    if keys_nested_too_deep(value):
        raise _too_deep(flag, key)
    return value


def _checked(overrides: Overrides, vocabulary: Vocabulary, folder: Path) -> dict[str, Any]:
    """Return overrides as typed values in inner tables. Raise if one is wrong, or holds a secret."""
    nested: dict[str, Any] = {}
    for key, value in flatten_overrides(overrides).items():
        if setting_holds_a_secret({key: value}):
            hint = "Export it in your shell instead: the engine inherits it. For an API key, also set api_key_env."
            raise _set_error((key,), Cause.BAD_VALUE, "it looks like a secret, and overrides are recorded.", hint)
        table, dot, inner_key = key.partition(".")
        if table in nested and not (dot and isinstance(nested[table], dict)):
            message = f"{table} is set both whole and in part."
            raise _set_error((key,), Cause.USAGE, message, f"Give each as {table}.KEY.")

        node, _, variable = inner_key.rpartition(".")  # a node's name may hold dots, and a variable's does not
        if table == "node_env" and node:
            nested.setdefault(table, {}).setdefault(node, {})[variable] = value
        elif dot:
            nested.setdefault(table, {})[inner_key] = value
        else:
            nested[key] = value
    checker = Checker(vocabulary, folder, _set_error, commas_make_lists=True)
    return checker.table((), nested, EntrySettings)


def _set_error(keys: Keys, cause: Cause, message: str, hint: str) -> BadInput:
    return BadInput(cause, f"--set {'.'.join(keys)}: {message}", hint)


def _too_deep(flag: str, key: str) -> BadInput:
    return BadInput(Cause.BAD_VALUE, f"{flag} {key}: {TOO_DEEP}", TOO_DEEP_HINT)
