"""Text without what would tell a stranger about its machine: folders, addresses and secrets.

A report as blocks of plain text and figures, which are written as Markdown or as a page.
"""

import ipaddress
import re
from pathlib import Path

from msgspec import Struct

from orchestrator.files import printable
from orchestrator.measure.configuration import Description
from orchestrator.measure.statistics import Spread
from orchestrator.reports import markdown
from orchestrator.secrets import with_bare_urls, without_secrets

_WORD = r"""[^\s/\\"'`,;=|<>]+"""
# A folder's name may hold a few spaces. A word with a dot in it ends a path, and one with a dash starts a flag.
_FOLDER = rf"(?:[^\s/\\\"'`,;=|<>.:]+ (?!-)){{0,3}}{_WORD}"
_FOLDERS = re.compile(rf"""(?<![^\s"'`=(,\[])(?:file://|~|[A-Za-z]:|\\)?[/\\]+(?:{_FOLDER}[/\\]+)+(?={_WORD})""")
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
_IPV6 = re.compile(r"(?<![\w:])(?=[a-f:]*\d)[\da-f]{0,4}(?::[\da-f]{0,4}){2,7}(?<![^:]:)(?:%\w+)?(?!\w)", re.IGNORECASE)


def public(text: str) -> str:
    """Return the text as it may be published. An absolute path keeps only its last part."""
    home = str(Path.home())
    if len(home) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text)
    text = without_secrets(with_bare_urls(text))
    for pattern in (_IPV4, _IPV6):
        text = pattern.sub(_without_address, text)
    return _FOLDERS.sub("", text).replace("~/", "")


def _without_address(found: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(found[0])
    except ValueError:  # such as a time of day
        return found[0]
    return found[0] if address.is_loopback or address.is_unspecified else "[address]"


class Heading(Struct, frozen=True):
    text: str


class Bullets(Struct, frozen=True):
    items: list[str]


class Facts(Struct, frozen=True):
    by_label: dict[str, str]


class Table(Struct, frozen=True):
    headings: tuple[str, ...]
    rows: list[list[str]]


class Code(Struct, frozen=True):
    text: str


class Chart(Struct, frozen=True, kw_only=True):
    """Each series has a figure at some of the `stops`. With none, the points lie on a scale and are not joined."""

    title: str
    across: str
    series: dict[str, dict[float, Spread]]
    stops: dict[float, str] | None = None  # with their labels

    def as_table(self) -> Table:
        if self.stops is None:
            points = ((name, *point) for name, line in self.series.items() for point in line.items())
            return Table(
                ("", self.across, "Median"), [[name, f"{at:.4f}", ranged(found)] for name, at, found in points]
            )
        rows = [[name, *(ranged(line.get(stop)) for stop in self.stops)] for name, line in self.series.items()]
        return Table((self.across, *self.stops.values()), rows)


class Charts(Struct, frozen=True):
    """A series has the same colour in each of them."""

    charts: list[Chart]

    @property
    def with_points(self) -> list[Chart]:
        return [chart for chart in self.charts if any(chart.series.values())]


Block = str | Heading | Bullets | Facts | Table | Code | Charts  # a text is a paragraph


class Document(Struct, frozen=True):
    title: str
    blocks: list[Block]


def ranged(spread: Spread | None) -> str:
    if spread is None:
        return "unknown"
    spec = ",.0f" if spread.median >= 100 else ",.1f"
    median, low, high = (f"{value:{spec}}" for value in (spread.median, spread.low, spread.high))
    return median if low == high else f"{median} ({low} to {high})"


def setup_facts(date: str | None, setup: Description | None) -> Facts:
    facts = {"Date": date or "unknown"}
    if setup is None:
        return Facts(facts | {"Hardware, pin and flags": "unknown"})
    facts |= {"Hardware": setup.hardware, "Engine": setup.pin, "Weights": setup.weights}
    return Facts(facts | {"Settings": "; ".join(setup.settings), "Flags": setup.flags})


def as_markdown(document: Document) -> str:
    parts = [f"# {_text(document.title)}", *map(_markdown_of, document.blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _text(text: str) -> str:
    return markdown.escape(public(text))


def _markdown_of(block: Block) -> str:
    match block:
        case str():
            return _text(block)
        case Heading(text):
            return f"## {_text(text)}"
        case Bullets(items):
            return "\n".join(f"- {_text(item)}" for item in items)
        case Facts(by_label):
            return "\n".join(f"- **{_text(label)}:** {_text(text)}" for label, text in by_label.items())
        case Table(headings, rows):
            lines = [markdown.row_of(map(_text, row)) for row in rows]
            return markdown.table(list(map(public, headings)), lines)
        case Code(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}\n{printable(public(text))}\n{fence}"
        case Charts():
            return "\n\n".join(f"### {_text(one.title)}\n\n{_markdown_of(one.as_table())}" for one in block.with_points)
