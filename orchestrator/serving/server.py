"""A supervised server as any command sees it, whether or not that command started it.

Find all of this user's servers. Those that run are found in the process table, which needs no file.
"""

from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path

import psutil
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.logs import UNNAMED, LogFacts, last_line
from orchestrator.engines.target import read_log
from orchestrator.errors import BadInput, Failure
from orchestrator.host import containers, memory, ports, processes
from orchestrator.host.memory import host_pool
from orchestrator.host.processes import ProcessId
from orchestrator.runs import seen
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import decode, encode, read_if_sound, write_record
from orchestrator.serving.launch import Launch
from orchestrator.serving.supervisor import Ending, ProcessRecord

_STOP_TIMEOUT_S = 180  # freeing 100 GB can take a while
_SETTLED_MIB = 64
_OWN_EXIT_CODES = range(1, 128)  # the others follow a signal
_FIXES = {
    "memory_guard": "Lower ctx_size or cache_ram_mib. If it is meant to run this close, lower memory_floor_mib.",
    "oom_killed": "Lower ctx_size or cache_ram_mib, or stop what else holds memory.",
    "rank_died": "Read that rank's log. Every rank has been stopped.",
}


class ServerState(StrEnum):
    LOADING = auto()
    READY = auto()
    RUNNING = auto()  # its records are gone, so no more is known
    ENDED = auto()


class Server(Struct, frozen=True, kw_only=True):
    """A server, and the record by which `status` and `stop` find it. Other commands may borrow a `shared` one."""

    name: str
    host: str
    port: int
    path: Path
    supervisor: ProcessId
    shared: bool = False
    dismissed: bool = False
    registry: Path | None = None  # None for the packaged one, and for a server of the first release

    @property
    def folder(self) -> EntryFolder:
        return EntryFolder(self.path)

    @property
    def home(self) -> StateFolder:
        return StateFolder(self.folder.run.state.path, self.registry)

    @property
    def project(self) -> Path:
        """What to tell a user about where it is from."""
        return self.registry or self.home.path

    @property
    def base_url(self) -> str:
        return f"{ports.url_for(self.host, self.port)}/v1"

    @property
    def known_launch(self) -> Launch | None:
        return read_if_sound(self.folder.launch, Launch)

    @property
    def launch(self) -> Launch:
        launch = self.known_launch
        if launch is None:
            message = f"{self.folder.launch} is gone or damaged."
            raise Failure(Cause.BAD_RECORD, message, f"Run `orchestrator stop {self.name}`.")
        return launch

    @property
    def loaded_at(self) -> float | None:
        """When its load began."""
        with suppress(OSError):
            return self.folder.supervisor_log.stat().st_mtime
        return None

    @property
    def process(self) -> ProcessRecord:
        return read_if_sound(self.folder.process, ProcessRecord) or ProcessRecord()

    @property
    def state(self) -> ServerState:
        if self.ending:
            return ServerState.ENDED
        launch = self.known_launch
        if launch is None:
            return ServerState.RUNNING
        return ServerState.READY if launch.observed else ServerState.LOADING

    @property
    def ending(self) -> Ending | None:
        """How it ended, or None while it runs. A supervisor outlives its record of the ending by a moment."""
        supervised = self.supervisor.alive  # asked first: once this is false, the record is final
        recorded = self.process.ending
        if recorded or supervised:
            return recorded
        return Ending("supervisor_died", "its supervisor was killed, or the machine restarted")

    @property
    def can_be_borrowed(self) -> bool:
        return self.shared and self.state is ServerState.READY

    @property
    def has_failed(self) -> bool:
        ending = self.ending
        return ending is not None and not ending.was_wanted

    def members(self) -> list[ProcessId]:
        return processes.family([*processes.descendants(self.supervisor), *self.process.members])

    def read_log(self, path: Path) -> LogFacts:
        launch = self.known_launch
        return launch.read_log(path) if launch else read_log(path)

    def failure(self) -> Failure:
        """Why it ended, from the supervisor's record and the engine's own words."""
        ending = self.ending or Ending("exited", "it stopped answering")
        log = self.folder.rank_log(ending.rank)
        if not log.exists():
            log = self.folder.supervisor_log
        said = None
        if log.exists() and ending.reason in ("exited", "rank_died"):
            facts = self.read_log(log)
            said = facts.said or last_line(log)
            if facts.cause and facts.outcome == "fatal" and ending.reason == "exited":
                return Failure(facts.cause, f"{self.name} failed: {facts.summary}.", facts.fix, said=said, log=log)
        container = self.process.container
        if container and ending.exit_code == containers.RUNTIME_FAILED:
            return containers.runtime_failure(container.runtime, said, log)
        hint = _FIXES.get(ending.reason, "Read the log. If something killed it, see dmesg and earlyoom's journal.")
        if ending.reason == "exited" and (ending.exit_code or 0) in _OWN_EXIT_CODES:
            hint = UNNAMED.fix
        cause = Cause.ENGINE_DIED if ending.reason == "exited" else Cause(ending.reason)
        return Failure(cause, f"{self.name} is down: {ending.detail}.", hint, said=said, log=log)

    def require_alive(self, patience_s: float = 0) -> None:
        """Raises if it has ended. `patience_s` lets the supervisor record a death that a request has just noticed."""
        engine = self.process.engine
        engine_is_gone = engine is not None and not engine.alive
        if engine_is_gone or (self.state is ServerState.READY and ports.refuses_connections(self.host, self.port)):
            patience_s = _STOP_TIMEOUT_S
        if processes.wait_until(lambda: self.ending, patience_s):
            raise self.failure()

    def wait_for_end(self) -> None:
        """Returns when it has been asked to stop, and raises if it ends in any other way."""
        processes.wait_until(lambda: not self.supervisor.alive, float("inf"), interval_s=0.25)
        if self.ending and self.ending.reason != "stopped":
            raise self.failure()

    def stop(self) -> None:
        """Stop it, and return when its processes are gone and its memory is really free."""
        was_running = self.supervisor.alive
        processes.send(self.supervisor)
        processes.wait_until(lambda: not self.supervisor.alive, _STOP_TIMEOUT_S)
        record = self.process
        if record.ending is None or self.members():  # the supervisor did not finish, so its work falls to us
            leftovers = processes.family([self.supervisor, *self.members()])
            _remove_container(record)
            if not processes.end_all(lambda: processes.family(leftovers), grace_s=0):
                message = f"{self.name} cannot be killed: it is stuck in the kernel."
                raise Failure(Cause.STUCK, message, "Look for a GPU driver fault in dmesg; it may take a reboot.")
            if leftovers:  # otherwise the machine may have restarted, and the inodes be someone else's
                memory.remove_abandoned_shared_memory(set(record.shared_memory))
            if self.path.exists():  # so that it is done once: a later container may have the same name
                with suppress(OSError):
                    write_record(self.folder.process, replace(record, ending=self.ending))
        if was_running:
            _wait_for_memory_to_settle()

    def dismiss(self) -> None:
        """Stop it and take it off `status`. Its record stays, for `log`, unless the disk is full."""
        self.stop()
        path = self.home.server(self.name)
        current = read_if_sound(path, Server)
        if path.exists() and (current is None or current.supervisor == self.supervisor):
            try:
                write_record(path, replace(self, dismissed=True))
            except OSError:
                with suppress(OSError):
                    path.unlink()


