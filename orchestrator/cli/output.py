"""Writing to the terminal: lines, tables, JSON and the progress of long work.

Text from models, logs and users is never read as markup, and its control characters are taken out.
"""

import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

import msgspec

from orchestrator.errors import OrchestratorError, Refused
from orchestrator.files import printable
from orchestrator.progress import Progress
from orchestrator.runs.records import to_plain
from orchestrator.secrets import safe_to_show, without_secrets
from orchestrator.units import format_seconds

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Task

Styled = str | tuple[str, str]  # text, or text and its style in rich's words

_STATUS_STYLES = {
    **dict.fromkeys(["pass", "fits", "ready", "measured", "better", "good", "works"], "green"),
    **dict.fromkeys(["warn", "tight", "unknown", "loading", "running", "degraded"], "yellow"),
    **dict.fromkeys(["worse", "no_fit", "inconclusive"], "yellow"),
    **dict.fromkeys(["fail", "no", "error", "fatal", "ended", "broken", "bad"], "bold red"),
    **dict.fromkeys(["skipped", "no-claim"], "dim"),
}
_FIGURE = r"[-+\d,./%]+(?: ?[\w/]{1,5})?|unknown|–"  # a cell that is aligned to the right, such as "1.5 GiB"
_LONGEST_WHOLE_NAME = 43  # a longer name may be broken, or it would leave the other columns no room
_PIPED_WIDTH = 160
_BAR_WIDTH = 12
_LOG_NEW_TEXT_AFTER_S = 3
_LOG_SAME_TEXT_AFTER_S = 15


def say(*parts: Styled, stderr: bool = False) -> None:
    """Print one line. The terminal is left to wrap it, so that paths and commands can be copied."""
    from rich.text import Text

    _console(stderr).print(Text.assemble(*map(_text_and_style, parts)), soft_wrap=True)


def show_warning(text: str, stderr: bool = False) -> None:
    say(("warning: ", "bold yellow"), text, stderr=stderr)


def show_error(error: OrchestratorError) -> None:
    headline, newline, details = str(error).partition("\n")
    say((headline, "bold red"), newline + details, stderr=True)


def show_table(headings: Sequence[str] | None, rows: Iterable[Sequence[Styled]]) -> None:
    """Print rows in columns, with no borders. A column of figures is aligned to the right."""
    from rich.table import Table
    from rich.text import Text

    cells = []
    for row in rows:
        cells.append([Text(*_text_and_style(cell)) for cell in row])

    table = Table(box=None, pad_edge=False, show_header=headings is not None, header_style="bold")
    for index, column in enumerate(zip(*cells, strict=True)):
        texts = [cell.plain for cell in column]
        heading = headings[index] if headings else ""
        if index == 0:  # it holds names, which should stay whole in a narrow terminal
            longest_word = max(map(len, " ".join(texts).split()), default=0)
            table.add_column(heading, overflow="fold", no_wrap=longest_word <= _LONGEST_WHOLE_NAME)
        elif all(re.fullmatch(_FIGURE, text) for text in texts):
            table.add_column(heading, overflow="fold", justify="right")
        else:
            table.add_column(heading, overflow="fold")
    for row_cells in cells:
        table.add_row(*row_cells)

    # Printing the table itself would pad every line with spaces.
    console = _console(False)
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


@contextmanager
def redrawn() -> Iterator[None]:
    """Have what the block prints replace the screen, as far as it fits. In a pipe it follows what came before."""
    from rich.text import Text

    console = _console(False)
    if not console.is_terminal:
        yield
        return
    with console.capture() as printed:
        yield
    lines = Text.from_ansi(printed.get()).wrap(console, console.width)
    with console:  # one write, so that nothing flickers
        console.clear()
        console.print(Text("\n").join(lines[: console.height - 1]))


def print_json(data: dict[str, object]) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(to_plain(data))) + b"\n")
    sys.stdout.flush()


def coloured(status: str) -> tuple[str, str]:
    """Return a word such as "pass" or "tight" with the colour that it always has."""
    return status, _STATUS_STYLES.get(status.lower(), "")


def terminal_width() -> int:
    return _console(False).width


def exit_code_for(is_yes: bool) -> int:
    """Return the exit code of a command whose answer is yes or no."""
    return 0 if is_yes else Refused.exit_code


