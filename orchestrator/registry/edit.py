"""Editing a registry: setting the keys of an entry, and adding or removing whole tables.

Every change is made in tomlkit's document, so that comments and layout stay. It is saved only if the result loads,
differs in nothing but the intended keys, and still has every other comment.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, cast

import tomlkit
from msgspec import Struct
from tomlkit import TOMLDocument
from tomlkit.container import Container, OutOfOrderTableProxy
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array, InlineTable, Item, Key, KeyType, Null, SingleKey, Table, Whitespace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.files import quoted, read_text_file, write_atomically
from orchestrator.host.ports import is_taken
from orchestrator.registry.load import resolve, written_tables
from orchestrator.registry.schema import NOTHINK, Registry
from orchestrator.registry.source import MAX_REGISTRY_BYTES, Keys, Source, comments_in
from orchestrator.runs.records import locked
from orchestrator.secrets import setting_holds_a_secret

_FIRST_PORT = 8080
_LINE_LENGTH = 100
_ADDED_ENGINE_COMMENT = "# `remove` takes this away with its last entry"
_ENGINE_COMMENT = "# trial --all:"
_LONGEST_REASON = 200

Tables = dict[str, dict[str, Any]]  # the values of each table of one section, by its name
Check = Callable[[Registry], None]  # raises if an edited registry is not to be saved


class Change(Struct, frozen=True):
    """A Change is a registry's edited text, with the keys that may differ and the text whose comments may go."""

    text: str
    intended: list[Keys]  # all that may differ, such as ("models", "qwen3.5", "ctx_size")
    removed_text: str = ""  # the comments in this text may go


class EngineLine(Struct, frozen=True):
    """An EngineLine gives one entry another engine than it would inherit, with the reason as a comment."""

    engine: str
    reason: str


def write_starter(path: Path, text: str) -> None:
    """Start a new registry with this text."""
    if path.exists():
        raise BadInput(Cause.EXISTS, f"{path} already exists.", "Add to it with `orchestrator add`, or move it away.")
    write_atomically(path, text.encode())


def set_values(
    registry: Registry, name: str, values: dict[str, Any], check: Check | None = None, *, save: bool = True
) -> Registry:
    """Set keys of an entry, and return the edited registry. None takes a key away.

    A twin that has no table of its own passes the change on to its base entry.
    """
    if name not in registry.entries:
        name = name.removesuffix(NOTHINK)
    return set_values_of_entries(registry, {name: values}, check, save=save)


def set_values_of_entries(
    registry: Registry, models: Tables, check: Check | None = None, *, save: bool = True
) -> Registry:
    """Set keys of several entries in one edit, and return the edited registry."""

    def change(document: TOMLDocument, source: Source) -> Change:
        intended: list[Keys] = []
        for name, values in models.items():
            keys = written_tables(source)["models", name].keys
            table: Any = document
            for key in keys:
                table = table[key]
            with _last_comments_kept_last(document, keys):
                _lay_over(table, values)
            intended += _leaves(("models", name), values)
        return Change(document.as_string(), intended)

    return edit(registry, change, check, save)


def move_default_engine(
    registry: Registry, engine: str, exceptions: dict[str, EngineLine], check: Check, *, save: bool = True
) -> Registry:
    """Set the default engine, and return the edited registry.

    Each of the `exceptions` gets a line that names its own engine. Such lines go from all other entries.
    """

    def change(document: TOMLDocument, source: Source) -> Change:
        tables = written_tables(source)
        old_comments = _our_engine_comments(source)
        names = [*exceptions, *(name for name in old_comments if name not in exceptions)]
        defaults: Any = document["defaults"]
        if defaults["engine"] != engine:
            defaults["engine"] = engine
        for name in names:
            keys = tables["models", name].keys
            table = _table_with_header(document, keys)
            if table is None:
                raise _cannot_edit(registry, f"{name} has no header of its own, under which a comment could stand")
            if name not in exceptions:
                del table["engine"]
                continue
            with _last_comments_kept_last(document, keys):
                table["engine"] = exceptions[name].engine
            trivia = cast(Item, table.item("engine")).trivia
            trivia.comment_ws = "  "
            trivia.comment = f"{_ENGINE_COMMENT} {_as_one_line(exceptions[name].reason)}"
        intended: list[Keys] = [("defaults", "", "engine"), *(("models", name, "engine") for name in names)]
        return Change(document.as_string(), intended, "\n".join(old_comments.values()))

    return edit(registry, change, check, save)


