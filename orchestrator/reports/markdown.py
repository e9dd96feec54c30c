"""Write and read Markdown in which names and model output stay text, and never become markup."""

import re
from collections.abc import Iterable, Sequence

from orchestrator.files import printable

# An underscore inside a word, as in q8_0, is not emphasis and reads better bare.
_INLINE_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
# Each of these matches up to the place where a backslash keeps a line from being read as more than text.
_LINE_MARKUP = re.compile(
    r"^(?=[#+-]+(?: |$))"  # a heading, a bullet or a rule
    r"|^\d+(?=[.)](?: |$))"  # a numbered item
    r"| (?=#+$)"  # the closing marks of a heading
)


def escape(value: object) -> str:
    """Return a value as one line of Markdown that shows exactly its text, for use within a line or a table cell."""
    one_line = " ".join(printable(str(value)).split())
    text = _INLINE_MARKUP.sub(r"\\\g<0>", one_line)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def escape_line(text: str) -> str:
    """Return a text escaped for use as a whole paragraph, heading or bullet, where a leading "#" or "1." is markup."""
    return _LINE_MARKUP.sub(r"\g<0>\\", escape(text))


def table(headings: Sequence[str], rows: Iterable[str]) -> str:
    """Return a table with these headings, over rows that `table_row` or `row_of` has made."""
    rule = "|" + " --- |" * len(headings)
    return "\n".join([table_row(headings), rule, *rows])


def table_row(cells: Iterable[object]) -> str:
    """Return a table row of these cells, each of which is escaped."""
    return row_of(map(escape, cells))


def row_of(cells: Iterable[str]) -> str:
    """Return a table row of cells that are already escaped."""
    return f"| {' | '.join(cells)} |"


def rows_of(text: str) -> list[dict[str, str]]:
    """Return the rows of the table in a text, each keyed by the table's own headings. The cells are still escaped."""
    lines = [cells_of(line) for line in text.split("\n") if line.startswith("|")]
    if not lines:
        return []
    headings = lines[0]
    below_the_rule = lines[2:]
    return [dict(zip(headings, cells, strict=False)) for cells in below_the_rule]


def cells_of(row: str) -> list[str]:
    """Return the cells of a table row, still escaped."""
    after_first_bar = row.strip()[1:]
    return [cell.strip() for cell in re.findall(r"((?:\\.|[^|\\])*)\|", after_first_bar)]


def lines_of(text: str) -> list[str]:
    """Return the lines of a text with their line ends. Unlike `splitlines`, it ends a line only where Markdown does."""
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)
