"""Carry out one load: record it, start its supervisor, wait until it is ready, and record what it took.

Ready means that our own process holds the port and has produced a result.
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
from orchestrator.engines.logs import READ_THE_KERNEL_LOG, LogFacts, Phase, last_line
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

_POLL_S = 0.04
_REPORT_S = 0.5
_PORT_RELEASE_S = 70
_TURNED_AWAY = (401, 403, 404)
# A load counts as moving if it passes either of these.
_BUSY_SHARE = 0.2  # of one core: more than answering our own polls takes
_MOVED_BYTES = 8 * MIB


class Timeouts(Struct, frozen=True):
    """This holds how long a load may take in all, and how long it may go without progress."""

    health_s: float
    stall_s: float


class Owner:
    """An Owner holds our end of a supervisor's pipe.

    However this process dies, the pipe closes and the supervisor stops the engine, unless it has been detached.
    """

    def __init__(self, state: StateFolder, shared: bool) -> None:
        self._state = state
        self._shared = shared
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._server: Server | None = None

    def __enter__(self) -> "Owner":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def spawn(self, name: str, job: Job) -> Server:
        """Start a supervisor, give it its job, and return its server, which is not yet ready."""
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
        argv = processes.python_module(SUPERVISOR, label_of(server))
        with server.folder.supervisor_log.open("wb") as log:
            self._supervisor = subprocess.Popen(
                argv, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, **processes.detached_popen_options()
            )
        self._server = replace(server, supervisor=processes.identify(self._supervisor.pid) or NOT_STARTED)
        write_record(self._state.server(name), self._server)  # before the job, so no engine is ever unrecorded
        self.tell(msgspec.json.encode(job) + b"\n")
        return self._server

    def tell(self, line: bytes) -> None:
        """Send a line to the supervisor."""
        with suppress(OSError):  # a dead supervisor is noticed, and explained, by whoever waits on it
            if self._supervisor and self._supervisor.stdin:
                self._supervisor.stdin.write(line)

    def detach(self) -> None:
        """Let the server outlive this process."""
        self.tell(DETACH)
        self._server = None

    def release(self) -> None:
        """Close the pipe, and stop the server unless it has been detached."""
        supervisor = self._supervisor
        self._supervisor = None
        if supervisor is None or supervisor.stdin is None:
            return
        try:
            if self._server:
                self._server.dismiss()
                supervisor.wait()
        finally:
            supervisor.stdin.close()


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
    """Start the server, and return it when it is ready. A server that missed its GPU fails, unless it is forced."""
    folder = EntryFolder(Path(job.folder))
    engine = KINDS[launch.engine]
    folder.set_load_aside()
    write_record(folder.launch, launch)
    if template and template.is_file():  # so that this server can be brought back after the file has been edited
        write_atomically(folder.template, template.read_bytes())

    started = time.monotonic()
    progress.working(f"{launch.name}: starting")
    server = owner.spawn(launch.name, job)
    key = job.env.get(engine.key_variable)  # from the job, since a server that is brought back keeps its old key
    _wait_until_ready(server, launch, key, timeouts, progress)
    owner.tell(READY)

    observed = launch.read_log(folder.server_log)
    if observed.outcome == "degraded" and not force:
        cause = observed.cause or Cause.CPU_FALLBACK
        message = f"{launch.name} is stopped: {observed.summary}."
        raise Failure(cause, message, observed.fix, said=observed.said, log=folder.server_log)

    load_s = round(time.monotonic() - started, 2)
    launch = replace(launch, load_s=load_s, observed=observed, audits=audit(launch.sizing, observed, engine.pool_of))
    launch = replace(launch, headroom_mib=headroom_mib(launch), private_mib=server.private_mib())
    write_record(folder.launch, launch)
    _report_ready(launch, observed, load_s, progress)
    return server


def wait_for_port(host: str, port: int, progress: Progress) -> None:
    """Wait until a port can be bound. Some builds leave theirs unusable for the minute of TIME_WAIT."""
    if ports.is_taken(host, port):
        progress.working(f"waiting for port {port} to be released")
        processes.wait_until(lambda: not ports.is_taken(host, port), _PORT_RELEASE_S, interval_s=0.25)


def require_key_is_checked(launch: Launch) -> None:
    """Raise if the server takes a request that has no key, as a fork or a wrapper that ignores the variable would."""
    keyless = Endpoint(launch.endpoint.base_url, launch.endpoint.model)
    with Client(keyless, retries=0) as stranger:
        for route in KINDS[launch.engine].computing_routes:
            response = stranger.ask(route, {})
            if response is None or response.status_code not in _TURNED_AWAY:
                message = f"{launch.name} did not turn away a request to {route} that had no key, so it is stopped."
                raise Failure(Cause.KEY_IGNORED, message, "Use another build, or keep it on 127.0.0.1.")


def _wait_until_ready(server: Server, launch: Launch, key: str | None, timeouts: Timeouts, progress: Progress) -> None:
    """Return when the server has produced a result. Raise if it dies, stalls or takes too long."""
    watch = _LoadWatch(server, launch, progress)
    with Client(launch.endpoint, timeouts.stall_s, retries=0, key=key) as client:
        while not is_healthy(client):
            if not server.supervisor.alive:
                raise server.failure()
            watch.observe()
            watch.require_within(timeouts)
            time.sleep(_POLL_S)

        _require_our_port(server)
        if key and not ports.is_loopback(server.host):
            require_key_is_checked(launch)

        progress.working(f"{server.name}: waiting for its first token")
        if problem := first_result_problem(client, launch.kind):
            server.require_alive(patience_s=1)
            if failure := server.logged_failure():
                raise failure
            message = f"{server.name} answers /health but produces nothing."
            log = server.folder.server_log
            raise Failure(Cause.CANNOT_GENERATE, message, "The log has the reason.", said=problem, log=log)


def _require_our_port(server: Server) -> None:
    """Raise if another process also listens on the server's port. Some builds share a port in silence."""
    holders = ports.listeners(server.host, server.port)
    container = server.process.container
    if container:
        is_ours = _container_holds_the_port(container, server, holders)
    else:
        is_ours = _are_all_among(holders, server.members())
    if is_ours:
        return
    server.require_alive(patience_s=0 if holders else 1)  # with no holder at all, it has probably just died
    message = f"{server.name} cannot serve: another process also listens on port {server.port}."
    hint = "Stop it, or give the model another port."
    raise Failure(Cause.PORT_TAKEN, message, hint, log=server.folder.server_log)


