"""Tell whether a server still works, and let one command at a time measure it.

No single sign is enough: a frozen engine still answers /health, and a busy one gives no token for minutes.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.predictions import embed, rerank
from orchestrator.endpoint.reply import Endpoint
from orchestrator.engines.target import KINDS
from orchestrator.errors import BadInput
from orchestrator.host import processes
from orchestrator.host.processes import ProcessId
from orchestrator.progress import SILENT, Progress
from orchestrator.runs.records import locked, read_if_sound, write_record
from orchestrator.serving.server import Server, ServerState

PATIENCE_S = 30  # for a token
_HEALTH_TIMEOUT_S = 10


def problem_of(server: Server) -> str | None:
    """Return the reason why a server is of no use, or None if it works.

    A server that a run is measuring is not asked for a token, which would evict the prompt cache that the gate reads.
    """
    if any(processes.is_suspended(member) for member in [server.supervisor, *server.members()]):
        return "it is suspended, as by SIGSTOP"
    if server.state is ServerState.LOADING:
        return "it is still loading"
    with Client(Endpoint(server.base_url, server.name), retries=0) as client:
        if not is_healthy(client, _HEALTH_TIMEOUT_S):
            return "it does not answer /health"
    if not server.shared or _live_borrowers(server):
        return None
    try:
        return _token_problem(server)
    except BadInput as error:  # its key is not in this environment
        return f"it could not be asked for a token, since {error.message}"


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


def _token_problem(server: Server) -> str | None:
    """Return why the server gives no token, or None if it gives one or is busy with other requests."""
    launch = server.known_launch
    if launch is None:  # its records are gone, so it is taken for a chat model with no key
        with Client(Endpoint(server.base_url, server.name), PATIENCE_S, retries=0) as client:
            return first_result_problem(client, "chat")

    log = server.folder.server_log
    logged_bytes = log.stat().st_size if log.exists() else 0
    asked_at = time.monotonic()
    with Client(launch.endpoint, PATIENCE_S, retries=0) as client:
        problem = first_result_problem(client, launch.kind)
    timed_out = time.monotonic() - asked_at >= PATIENCE_S
    if timed_out and _has_logged_work(log, logged_bytes, launch.engine):
        return None
    return problem


def _has_logged_work(log: Path, after_bytes: int, engine: str) -> bool:
    """Return True if the log shows computed tokens after this offset.

    A frozen engine still logs the requests that arrive, so other lines do not count.
    """
    try:
        with log.open("rb") as file:
            file.seek(after_bytes)
            text = file.read().decode(errors="replace")
    except OSError:
        return False
    return re.search(KINDS[engine].work_line, text) is not None
