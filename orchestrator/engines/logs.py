"""The facts that any engine's log yields, and a scan that stays quick and small on a log of gigabytes."""

import codecs
import json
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
_UTF16_BY_BOM = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}  # as PowerShell's `>` writes

_CLOSING_LINES = 10  # an engine may write this many as it cleans up after an error
_ERROR_WORD = re.compile(r"^(?:[\d.]+ )?E |(?i:error|exception|failed|fatal)")

_COLOUR = re.compile(r"(?:\x1b|←|#033)\[[0-9;]{0,24}[mK]|\[[0-9;]{1,12}m")
# What log collectors put before each line.
_PREFIXES = (
    r"[\w.-]+ +\|",  # compose
    r"\w{3} +\d\d? [\d:.]{8,15} \S+ [^\s:]+:",  # journalctl
    r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]{4,5})(?: \S+ \S+\[\d+\]:)?",  # docker -t, and journalctl -o short-iso
    r"\[ *[\w.-]+\](?: <[^\s>]+>)?",  # llama-swap, and llama-server's own router
)
_PREFIX = re.compile(rf"^(?:(?:{'|'.join(_PREFIXES)}) +)+")
# A line under llama.cpp's --log-jsonl. It is matched and not parsed, since a long one has lost its end.
_JSON_LINE = re.compile(
    r'\{"type":"log",.*?"level":"(?P<level>\w+)","msg":"(?P<message>(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-f]{4})*)'
)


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


TRY_ANOTHER_BUILD = "Try another build of the engine. If an older one worked, `orchestrator bisect` finds the change."
READ_THE_KERNEL_LOG = "`sudo journalctl -k | orchestrator log -`"
SEE_IF_MEMORY_RAN_OUT = f"See whether memory ran out, with {READ_THE_KERNEL_LOG}, and in earlyoom's journal."
BUILD_FOR_THIS_PROCESSOR = "Build the engine on this box, or pin a build for this processor."