def _container_holds_the_port(container: Container, server: Server, holders: set[int | None]) -> bool:
    """Return True if only the container listens on the port. None among `holders` is a process that we cannot see."""
    is_running, first_process = container.first_process()
    if first_process is None:
        return is_running  # in a virtual machine, where we see nothing; the gate checks the model's name
    if None not in holders:
        return _are_all_among(holders, processes.family([first_process]))
    # Docker's containers are root's, so only they can say which sockets they hold.
    listening = ports.listening_sockets(server.host, server.port)
    inside = container.sockets()
    if inside:
        return listening <= inside
    return len(listening) == 1


def _are_all_among(holders: set[int | None], members: list[processes.ProcessId]) -> bool:
    """Return True if the port has a holder, and every holder is one of these processes."""
    return bool(holders) and holders <= {member.pid for member in members}


def _report_ready(launch: Launch, observed: LogFacts, load_s: float, progress: Progress) -> None:
    sizes = f"KV {format_mib(observed.kv_mib)}, headroom {format_mib(launch.headroom_mib)}"
    progress.note(f"{launch.name}: ready in {format_seconds(load_s)}, {sizes}")
    for part_audit in launch.audits:
        if not part_audit.within_tolerance:
            progress.warn(f"{launch.name}: the fit was off: {part_audit}")
    if observed.outcome == "degraded":
        progress.warn(f"{launch.name}: {observed.summary}. {observed.fix}")