def followers_of_the_default(registry: Registry) -> dict[str, str | None]:
    """Return the entries whose engine the user has left to `[defaults]`, each with the entry that it extends.

    An entry is still one of them while it has a line from `move_default_engine`.
    """
    source = Source(registry.path)
    tables = written_tables(source)
    ours = _our_engine_comments(source)

    def follows(name: str | None) -> bool:
        while name is not None and name not in ours:
            values = tables["models", name].values
            if "engine" in values or "engine" in values.get("unset", ()):
                return False
            name = values.get("extends")
        return True

    names = [name for section, name in tables if section == "models"]
    return {name: tables["models", name].values.get("extends") for name in names if follows(name)}


def add_tables(
    registry: Registry, models: Tables, engines: Tables | None = None, check: Check | None = None, *, save: bool = True
) -> Registry:
    """Add entries and engines at the end of a registry, and return the edited registry."""
    engines = engines or {}
    _require_new_names(registry, models)
    if setting_holds_a_secret([*models.values(), *engines.values()]):
        raise BadInput(Cause.BAD_VALUE, "That would write a secret to the registry.", "Keep it in a variable instead.")

    def change(document: TOMLDocument, source: Source) -> Change:
        intended: list[Keys] = []
        for section, tables in (("models", models), ("engines", engines)):
            if tables and isinstance(document.get(section), InlineTable):
                raise _cannot_edit(registry, f"its {section} are written as one inline table")
            intended += [(section, name) for name in tables]
        # These go into the body, since `document.append` would move each table up to the others of its section.
        if not source.text.endswith("\n"):
            document.body.append((None, tomlkit.nl()))
        document.body.extend(_new_document(models, engines).body)
        return Change(document.as_string(), intended)

    return edit(registry, change, check, save)


def add_written_entry(
    registry: Registry, name: str, text: str, values: dict[str, Any], engines: Tables, check: Check
) -> Registry:
    """Add tables that are already text, with their comments, and return the edited registry.

    The values are set in the entry of this name, and the engines are added before the text.
    """
    added: Any = tomlkit.parse(text)
    _lay_over(added["models"][name], values)
    for table in added.get("engines", {}).values():
        table.comment(_ADDED_ENGINE_COMMENT)
        table.trivia.comment_ws = "  "

    def change(_: TOMLDocument, source: Source) -> Change:
        _require_new_names(registry, added["models"])
        intended: list[Keys] = [("engines", engine) for engine in engines]
        for section, tables in added.items():
            intended += [(section, table_name) for table_name in tables]
        ended = source.text.removesuffix("\n") + "\n"
        return Change(f"{ended}{as_toml({}, engines)}\n{added.as_string()}", intended)

    return edit(registry, change, check)


def remove_tables(registry: Registry, names: list[str]) -> tuple[Registry, str]:
    """Take out these entries, and any engine that was added for them alone. Return the registry and the removed text.

    Comments above a table and below its last key stay, since they may be about something else.
    """
    engines_in_use = {entry.engine for name, entry in registry.entries.items() if name not in names}
    engines_in_use.add(registry.defaults.get("engine"))
    unused_engines = {registry.entries[name].engine for name in names} - engines_in_use
    cutter = _TableCutter()

    def change(document: TOMLDocument, source: Source) -> Change:
        tables = written_tables(source)
        going = [("models", name) for name in names]
        for (section, name), table in tables.items():
            parent = table.values.get("extends")
            if section == "models" and parent in names and name not in names:
                raise BadInput(Cause.USAGE, f"{name} extends {parent}.", f"Remove {name} too, or change it.")
            if section == "engines" and name in unused_engines and _was_added_by_us(document, table.keys):
                going.append((section, name))
        cutter.cut(document, dict(tables[section_and_name] for section_and_name in going))
        return Change(document.as_string(), list(going), cutter.removed_text)

    def require_gone(edited: Registry) -> None:
        for name in names:
            if name in edited.entries:
                hint = f"Edit {edited.entries[name].where} by hand."
                raise BadInput(Cause.USAGE, f"{name} has no table of its own.", hint)

    edited = edit(registry, change, require_gone)
    return edited, cutter.removed_text.strip()