UNKNOWN_ERROR = Diagnosis(
    Cause.ENGINE_DIED,
    "it ended on an error",
    f"This error is not one that we know, so read the log for more. {TRY_ANOTHER_BUILD}",
)
# llama-server's log is written by a thread that the process does not wait for when it exits or crashes.
LOG_STOPS_SHORT = (
    "Its log stops short of a reason: an engine can end before its last lines are written, most often on a busy box. "
    "Start it again to see them. If it gives none again, try another build; `orchestrator bisect` finds the change."
)
GPU_FAILED = Diagnosis(
    Cause.DEVICE_LOST,
    "the GPU failed",
    f"Ask the driver why, with {READ_THE_KERNEL_LOG}. Restart the server; reboot if the GPU no longer answers.",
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


# The ways in which a process ends with no word of its own. `when` is filled in by `LogFacts.set_ending`.
_CRASHED = Diagnosis(Cause.ENGINE_DIED, "the build crashed{when}, with no error that we know", TRY_ANOTHER_BUILD)
_WRONG_PROCESSOR = Diagnosis(
    Cause.ENGINE_BROKEN,
    "the build used an instruction that this processor does not have",
    BUILD_FOR_THIS_PROCESSOR,
)
_BUS_ERROR = Diagnosis(
    Cause.ENGINE_DIED,
    "it lost a mapped file or its shared memory{when} (a bus error)",
    "Check that nothing wrote to the weights or unmounted their disk, and that /dev/shm has room.",
)
_KILLED = Diagnosis(Cause.ENGINE_DIED, "something killed it{when}", SEE_IF_MEMORY_RAN_OUT)
# A child's exit code is minus the signal, a shell's or a container's is 128 more, and Windows has codes of its own.
ENDINGS_BY_EXIT_CODE = {
    **dict.fromkeys([-11, 139, 0xC0000005, -6, 134, -8, 136], _CRASHED),
    **dict.fromkeys([-4, 132, 0xC000001D], _WRONG_PROCESSOR),
    **dict.fromkeys([-7, 135], _BUS_ERROR),
}
# How a shell, Python, systemd and compose report those endings. A logged prompt may hold the bare words.
_REPORTED = r"(?:^\.*|: line \d+: +\d+ |Fatal Python error: )"
ENDING_SIGNS = (
    Sign(_CRASHED, "Segmentation fault", f"{_REPORTED}Segmentation fault"),
    Sign(_CRASHED, "Segfault encountered", "^!+ Segfault"),
    Sign(_CRASHED, "status=11/SEGV"),
    Sign(_CRASHED, "exited with code 139"),
    Sign(_WRONG_PROCESSOR, "Illegal instruction", f"{_REPORTED}Illegal instruction"),
    Sign(_WRONG_PROCESSOR, "status=4/ILL"),
    Sign(_WRONG_PROCESSOR, "exited with code 132"),
    Sign(_BUS_ERROR, "Bus error", f"{_REPORTED}Bus error"),
    Sign(_KILLED, "Killed", rf"{_REPORTED}Killed(?:$|: 9|  )"),
    Sign(_KILLED, "status=9/KILL"),
    Sign(_KILLED, "exited with code 137"),
)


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
    # MiB by kind, then by device. The kinds are weights, kv, state, compute, projector_compute, expert_cache and free.
    by_device: dict[str, dict[str, float]] = {}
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

    @property
    def has_known_cause(self) -> bool:
        """Return True if the log shows a failure, and shows more of it than that the engine died."""
        return self.outcome == "fatal" and self.cause != Cause.ENGINE_DIED

    def note_cause(self, line: str, signs: Iterable[Sign]) -> None:
        """Record the failure that this line shows, if any.

        The first known cause wins, since later lines echo it. A warning never takes the place of a failure.
        """
        if self.has_known_cause:
            return
        for sign in signs:
            if self.outcome == "fatal" and not sign.cause.fatal:
                continue
            if match := sign.shows_in(line):
                self.set_cause(sign.cause, line, **match.groupdict(""))
                return

    def set_ending(self, ending: Diagnosis, said: str | None) -> None:
        """Record that the process ended with no word of its own, and how far it had got."""
        if self.phase is Phase.READY:
            when = " after it had loaded"
        elif self.phase is Phase.STARTING:  # the log may be a fragment from any time
            when = ""
        else:
            when = " while loading"
        self.set_cause(ending, said, when=when)

    def set_cause(self, cause: Diagnosis, said: str | None, **details: str) -> None:
        """Record a diagnosis and the line that showed it. `details` fill the blanks in its summary and its fix."""
        self.outcome = "fatal" if cause.fatal else "degraded"
        self.cause = cause.name
        self.summary = cause.summary.format(**details)
        self.fix = cause.fix.format(**details)
        self.said = quotable(said) if said else said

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


def ending_shown_in(line: str) -> Diagnosis | None:
    """Return how the process ended, if this line is a report of that."""
    for sign in ENDING_SIGNS:
        if sign.shows_in(line):
            return sign.cause
    return None


def has_any(line: str, phrases: Iterable[str]) -> bool:
    return any(phrase in line for phrase in phrases)


def lines_with(path: Path, keywords: Iterable[str]) -> Iterator[str]:
    """Yield the lines of a log that hold any of the keywords, cleaned and in order."""
    return lines_in(blocks_of_lines(path), keywords)


def lines_in(blocks: Iterable[bytes], keywords: Iterable[str]) -> Iterator[str]:
    """Yield the lines that hold any of the keywords, cleaned and in order. Each block must end with a newline."""
    return map(clean_log_line, raw_lines_in(blocks, keywords))


def raw_lines_in(blocks: Iterable[bytes], keywords: Iterable[str]) -> Iterator[str]:
    """Yield the same lines as `lines_in`, as they were written."""
    wanted = set(keywords)
    # Each needle costs a pass over the log, and one that holds another would find nothing new.
    needles = [keyword.encode() for keyword in wanted if not has_any(keyword, wanted - {keyword})]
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
            yield block[start:end].decode(errors="replace")


def clean_log_line(line: str) -> str:
    """Return a line as plain text, without colour and without what a log collector put before it."""
    line = _PREFIX.sub("", _COLOUR.sub("", line).strip().removeprefix("\N{BYTE ORDER MARK}"))
    record = _JSON_LINE.match(line)
    if record is None:
        return line
    message = json.loads(f'"{record["message"]}"', strict=False).replace("\n", " ")
    message = clean_log_line(message)  # a router's message is a line of one of its servers
    if record["level"] == "error":
        return f"E {message}"  # as a plain log marks it
    return message


def last_lines(path: Path, count: int) -> list[str]:
    """Return up to `count` lines from the end of a log, cleaned and safe to show."""
    ending = b"".join(blocks_of_lines(path, start=max(path.stat().st_size - _MAX_LINE_BYTES, 0)))
    lines = ending.decode(errors="replace").strip().split("\n")
    return [quotable(clean_log_line(line)) for line in lines[-count:]]


def last_line(path: Path) -> str | None:
    """Return the last line of a log, or None if the log is blank."""
    return last_lines(path, 1)[0] or None


def stops_short(path: Path) -> bool:
    """Return True if no error stands among the last lines of a log."""
    return not any(map(_ERROR_WORD.search, last_lines(path, _CLOSING_LINES)))


def quotable(line: str) -> str:
    """Return a line in the form in which it may be shown or stored."""
    return safe_to_show(line)[:MAX_QUOTE_CHARACTERS]


def blocks_of_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    """Yield a log from the byte `start` on, as blocks of whole lines in UTF-8."""
    with path.open("rb") as file:
        utf16 = _UTF16_BY_BOM.get(file.peek(2)[:2])
        decoder = codecs.getincrementaldecoder(utf16 or "utf-8")(errors="replace")
        file.seek(start - start % 2)  # a character of UTF-16 starts at an even byte
        unfinished_line = b""
        while data := file.read(_BLOCK_BYTES):
            if utf16:
                data = decoder.decode(data).encode()
            whole_lines, newline, rest = (unfinished_line + data).rpartition(b"\n")
            unfinished_line = rest[:_MAX_LINE_BYTES]
            yield whole_lines + newline
        yield unfinished_line + b"\n"
