"""The real coding agents, run apart from everything. They run tools unasked, and may call their makers."""

import json
import os
import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass

import httpx
import pytest

from tests.support.http import Loopback
from tests.support.project import TEST_CACHE

BIN_DIR = TEST_CACHE / "clients/bin"
TASK = "Read note.txt and tell me the code."

# What follows the exported command, so that a client does one task and ends.
_ONE_TASK = {
    "claude-code": '-p "$TASK" --allowedTools Read',
    "codex": 'exec "$TASK"',
    "opencode": 'run "$TASK"',
    "pi": '-p "$TASK"',
}
# These keep a client from waiting for a network that is not there, and from retrying for minutes.
_IMPATIENT = {
    "CLAUDE_CODE_MAX_RETRIES": "0",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "PI_OFFLINE": "1",
}
_TIMEOUT_S = 240


def require_isolation():
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        pytest.fail("Real clients run only in a network namespace with nothing but loopback: scripts/check --clients")


@dataclass
class Exchange:
    path: str
    body: dict
    status: int


class Recorder(Loopback):
    """It passes requests on to a real server as they are, and keeps each one that has a body."""

    def __init__(self, upstream):
        self.upstream, self.exchanges = upstream, []
        super().__init__()

    def handle(self, request):
        content = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        url = self.upstream + request.path
        response = httpx.request(request.command, url, content=content, headers=headers, timeout=_TIMEOUT_S)
        if content:
            self.exchanges.append(Exchange(request.path.partition("?")[0], json.loads(content), response.status_code))
        request.reply(response.content, response.status_code, {"Content-Type": response.headers["Content-Type"]})


class RealClient:
    """One client, with an empty home and a throwaway git folder to work in."""

    def __init__(self, name, folder):
        self.name, self.home, self.work = name, folder / "home", folder / "work"
        self.home.mkdir(parents=True)
        self.work.mkdir()
        subprocess.run(["git", "init", "--quiet", self.work], check=True)
        self._start = None

    def take_settings(self, project, entry, *flags):
        """Do as the export says: put its settings where they go, and make its additions."""
        arguments = ["--to", self.name, entry, *flags]
        directions = project.json("export", *arguments)
        project.run("export", *arguments, "--output", self._at_home(directions["path"]))
        for path, values in directions["additions"].items():
            self._at_home(path).write_text(json.dumps(values))
        self._start = directions["start"]

    def do_task(self, variables):
        require_isolation()
        start, bracket, _ = self._start.partition(")")
        command = f"{start} {_ONE_TASK[self.name]}{bracket}"
        env = {
            "PATH": f"{BIN_DIR}:/usr/bin:/bin",
            "HOME": str(self.home),
            "TMPDIR": str(self.home.parent),
            "TASK": TASK,
        }
        process = subprocess.Popen(
            ["bash", "-c", command],
            env=env | _IMPATIENT | variables,
            cwd=self.work,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            stdout, stderr = process.communicate(timeout=_TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def _at_home(self, path):
        return self.home / path.removeprefix("~/")
