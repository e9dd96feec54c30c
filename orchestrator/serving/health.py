"""Tell whether a server still works, and let one command at a time measure it.

No single sign is enough: a frozen engine still answers /health, and a busy one gives no token for minutes. A request
for a token can also evict a conversation. So we look first, and ask only where that can do no harm.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from msgspec import Struct

from orchestrator import settings
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.predictions import embed, rerank
from orchestrator.endpoint.reply import Endpoint
from orchestrator.errors import BadInput
from orchestrator.host import processes
from orchestrator.host.processes import ProcessId
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import VECTOR_KINDS
from orchestrator.runs.records import locked, read_if_sound, write_record
from orchestrator.serving.launch import Launch
from orchestrator.serving.look import Look, last_look, look_at
from orchestrator.serving.problems import ProblemKind, breakdown, has_stalled, standstill
from orchestrator.serving.server import Server, ServerState
from orchestrator.units import format_seconds

PATIENCE_S = 30  # for a token, or for a sign of progress
_HEALTH_TIMEOUT_S = 10
_RECENT_S = 60  # progress is proof of life for this long
_SECOND_LOOK_S = 3
_NO_HEALTH = "it does not answer /health"


class Life(Struct, frozen=True):
    """This holds the answer to whether a server works: the reason why not, or else what the answer rests on."""

    problem: str | None = None
    relied_on: str | None = None


class Pulse:
    """A Pulse looks at one server again and again, for a watchdog."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._launch = server.launch
        self._look = look_at(server, self._launch, last_look(server))
        self._idle_connections: set[int] = set()
        self._failed_probe: str | None = None

    def trouble(self) -> str | None:
        """Return None if the server has moved since the last call, or is idle and answers. Else say what was seen."""
        server = self._server
        launch = self._launch
        before = self._look
        look = look_at(server, launch, before, wants_counts=False)
        self._look = look
        broken = breakdown(look, launch)
        if broken and (look.is_suspended or broken.kind is ProblemKind.DEVICE_LOST):
            return broken.detail
        if look.moved_at and look.moved_at >= before.time:  # a long queue can keep even /health waiting
            self._failed_probe = None
            return None
        stands_still = look.stuck_since is not None and look.stuck_since <= before.time
        if stands_still and not look.traffic.may_work_unseen:
            return standstill(look)
        if not _answers_health(server):
            return _NO_HEALTH
        return self._settle_doubt(look)

    def _settle_doubt(self, look: Look) -> str | None:
        """Ask for a token if a client may be waiting on a request that the engine has not counted."""
        if self._failed_probe or look.unanswered - self._idle_connections:
            self._idle_connections = look.unanswered
            self._failed_probe = _token_problem(self._launch, _HEALTH_TIMEOUT_S)
        return self._failed_probe


def look_carefully(server: Server, launch: Launch) -> Look:
    """Take a look at a server. If its work seems to have stalled, take a second one before that is believed."""
    look = look_at(server, launch, last_look(server))
    if has_stalled(look, launch):
        time.sleep(_SECOND_LOOK_S)
        return look_at(server, launch, look)
    return look


def check_life(server: Server) -> Life:
    """Find out whether a server works."""
    if server.state is ServerState.LOADING:
        return Life("it is still loading")
    launch = server.known_launch
    if launch is None and _answers_health(server):
        return Life(relied_on="/health alone, since its records are gone")
    if launch is None:
        return Life(_NO_HEALTH)
    try:
        settings.api_key(launch.endpoint.api_key_env)
    except BadInput as error:
        return Life(f"it could not be checked, since {error.message}")

    look = _wait_for_a_sign(server, launch)
    if broken := breakdown(look, launch):
        return Life(broken.detail)
    if _is_at_work(look, launch):
        return Life(relied_on=f"its progress within the last {format_seconds(look.quiet_s or 0)}")
    if look.stuck_since is not None:
        return Life(standstill(look))
    if not _answers_health(server):
        return Life(_NO_HEALTH)
    if not server.shared or _live_borrowers(server):
        return Life(relied_on="/health and its counters, since a run is measuring it")
    return _life_at_rest(server, launch, look)


def _answers_health(server: Server) -> bool:
    with Client(Endpoint(server.base_url, server.name), retries=0) as client:
        return is_healthy(client, _HEALTH_TIMEOUT_S)


