"""A real llama-server in a real container, broken between the command's start and some seconds of serving."""

import os
import random
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

from orchestrator.host.processes import wait_until
from scripts.faults.common import SIGNALS, STARTED_S, ending, orphans, timed
from tests.support.podman import Podman

_MARKS = {
    "command": "--foreground",
    "supervisor": "orchestrator.serving.supervisor",
    "client": "--log-driver",
    "keeper": "orchestrator.serving.keeper",
}
FAULTS = [f"{name} of the {who}" for who in ("command", "supervisor", "client") for name in SIGNALS]
FAULTS += ["kill -9 of the command and the supervisor", "kill -9 of the keeper and the supervisor"]
_GONE_WITHIN_S = 20


def set_up(project: Any, undo: ExitStack) -> float:
    project.podman = podman = Podman()
    undo.callback(podman.close)
    undo.enter_context(mock.patch.dict(os.environ, podman.env))
    project.bystander = podman.start_bystander()
    project.engine("box", **podman.llama_cpp("localhost/llama", project.tables["engines"]["cpu"]["bin_dir"]))
    project.model("tiny", engine="box")
    takes_s = timed(project, "serve", "tiny")
    timed(project, "stop")
    return takes_s


def _found(project: Any, command: Any, who: str) -> list[Any]:
    """Waits for such a process to exist."""

    def now() -> list[Any]:
        return [one for one in project.processes() if one.has(_MARKS[who])]

    wait_until(lambda: now() or command.poll() is not None, 60)
    return now()


def play(project: Any, fault: str, takes_s: float, chance: random.Random) -> Iterator[str]:
    shutil.rmtree(project.state, ignore_errors=True)
    name, _, victims = fault.partition(" of the ")
    command = project.start("serve", "tiny", "--foreground")
    if "command" not in victims and "client" not in victims:
        _found(project, command, "supervisor")
        takes_s /= 2
    time.sleep(chance.uniform(STARTED_S, 1.3 * takes_s))
    for process in [one for who in victims.split(" and the ") for one in _found(project, command, who)]:
        process.send(SIGNALS[name])
    struck_at = time.monotonic()
    if not wait_until(lambda: command.poll() is not None, 5) and name != "kill -9":
        command.send_signal(signal.SIGINT)  # a supervisor ignores SIGHUP, and a server may outlive a gentle signal
    yield from ending(command)
    left_s = _GONE_WITHIN_S - (time.monotonic() - struck_at)
    if not wait_until(lambda: len(project.podman.containers()) == 1, left_s):
        yield f"containers: {project.podman.containers()}"
    if not project.podman.is_running(project.bystander):
        yield "the bystander was stopped"
    yield from orphans(project)