def edit(
    registry: Registry,
    change: Callable[[TOMLDocument, Source], Change],
    check: Check | None = None,
    save: bool = True,
) -> Registry:
    """Make a change to the registry's file as it is now, and return the edited registry.

    Raise, with the file untouched, if the change does any harm. Without `save`, only find out whether it would.
    """
    if registry.packaged and save:
        raise BadInput(Cause.NO_REGISTRY, "There is no registry here to change.", "Run `orchestrator init` first.")
    with locked("registry", "editing a registry"):
        file = read_text_file(registry.path, "registry", MAX_REGISTRY_BYTES)
        before = Source(registry.path, file.unix_text)
        try:
            changed = change(tomlkit.parse(before.text), before)
        except (TOMLKitError, KeyError) as error:
            raise _cannot_edit(registry, f"its layout is not understood ({error})") from None

        after = Source(registry.path, changed.text)
        edited = resolve(after, registry.vocabulary)
        if keys := _unintended_difference(before, after, set(changed.intended)):
            raise _cannot_edit(registry, f"that would also change {'.'.join(key for key in keys if key)}")
        comment = _lost_comment(before, changed)
        if comment is not None:
            raise _cannot_edit(registry, f"the comment {quoted(comment)} would be lost")
        if check:
            check(edited)

        if file.storable(after.text) != after.text or len(after.text.encode()) > MAX_REGISTRY_BYTES:
            message = f"{registry.path} cannot hold this: it would be too large, or its encoding lacks a character."
            raise BadInput(Cause.BAD_VALUE, message, "Save it as UTF-8, or use another registry.")
        if not registry.packaged:
            file.require_writable()
        if save:
            file.save(after.text.replace("\n", file.newline))
    return edited


def as_toml(models: Tables, engines: Tables) -> str:
    """Return the text that `add_tables` adds for these tables."""
    return _new_document(models, engines).as_string()


def with_twin(name: str, values: dict[str, Any]) -> Tables:
    """Return the tables of a new entry and of its twin that does not think."""
    return {name: values, name + NOTHINK: {"extends": name, "reasoning": "off"}}


def free_ports(registry: Registry, also_used: Collection[int] = ()) -> Iterator[int]:
    """Yield the ports that no entry names and that nothing is listening on."""
    used = {entry.port for entry in registry.entries.values()}
    used.update(also_used)
    for port in count(_FIRST_PORT):
        if port not in used and not is_taken("127.0.0.1", port):
            yield port


# Checking a change


def _cannot_edit(registry: Registry, reason: str) -> BadInput:
    return BadInput(Cause.CANNOT_EDIT, f"{registry.path} is left as it is, since {reason}.", "Make the change by hand.")


def _unintended_difference(before: Source, after: Source, intended: set[Keys]) -> Keys | None:
    """Return the keys of a value that has changed though it was not meant to."""
    # A key that leads to an intended one may differ too: an empty table is filled, or a word becomes a table.
    on_the_way: set[Keys] = set()
    for keys in intended:
        on_the_way |= _prefixes(keys)

    old_values = _values_in(before)
    new_values = _values_in(after)
    for keys in old_values | new_values:
        if old_values.get(keys) == new_values.get(keys):
            continue
        if keys not in on_the_way and _prefixes(keys).isdisjoint(intended):
            return keys
    return None


def _prefixes(keys: Keys) -> set[Keys]:
    """Return the keys themselves, and those of each table around them."""
    return {keys[:length] for length in range(len(keys) + 1)}


def _values_in(source: Source) -> dict[Keys, Any]:
    """Return every value of a registry, by its section, its table's name and its key."""
    values: dict[Keys, Any] = {}
    for section_and_name, table in written_tables(source).items():
        values |= _leaves(section_and_name, table.values)
    return values


def _leaves(keys: Keys, value: Any) -> dict[Keys, Any]:
    """Return each value inside nested tables by its full keys. An empty table counts as a value."""
    if not isinstance(value, dict) or not value:
        return {keys: value}
    leaves: dict[Keys, Any] = {}
    for key, inner in value.items():
        leaves |= _leaves((*keys, key), inner)
    return leaves


def _lost_comment(before: Source, changed: Change) -> str | None:
    """Return a comment that is neither in the new text nor in the removed text."""
    old_comments = _count_comments(before.text)
    new_comments = _count_comments(changed.text) + _count_comments(changed.removed_text)
    # A comment whose key has gone is kept, with the name of that key in front.
    reworded = "\n".join((new_comments - old_comments).elements())
    for comment, times in (old_comments - new_comments).items():
        if reworded.count(comment) < times:
            return comment
    return None


def _count_comments(text: str) -> Counter[str]:
    return Counter(comment[0].lstrip("# ").strip() for comment in comments_in(text))


# Setting keys


def _lay_over(table: Any, values: dict[str, Any]) -> None:
    """Set values in a table of the document. A key that is taken away leaves its comment behind."""
    for key, value in values.items():
        if isinstance(value, dict):
            if not isinstance(table.get(key), dict):
                inner = tomlkit.inline_table()
                if key in table:  # speculative = "ngram" is short for a table with that method
                    inner["method"] = table[key]
                table[key] = inner
            _lay_over(table[key], value)
        elif isinstance(value, list) and isinstance(table.get(key), list):
            table[key] = _with_comments_of(table[key], value)
        elif value is not None:
            table[key] = value
        elif key in table and isinstance(table, OutOfOrderTableProxy):
            del table[key]  # a table that stands in several places takes no comment, so `edit` refuses to lose one
        elif key in table:
            comment = table.item(key).trivia.comment
            del table[key]
            if comment:
                table.add(tomlkit.comment(f"{key}: {comment.lstrip('# ')}"))


def _our_engine_comments(source: Source) -> dict[str, str]:
    """Return the comment of each line that `move_default_engine` has written, by the name of its entry."""
    lines = source.text.split("\n")
    comments = {}
    for (section, name), table in written_tables(source).items():
        if section == "models" and "engine" in table.values:
            for comment in comments_in(lines[source.line((*table.keys, "engine")) - 1]):
                if comment[0].startswith(_ENGINE_COMMENT):
                    comments[name] = comment[0]
    return comments


def _as_one_line(text: str) -> str:
    """Return a model's or a log's text as a short line of printable ASCII, which any registry can hold."""
    words = re.sub(r"[^ -~]", "?", " ".join(text.split()))
    if len(words) > _LONGEST_REASON:
        return words[:_LONGEST_REASON] + "..."
    return words


def _with_comments_of(old_array: Array, values: list[str]) -> Array | list[str]:
    """Return new values after the comments from inside an old array, each with the words that it stood beside."""
    old_text = old_array.as_string()
    array = tomlkit.array()
    for comment in comments_in(old_text):
        words = old_text[: comment.start()].rpartition("\n")[2].strip("[], \t")
        remark = comment[0].removeprefix("#").strip()
        array.add_line(comment=f"{words}: {remark}" if words else remark)
    if "#" not in array.as_string():
        return values
    array.add_line(*values)
    array.add_line(indent="")
    return array


@contextmanager
def _last_comments_kept_last(document: TOMLDocument, keys: Keys) -> Iterator[None]:
    """Keep new keys above a table's last comments, which are likely to be about the next table."""
    table = _table_with_header(document, keys)
    if table is None:
        yield
        return

    body = table.value.body
    last_comments = []
    for index in range(_end_of_keys(table), len(body)):
        if body[index][0] is None:
            last_comments.append(body[index])
            body[index] = (None, Null())  # not deleted, since tomlkit knows the other items by their index
    yield

    index = _end_of_keys(table)
    while index < len(body) and body[index][0] is None:
        index += 1
    body[index:index] = last_comments


def _table_with_header(container: Container, keys: Keys) -> Table | None:
    """Return the table under the header with these keys, if the document has that header."""
    for key, item in container.body:
        if key is None or key.key != keys[0] or not isinstance(item, Table):
            continue
        if len(keys) > 1:
            table = _table_with_header(item.value, keys[1:])
            if table is not None:
                return table
        elif not item.is_super_table():
            return item
    return None


def _end_of_keys(table: Table) -> int:
    """Return the index in a table's body that follows its last key. Comments and other tables may come after that."""
    end = 0
    for index, (key, item) in enumerate(table.value.body):
        if key is not None and (key.is_dotted() or not isinstance(item, Table)):
            end = index + 1
    return end


# Adding tables


def _require_new_names(registry: Registry, models: Collection[str]) -> None:
    for name in sorted(models):
        if name in registry.entries:
            message = f"{name} is already at {registry.entries[name].where}."
            raise BadInput(Cause.DUPLICATE, message, "Choose another name.")


def _new_document(models: Tables, engines: Tables) -> TOMLDocument:
    """Return a document of new tables, each after an empty line."""
    document = tomlkit.document()
    for section, tables in (("engines", engines), ("models", models)):
        parent = tomlkit.table(is_super_table=True)
        for name, values in tables.items():
            table = _new_table(values)
            if section == "engines":
                table.comment(_ADDED_ENGINE_COMMENT)
                table.trivia.comment_ws = "  "
            parent.append(SingleKey(name, KeyType.Basic), table)
            table.trivia.indent = "\n"
        document.body.append((tomlkit.key(section), parent))
    return document


