"""What a log of any engine yields, and a scan that stays quick and small on a log of gigabytes."""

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

MAX_LINE_BYTES = 8192  # the rest of a longer line is not read
_BLOCK_BYTES = 1 * MIB
_COLOUR = re.compile(r"(?:\x1b|←|#033)\[[0-9;]{0,24}[mK]|\[[0-9;]{1,12}m")
_PREFIXES = (
    r"[\w.-]+ +\|",  # compose
    r"\w{3} +\d\d? [\d:.]{8,15} \S+ [^\s:]+:",  # journalctl
    r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]{4,5})(?: \S+ \S+\[\d+\]:)?",  # docker -t, and journalctl -o short-iso
    r"\[ *[\w.-]+\](?: <[^\s>]+>)?",  # llama-swap, and llama-server's own router
)
_PREFIX = re.compile(rf"^(?:(?:{'|'.join(_PREFIXES)}) +)+")


class Phase(StrEnum):
    """How far a load has got."""

    STARTING = "starting"
    LOADING_WEIGHTS = "loading weights"
    ALLOCATING_KV = "allocating the KV cache"
    COMPILING = "compiling and warming up"
    WARMING_UP = "warming up"
    READY = "ready"


class Diagnosis(Struct, frozen=True):
    """A known way to fail. `summary` and `fix` may use the named groups of its signs' patterns."""

    name: Cause
    summary: str
    fix: str
    fatal: bool = True


UNNAMED = Diagnosis(
    Cause.ENGINE_DIED, "it ended on an error", "Its own words are all that is known; the log may have more."
)
ON_THE_CPU = Diagnosis(
    Cause.CPU_FALLBACK,
    "it runs on the CPU, with nothing on a GPU",
    "Check the driver (`orchestrator doctor`), the build and the flags; or set n_gpu_layers = 0 if that is meant.",
    fatal=False,
)


class Sign(Struct, frozen=True):
    """A line that shows a cause: it holds `keyword`, which the scan looks for, and matches `pattern`."""

    cause: Diagnosis
    keyword: str
    pattern: str = ""

    def shows_in(self, line: str) -> re.Match[str] | None:
        return re.search(self.pattern, line) if self.keyword in line else None


class LogFacts(Struct, kw_only=True):
    """What the real load printed. A figure that the log does not hold is None."""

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
    max_concurrency: float | None = None
    block_tokens: int | None = None
    cause: Cause | None = None
    summary: str | None = None
    said: str | None = None
    fix: str | None = None
    details: dict[str, str] = {}

    @property
    def mapped_mib(self) -> float:
        """Weights that the kernel counts as page cache, and so as available."""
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
        self.outcome = "fatal" if cause.fatal else "degraded"
        self.cause = cause.name
        self.summary = cause.summary.format(**details)
        self.fix = cause.fix.format(**details)
        self.said = said and safe_to_show(said)[:500]
        self.details = {name: value for name, value in details.items() if value}

    def forget_cause(self) -> None:
        """For an error that the engine got over, or a warning that does not matter to this server."""
        self.outcome = "ready" if self.phase is Phase.READY else "fragment"
        self.cause = self.summary = self.said = self.fix = None
        self.details = {}

    def note_ready(self) -> None:
        self.phase = Phase.READY
        if self.outcome != "degraded":
            self.forget_cause()


def lines_with(path: Path, keywords: Iterable[str]) -> Iterator[str]:
    """The lines that hold any of the keywords, in order."""
    return lines_in(_blocks(path), keywords)


def lines_in(blocks: Iterable[bytes], keywords: Iterable[str]) -> Iterator[str]:
    """The same, from blocks of whole lines."""
    needles = {keyword.encode() for keyword in keywords}
    for block in blocks:
        starts = set()
        for needle in needles:
            found = block.find(needle)
            while found >= 0:
                starts.add(block.rfind(b"\n", 0, found) + 1)
                found = block.find(needle, block.find(b"\n", found))
        for start in sorted(starts):
            end = min(block.find(b"\n", start), start + MAX_LINE_BYTES)
            yield clean(block[start:end].decode(errors="replace"))


def clean(line: str) -> str:
    """A line as the engine wrote it, without colour and without what a log collector put before it."""
    return _PREFIX.sub("", _COLOUR.sub("", line).strip())


def last_lines(path: Path, count: int) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - MAX_LINE_BYTES, 0))
        lines = file.read().decode(errors="replace").strip().split("\n")
    return [safe_to_show(clean(line))[:500] for line in lines[-count:]]


def last_line(path: Path) -> str | None:
    return last_lines(path, 1)[0] or None


def _blocks(path: Path) -> Iterator[bytes]:
    """Runs of whole lines, as UTF-8."""
    with path.open("rb") as file:
        utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's `>`
        decoder = codecs.getincrementaldecoder("utf-16")(errors="replace")
        rest = b""
        while data := file.read(_BLOCK_BYTES):
            if utf16:
                data = decoder.decode(data).encode()
            whole, newline, rest = (rest + data).rpartition(b"\n")
            rest = rest[:MAX_LINE_BYTES]
            yield whole + newline
        yield rest + b"\n"
