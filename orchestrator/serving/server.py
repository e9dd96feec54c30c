"""Find, inspect and stop this user's servers, whichever command started them.

A server that runs is found in the process table, which needs no file. One that has ended is found by its record.
"""

from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.logs import (
    ENDINGS_BY_EXIT_CODE,
    LOG_STOPS_SHORT,
    READ_THE_KERNEL_LOG,
    SEE_IF_MEMORY_RAN_OUT,
    TRY_ANOTHER_BUILD,
    UNKNOWN_ERROR,
    LogFacts,
    Phase,
    last_line,
    stops_short,
)
from orchestrator.engines.target import read_log
from orchestrator.errors import BadInput, Failure
from orchestrator.host import containers, memory, ports, processes
from orchestrator.host.processes import ProcessId
from orchestrator.runs import seen
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import decode, encode, read_if_sound, write_record
from orchestrator.serving.launch import Launch
from orchestrator.serving.supervisor import Ending, ProcessRecord

SUPERVISOR = "orchestrator.serving.supervisor"
NOT_STARTED = ProcessId(0, "")

_STOP_TIMEOUT_S = 180  # freeing 100 GB can take a while
_SETTLE_TIMEOUT_S = 30
_SETTLED_MIB = 64
_EVERY_ADDRESS = {"0.0.0.0", "::"}
_OWN_EXIT_CODES = range(1, 128)  # the others follow a signal
_FIXES = {
    "memory_guard": "Lower ctx_size or cache_ram_mib. If it is meant to run this close, lower memory_floor_mib.",
    "oom_killed": "Lower ctx_size or cache_ram_mib, or stop what else holds memory.",
    "rank_died": "Read that rank's log. Every rank has been stopped.",
    "stalled": f"Look for a driver's fault with {READ_THE_KERNEL_LOG}. If it was only slow, raise stall_timeout_s.",
    "supervisor_died": f"Ask the kernel why, with {READ_THE_KERNEL_LOG}. After a reboot, add -b -1 to journalctl.",
}


class ServerState(StrEnum):
    """A ServerState is where a server stands in its life."""

    LOADING = auto()
    READY = auto()
    RUNNING = auto()  # its records are gone, so no more is known
    ENDED = auto()


