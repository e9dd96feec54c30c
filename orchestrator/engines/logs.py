"""The facts that any engine's log yields, and a scan that stays quick and small on a log of gigabytes."""

import codecs
import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Literal

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.secrets import safe_to_show
from orchestrator.units import MIB

MAX_QUOTE_CHARACTERS = 500  # of a line that is shown or stored
_MAX_LINE_BYTES = 8192  # the rest of a longer line is not read
_BLOCK_BYTES = 1 * MIB

_COLOUR = re.compile(r"(?:\x1b|←|#033)\[[0-9;]{0,24}[mK]|\[[0-9;]{1,12}m")
# What log collectors put before each line.
_PREFIXES = (
    r"[\w.-]+ +\|",  # compose
    r"\w{3} +\d\d? [\d:.]{8,15} \S+ [^\s:]+:",  # journalctl
    r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]{4,5})(?: \S+ \S+\[\d+\]:)?",  # docker -t, and journalctl -o short-iso
    r"\[ *[\w.-]+\](?: <[^\s>]+>)?",  # llama-swap, and llama-server's own router
)
_PREFIX = re.compile(rf"^(?:(?:{'|'.join(_PREFIXES)}) +)+")


class Phase(StrEnum):
    """A Phase is how far a load has got."""

    STARTING = "starting"
    LOADING_WEIGHTS = "loading weights"
    ALLOCATING_KV = "allocating the KV cache"
    COMPILING = "compiling and warming up"
    WARMING_UP = "warming up"
    READY = "ready"


class Diagnosis(Struct, frozen=True):
    """A Diagnosis is a known way for a load to go wrong.

    `summary` and `fix` are format strings, which may use the named groups of a `Sign`'s pattern.
    """

    name: Cause
    summary: str
    fix: str
    fatal: bool = True


UNKNOWN_ERROR = Diagnosis(
    Cause.ENGINE_DIED,
    "it ended on an error",
    "This error is not one that we know. Read the log for more.",
)
ON_THE_CPU = Diagnosis(
    Cause.CPU_FALLBACK,
    "it runs on the CPU, with nothing on a GPU",
    "Check the driver (`orchestrator doctor`), the build and the flags; or set n_gpu_layers = 0 if that is meant.",
    fatal=False,
)


class Sign(Struct, frozen=True):
    """A Sign describes a log line that reveals a cause. The line holds `keyword` and matches `pattern`.

    The scan looks only for the keyword, which is much quicker than a pattern.
    """

    cause: Diagnosis
    keyword: str
    pattern: str = ""

    def shows_in(self, line: str) -> re.Match[str] | None:
        """Return the pattern's match if the line shows this sign."""
        if self.keyword not in line:
            return None
        return re.search(self.pattern, line)


class LogFacts(Struct, kw_only=True):
    """This holds what a real load printed in its log. A figure that the log does not give is None."""

    engine: str
    outcome: Literal["ready", "degraded", "fatal", "fragment"] = "fragment"
    phase: Phase = Phase.STARTING
    rounding_mib: float = 1  # the coarsest step in which the engine prints a size
    weights_mib: float | None = None
    kv_mib: float | None = None
    state_mib: float | None = None
    compute_mib: float | None = None
    projector_mib: float | None = None
    kv_parts_mib: list[float] = []
    by_device: dict[str, dict[str, float]] = {}  # weights, kv, state, compute, projector_compute and free, in MiB
    kv_tokens: int | None = None
    ctx_size: int | None = None
    ctx_per_slot: int | None = None
    slots: int | None = None
    layers_offloaded: int | None = None
    layers_total: int | None = None
    block_tokens: int | None = None
    cause: Cause | None = None
    summary: str | None = None
    said: str | None = None
    fix: str | None = None

    @property
    def mapped_mib(self) -> float:
        """Return the size of the weights that the kernel counts as page cache, and so as available."""
        return self.by_device.get("weights", {}).get("CPU_Mapped", 0)

    def note_cause(self, line: str, signs: Iterable[Sign]) -> None:
        """Record the failure that this line shows, if any. The first fatal line wins, since later ones echo it."""
        if self.outcome == "fatal":
            return
        for sign in signs:
            if match := sign.shows_in(line):
                self.set_cause(sign.cause, line, **match.groupdict(""))
                return

    def set_cause(self, cause: Diagnosis, said: str | None, **details: str) -> None:
        """Record a diagnosis and the line that showed it. `details` fill the blanks in its summary and its fix."""
        self.outcome = "fatal" if cause.fatal else "degraded"
        self.cause = cause.name
        self.summary = cause.summary.format(**details)
        self.fix = cause.fix.format(**details)
        self.said = _quotable(said) if said else said

    def forget_cause(self) -> None:
        """Drop the cause: the engine got over the error, or the warning does not matter to this server."""
        self.outcome = "ready" if self.phase is Phase.READY else "fragment"
        self.cause = None
        self.summary = None
        self.said = None
        self.fix = None

    def note_ready(self) -> None:
        """Record that the server came up. That disproves a fatal error, but not a warning."""
        self.phase = Phase.READY
        if self.outcome != "degraded":
            self.forget_cause()


def lines_with(path: Path, keywords: Iterable[str]) -> Iterator[str]:
    """Yield the lines of a log that hold any of the keywords, cleaned and in order."""
    return lines_in(_blocks_of_lines(path), keywords)


def lines_in(blocks: Iterable[bytes], keywords: Iterable[str]) -> Iterator[str]:
    """Yield the lines that hold any of the keywords, cleaned and in order. Each block must end with a newline."""
    needles = {keyword.encode() for keyword in keywords}
    for block in blocks:
        line_starts = set()
        for needle in needles:
            position = block.find(needle)
            while position >= 0:
                line_starts.add(block.rfind(b"\n", 0, position) + 1)
                line_end = block.find(b"\n", position)
                position = block.find(needle, line_end)
        for start in sorted(line_starts):
            end = min(block.find(b"\n", start), start + _MAX_LINE_BYTES)
            yield clean_log_line(block[start:end].decode(errors="replace"))


def clean_log_line(line: str) -> str:
    """Return a line as the engine wrote it, without colour and without what a log collector put before it."""
    return _PREFIX.sub("", _COLOUR.sub("", line).strip())


def last_lines(path: Path, count: int) -> list[str]:
    """Return up to `count` lines from the end of a log, cleaned and safe to show."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MAX_LINE_BYTES, 0))
        lines = file.read().decode(errors="replace").strip().split("\n")
    return [_quotable(clean_log_line(line)) for line in lines[-count:]]


def last_line(path: Path) -> str | None:
    """Return the last line of a log, or None if the log is blank."""
    return last_lines(path, 1)[0] or None


def _quotable(line: str) -> str:
    return safe_to_show(line)[:MAX_QUOTE_CHARACTERS]


def _blocks_of_lines(path: Path) -> Iterator[bytes]:
    """Yield a log as blocks of whole lines, in UTF-8."""
    with path.open("rb") as file:
        is_utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell's `>` writes
        decoder = codecs.getincrementaldecoder("utf-16")(errors="replace")
        unfinished_line = b""
        while data := file.read(_BLOCK_BYTES):
            if is_utf16:
                data = decoder.decode(data).encode()
            whole_lines, newline, rest = (unfinished_line + data).rpartition(b"\n")
            unfinished_line = rest[:_MAX_LINE_BYTES]
            yield whole_lines + newline
        yield unfinished_line + b"\n"
