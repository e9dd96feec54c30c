"""Everything that reaches the terminal. Text from models, logs and users is never read as markup."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import msgspec

from orchestrator.errors import OrchestratorError
from orchestrator.files import printable
from orchestrator.runs.records import to_plain

if TYPE_CHECKING:
    from rich.console import Console

Styled = str | tuple[str, str]  # text, or text and a style

_STYLES = {
    **dict.fromkeys(("pass", "fits", "ready", "measured", "better", "good"), "green"),
    **dict.fromkeys(("warn", "tight", "unknown", "loading", "running", "degraded", "worse", "no_fit"), "yellow"),
    "inconclusive": "yellow",
    **dict.fromkeys(("fail", "no", "error", "fatal", "ended", "broken", "bad"), "bold red"),
    **dict.fromkeys(("skipped", "no-claim"), "dim"),
}
_PIPED_WIDTH = 160


def console(stderr: bool = False) -> "Console":
    """One console for each stream, since only the console that draws the live line can print above it."""
    return _console(stderr)


@cache
def _console(stderr: bool) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def verdict(word: str) -> tuple[str, str]:
    return word, _STYLES.get(word.lower(), "")


def with_fix(detail: str, fix: str | None) -> str:
    return f"{detail}\nFix: {fix}" if fix else detail


def show_overrides(overrides: dict[str, object], remark: str = "") -> None:
    if overrides:
        assignments = (f"{key}={'' if value is None else value}" for key, value in overrides.items())
        say((f"With --set {', '.join(assignments)}{remark}", "yellow"))


def _styled(cell: Styled) -> tuple[str, str]:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return printable(text), style


def say(*parts: Styled, stderr: bool = False) -> None:
    """One line, left for the terminal to wrap, so that paths and commands can be copied."""
    from rich.text import Text

    console(stderr).print(Text.assemble(*map(_styled, parts)), soft_wrap=True)


def table(headings: Sequence[str] | None, rows: Iterable[Sequence[Styled]]) -> None:
    from rich.table import Table
    from rich.text import Text

    cells = [[Text(*_styled(cell)) for cell in row] for row in rows]
    drawn = Table(box=None, pad_edge=False, show_header=headings is not None, header_style="bold")
    columns = list(zip(*cells, strict=True))
    for index, column in enumerate(columns):
        numeric = index > 0 and all(
            re.fullmatch(r"[-+\d,./%]+(?: ?[\w/]{1,5})?|unknown|–", cell.plain) for cell in column
        )
        # A column gives way to a narrow terminal only down to its longest word, so names stay whole.
        longest_word = max((len(word) for cell in column for word in cell.plain.split()), default=0)
        heading = headings[index] if headings else ""
        stays_whole = index == 0 and longest_word < 44
        drawn.add_column(heading, justify="right" if numeric else "left", overflow="fold", no_wrap=stays_whole)
    for row in cells:
        drawn.add_row(*row)
    for line in console().render_lines(drawn, pad=False):
        trimmed = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        trimmed.rstrip()
        console().print(trimmed, soft_wrap=True)


def print_json(data: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(to_plain(data))) + b"\n")
    sys.stdout.flush()


def show_error(error: OrchestratorError) -> None:
    headline, _, rest = str(error).partition("\n")
    say((headline, "bold red"), f"\n{rest}" if rest else "", stderr=True)


def respond(as_json: bool, data: object, draw: Callable[[], None], exit_code: int = 0) -> int:
    if as_json:
        print_json(data)
    else:
        draw()
    return exit_code