@cache
def _console(stderr: bool) -> "Console":
    """Return the one console of a stream. Only the console that draws the progress bar can print above it."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def _text_and_style(part: Styled) -> tuple[str, str]:
    if isinstance(part, str):
        return printable(part), ""
    text, style = part
    return printable(text), style


class _Reporter(Progress):
    """A Reporter prints notes and warnings on stderr, and remembers what is being done now.

    `working` draws nothing itself, since it is also called while requests are being timed.
    """

    def __init__(self) -> None:
        self.text = ""
        self.fraction: float | None = None
        self.started = time.monotonic()

    def working(self, text: str, done: float | None = None, total: float | None = None) -> None:
        is_new_activity = text.split()[:2] != self.text.split()[:2]
        if is_new_activity:
            self.started = time.monotonic()
        self.text = printable(without_secrets(text))
        if done is not None and total:
            self.fraction = min(done / total, 1)
        else:
            self.fraction = None

    def note(self, text: str) -> None:
        self.text = ""
        with _terminal_may_be_gone():
            say(safe_to_show(text), stderr=True)

    def warn(self, text: str) -> None:
        with _terminal_may_be_gone():
            show_warning(safe_to_show(text), stderr=True)


class _BarReporter(_Reporter):
    """A BarReporter also keeps the task of a progress bar up to date. rich draws the bar from its own thread."""

    def __init__(self, task: "Task") -> None:
        super().__init__()
        self._task = task

    def working(self, text: str, done: float | None = None, total: float | None = None) -> None:
        super().working(text, done, total)
        # The fields are set directly, because rich's `update` can neither take a total away nor restart the clock.
        self._task.description = self.text
        self._task.start_time = self.started
        self._task.total = None if self.fraction is None else 1
        self._task.completed = self.fraction or 0
        self._task.visible = bool(self.text)

    def note(self, text: str) -> None:
        self._task.visible = False
        super().note(text)


@contextmanager
def show_progress(bar: bool = True) -> Iterator[Progress]:
    """Show long work on stderr: as a bar in a terminal, and otherwise as a plain line now and then.

    It also makes a hang-up or SIGTERM end the work as tidily as Ctrl-C does.
    """
    from orchestrator.host import processes

    processes.on_termination(_interrupt)
    display = _progress_lines()
    if bar and sys.stderr.isatty() and _console(True).is_interactive:
        display = _progress_bar()
    with display as reporter:
        yield reporter


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    import rich.progress
    from rich.table import Column

    rest_of_line = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    bar = rich.progress.Progress(
        rich.progress.TimeElapsedColumn(),
        rich.progress.BarColumn(_BAR_WIDTH),
        rich.progress.TextColumn("{task.description}", markup=False, table_column=rest_of_line),
        console=_console(True),
        get_time=time.monotonic,
        refresh_per_second=4,
        expand=True,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", visible=False)
    bar.start()
    try:
        yield _BarReporter(bar.tasks[0])
    finally:
        with suppress(OSError):
            bar.stop()


@contextmanager
def _progress_lines() -> Iterator[Progress]:
    reporter = _Reporter()
    finished = threading.Event()
    threading.Thread(target=_log_progress, args=[reporter, finished], daemon=True).start()
    try:
        yield reporter
    finally:
        finished.set()


def _log_progress(reporter: _Reporter, finished: threading.Event) -> None:
    """Print what is being done, seldom enough for a log file, until `finished` is set."""
    last_text = ""
    last_time = 0.0
    while not finished.wait(0.5):
        text = reporter.text
        fraction = reporter.fraction
        now = time.monotonic()
        pause_s = _LOG_SAME_TEXT_AFTER_S if text == last_text else _LOG_NEW_TEXT_AFTER_S
        if not text or now - last_time < pause_s:
            continue
        how_far = format_seconds(now - reporter.started)
        if fraction is not None:
            how_far = f"{fraction:.0%}, {how_far}"
        with _terminal_may_be_gone():
            say(f"  {text} [{how_far}]", stderr=True)
        last_text = text
        last_time = now


def _terminal_may_be_gone() -> suppress:
    """Ignore a failure to print, which must not stop a load. rich raises SystemExit for a broken pipe."""
    return suppress(OSError, SystemExit)


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt
