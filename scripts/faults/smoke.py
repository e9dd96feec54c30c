"""A real smoke run. Of the two twins one must pass and one must fail, so a verdict can be wrong in both directions."""

import json
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from scripts.faults.common import SIGNALS, STARTED_S, ending, limit_files, orphans, timed
from tests.support.scripted import ScriptedServer

FAULTS = [f"{name} of the {who}" for who in ("orchestrator", "engine") for name in SIGNALS]
FAULTS += ["kill -9 of the supervisor", "a full disk", "a stranger on the port"]
TRUE_BLOCKERS = {"tiny-nothink": [], "tiny": ["context"]}
RESUMED_SHARE = 0.25


def _signal_one(project: Any, run: subprocess.Popen[str], who: str, number: int) -> None:
    """Waits for such a process to exist, so that the fault is not lost between two loads."""
    marker = {"engine": "--port", "supervisor": "orchestrator.serving.supervisor"}[who]
    while run.poll() is None:
        for process in project.processes():
            if process.has(marker) and not process.has("--version") and process.send(number):
                return
        time.sleep(0.02)


def _fill_disk(project: Any, run: subprocess.Popen[str], undo: ExitStack) -> None:
    if project.state.is_mount():
        filler = project.state / "filler"
        undo.callback(filler.unlink)
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while file.write(b"\0" * 4096):
                pass
    else:  # only root can mount a small disk
        limit_files(run.pid, 0)


def _inject(project: Any, run: subprocess.Popen[str], fault: str, undo: ExitStack) -> None:
    name, _, who = fault.partition(" of the ")
    if who == "orchestrator":
        run.send_signal(SIGNALS[name])
    elif who:
        _signal_one(project, run, who, SIGNALS[name])
    elif fault == "a full disk":
        _fill_disk(project, run, undo)
    else:  # it takes the port as soon as it can, and answers under the name of the twin that should fail
        while run.poll() is None:
            with suppress(OSError):
                undo.callback(ScriptedServer(port=project.port, name="tiny").close)
                return
            time.sleep(0.01)


def _problems(project: Any, exit_code: int) -> Iterator[str]:
    yield from orphans(project)
    records = {}
    for path in [*project.state.rglob("*.json"), *project.state.rglob("*.jsonl")]:
        try:
            text = path.read_text()
            records[path] = [json.loads(part) for part in (text.splitlines() if path.suffix == ".jsonl" else [text])]
        except ValueError:
            yield f"unreadable: {path}"
    gates = {path.parent.name: found[0] for path, found in records.items() if path.match("runs/*/*/gate.json")}
    for name, gate in gates.items():
        blockers = [check["name"] for check in gate["checks"] if check["status"] in ("fail", "unknown")]
        if (blockers, gate["passed"]) != (TRUE_BLOCKERS[name], not TRUE_BLOCKERS[name]):
            yield f"wrong verdict for {name}: {blockers}"
    if exit_code == 0 or (exit_code == 1 and len(gates) < len(TRUE_BLOCKERS)):
        yield f"wrong exit code {exit_code}"
    yield from ending(project.start("status"), 0)


def play(project: Any, fault: str, takes_s: float, chance: random.Random) -> Iterator[str]:
    for folder in (project.state / "runs", project.state / "servers", project.path / "cards"):
        shutil.rmtree(folder, ignore_errors=True)
    run = project.start("smoke", "tiny")
    time.sleep(chance.uniform(STARTED_S, takes_s))
    with ExitStack() as undo:
        _inject(project, run, fault, undo)
        yield from ending(run)
    yield from _problems(project, run.returncode)
    if chance.random() < RESUMED_SHARE and list(project.state.glob("runs/*/run.json")):
        again = project.start("smoke", "--resume")
        yield from ending(again, 1)
        yield from _problems(project, again.returncode)


def set_up(project: Any, undo: ExitStack) -> float:
    """Returns how long a run takes when nothing breaks."""
    project.model("tiny", extra_args=["-np", "2"])  # which halves the context that it promises
    project.model("tiny-nothink", extra_args=["-np", "1"])
    project.state.mkdir()
    if not subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", project.state], capture_output=True
    ).returncode:
        undo.callback(lambda: subprocess.run(["umount", "--lazy", project.state]))
    return timed(project, "smoke", "tiny", code=1)
