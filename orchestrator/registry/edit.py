"""Changes to a registry, made in tomlkit's document so that comments, encoding and line ends stay.

None is saved unless the result loads, differs only in the intended keys, and has every other comment.

Whole tables added to a registry, and taken out of it again. No other line is touched.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit
from msgspec import Struct
from tomlkit.container import Container
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable, Item, Key, Null, Table, Whitespace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.files import quoted, read_text_file, write_atomically
from orchestrator.host.ports import is_taken
from orchestrator.registry.load import resolve, written_tables
from orchestrator.registry.schema import NOTHINK, Registry
from orchestrator.registry.source import MAX_REGISTRY_BYTES, Keys, Source, comments_in, packaged_registry
from orchestrator.runs.records import locked
from orchestrator.secrets import setting_holds_a_secret


class Change(Struct, frozen=True):
    """A registry's new text, and what was meant by it."""

    text: str
    intended: list[Keys]  # all that may differ, such as ("models", "qwen3.5", "ctx_size")
    removed_text: str = ""  # whose comments may go


def write_starter(path: Path, halo: bool) -> None:
    if path.exists():
        raise BadInput(Cause.EXISTS, f"{path} already exists.", "Add to it with `orchestrator add`, or move it away.")
    write_atomically(path, packaged_registry(halo).read_bytes())


def set_values(
    registry: Registry,
    name: str,
    values: dict[str, Any],
    check: Callable[[Registry], None] = lambda _: None,
    *,
    save: bool = True,
) -> Registry:
    """None takes a key away. An implicit twin has no table of its own, so its base entry takes the change."""
    if name not in registry.entries:
        name = name.removesuffix(NOTHINK)

    def change(document: Any, source: Source) -> Change:
        keys, _ = written_tables(source)["models", name]
        table = document
        for key in keys:
            table = table[key]
        with _last_comments_kept_last(document, keys):
            _lay_over(table, values)
        return Change(document.as_string(), [keys for keys, _ in _leaves(("models", name), values)])

    return edit(registry, change, check, save)


def end_of_keys(table: Table) -> int:
    """Return the index in a table's body that follows its last key. Comments and other tables may come after that."""
    body = enumerate(table.value.body)
    return max(
        (index + 1 for index, (key, item) in body if key and (key.is_dotted() or not isinstance(item, Table))),
        default=0,
    )


@contextmanager
def _last_comments_kept_last(document: tomlkit.TOMLDocument, keys: Keys) -> Iterator[None]:
    """Keep new keys above a table's last comments, which are likely to be about the next table."""
    table = _table_with_header(document, keys)
    if table is None:
        yield
        return
    body, held = table.value.body, []
    for index in range(end_of_keys(table), len(body)):
        if body[index][0] is None:
            held.append(body[index])
            body[index] = None, Null()
    yield
    first_table = (index for index in range(end_of_keys(table), len(body)) if body[index][0])
    at = next(first_table, len(body))
    body[at:at] = held


def _table_with_header(container: Container, keys: Keys) -> Table | None:
    for key, item in container.body:
        if key is None or key.key != keys[0] or not isinstance(item, Table):
            continue
        if keys[1:] and (found := _table_with_header(item.value, keys[1:])) is not None:
            return found
        if not keys[1:] and not item.is_super_table():
            return item
    return None