def _remove_container(record: ProcessRecord) -> None:
    if record.container:
        record.container.remove()
    elif record.cleanup_argv:
        with suppress(Failure):
            processes.capture(record.cleanup_argv)


def _wait_for_memory_to_settle() -> None:
    """Wait until free memory stops rising. A GPU driver gives it back a moment after the process has gone."""
    samples = [-float("inf")]

    def settled() -> bool:
        samples.append(host_pool().available_mib)
        return samples[-1] - samples[-2] < _SETTLED_MIB

    processes.wait_until(settled, 30, interval_s=0.1)


SUPERVISOR = "orchestrator.serving.supervisor"
NOT_STARTED = ProcessId(0, "")


def label_of(server: Server) -> str:
    """The argument by which its supervisor is recognised."""
    return encode(server).decode()


def running_servers() -> list[Server]:
    found = []
    for supervisor, arguments in processes.running_with("-m", SUPERVISOR).items():
        with suppress(BadInput, psutil.Error, OSError):  # it has just ended
            if arguments:
                found.append(replace(decode(arguments[0], Server, "a label"), supervisor=supervisor))
            else:
                found.append(_unlabelled(supervisor))
    return found


def _unlabelled(supervisor: ProcessId) -> Server:
    """A server of the first release. Its supervisor has its log open, in the folder that holds its records."""
    paths = [Path(file.path) for file in psutil.Process(supervisor.pid).open_files()]
    folders = [folder for path in paths if path == (folder := EntryFolder(path.parent)).supervisor_log]
    for folder in folders:
        for server in _recorded_in(folder.run.state):
            if server.supervisor == supervisor:
                return server
        if launch := read_if_sound(folder.launch, Launch):
            knobs = launch.knobs
            return Server(name=launch.name, host=knobs.host, port=knobs.port, path=folder.path, supervisor=supervisor)
    nowhere = Path(f"pid-{supervisor.pid}")
    return Server(name=nowhere.name, host="127.0.0.1", port=0, path=nowhere, supervisor=supervisor)


def _recorded_in(state: StateFolder) -> Iterator[Server]:
    with suppress(OSError):
        yield from filter(None, (read_if_sound(path, Server) for path in state.servers()))


def recorded_servers(here: StateFolder) -> list[Server]:
    """The last server of each name in each project, this one's first. Most have ended."""
    folders = dict.fromkeys(state.path for state in (here, *seen.states()))
    return [server for path in folders for server in _recorded_in(StateFolder(path))]


def all_servers(here: StateFolder) -> list[Server]:
    """The servers that run, and the ones that have ended but that `stop` has not yet cleared."""
    uncleared = [server for server in recorded_servers(here) if not server.dismissed]
    return list({server.supervisor: server for server in (*uncleared, *running_servers())}.values())
