"""A real server whose records are deleted or damaged under it. It must still be found, and stopped."""

import json
import os
import random
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from scripts.faults.common import damage_some, ending, limit_files, orphans

FAULTS = ["damaged records", "no state folder", "no registry", "a full disk", "a suspended engine and supervisor"]


def set_up(project: Any, undo: ExitStack) -> float:
    return 0


def play(project: Any, fault: str, takes_s: float, chance: random.Random) -> Iterator[str]:
    shutil.rmtree(project.state, ignore_errors=True)
    served = json.loads(project.run_apart("serve", "tiny", "--json").stdout)
    registry = project.registry_path.read_text()
    damage_some([*project.state.rglob("*.json"), *project.path.glob("cache/projects/*")], chance)
    if fault == "no state folder":
        shutil.rmtree(project.state)
    elif fault == "no registry":
        project.registry_path.unlink()
    elif fault == "a full disk":
        limit_files(served["supervisor_pid"], 0)
    elif fault == "a suspended engine and supervisor":
        for pid in (served["pid"], served["supervisor_pid"]):
            os.kill(pid, signal.SIGSTOP)

    def command(*arguments: str) -> Any:
        started = project.start(*arguments)
        if fault == "a full disk":
            limit_files(started.pid, 0)
        return started

    status = command("status", "--json", "--check")
    listed = json.loads(status.communicate()[0]).get("servers", [])
    if [server["port"] for server in listed if server["own"]] != [project.port]:
        yield f"status lists {listed}"
    if bool(status.returncode) != ("suspended" in fault):
        yield f"status --check ended with {status.returncode}"
    yield from ending(command("stop"), 0)
    yield from orphans(project)
    project.registry_path.write_text(registry)
    if ended := project.json("status")["ended"]:
        yield f"status still lists {ended}"
