"""--set KEY=VALUE: an entry changed for one command, by the same rules as an entry that extends it.

--vary KEY=A,B: the grid of overrides that a trial tries.
"""

import math
import re
import tomllib
from collections import defaultdict
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.registry.load import inherit, make_model
from orchestrator.registry.schema import INNER_TABLES, Entry, EntrySettings, GateSettings, Registry, Vocabulary
from orchestrator.registry.source import Checker, Keys
from orchestrator.secrets import setting_holds_a_secret

Overrides = dict[str, Any]  # such as {"ctx_size": "8K", "gate.min_accuracy": 0.9}. None takes a key away


def parse_overrides(assignments: list[str]) -> Overrides:
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip()) or re.search("[\ud800-\udfff]", assignment):  # bytes that are not text
            raise BadInput(Cause.USAGE, f"--set {assignment!r} is not KEY=VALUE.", "Write it like --set ctx_size=32K")
        overrides[key.strip()] = value_of(text)
    return overrides


def value_of(text: str) -> Any:
    """Only a list, a table or a quoted text is read as TOML. The key's type says what any other text means."""
    if text.startswith(("[", "{", '"', "'")):
        with suppress(ValueError, RecursionError):
            return tomllib.loads(f"value = {text}")["value"]
    return text or None


def overridden(registry: Registry, model: Entry, overrides: Overrides) -> Entry:
    own = _checked(overrides, registry.vocabulary, model.folder)
    if own.get("engine") and own["engine"] not in registry.engines:
        message = f"there is no engine {own['engine']}."
        raise _error(("engine",), Cause.UNKNOWN_ENGINE, message, did_you_mean(own["engine"], registry.engines))
    values = {key: getattr(model, key) for key in (*EntrySettings.__struct_fields__, "reasoning_beats_args")}
    values |= {key: asdict(values[key]) for key in INNER_TABLES}
    changed = make_model(model.name, model.where, model.folder, inherit(values, own), registry.engines)
    if not changed.has_weights:
        raise BadInput(Cause.NO_WEIGHTS, f"--set leaves {model.name} with no weights.", "Give it a repo or a file.")
    return replace(changed, reasoning_beats_args=changed.reasoning_beats_args or "reasoning" in own)


def as_written(registry: Registry, model: Entry, overrides: Overrides) -> dict[str, Any]:
    """The same changes as they would stand in a registry: typed, in inner tables, and with paths as they were given."""
    typed = _checked(overrides, registry.vocabulary, model.folder)
    return typed | {key: overrides[key] for key, value in typed.items() if isinstance(value, Path)}


def gate_of_a_url(overrides: Overrides, vocabulary: Vocabulary) -> GateSettings:
    """A server at a URL has no entry, so only the gate's keys can be set for it."""
    own = _checked(overrides, vocabulary, Path.cwd())
    for key in own.keys() - {"gate"}:
        raise _error(
            (key,), Cause.USAGE, "a server at a URL is not ours to change.", "Only gate.KEY can be set for it."
        )
    return GateSettings(**inherit({}, own).get("gate", {}))


def dotted(values: Overrides, prefix: str = "") -> Overrides:
    """The same overrides with no inner tables: {"gate": {"corpus": "edgar"}} gives {"gate.corpus": "edgar"}."""
    flat: Overrides = {}
    for key, value in values.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _checked(overrides: Overrides, vocabulary: Vocabulary, folder: Path) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in dotted(overrides).items():
        table, dot, inner_key = key.partition(".")
        node, _, variable = inner_key.rpartition(".")  # a node's name may hold dots, and a variable's does not
        if setting_holds_a_secret({key: value}):
            hint = "Export it in your shell instead: the engine inherits it. For an API key, also set api_key_env."
            raise _error((key,), Cause.BAD_VALUE, "it looks like a secret, and overrides are recorded.", hint)
        if table in nested and not (dot and isinstance(nested[table], dict)):
            raise _error((key,), Cause.USAGE, f"{table} is set both whole and in part.", f"Give each as {table}.KEY.")
        if table == "node_env" and node:
            nested.setdefault(table, {}).setdefault(node, {})[variable] = value
        elif dot:
            nested.setdefault(table, {})[inner_key] = value
        else:
            nested[key] = value
    return Checker(vocabulary, folder, _error, commas_make_lists=True).table((), nested, EntrySettings)


def _error(keys: Keys, cause: Cause, message: str, hint: str) -> BadInput:
    return BadInput(cause, f"--set {'.'.join(keys)}: {message}", hint)


MOST_VARIANTS = 256
_MAY_HOLD_COMMAS = re.compile(r"extra_args|ssh_args|system_prompt|nodes|rpc|env\..*|.*file|mmproj|speculative\.draft")
_ENCLOSED = r""""(?:\\.|[^"\\])*"|'[^']*'|\[[^\]]*\]|\{[^}]*\}"""
_COMMA = re.compile(rf"{_ENCLOSED}|(,)")
# In a command line only a comma that ends it, or that a flag follows, starts another value. "-ts 3,1" is one.
_COMMA_BEFORE_A_FLAG = re.compile(rf"""{_ENCLOSED}|(,)(?=\s*(?:--?[A-Za-z]|["'\[,]|$))""")


def parse_variants(assignments: list[str]) -> list[Overrides]:
    """One for each way to choose a value for every key."""
    texts = defaultdict(list)
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip()) or re.search("[\ud800-\udfff]", assignment):  # bytes that are not text
            raise BadInput(
                Cause.USAGE, f"--vary {assignment!r} is not KEY=A,B.", "Write it like --vary ubatch_size=256,1K"
            )
        texts[key.strip()].append(text)
    for key in texts:
        if key.partition(".")[0] in ("gate", "kind"):
            message = f"--vary {key} would change how a server is judged, and not the server."
            raise BadInput(Cause.USAGE, message, "Give it to --set, which holds for every variant.")
    axes = [[(key, value_of(value)) for value in _values(key, given)] for key, given in texts.items()]
    if (count := math.prod(map(len, axes))) > MOST_VARIANTS:
        raise BadInput(Cause.USAGE, f"That grid has {count:,} variants.", f"Keep to {MOST_VARIANTS}, or use --auto.")
    return [dict(choice) for choice in product(*axes)] if axes else []


def _values(key: str, texts: list[str]) -> list[str]:
    if len(texts) > 1 and _MAY_HOLD_COMMAS.fullmatch(key):
        return texts
    commas = _COMMA_BEFORE_A_FLAG if key.endswith("_args") else _COMMA
    values = []
    for text in texts:
        cuts = [found.start() for found in commas.finditer(text) if found[1]]
        values += [text[start + 1 : end].strip() for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True)]
    return values