class Server(Struct, frozen=True, kw_only=True):
    """A Server is a supervised engine. Its fields are also the record by which `status` and `stop` find it."""

    name: str
    host: str
    port: int
    path: Path  # of the folder that holds its launch and its logs
    supervisor: ProcessId
    shared: bool = False  # other commands may borrow it
    dismissed: bool = False  # `stop` has cleared it from `status`
    registry: Path | None = None  # None for the packaged one

    @property
    def folder(self) -> EntryFolder:
        return EntryFolder(self.path)

    @property
    def home(self) -> StateFolder:
        """Return the state folder of the project that started it."""
        return StateFolder(self.folder.run.state.path, self.registry)

    @property
    def project(self) -> Path:
        """Return the path by which a user would know its project."""
        return self.registry or self.home.path

    @property
    def base_url(self) -> str:
        return f"{ports.url_for(self.host, self.port)}/v1"

    @property
    def known_launch(self) -> Launch | None:
        """Return the record of its load, or None if that is gone or damaged."""
        return read_if_sound(self.folder.launch, Launch)

    @property
    def launch(self) -> Launch:
        """Return the record of its load, or raise if that is gone or damaged."""
        launch = self.known_launch
        if launch is None:
            message = f"{self.folder.launch} is gone or damaged."
            raise Failure(Cause.BAD_RECORD, message, f"Run `orchestrator stop {self.name}`.")
        return launch

    @property
    def process(self) -> ProcessRecord:
        """Return what its supervisor has recorded so far."""
        return read_if_sound(self.folder.process, ProcessRecord) or ProcessRecord()

    @property
    def state(self) -> ServerState:
        if self.ending:
            return ServerState.ENDED
        launch = self.known_launch
        if launch is None:
            return ServerState.RUNNING
        if launch.observed:
            return ServerState.READY
        return ServerState.LOADING

    @property
    def ending(self) -> Ending | None:
        """Return how it ended, or None while it runs.

        A supervisor outlives its record of the ending by a moment, so the record decides.
        """
        is_supervised = self.supervisor.alive  # asked first: once this is false, the record is final
        recorded = self.process.ending
        if recorded or is_supervised:
            return recorded
        return Ending("supervisor_died", "its supervisor was killed, or the machine restarted")

    @property
    def can_be_borrowed(self) -> bool:
        return self.shared and self.state is ServerState.READY

    @property
    def has_failed(self) -> bool:
        """Return True if it has ended although nobody stopped it."""
        ending = self.ending
        return ending is not None and not ending.was_wanted

    def blocks(self, name: str, host: str, port: int, state: StateFolder) -> bool:
        """Return True if this server must stop before that project can serve that name at that address."""
        if self.home.path == state.path:
            return self.port == port or self.name == name
        shares_address = self.host == host or self.host in _EVERY_ADDRESS or host in _EVERY_ADDRESS
        return self.port == port and shares_address

    def members(self) -> list[ProcessId]:
        """Return its live processes, apart from the supervisor."""
        return processes.family([*processes.descendants(self.supervisor), *self.process.members])

    def private_mib(self) -> float | None:
        """Return what it holds of the host's memory apart from mapped files, or None if its processes are hidden."""
        record = self.process
        if record.container and not record.first_inside:
            return None
        return processes.activity(self.members()).private_mib

    def read_log(self, path: Path) -> LogFacts:
        """Read one of its logs, in the light of its launch if that is known."""
        if launch := self.known_launch:
            return launch.read_log(path)
        return read_log(path)

    def failure(self) -> Failure:
        """Return the error that says why it ended, from the supervisor's record and the engine's own words."""
        ending = self.ending or Ending("exited", "it stopped answering")
        log = self.folder.rank_log(ending.rank)
        if not log.exists():
            log = self.folder.supervisor_log

        said = None
        fix = _fix_for(ending)
        if log.exists() and ending.reason in ("exited", "rank_died"):
            facts = self.read_log(log)
            said = facts.said or last_line(log)
            has_no_reason = facts.outcome != "fatal" and facts.phase is not Phase.READY and stops_short(log)
            crash = ENDINGS_BY_EXIT_CODE.get(ending.exit_code or 0)
            if crash and facts.outcome != "fatal":
                facts.set_ending(crash, said)
            # A load that crashed or gave up may have lost its reason. The fix for any other signal needs no log.
            if has_no_reason and (facts.fix == TRY_ANOTHER_BUILD or fix == UNKNOWN_ERROR.fix):
                facts.fix = LOG_STOPS_SHORT
                fix = LOG_STOPS_SHORT
            if facts.has_known_cause or (facts.outcome == "fatal" and ending.reason == "exited"):
                return self._failure_from(facts, log, ending.rank)

        container = self.process.container
        if container and ending.exit_code == containers.RUNTIME_FAILED:
            return containers.runtime_failure(container.runtime, said, log)

        cause = Cause.ENGINE_DIED if ending.reason == "exited" else Cause(ending.reason)
        return Failure(cause, f"{self.name} is down: {ending.detail}.", fix, said=said, log=log)

    def logged_failure(self) -> Failure | None:
        """Return the failure that its log shows, if any. An engine can hang after its error, and so never end."""
        log = self.folder.server_log
        if not log.exists():
            return None
        facts = self.read_log(log)
        if facts.outcome != "fatal":
            return None
        return self._failure_from(facts, log)

    def require_alive(self, patience_s: float = 0) -> None:
        """Raise if it has ended. `patience_s` lets the supervisor record a death that a request has just noticed."""
        if self._is_surely_dying():
            patience_s = _STOP_TIMEOUT_S
        if processes.wait_until(lambda: self.ending, patience_s):
            raise self.failure()

    def wait_for_end(self) -> None:
        """Return when it has been asked to stop, and raise if it ends in any other way."""
        processes.wait_until(lambda: not self.supervisor.alive, float("inf"), interval_s=0.25)
        if self.ending and self.ending.reason != "stopped":
            raise self.failure()

    def stop(self) -> None:
        """Stop it, and return when its processes are gone and its memory is really free."""
        was_running = self.supervisor.alive
        processes.signal_to_end(self.supervisor)
        processes.wait_until(lambda: not self.supervisor.alive, _STOP_TIMEOUT_S)
        record = self.process
        if record.ending is None or self.members():
            self._clean_up_after_supervisor(record)
        if was_running:
            _wait_for_memory_to_settle()

    def stop_as_stalled(self, detail: str) -> Failure:
        """Stop it for a standstill, which its supervisor cannot see. Record that as its ending and return the error."""
        self.stop()
        with suppress(OSError):  # on a full disk, only the error says why
            write_record(self.folder.process, replace(self.process, ending=Ending("stalled", detail)))
        return Failure(Cause.STALLED, f"{self.name} is down: {detail}.", _FIXES["stalled"], log=self.folder.server_log)

    def dismiss(self) -> None:
        """Stop it and take it off `status`. Its record stays, for `log`, unless the disk is full."""
        self.stop()
        path = self.home.server(self.name)
        recorded = read_if_sound(path, Server)
        has_a_successor = recorded is not None and recorded.supervisor != self.supervisor
        if has_a_successor or not path.exists():
            return
        try:
            write_record(path, replace(self, dismissed=True))
        except OSError:
            with suppress(OSError):
                path.unlink()

    def _failure_from(self, facts: LogFacts, log: Path, rank: int = 0) -> Failure:
        where = f" on rank {rank}" if rank else ""
        message = f"{self.name} failed{where}: {facts.summary}."
        return Failure(facts.cause or Cause.ENGINE_DIED, message, facts.fix, said=facts.said, log=log)

    def _is_surely_dying(self) -> bool:
        """Return True if its engine has gone or has closed its port, which the supervisor is bound to notice."""
        engine = self.process.engine
        if engine is not None and not engine.alive:
            return True
        return self.state is ServerState.READY and ports.refuses_connections(self.host, self.port)

    def _clean_up_after_supervisor(self, record: ProcessRecord) -> None:
        """Do the work that a killed or stuck supervisor did not finish."""
        leftovers = processes.family([self.supervisor, *self.members()])
        if record.container:
            record.container.remove()
        if not processes.end_all(lambda: processes.family(leftovers), grace_s=0):
            message = f"{self.name} cannot be killed: it is stuck in the kernel."
            raise Failure(Cause.STUCK, message, "Look for a GPU driver fault in dmesg; it may take a reboot.")
        if leftovers:  # otherwise the machine may have restarted, and the inodes be someone else's
            memory.remove_abandoned_shared_memory(set(record.shared_memory))
        # Record the ending so that this is done once: a later container may have the same name.
        if self.path.exists():
            with suppress(OSError):
                write_record(self.folder.process, replace(record, ending=self.ending))