class _LoadWatch:
    """A _LoadWatch follows a load that is under way, and reports on it.

    Progress is anything that moves: memory, disk reads, processor time or the log.
    """

    def __init__(self, server: Server, launch: Launch, progress: Progress) -> None:
        self._server = server
        self._engine = KINDS[launch.engine]
        self._progress = progress
        self._total_bytes = sum(part.size_bytes for part in launch.weights.parts)
        self._available_at_start_mib = host_pool().available_mib
        self._started_at = time.monotonic()
        self._moved_at = self._started_at
        self._observed_at = self._started_at
        self._cpu_s = 0.0
        self._loaded_bytes = 0.0
        self._log_bytes = 0
        self._phase = Phase.STARTING

    def observe(self) -> None:
        """Look at the load and report its progress, unless that was done a moment ago."""
        now = time.monotonic()
        since_last_s = now - self._observed_at
        if since_last_s < _REPORT_S:
            return
        activity = processes.activity(self._server.members())
        loaded_bytes = self._estimate_loaded_bytes(activity)
        is_busy = activity.cpu_s - self._cpu_s > _BUSY_SHARE * since_last_s
        if abs(loaded_bytes - self._loaded_bytes) > _MOVED_BYTES:
            self._loaded_bytes = loaded_bytes
            self._moved_at = now
        if self._log_has_moved() or is_busy:
            self._moved_at = now
        self._observed_at = now
        self._cpu_s = activity.cpu_s
        self._report(min(loaded_bytes, self._total_bytes))

    def require_within(self, timeouts: Timeouts) -> None:
        """Raise if the load has taken too long in all, or has stalled."""
        if time.monotonic() - self._started_at > timeouts.health_s:
            raise self._too_late(timeouts.health_s)
        if self._observed_at - self._moved_at > timeouts.stall_s:
            hint = f"Look for a driver's fault with {READ_THE_KERNEL_LOG}, check the disk, or raise stall_timeout_s."
            raise self._failure(Cause.STALLED, f"made no progress for {format_seconds(timeouts.stall_s)}", hint)

    def _estimate_loaded_bytes(self, activity: processes.Activity) -> float:
        loaded_bytes = max(activity.resident_bytes, activity.read_bytes)
        record = self._server.process
        if record.container and not record.first_inside:  # we cannot see its processes, so go by the host's memory
            taken_mib = self._available_at_start_mib - host_pool().available_mib
            return max(loaded_bytes, taken_mib * MIB)
        return loaded_bytes

    def _log_has_moved(self) -> bool:
        """Return True if the engine has logged something new, and note the phase that its log has reached."""
        log = self._server.folder.server_log
        if not log.exists() or log.stat().st_size == self._log_bytes:
            return False
        self._log_bytes = log.stat().st_size
        self._phase = self._engine.read_log(log).phase
        return "/health" not in (last_line(log) or "")  # older builds log each of our polls

    def _report(self, done_bytes: float) -> None:
        text = f"{self._server.name}: {self._phase}"
        if self._phase is Phase.LOADING_WEIGHTS:  # before that, what it holds is its own code
            text += f", {format_bytes(done_bytes)} of {format_bytes(self._total_bytes)}"
            self._progress.working(text, done_bytes, self._total_bytes)
        else:
            self._progress.working(text)

    def _too_late(self, limit_s: float) -> Failure:
        if self._phase is Phase.READY:
            what_happened = "did not answer /health"
            hint = "Take out any flag that moves its API, such as --api-prefix, or TLS."
        else:
            what_happened = "was not ready"
            hint = "Raise health_timeout_s, or LOCAL_LLM_HEALTH_TIMEOUT_S."
        return self._failure(Cause.HEALTH_TIMEOUT, f"{what_happened} after {format_seconds(limit_s)}", hint)

    def _failure(self, cause: Cause, what_happened: str, hint: str) -> Failure:
        if failure := self._server.logged_failure():
            return failure
        log = self._server.folder.server_log
        said = last_line(log) if log.exists() else None
        message = f"{self._server.name} {what_happened} (it was {self._phase})."
        return Failure(cause, message, hint, said=said, log=log)
