"""Our end of a supervisor's pipe. However this process dies, it closes, and the supervisor stops the engine.

Wait for a load. Ready means that our own process holds the port and has produced a result.

One load: record it, start it, wait for it, and record what it took.
"""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Endpoint
from orchestrator.engines.logs import Phase, last_line
from orchestrator.engines.target import KINDS
from orchestrator.errors import Failure
from orchestrator.files import write_atomically
from orchestrator.fit.verdict import audit
from orchestrator.host import ports, processes
from orchestrator.host.containers import Container
from orchestrator.host.memory import host_pool
from orchestrator.progress import Progress
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import write_record
from orchestrator.serving.health import first_result_problem, is_healthy
from orchestrator.serving.launch import Launch, headroom_mib
from orchestrator.serving.server import NOT_STARTED, SUPERVISOR, Server, label_of
from orchestrator.serving.supervisor import DETACH, READY, Job
from orchestrator.units import MIB, format_bytes, format_mib, format_seconds


class Owner:
    def __init__(self, state: StateFolder, shared: bool) -> None:
        self._state = state
        self._shared = shared
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._server: Server | None = None

    def __enter__(self) -> "Owner":
        return self

    def spawn(self, name: str, job: Job) -> Server:
        host, port = job.address
        server = Server(
            name=name,
            host=host,
            port=port,
            path=Path(job.folder),
            supervisor=NOT_STARTED,
            shared=self._shared,
            registry=self._state.registry,
        )
        with server.folder.supervisor_log.open("wb") as log:
            argv = processes.python_module(SUPERVISOR, label_of(server))
            self._supervisor = subprocess.Popen(
                argv, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, **processes.detached()
            )
        self._server = replace(server, supervisor=processes.identify(self._supervisor.pid) or NOT_STARTED)
        write_record(self._state.server(name), self._server)  # before the job, so no engine is ever unrecorded
        self.tell(msgspec.json.encode(job) + b"\n")
        return self._server

    def tell(self, line: bytes) -> None:
        with suppress(OSError):  # a dead supervisor is noticed, and explained, by whoever waits on it
            if self._supervisor and self._supervisor.stdin:
                self._supervisor.stdin.write(line)

    def detach(self) -> None:
        self.tell(DETACH)
        self._server = None

    def release(self) -> None:
        """Stop the server, unless it has been detached."""
        supervisor, self._supervisor = self._supervisor, None
        if supervisor and supervisor.stdin:
            try:
                if self._server:
                    self._server.dismiss()
                    supervisor.wait()
            finally:
                supervisor.stdin.close()

    def __exit__(self, *_: object) -> None:
        self.release()


_TURNED_AWAY = (401, 403, 404)
_POLL_S = 0.04
_REPORT_S = 0.5
_BUSY_SHARE = 0.2  # of one core: more than answering our own polls takes
_MOVED_BYTES = 8 * MIB


class Timeouts(Struct, frozen=True):
    health_s: float
    stall_s: float


def wait_until_ready(server: Server, launch: Launch, key: str | None, timeouts: Timeouts, progress: Progress) -> None:
    load = _Load(server, launch, progress)
    with Client(launch.endpoint, timeouts.stall_s, retries=0, key=key) as client:
        while not is_healthy(client):
            if not server.supervisor.alive:
                raise server.failure()
            load.observe()
            if load.elapsed_s > timeouts.health_s:
                raise load.too_late(timeouts.health_s)
            if load.idle_s > timeouts.stall_s:
                hint = "Look in dmesg for a driver or disk fault, or raise stall_timeout_s."
                raise load.failure(Cause.STALLED, f"made no progress for {format_seconds(timeouts.stall_s)}", hint)
            time.sleep(_POLL_S)
        _require_our_port(server)
        if key and not ports.is_loopback(server.host):
            require_key_is_checked(launch)
        progress.working(f"{server.name}: waiting for its first token")
        if problem := first_result_problem(client, launch.kind):
            server.require_alive(patience_s=1)
            message = f"{server.name} answers /health but produces nothing."
            log = server.folder.server_log
            raise Failure(Cause.CANNOT_GENERATE, message, "The log has the reason.", said=problem, log=log)


def require_key_is_checked(launch: Launch) -> None:
    """Fail if the server takes a request that has no key, as a fork or a wrapper that ignores the variable would."""
    with Client(Endpoint(launch.endpoint.base_url, launch.endpoint.model), retries=0) as stranger:
        for route in KINDS[launch.engine].computing_routes:
            response = stranger.ask(route, {})
            if response is None or response.status_code not in _TURNED_AWAY:
                message = f"{launch.name} did not turn away a request to {route} that had no key, so it is stopped."
                raise Failure(Cause.KEY_IGNORED, message, "Use another build, or keep it on 127.0.0.1.")


def _require_our_port(server: Server) -> None:
    """Fail if another process also listens there. Some builds share a port in silence."""
    holders, container = ports.listeners(server.host, server.port), server.process.container
    if container:
        is_ours = _holds_the_port(container, server, holders)
    else:
        is_ours = bool(holders) and holders <= {member.pid for member in server.members()}
    if not is_ours:
        server.require_alive(patience_s=0 if holders else 1)
        message = f"{server.name} cannot serve: another process also listens on port {server.port}."
        raise Failure(
            Cause.PORT_TAKEN, message, "Stop it, or give the model another port.", log=server.folder.server_log
        )


