"""The requests that a running server has had, as its log and its counters show them, in terms that suit any engine."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from orchestrator.engines.logs import LogFacts, blocks_of_lines, raw_lines_in
from orchestrator.engines.sizing import Sizing
from orchestrator.runs.folders import KEPT_LOG_BYTES, older_part
from orchestrator.units import MIB

if TYPE_CHECKING:
    from orchestrator.endpoint.client import Client

RECENT_REQUESTS = 50
LONG_PROMPT_TOKENS = 1024  # a shorter one costs little to read again
COUNTERS_TIMEOUT_S = 2  # older llama.cpp builds answer only between batches, which can take minutes

_LONGEST_PROBE_TOKENS = 256
_RECENT_BYTES = MIB // 2


class Reread(StrEnum):
    """A Reread is a reason why a server read again what it had read before."""

    EVICTED = auto()
    NO_CHECKPOINT = auto()
    CHANGED_START = auto()
    CACHE_OFF = auto()
    PREEMPTED = auto()


class Served(Struct, kw_only=True, omit_defaults=True):
    """This holds the figures of one request that has ended. From an engine that keeps only totals, it sums several."""

    requests: int = 1
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    depth_tokens: int | None = None  # no prompt among them was longer
    written_tokens: int = 0
    writing_s: float = 0  # from the first token to the last
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    was_alone: bool = True  # False if other requests shared the server with it
    reread: Reread | None = None
    refusal: str | None = None  # in the engine's words
    was_too_long: bool = False
    remedy: str | None = None  # for a refusal that the server's settings caused

    @property
    def timed_tokens(self) -> int:
        """Return how many tokens were written in `writing_s`. The first of each reply comes with its prompt."""
        return max(self.written_tokens - self.requests, 0)

    @property
    def is_probe(self) -> bool:
        """Return True if this only asked for a token, and so says nothing of how the server is used."""
        if self.refusal or self.prompt_tokens is None:
            return False
        return self.written_tokens <= self.requests and self.prompt_tokens < _LONGEST_PROBE_TOKENS * self.requests


class Traffic(Struct, frozen=True, kw_only=True):
    """This holds what one reading of a server's log and counters showed. What they do not show is None."""

    requests: int | None = None  # that have ended, the refused ones among them
    refused: int | None = None
    has_lost_requests: bool = False  # the log has been cut, so the counts leave out its oldest requests
    in_flight: int | None = None
    may_miss_requests: bool = False  # a request that hangs at its first step is not counted as in flight
    is_answering: bool | None = None  # whether the counters came; None if they were not asked for
    marks: dict[str, str] = {}  # by their source; each changes whenever tokens are computed
    quiet_s: float | None = None  # how long ago the log last showed work
    may_work_unseen: bool = False  # this build shows nothing while it works, so standing still proves nothing
    is_writing: bool = False  # that work was on an answer, whose steps are short
    recent: list[Served] = []  # the newest last
    totals: dict[str, float] = {}  # counters from which the next reading works out what was served meanwhile
    error: str | None = None  # a line that shows a failure to compute, if nothing has been computed since
    has_lost_device: bool = False  # by that line
    may_be_probed: bool = False  # a request for one token would evict nothing that we know of

    @property
    def recent_use(self) -> list[Served]:
        """Return the recent requests that were more than probes."""
        return [served for served in self.recent if not served.is_probe]


class Running(Struct, frozen=True, kw_only=True):
    """This holds all that an engine needs in order to read the traffic of one of its servers."""

    log: Path
    client: "Client"
    has_key: bool  # False if it wants a key that the client lacks
    words: list[str]  # its command line, and the names of its variables
    sizing: Sizing
    observed: LogFacts
    before: Traffic  # the last reading
    wants_counts: bool  # counting the requests of a long log is most of a reading's cost


class LogScan(Struct, frozen=True):
    """This holds a log's newest lines with certain keywords, and how often some patterns occur in all of it."""

    lines: list[str]
    counts: Counter[str]
    last_line: str


def decode_tps(requests: list[Served]) -> float | None:
    """Return the speed at which each of these requests was answered, on average."""
    timed = [served for served in requests if served.timed_tokens and served.writing_s]
    if not timed:
        return None
    return round(sum(served.timed_tokens for served in timed) / sum(served.writing_s for served in timed), 1)


def cache_ratio(requests: list[Served]) -> float | None:
    """Return the share of these requests' prompt tokens that came from the cache."""
    known = [served for served in requests if served.prompt_tokens and served.cached_tokens is not None]
    if not known:
        return None
    cached_tokens = sum(served.cached_tokens or 0 for served in known)
    return round(cached_tokens / sum(served.prompt_tokens or 0 for served in known), 3)


def acceptance(requests: list[Served]) -> float | None:
    """Return the share of these requests' drafted tokens that were accepted."""
    drafted_tokens = sum(served.drafted_tokens for served in requests)
    if not drafted_tokens:
        return None
    return round(sum(served.accepted_tokens for served in requests) / drafted_tokens, 3)


def scan_log(log: Path, keywords: Sequence[str], signs: Sequence[str], counted: Sequence[str] = ()) -> LogScan:
    """Count some patterns in a whole log, but take apart only its newest lines with the keywords.

    A stretch with none of the few `signs` is passed over, so days of a monitor's polls do not push out the requests.
    """
    counts: Counter[str] = Counter()
    recent = b""
    last_line = b""
    for block in _unbroken_blocks(log):
        if any(sign.encode() in block for sign in signs):
            for pattern in counted:
                counts[pattern] += len(re.findall(pattern.encode(), block))
            end = max(block.rfind(sign.encode()) for sign in signs)
            recent = (recent + block[: block.index(b"\n", end) + 1])[-_RECENT_BYTES:]
        last_line = block[-_RECENT_BYTES:].rstrip().rpartition(b"\n")[2] or last_line
    return LogScan(list(raw_lines_in([recent], keywords)), counts, last_line.decode(errors="replace"))


def _unbroken_blocks(log: Path) -> Iterator[bytes]:
    """Yield as much of a log as leads up to the present with no gap. The start of a log that was cut does not."""
    if older_part(log).exists():
        yield from blocks_of_lines(older_part(log))
        yield from blocks_of_lines(log, start=KEPT_LOG_BYTES)
    elif log.exists():
        yield from blocks_of_lines(log)
