"""Markdown in which names and model output stay text."""

import re
from collections.abc import Iterable, Sequence

from orchestrator.files import printable

# An underscore inside a word, as in q8_0, is not emphasis and reads better bare.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def escape(value: object) -> str:
    text = _MARKUP.sub(r"\\\g<0>", " ".join(printable(str(value)).split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table_row(cells: Iterable[object]) -> str:
    return row_of(map(escape, cells))


def table(headings: Sequence[str], rows: Iterable[str]) -> str:
    return "\n".join([table_row(headings), "|" + " --- |" * len(headings), *rows])


def row_of(cells: Iterable[str]) -> str:
    """A row of cells that are already escaped."""
    return f"| {' | '.join(cells)} |"


def rows_of(text: str) -> list[dict[str, str]]:
    """The rows of the table in a text, each by the table's own headings. The cells are still escaped."""
    lines = [cells_of(line) for line in text.split("\n") if line.startswith("|")]
    return [dict(zip(lines[0], cells, strict=False)) for cells in lines[2:]]


def lines_of(text: str) -> list[str]:
    """With their line ends. Unlike `splitlines`, it ends a line only where Markdown does."""
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)


def cells_of(row: str) -> list[str]:
    """The cells of a table row, still escaped."""
    return [cell.strip() for cell in re.findall(r"((?:\\.|[^|\\])*)\|", row.strip()[1:])]
