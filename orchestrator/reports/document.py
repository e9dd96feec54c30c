"""A report as a `Document` of plain blocks, and how a document is written as Markdown.

Reports are meant to be shared. So all their text passes through `publishable`, which removes what would tell a stranger
about the box: folders, addresses and secrets.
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
_FOLDERS_OF_A_PATH = re.compile(
    r"""(?<![^\s"'`=(,\[])"""  # a path starts a word
    r"(?:file://|~|[A-Za-z]:|\\)?[/\\]+"  # its root
    rf"(?:{_FOLDER}[/\\]+)+"
    rf"(?={_WORD})"  # its last part, which stays
)
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
_IPV6 = re.compile(r"(?<![\w:])(?=[a-f:]*\d)[\da-f]{0,4}(?::[\da-f]{0,4}){2,7}(?<![^:]:)(?:%\w+)?(?!\w)", re.IGNORECASE)


class Heading(Struct, frozen=True):
    """A Heading starts a section of a document."""

    text: str


class Bullets(Struct, frozen=True):
    """This holds a list of short texts."""

    items: list[str]


class Facts(Struct, frozen=True):
    """This holds a list of labelled texts, such as "Date: 2026-12-25"."""

    by_label: dict[str, str]


class Table(Struct, frozen=True):
    """A Table is rows of text under headings."""

    headings: tuple[str, ...]
    rows: list[list[str]]


class Code(Struct, frozen=True):
    """This holds a command or a log, whose lines are kept as they are."""

    text: str


class Chart(Struct, frozen=True, kw_only=True):
    """A Chart is some named series of points. Each point is a place on the horizontal axis, with a figure and a range.

    With `stops`, the axis has those places evenly spaced and labelled. Without them, it is a scale from zero.
    """

    title: str
    across: str  # the name of the horizontal axis
    series: dict[str, dict[float, Spread]]
    stops: dict[float, str] | None = None  # each place, with its label

    def as_table(self) -> Table:
        """Return the chart's figures as a table."""
        rows = []
        if self.stops is None:
            for name, points in self.series.items():
                for place, spread in points.items():
                    rows.append([name, f"{place:.4f}", format_spread(spread)])
            return Table(("", self.across, "Median"), rows)
        for name, points in self.series.items():
            figures = [format_spread(points.get(stop)) for stop in self.stops]
            rows.append([name, *figures])
        return Table((self.across, *self.stops.values()), rows)


class Charts(Struct, frozen=True):
    """This holds charts that are shown together. A series has the same colour in each of them."""

    charts: list[Chart]

    @property
    def with_points(self) -> list[Chart]:
        """Return the charts that have something to show."""
        return [chart for chart in self.charts if any(chart.series.values())]


Block = str | Heading | Bullets | Facts | Table | Code | Charts  # a plain text is a paragraph


class Document(Struct, frozen=True):
    """A Document is a report that can be written as Markdown or as a page. Its blocks hold no markup."""

    title: str
    blocks: list[Block]


def as_markdown(document: Document) -> str:
    parts = [f"# {_line(document.title)}"]
    for block in document.blocks:
        if text := block_as_markdown(block):
            parts.append(text)
    return "\n\n".join(parts) + "\n"


def block_as_markdown(block: Block) -> str:
    """Return one block as Markdown that may be published. A chart becomes a table of its figures."""
    match block:
        case str():
            return _line(block)
        case Heading(text):
            return f"## {_line(text)}"
        case Bullets(items):
            return "\n".join(f"- {_line(item)}" for item in items)
        case Facts(by_label):
            return "\n".join(f"- **{_inline(label)}:** {_inline(text)}" for label, text in by_label.items())
        case Table(headings, rows):
            lines = [markdown.row_of(map(_inline, row)) for row in rows]
            return markdown.table([publishable(heading) for heading in headings], lines)
        case Code(text):
            return _fenced(printable(publishable(text)))
        case Charts():
            parts = []
            for chart in block.with_points:
                parts.append(f"### {_line(chart.title)}")
                parts.append(block_as_markdown(chart.as_table()))
            return "\n\n".join(parts)


def publishable(text: str) -> str:
    """Return the text as it may be published, without secrets or addresses. A path keeps only its last part."""
    home = str(Path.home())
    if len(home) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text)
    text = without_secrets(with_bare_urls(text))
    text = _IPV4.sub(_hidden_address, text)
    text = _IPV6.sub(_hidden_address, text)
    return _FOLDERS_OF_A_PATH.sub("", text).replace("~/", "")


def format_spread(spread: Spread | None) -> str:
    """Return a median with its range, such as "52.0 (50.1 to 55.3)". A range of no width is left out."""
    if spread is None:
        return "unknown"
    spec = ",.0f" if spread.median >= 100 else ",.1f"
    median = format(spread.median, spec)
    low = format(spread.low, spec)
    high = format(spread.high, spec)
    if low == high:
        return median
    return f"{median} ({low} to {high})"


def setup_facts(date: str | None, setup: Description | None) -> Facts:
    """Return the block that says when, and on what set-up, a result was measured."""
    facts = {"Date": date or "unknown"}
    if setup is None:
        facts["Hardware, pin and flags"] = "unknown"
    else:
        facts["Hardware"] = setup.hardware
        facts["Engine"] = setup.pin
        facts["Weights"] = setup.weights
        facts["Settings"] = "; ".join(setup.settings)
        facts["Flags"] = setup.flags
    return Facts(facts)


def _inline(text: str) -> str:
    return markdown.escape(publishable(text))


def _line(text: str) -> str:
    return markdown.escape_line(publishable(text))


def _fenced(code: str) -> str:
    """Return a code block whose fence is longer than any run of backticks in the code."""
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(longest_run + 1, 3)
    return f"{fence}\n{code}\n{fence}"


def _hidden_address(match: re.Match[str]) -> str:
    """Return what stands in for an IP address. Addresses such as 127.0.0.1 and 0.0.0.0 tell nothing, and so stay."""
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:  # such as a time of day
        return match[0]
    if address.is_loopback or address.is_unspecified:
        return match[0]
    return "[address]"
