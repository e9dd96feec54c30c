"""Whether a server still works. A frozen engine answers /health, and a busy one gives no token for minutes."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.predictions import embed, rerank
from orchestrator.endpoint.reply import Endpoint
from orchestrator.engines.target import KINDS
from orchestrator.errors import BadInput
from orchestrator.host import processes
from orchestrator.host.processes import ProcessId
from orchestrator.runs.records import read_if_sound, write_record
from orchestrator.serving.server import Server, ServerState

PATIENCE_S = 30
_HEALTH_S = 10


def is_healthy(client: Client, timeout_s: float = 1) -> bool:
    response = client.ask("/health", timeout_s=timeout_s)
    return response is not None and response.is_success


def first_result_problem(client: Client, kind: str) -> str | None:
    if kind == "embedding":
        return None if embed(client, ["ready?"]) else "no embedding came back"
    if kind == "rerank":
        return None if rerank(client, "ready?", ["yes"]) else "no ranking came back"
    reply = client.chat("Hello", max_tokens=1, temperature=0)
    if reply.error or reply.completion_tokens or reply.ttft_ms:
        return reply.error
    return "the reply held no token"


def problem_of(server: Server) -> str | None:
    """Why it is of no use, or None. One that a run is measuring is asked for no token, which would evict its cache."""
    if any(map(processes.is_suspended, [server.supervisor, *server.members()])):
        return "it is suspended, as by SIGSTOP"
    if server.state is ServerState.LOADING:
        return "it is still loading"
    with Client(Endpoint(server.base_url, server.name), retries=0) as client:
        if not is_healthy(client, _HEALTH_S):
            return "it does not answer /health"
    if not server.shared or is_being_measured(server):
        return None
    try:
        return _token_problem(server)
    except BadInput as error:  # its key is not in this environment
        return f"it could not be asked for a token, since {error.message}"


@contextmanager
def being_measured(server: Server) -> Iterator[None]:
    """Leave word in its folder, for a monitor to find."""
    me = processes.this_process()
    path = server.folder.borrower(me.pid)
    with suppress(OSError):
        write_record(path, me)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def is_being_measured(server: Server) -> bool:
    borrowers = (read_if_sound(path, ProcessId) for path in server.folder.borrowers())
    return any(borrower and borrower.alive for borrower in borrowers)


def _token_problem(server: Server) -> str | None:
    launch, log = server.known_launch, server.folder.server_log
    if launch is None:  # its records are gone, so it is taken for a chat model with no key
        with Client(Endpoint(server.base_url, server.name), PATIENCE_S, retries=0) as client:
            return first_result_problem(client, "chat")
    logged_bytes = log.stat().st_size if log.exists() else 0
    asked_at = time.monotonic()
    with Client(launch.endpoint, PATIENCE_S, retries=0) as client:
        problem = first_result_problem(client, launch.kind)
    if problem and time.monotonic() - asked_at >= PATIENCE_S:
        # A frozen engine still logs the requests that arrive, so only a line about computed tokens counts.
        with suppress(OSError), log.open("rb") as file:
            file.seek(logged_bytes)
            if re.search(KINDS[launch.engine].work_line, file.read().decode(errors="replace")):
                return None
    return problem