def _wait_for_a_sign(server: Server, launch: Launch) -> Look:
    """Look at a server until it is known to move or to be idle, or until our patience ends."""
    look = look_carefully(server, launch)
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline and not breakdown(look, launch):
        work_is_in_doubt = look.stuck_since is not None and not _is_at_work(look, launch)
        answer_has_paused = look.traffic.is_writing and look.stuck_s > 2 * _SECOND_LOOK_S
        client_may_be_waiting = bool(look.connections) and not look.unanswered
        if not (work_is_in_doubt or answer_has_paused or client_may_be_waiting):
            break
        time.sleep(1)
        look = look_at(server, launch, look)
    return look


def _is_at_work(look: Look, launch: Launch) -> bool:
    """Return True if a server has work, and is known to have moved within the time that one batch may take."""
    return bool(look.traffic.in_flight) and look.quiet_s is not None and look.quiet_s <= launch.stall_timeout_s


def _life_at_rest(server: Server, launch: Launch, look: Look) -> Life:
    """Judge a server that has no work, by its last work or by a token if that is safe, or else by its answers."""
    traffic = look.traffic
    may_have_hung = bool(look.unanswered)
    has_served_lately = look.quiet_s is not None and look.quiet_s <= _RECENT_S
    if has_served_lately and not may_have_hung and any(served.timed_tokens for served in traffic.recent[-1:]):
        return Life(relied_on=f"its progress within the last {format_seconds(look.quiet_s or 0)}")

    holds_nothing = launch.kind in VECTOR_KINDS and traffic.is_answering
    if not (traffic.may_be_probed or holds_nothing or may_have_hung):
        seen = "/health alone" if traffic.in_flight is None else "its being idle and answering"
        return Life(relied_on=f"{seen}; it was not asked for a token, which might evict a prompt")
    problem = _token_problem(launch, PATIENCE_S)
    if problem is None:
        return Life(relied_on="a token that it was asked for")
    moved_at = look_at(server, launch, look).moved_at
    if moved_at and moved_at > look.time + PATIENCE_S / 2:
        return Life(relied_on="its progress on a request that came just before ours")
    return Life(problem)


def _token_problem(launch: Launch, timeout_s: float) -> str | None:
    with Client(launch.endpoint, timeout_s, retries=0) as client:
        problem = first_result_problem(client, launch.kind)
    return problem and f"it gave no token: {problem}"


def is_healthy(client: Client, timeout_s: float = 1) -> bool:
    """Return True if the server answers /health with success."""
    response = client.ask("/health", timeout_s=timeout_s)
    return response is not None and response.is_success


def first_result_problem(client: Client, kind: str) -> str | None:
    """Ask for the smallest result that this kind of model gives. Return what went wrong, or None if it came."""
    if kind == "embedding":
        if embed(client, ["ready?"]):
            return None
        return "no embedding came back"
    if kind == "rerank":
        if rerank(client, "ready?", ["yes"]):
            return None
        return "no ranking came back"
    reply = client.chat("Hello", max_tokens=1, temperature=0)
    if reply.error or reply.completion_tokens or reply.ttft_ms:
        return reply.error
    return "the reply held no token"


@contextmanager
def being_measured(server: Server, progress: Progress = SILENT) -> Iterator[None]:
    """Have a borrowed server to ourselves for the block, after waiting for any other command that measures it.

    Two commands at once would evict each other's prompt cache and spoil each other's timings. The operating system
    releases the lock if its holder is killed. A monitor goes by the borrower's record, so it never takes the lock.
    """
    if _is_lent_by_an_ancestor(server):
        yield
        return
    this_process = processes.this_process()
    record = server.folder.borrower(this_process.pid)
    with locked(server.folder.measuring_lock, f"measuring {server.name}", progress):
        with suppress(OSError):
            write_record(record, this_process)
        try:
            yield
        finally:
            with suppress(OSError):
                record.unlink()


def _live_borrowers(server: Server) -> list[ProcessId]:
    """Return the commands that are measuring a server now. A killed command leaves its record behind."""
    borrowers = [read_if_sound(path, ProcessId) for path in server.folder.borrowers()]
    return [borrower for borrower in borrowers if borrower and borrower.alive]


def _is_lent_by_an_ancestor(server: Server) -> bool:
    """Return True inside the tool of `orchestrator run`, which would wait for ever for the lock that `run` holds."""
    ancestors = {parent.pid for parent in psutil.Process().parents()}
    return any(borrower.pid in ancestors for borrower in _live_borrowers(server))