def _lay_over(table: Any, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            if not isinstance(table.get(key), dict):
                inner = tomlkit.inline_table()
                inner.update({"method": table[key]} if key in table else {})  # speculative = "ngram"
                table[key] = inner
            _lay_over(table[key], value)
        elif isinstance(value, list) and isinstance(table.get(key), list):
            table[key] = _with_comments_of(table.item(key), value)
        elif value is not None:
            table[key] = value
        elif key in table:
            comment = table.item(key).trivia.comment
            del table[key]
            if comment:
                table.add(tomlkit.comment(f"{key}: {comment.lstrip('# ')}"))


def _with_comments_of(old: Any, values: list[str]) -> Any:
    """A list that first has the comments from inside the old one, each with the words that it stood beside."""
    new = tomlkit.array()
    text = old.as_string()
    for comment in comments_in(text):
        words = text[: comment.start()].rpartition("\n")[2].strip("[], \t")
        remark = comment[0].removeprefix("#").strip()
        new.add_line(comment=f"{words}: {remark}" if words else remark)
    if "#" not in new.as_string():
        return values
    new.add_line(*values)
    new.add_line(indent="")
    return new


def edit(
    registry: Registry,
    change: Callable[[tomlkit.TOMLDocument, Source], Change],
    check: Callable[[Registry], None] = lambda _: None,
    save: bool = True,
) -> Registry:
    if registry.packaged and save:
        raise BadInput(Cause.NO_REGISTRY, "There is no registry here to change.", "Run `orchestrator init` first.")
    with locked("registry", "editing a registry"):
        file = read_text_file(registry.path, "registry", MAX_REGISTRY_BYTES)
        before = Source(registry.path, file.unix_text)
        try:
            changed = change(tomlkit.parse(before.text), before)
        except (TOMLKitError, KeyError) as error:
            raise cannot_edit(registry, f"its layout is not understood ({error})") from None
        text = changed.text
        after = Source(registry.path, text)
        edited = resolve(after, registry.vocabulary)
        if harm := _other_difference(before, after, changed) or _lost_comment(before, changed):
            raise cannot_edit(registry, harm)
        check(edited)
        if file.storable(text) != text or len(text.encode()) > MAX_REGISTRY_BYTES:
            message = f"{registry.path} cannot hold this: it would be too large, or its encoding lacks a character."
            raise BadInput(Cause.BAD_VALUE, message, "Save it as UTF-8, or use another registry.")
        if not registry.packaged:
            file.require_writable()
        if save:
            file.save(text.replace("\n", file.newline))
    return edited


def cannot_edit(registry: Registry, reason: str) -> BadInput:
    return BadInput(Cause.CANNOT_EDIT, f"{registry.path} is left as it is, since {reason}.", "Make the change by hand.")


def _leaves(keys: Keys, value: Any) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves((*keys, key), inner)
    else:
        yield keys, value


def _values_in(source: Source) -> dict[Keys, Any]:
    return {keys: value for name, (_, table) in written_tables(source).items() for keys, value in _leaves(name, table)}


def _other_difference(before: Source, after: Source, changed: Change) -> str | None:
    old, new = _values_in(before), _values_in(after)
    # A key that leads to an intended one may differ too: an empty table is filled, or a word becomes a table.
    on_the_way = {keys[:length] for keys in changed.intended for length in range(len(keys))}
    intended = set(changed.intended)
    for keys in old | new:
        is_intended = keys in on_the_way or any(keys[:length] in intended for length in range(len(keys) + 1))
        if old.get(keys) != new.get(keys) and not is_intended:
            return f"that would also change {'.'.join(filter(None, keys))}"
    return None


def _lost_comment(before: Source, changed: Change) -> str | None:
    def comments(text: str) -> Counter[str]:
        return Counter(found[0].lstrip("# ").strip() for found in comments_in(text))

    old, new = comments(before.text), comments(changed.text) + comments(changed.removed_text)
    reworded = "\n".join((new - old).elements())  # a comment whose key has gone is kept, after that key's name
    for comment, times in (old - new).items():
        if reworded.count(comment) < times:
            return f"the comment {quoted(comment)} would be lost"
    return None


Tables = dict[str, dict[str, Any]]

_FIRST_PORT = 8080
_LINE_LENGTH = 100
_CUT = "\0"  # marks where a table stood. No TOML file can hold it
_GOES_WITH_ITS_ENTRIES = "# `remove` takes this away with its last entry"


def free_ports(registry: Registry, also_used: Collection[int] = ()) -> Iterator[int]:
    used = {*(model.port for model in registry.entries.values()), *also_used}
    return (port for port in count(_FIRST_PORT) if port not in used and not is_taken("127.0.0.1", port))


def with_twin(name: str, keys: dict[str, Any]) -> Tables:
    return {name: keys, name + NOTHINK: {"extends": name, "reasoning": "off"}}


def add_tables(
    registry: Registry,
    models: Tables,
    engines: Tables | None = None,
    check: Callable[[Registry], None] = lambda _: None,
    *,
    save: bool = True,
) -> Registry:
    for taken in sorted(models.keys() & registry.entries.keys()):
        raise BadInput(
            Cause.DUPLICATE, f"{taken} is already at {registry.entries[taken].where}.", "Choose another name."
        )
    new = {"models": models, "engines": engines or {}}
    if setting_holds_a_secret([*models.values(), *new["engines"].values()]):
        raise BadInput(Cause.BAD_VALUE, "That would write a secret to the registry.", "Keep it in a variable instead.")

    def change(document: tomlkit.TOMLDocument, source: Source) -> Change:
        for section, tables in new.items():
            if tables and isinstance(document.get(section), InlineTable):
                raise cannot_edit(registry, f"its {section} are written as one inline table")
        text = document.as_string().removesuffix("\n") + "\n" + as_toml(models, new["engines"])
        return Change(text, [(section, name) for section, tables in new.items() for name in tables])

    return edit(registry, change, check, save)


def as_toml(models: Tables, engines: Tables) -> str:
    tables = [_table("engines", name, keys, f"  {_GOES_WITH_ITS_ENTRIES}") for name, keys in engines.items()]
    return "".join([*tables, *(_table("models", name, keys) for name, keys in models.items())])


def _table(section: str, name: str, keys: dict[str, Any], comment: str = "") -> str:
    lines = [line for key, value in keys.items() for line in _assignments(key, value)]
    return "\n".join(["", f"[{section}.{_toml(name)}]{comment}", *lines, ""])


def _assignments(key: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [line for inner in value for line in _assignments(f"{key}.{tomlkit.key(inner)}", value[inner])]
    line = f"{key} = {_toml(value)}"
    if len(line) <= _LINE_LENGTH or isinstance(value, str):
        return [line]
    rows: list[str] = []
    for word in value:  # a flag to a line, with its value
        if word.startswith("-") or not rows or key == "mounts":
            rows.append("   ")
        rows[-1] += f" {_toml(word)},"
    return [f"{key} = [", *rows, "]"]


def _toml(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    is_clearer_bare = isinstance(value, str) and value.isprintable() and '"' in value and "'" not in value
    return f"'{value}'" if is_clearer_bare else str(tomlkit.item(value).as_string())


def remove_tables(registry: Registry, names: list[str]) -> tuple[Registry, str]:
    """Take out these entries, and an engine that was added for them alone. Return the text that went, too.

    Comments above a table and below its last key stay, since they may be about something else.
    """
    in_use = {model.engine for name, model in registry.entries.items() if name not in names}
    in_use.add(registry.defaults.get("engine"))
    engines = {registry.entries[name].engine or "" for name in names} - in_use
    removed: list[str] = []

    def change(document: tomlkit.TOMLDocument, source: Source) -> Change:
        tables, lines = written_tables(source), source.text.split("\n")
        going = [("models", name) for name in names]
        for (section, name), (keys, own) in tables.items():
            if section == "models" and own.get("extends") in names and name not in names:
                raise BadInput(Cause.USAGE, f"{name} extends {own['extends']}.", f"Remove {name} too, or change it.")
            is_unused_engine = section == "engines" and name in engines
            if is_unused_engine and lines[source.line(keys) - 1].endswith(_GOES_WITH_ITS_ENTRIES):
                going.append((section, name))
        removed.extend(_cut_within(document, (), dict(tables[one] for one in going)))
        text = re.sub(rf"(?:(?<=[\n{_CUT}])\n)?{_CUT}", "", document.as_string())  # with the gap before each table
        return Change(text, list(going), "".join(removed))

    def check(edited: Registry) -> None:
        for name in edited.entries.keys() & names:
            raise BadInput(
                Cause.USAGE, f"{name} has no table of its own.", f"Edit {edited.entries[name].where} by hand."
            )

    return edit(registry, change, check), "".join(removed).strip()


def _cut_within(container: Container, place: Keys, going: dict[Keys, dict[str, Any]]) -> Iterator[str]:
    """Take the `going` tables out of a part of the document, given with their own keys. Yield the text of each."""
    for index, (key, item) in enumerate(container.body):
        if key is None:
            continue
        keys = (*place, key.key)
        # Below a table that goes, one that is none of its keys is another entry, as qwen3.5-27b is below qwen3.
        is_going = keys in going or any(
            keys[:length] in going and keys[length] in going[keys[:length]] for length in range(len(keys))
        )
        if isinstance(item, Table) and not (is_going and key.is_dotted()):
            if is_going and not item.is_super_table():
                item, text = _without_header_and_keys(item)
                container.body[index] = key, item
                yield text
            yield from _cut_within(item.value, keys, going)
        elif is_going:
            container.body[index] = None, Whitespace("")
            yield _text_of([(key, item)])


def _without_header_and_keys(table: Table) -> tuple[Table, str]:
    """Return what is left of a table, which is its last comments and the tables below it, and the text that went."""
    body, end = table.value.body, end_of_keys(table)
    left = tomlkit.table(is_super_table=True)
    left.value.body.append((None, Whitespace(_CUT)))
    for key, item in body[end:]:
        # As plain text, since tomlkit would print the header again for a table that holds a comment.
        left.value.body.append((key, item if key else Whitespace(item.as_string())))
    header = f"[{table.display_name}]{table.trivia.comment_ws}{table.trivia.comment}"
    return left, f"\n{header}\n{_text_of(body[:end])}"


def _text_of(body: list[tuple[Key | None, Item]]) -> str:
    container = Container()
    container.body.extend(body)
    return container.as_string()
