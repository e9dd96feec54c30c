"""Look at a running server without asking it for a token, and remember what is needed to see it change.

Nothing of ours watches a server all the time. Each `status` and each round of the watchdog takes one look, and leaves
it in the server's folder for the next.
"""

import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Endpoint
from orchestrator.engines.target import KINDS
from orchestrator.engines.traffic import Running, Traffic
from orchestrator.errors import BadInput
from orchestrator.host import ports, processes
from orchestrator.host.memory import host_pool
from orchestrator.host.sensors import GpuReading, read_gpus
from orchestrator.runs.records import read_if_sound, write_record
from orchestrator.serving.launch import Launch
from orchestrator.serving.server import Server

_KEEP_ALIVE_S = 10  # a server has closed an idle connection by then
_MEMORY_SPAN_S = 6 * 3600
_MEMORY_STEP = 0.1  # a reading is kept if the one before it is older by this part of its age


class MemoryReading(Struct, frozen=True):
    """This holds the host's memory at one moment."""

    time: float
    available_mib: float
    private_mib: float  # what the server's processes hold, apart from mapped files


class Look(Struct, frozen=True, kw_only=True):
    """A Look is what a server was seen to do, in the light of the looks before it. Times are those of `time.time`."""

    time: float = 0
    traffic: Traffic = Traffic()
    is_suspended: bool = False
    gpus: list[GpuReading] = []
    memory: list[MemoryReading] = []  # the newest last
    moved_at: float | None = None  # it is known to have computed something since then
    stuck_since: float | None = None  # it has had work since then, and has not been seen to move
    connections: dict[int, float] = {}  # when each open connection was first seen, since the server last moved

    @property
    def quiet_s(self) -> float | None:
        """Return how long ago the server was last known to compute something."""
        if self.moved_at is None:
            return None
        return max(self.time - self.moved_at, 0)

    @property
    def stuck_s(self) -> float:
        """Return how long its work has stood still, which is 0 if it has none."""
        if self.stuck_since is None:
            return 0
        return max(self.time - self.stuck_since, 0)

    @property
    def unanswered(self) -> set[int]:
        """Return the connections that have stayed open while the server counted no request and computed nothing."""
        return {socket for socket, seen_at in self.connections.items() if self.time - seen_at > _KEEP_ALIVE_S}


def last_look(server: Server) -> Look:
    return read_if_sound(server.folder.last_look, Look) or Look()


def look_at(server: Server, launch: Launch, before: Look, *, wants_counts: bool = True) -> Look:
    """Take a look at a ready server, and store it."""
    sockets = ports.connected_sockets(server.host, server.port)  # before our own connection is among them
    traffic = _read_traffic(server, launch, before.traffic, wants_counts)
    now = time.time()
    marks = before.traffic.marks | traffic.marks  # a source that did not answer this time may answer the next
    has_moved = any(marks[source] != mark for source, mark in before.traffic.marks.items())

    moved_at = before.moved_at
    if traffic.quiet_s is not None:
        moved_at = max(now - traffic.quiet_s, moved_at or 0)
    if has_moved:
        moved_at = max(before.time, moved_at or 0)

    stuck_since = None
    if traffic.in_flight or traffic.is_answering is False:
        stuck_since = now
        if before.stuck_since and not has_moved:
            stuck_since = before.stuck_since
        elif traffic.in_flight and traffic.quiet_s is not None and not _only_counters_moved(before.traffic, traffic):
            stuck_since = now - traffic.quiet_s

    connections = {}
    if traffic.may_miss_requests and not traffic.in_flight and not has_moved:
        connections = {socket: before.connections.get(socket, now) for socket in sockets}

    members = server.members()
    reading = MemoryReading(now, host_pool().available_mib, processes.activity(members).private_mib)
    look = Look(
        time=now,
        traffic=replace(traffic, marks=marks),
        is_suspended=any(map(processes.is_suspended, [server.supervisor, *members])),
        gpus=read_gpus(launch.box),
        memory=_thinned([*before.memory, reading]),
        moved_at=moved_at,
        stuck_since=stuck_since,
        connections=connections,
    )
    with suppress(OSError):  # a full disk must not hide a server's state
        write_record(server.folder.last_look, look)
    return look


def _read_traffic(server: Server, launch: Launch, before: Traffic, wants_counts: bool) -> Traffic:
    has_key = True
    try:
        client = Client(launch.endpoint, retries=0)
    except BadInput:  # its key is not in this environment, and some counters need none
        has_key = False
        client = Client(Endpoint(server.base_url, server.name), retries=0)
    engine = KINDS[launch.engine]
    with client:
        running = Running(
            log=server.folder.server_log,
            client=client,
            has_key=has_key,
            words=[*launch.argv, *launch.env],
            sizing=launch.sizing,
            observed=launch.observed or launch.read_log(server.folder.server_log),
            before=before,
            wants_counts=wants_counts,
        )
        return engine.read_traffic(running)


def _only_counters_moved(before: Traffic, now: Traffic) -> bool:
    """Return True if the server has moved and its log has not, as with a build that logs nothing during an answer."""
    return before.marks.get("log") == now.marks.get("log") and before.marks != before.marks | now.marks


def _thinned(readings: list[MemoryReading]) -> list[MemoryReading]:
    """Return the readings of the last hours, fewer and fewer as they get older, so that their number stays small."""
    *older, newest = readings
    kept: list[MemoryReading] = []
    for reading in older:
        age_s = newest.time - reading.time
        if 0 < age_s <= _MEMORY_SPAN_S and (not kept or reading.time - kept[-1].time >= _MEMORY_STEP * age_s):
            kept.append(reading)
    return [*kept, newest]
