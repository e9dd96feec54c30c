"""Markdown in which names and model output stay text."""

import re
from collections.abc import Iterable, Sequence

from orchestrator.textfile import printable

# An underscore inside a word, as in q8_0, is not emphasis and reads better bare.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def escape(value: object) -> str:
    text = _MARKUP.sub(r"\\\g<0>", " ".join(printable(str(value)).split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(escape, cells))} |"


def table(headings: Sequence[str], rows: Iterable[str]) -> str:
    return "\n".join([table_row(headings), "|" + " --- |" * len(headings), *rows])


def cells_of(row: str) -> list[str]:
    """The cells of a table row, still escaped."""
    return [cell.strip() for cell in re.findall(r"((?:\\.|[^|\\])*)\|", row.strip()[1:])]
