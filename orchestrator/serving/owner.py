"""Our end of a supervisor's pipe. However this process dies, it closes, and the supervisor stops the engine."""

import subprocess
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from orchestrator.host import processes, tools
from orchestrator.runs.folders import StateFolder
from orchestrator.runs.records import write_record
from orchestrator.serving.discovery import NOT_STARTED, SUPERVISOR, label_of
from orchestrator.serving.job import DETACH, Job
from orchestrator.serving.server import Server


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
            argv = tools.python_module(SUPERVISOR, label_of(server))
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
