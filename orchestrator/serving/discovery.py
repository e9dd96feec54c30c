"""Find all of this user's servers. Those that run are found in the process table, which needs no file."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from orchestrator.errors import BadInput
from orchestrator.host import processes
from orchestrator.host.processes import ProcessId
from orchestrator.runs import seen
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import decode, encode, read_if_sound
from orchestrator.serving.launch import Launch
from orchestrator.serving.server import Server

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
