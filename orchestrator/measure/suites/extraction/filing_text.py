"""A filing's XHTML as a reader sees it: tables stay rows, and hidden facts are left out."""

import re
from typing import Any

_UNSEEN = {"head", "script", "style", "header", "hidden"}
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none")
_TABLE_EDGE = "\ue001"
_BLOCKS = ("div", "p", "br", "hr", "li", "h1", "h2", "h3", "h4", "h5", "h6")
_EDGES = dict.fromkeys(_BLOCKS, "\n") | {"table": f"\n{_TABLE_EDGE}\n"}  # what stands before and after an element


def readable_text(root: Any) -> str:
    """One line for each paragraph or table row, and an empty line on each side of a table."""
    pieces: list[str] = []
    _collect(root, pieces)
    lines = (" ".join(line.split()) for line in "".join(pieces).split("\n"))
    return re.sub(f"(?:\n?{_TABLE_EDGE}\n?)+", "\n\n", "\n".join(filter(None, lines))).strip()


def _name(element: Any) -> str:
    return element.tag.rpartition("}")[2].lower() if isinstance(element.tag, str) else "script"


def _is_unseen(element: Any) -> bool:
    return _name(element) in _UNSEEN or _HIDDEN_STYLE.search(element.get("style", "")) is not None


def _collect(element: Any, pieces: list[str]) -> None:
    if _is_unseen(element):
        return
    name = _name(element)
    if name == "tr":
        pieces.append(f"\n{_row(element)}\n")
        return
    edge = _EDGES.get(name, "")
    pieces += [edge, (element.text or "").replace("\n", " ")]
    for child in element:
        _collect(child, pieces)
        pieces.append((child.tail or "").replace("\n", " "))
    pieces.append(edge)


def _row(row: Any) -> str:
    cells = []
    for cell in row:
        pieces: list[str] = []
        _collect(cell, pieces)
        cells.append(" ".join("".join(pieces).replace(_TABLE_EDGE, " ").split()))
    # Filers put currency signs, closing brackets and per cent signs in cells of their own.
    return re.sub(r"(?<=[$(]) \| | \| (?=[)%])", "", " | ".join(filter(None, cells)))