def _holds_the_port(container: Container, server: Server, holders: set[int | None]) -> bool:
    is_running, first = container.first_process()
    if first is None:
        return is_running  # in a virtual machine, where we see nothing; the gate checks the model's name
    if None not in holders:
        return bool(holders) and holders <= {member.pid for member in processes.family([first])}
    # Docker's containers are root's, so only they can say which sockets they hold.
    listening, inside = ports.listening_sockets(server.host, server.port), container.sockets()
    return listening <= inside if inside else len(listening) == 1


class _Load:
    """A load under way. Progress is anything that moves: memory, disk reads, processor time or the log."""

    def __init__(self, server: Server, launch: Launch, progress: Progress) -> None:
        self._server = server
        self._engine = KINDS[launch.engine]
        self._progress = progress
        self._total_bytes = sum(part.size_bytes for part in launch.weights.parts)
        self._started = self._moved = self._observed = time.monotonic()
        self._available_mib = host_pool().available_mib
        self._cpu_s = self._bytes = self._log_bytes = 0.0
        self._phase = Phase.STARTING

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def idle_s(self) -> float:
        return self._observed - self._moved

    def observe(self) -> None:
        now = time.monotonic()
        if now - self._observed < _REPORT_S:
            return
        activity = processes.activity(self._server.members())
        loaded: float = max(activity.resident_bytes, activity.read_bytes)
        record = self._server.process
        if record.container and not record.first_inside:  # we cannot see its processes, so go by the host's memory
            loaded = max(loaded, (self._available_mib - host_pool().available_mib) * MIB)
        busy = activity.cpu_s - self._cpu_s > _BUSY_SHARE * (now - self._observed)
        if abs(loaded - self._bytes) > _MOVED_BYTES:
            self._bytes, self._moved = loaded, now
        if self._log_moved() or busy:
            self._moved = now
        self._observed, self._cpu_s = now, activity.cpu_s
        done = min(loaded, self._total_bytes)
        text = f"{self._server.name}: {self._phase}"
        if self._phase is Phase.LOADING_WEIGHTS:  # before that, what it holds is its own code
            text += f", {format_bytes(done)} of {format_bytes(self._total_bytes)}"
            self._progress.working(text, done, self._total_bytes)
        else:
            self._progress.working(text)

    def _log_moved(self) -> bool:
        log = self._server.folder.server_log
        if not log.exists() or log.stat().st_size == self._log_bytes:
            return False
        self._log_bytes, self._phase = log.stat().st_size, self._engine.read_log(log).phase
        return "/health" not in (last_line(log) or "")  # older builds log each of our polls

    def too_late(self, limit_s: float) -> Failure:
        what, hint = "was not ready", "Raise health_timeout_s, or LOCAL_LLM_HEALTH_TIMEOUT_S."
        if self._phase is Phase.READY:
            what, hint = "did not answer /health", "Take out any flag that moves its API, such as --api-prefix, or TLS."
        return self.failure(Cause.HEALTH_TIMEOUT, f"{what} after {format_seconds(limit_s)}", hint)

    def failure(self, cause: Cause, what: str, hint: str) -> Failure:
        log = self._server.folder.server_log
        message = f"{self._server.name} {what} (it was {self._phase})."
        return Failure(cause, message, hint, said=last_line(log) if log.exists() else None, log=log)


_PORT_RELEASE_S = 70


def wait_for_port(host: str, port: int, progress: Progress) -> None:
    if ports.is_taken(host, port):  # some builds leave it unusable for the minute of TIME_WAIT
        progress.working(f"waiting for port {port} to be released")
        processes.wait_until(lambda: not ports.is_taken(host, port), _PORT_RELEASE_S, interval_s=0.25)


def load(
    launch: Launch,
    job: Job,
    template: Path | None,
    owner: Owner,
    timeouts: Timeouts,
    progress: Progress,
    *,
    force: bool,
) -> Server:
    """Start the server and return it when it is ready. One that missed its GPU fails, unless it is forced."""
    folder, name = EntryFolder(Path(job.folder)), launch.name
    folder.set_load_aside()
    write_record(folder.launch, launch)
    if template and template.is_file():  # so that this server can be brought back after the file has been edited
        write_atomically(folder.template, template.read_bytes())
    started = time.monotonic()
    progress.working(f"{name}: starting")
    server = owner.spawn(name, job)
    key = job.env.get(KINDS[launch.engine].key_variable)  # a server that is brought back keeps its old one
    wait_until_ready(server, launch, key, timeouts, progress)
    owner.tell(READY)

    observed = launch.read_log(folder.server_log)
    if observed.outcome == "degraded" and not force:
        message = f"{name} is stopped: {observed.summary}."
        raise Failure(
            observed.cause or Cause.CPU_FALLBACK, message, observed.fix, said=observed.said, log=folder.server_log
        )
    load_s = round(time.monotonic() - started, 2)
    audits = audit(launch.sizing, observed, KINDS[launch.engine].pool_of)
    launch = replace(launch, load_s=load_s, observed=observed, audits=audits)
    launch = replace(launch, headroom_mib=headroom_mib(launch))
    write_record(folder.launch, launch)
    sizes = f"KV {format_mib(observed.kv_mib)}, headroom {format_mib(launch.headroom_mib)}"
    progress.note(f"{name}: ready in {format_seconds(load_s)}, {sizes}")
    for found in launch.audits:
        if not found.within_tolerance:
            progress.warn(f"{name}: the fit was off: {found}")
    if observed.outcome == "degraded":
        progress.warn(f"{name}: {observed.summary}. {observed.fix}")
    return server
