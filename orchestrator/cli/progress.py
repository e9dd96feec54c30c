"""Progress on stderr: one live line in a terminal, and a plain line now and then in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from orchestrator.cli.output import Styled, console, say
from orchestrator.files import printable
from orchestrator.progress import Progress
from orchestrator.secrets import safe_to_show, without_secrets
from orchestrator.units import format_seconds

_LOG_EVERY_S, _LOG_AT_MOST_EVERY_S = 15, 3
_BAR_CELLS = 12


class _Reporter(Progress):
    def __init__(self) -> None:
        self._text, self._since = "", time.monotonic()
        self._done: float | None = None
        self._total: float | None = None

    def working(self, text: str, done: float | None = None, total: float | None = None) -> None:
        if text.split()[:2] != self._text.split()[:2]:
            self._since = time.monotonic()
        self._text, self._done, self._total = printable(without_secrets(text)), done, total

    def note(self, text: str) -> None:
        self._text = ""
        self._say(safe_to_show(text))

    def warn(self, text: str) -> None:
        self._say(("warning: ", "bold yellow"), safe_to_show(text))

    def _say(self, *parts: Styled) -> None:
        with suppress(OSError, SystemExit):  # a terminal that has gone must not stop a load
            say(*parts, stderr=True)

    @property
    def _fraction(self) -> float | None:
        return min(self._done / self._total, 1) if self._done is not None and self._total else None

    def __rich__(self) -> Any:
        from rich.text import Text

        fraction = self._fraction
        bar: list[Styled] = []
        if fraction is not None:
            filled = round(fraction * _BAR_CELLS)
            bar = [("━" * filled, "green"), ("─" * (_BAR_CELLS - filled), "dim"), " "]
        line = Text.assemble((f"{format_seconds(time.monotonic() - self._since):>6} ", "dim"), *bar, self._text)
        line.no_wrap, line.overflow = True, "ellipsis"
        return line if self._text else ""

    def log_until(self, finished: threading.Event) -> None:
        last_text, last_at = "", 0.0
        while not finished.wait(0.5):
            text, now = self._text, time.monotonic()
            if text and now - last_at >= (_LOG_EVERY_S if text == last_text else _LOG_AT_MOST_EVERY_S):
                share = "" if self._fraction is None else f"{self._fraction:.0%}, "
                self._say(f"  {text} [{share}{format_seconds(now - self._since)}]")
                last_text, last_at = text, now


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


@contextmanager
def reporting(live: bool = True) -> Iterator[Progress]:
    """Show progress during long work, and let a hang-up or SIGTERM end that work as tidily as Ctrl-C does."""
    from orchestrator.host import processes

    processes.on_termination(_interrupt)
    reporter, finished = _Reporter(), threading.Event()
    if not (live and sys.stderr.isatty()):
        threading.Thread(target=reporter.log_until, args=[finished], daemon=True).start()
        try:
            yield reporter
        finally:
            finished.set()
        return

    from rich.live import Live

    line = Live(reporter, console=console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    line.start()
    try:
        yield reporter
    finally:
        with suppress(OSError):
            line.stop()
