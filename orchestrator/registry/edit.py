"""Changes to a registry, made in tomlkit's document so that comments, encoding and line ends stay.

None is saved unless the result loads, differs only in the intended keys, and has every other comment.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit
from msgspec import Struct
from tomlkit.container import Container
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Null, Table

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.registry.load import resolve, written_tables
from orchestrator.registry.schema import NOTHINK, Registry
from orchestrator.registry.source import MAX_REGISTRY_BYTES, Keys, Source, comments_in, packaged_registry
from orchestrator.runs.locks import locked
from orchestrator.textfile import quoted, read_text_file, write_atomically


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
    if name not in registry.models:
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
    for comment, count in (old - new).items():
        if reworded.count(comment) < count:
            return f"the comment {quoted(comment)} would be lost"
    return None
