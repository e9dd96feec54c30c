"""Our end of a supervisor's pipe. However this process dies, it closes, and the supervisor stops the engine."""

import subprocess
from contextlib import suppress

import msgspec

from orchestrator.engines.launchers.command import Command
from orchestrator.host import processes, tools
from orchestrator.registry.schema import Model
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import write_record
from orchestrator.serving.job import DETACH, Job
from orchestrator.serving.launch import Launch
from orchestrator.serving.server import Server

SUPERVISOR = "orchestrator.serving.supervisor"


class Owner:
    def __init__(self, state: StateFolder) -> None:
        self.state = state
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._server: Server | None = None

    def __enter__(self) -> "Owner":
        return self

    def spawn(self, model: Model, launch: Launch, command: Command, folder: EntryFolder, shared: bool) -> Server:
        folder.process.unlink(missing_ok=True)
        with folder.supervisor_log.open("wb") as log:
            argv = tools.python_module(SUPERVISOR)
            self._supervisor = subprocess.Popen(
                argv, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, **processes.detached()
            )
        self._server = Server(
            name=model.name,
            host=launch.knobs.host,
            port=launch.knobs.port,
            path=folder.path,
            supervisor=processes.identify(self._supervisor.pid) or processes.ProcessId(self._supervisor.pid, ""),
            shared=shared,
        )
        write_record(self.state.server(model.name), self._server)  # before the job, so no engine is ever unrecorded
        job = Job(
            folder=str(folder.path),
            cwd=str(model.folder),
            argv=command.argv,
            env=command.environment(),
            floor_mib=model.memory_floor_mib,
            address=(launch.knobs.host, launch.knobs.port),
            remote_ranks=[(rank.node, rank.argv) for rank in command.remote_ranks],
            cleanup_argv=command.cleanup_argv,
        )
        self.tell(msgspec.json.encode(job) + b"\n")
        return self._server

    def tell(self, line: bytes) -> None:
        with suppress(OSError):  # a dead supervisor is noticed, and explained, by whoever waits on it
            if self._supervisor and self._supervisor.stdin:
                self._supervisor.stdin.write(line)

    def detach(self) -> None:
        self.tell(DETACH)
        self._server = None

    def __exit__(self, *_: object) -> None:
        if self._supervisor and self._supervisor.stdin:
            try:
                if self._server:
                    with suppress(OSError):  # on a full disk it is stopped all the same
                        self._server.dismiss(self.state)
                    self._supervisor.wait()
            finally:
                self._supervisor.stdin.close()