def _new_table(values: dict[str, Any]) -> Table:
    """Return a table in which inner tables are written as dotted keys."""
    table = tomlkit.table(is_super_table=False)
    for keys, value in _leaves((), values).items():
        if value == {}:
            continue
        key = tomlkit.key(keys[0] if len(keys) == 1 else keys)
        item = _new_item(value)
        if isinstance(item, Array) and len(f"{'.'.join(keys)} = {item.as_string()}") > _LINE_LENGTH:
            item = _long_array(value, word_to_a_line=keys[0] in ("mounts", "archive", "sha256"))
        table.append(key, item)
    return table


def _new_item(value: Any) -> Item:
    """Return a value for the document. A text with double quotes in it, such as JSON, goes in single quotes."""
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(_new_item, value))
        return array
    if isinstance(value, str) and value.isprintable() and '"' in value and "'" not in value:
        return tomlkit.string(value, literal=True)
    item: Item = tomlkit.item(value)
    return item


def _long_array(words: list[str], word_to_a_line: bool) -> Array:
    """Return an array that has a line for each flag with its values, or else for each word."""
    rows: list[list[Item]] = []
    for word in words:
        if word_to_a_line or word.startswith("-") or not rows:
            rows.append([])
        rows[-1].append(_new_item(word))
    array = tomlkit.array()
    for row in rows:
        array.add_line(*row)
    array.add_line(indent="")
    return array


# Removing tables


def _was_added_by_us(document: TOMLDocument, keys: Keys) -> bool:
    """Return True if an engine's header has the comment that `add_tables` gives it."""
    table = _table_with_header(document, keys)
    return table is not None and table.trivia.comment.endswith(_ADDED_ENGINE_COMMENT)


class _TableCutter:
    """A _TableCutter takes tables out of a document, each with the empty line above it, and keeps their text.

    Deleting a table in tomlkit would also delete the comments below it, and the entries whose names continue its name.
    """

    def __init__(self) -> None:
        self.removed_text = ""
        # If empty lines came last, this is where they are. tomlkit keeps them at the end of the table before.
        self._gap: tuple[Container, int] | None = None

    def cut(self, container: Container, going: dict[Keys, dict[str, Any]], place: Keys = ()) -> None:
        """Take tables out of the part of the document at `place`. `going` has the own values of each table."""
        for index, (key, item) in enumerate(container.body):
            if key is None:
                self._gap = (container, index) if item.as_string().isspace() else None
                continue
            keys = (*place, key.key)
            is_going = _is_part_of(keys, going)
            if not isinstance(item, Table) or (is_going and key.is_dotted()):  # a line of the form KEY = VALUE
                self._gap = None
                if is_going:
                    container.body[index] = (None, Whitespace(""))
                    self.removed_text += _text_of([(key, item)])
                continue

            if not item.is_super_table():  # it has a header
                if is_going:
                    self._close_gap()
                    item = self._cut_header_and_keys(item)
                    container.body[index] = (key, item)
                self._gap = None
            self.cut(item.value, going, keys)

    def _close_gap(self) -> None:
        """Remove the last of the empty lines that were just passed."""
        if self._gap:
            container, index = self._gap
            lines = container.body[index][1].as_string().splitlines(keepends=True)
            container.body[index] = (None, Whitespace("".join(lines[:-1])))

    def _cut_header_and_keys(self, table: Table) -> Table:
        """Return what is left of a table, which is its last comments and the tables below it."""
        body = table.value.body
        end = _end_of_keys(table)
        header = f"[{table.display_name}]{table.trivia.comment_ws}{table.trivia.comment}"
        self.removed_text += f"\n{header}\n{_text_of(body[:end])}"

        rest = tomlkit.table(is_super_table=True)
        for key, item in body[end:]:
            if key is None:  # kept as plain text, since tomlkit would print a header for a table that holds a comment
                item = Whitespace(item.as_string())
            rest.value.body.append((key, item))
        return rest


def _is_part_of(keys: Keys, tables: dict[Keys, dict[str, Any]]) -> bool:
    """Return True if these keys lead to one of the tables, or into one of its own values.

    Any other table below it is another entry, as qwen3.5-27b is below qwen3.
    """
    if keys in tables:
        return True
    return any(keys[length] in tables.get(keys[:length], {}) for length in range(len(keys)))


def _text_of(body: list[tuple[Key | None, Item]]) -> str:
    container = Container()
    container.body.extend(body)
    return container.as_string()