def label_of(server: Server) -> str:
    """Return the argument that its supervisor is started with, from which any command can rebuild the Server."""
    return encode(server).decode()


def running_servers() -> list[Server]:
    """Return all of this user's servers that have a live supervisor."""
    servers = []
    for supervisor, arguments in processes.running_with("-m", SUPERVISOR).items():
        with suppress(BadInput, IndexError):  # its label is damaged or missing
            server = decode(arguments[0], Server, "a label")
            servers.append(replace(server, supervisor=supervisor))
    return servers


def recorded_servers(here: StateFolder) -> list[Server]:
    """Return the last server of each name in each project, with this project's first. Most have ended."""
    state_paths = [state.path for state in (here, *seen.states())]
    servers = []
    for path in dict.fromkeys(state_paths):
        servers += _recorded_in(StateFolder(path))
    return servers


def all_servers(here: StateFolder) -> list[Server]:
    """Return the servers that run, and those that have ended but that `stop` has not yet cleared."""
    by_supervisor = {}
    for server in recorded_servers(here):
        if not server.dismissed:
            by_supervisor[server.supervisor] = server
    for server in running_servers():
        by_supervisor[server.supervisor] = server
    return list(by_supervisor.values())


def _recorded_in(state: StateFolder) -> list[Server]:
    servers = []
    with suppress(OSError):
        for path in state.servers():
            if server := read_if_sound(path, Server):
                servers.append(server)
    return servers


def _fix_for(ending: Ending) -> str | None:
    if ending.reason == "exited" and (ending.exit_code or 0) in _OWN_EXIT_CODES:
        return UNKNOWN_ERROR.fix
    return _FIXES.get(ending.reason, SEE_IF_MEMORY_RAN_OUT)


def _wait_for_memory_to_settle() -> None:
    """Wait until free memory stops rising. A GPU driver gives it back a moment after the process has gone."""
    samples_mib = [-float("inf")]

    def has_settled() -> bool:
        samples_mib.append(memory.host_pool().available_mib)
        return samples_mib[-1] - samples_mib[-2] < _SETTLED_MIB

    processes.wait_until(has_settled, _SETTLE_TIMEOUT_S, interval_s=0.1)
