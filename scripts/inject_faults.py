"""Break a real smoke run at seeded random moments, then look for orphans, unreadable records and wrong verdicts.

Of the two twins one must pass and one must fail, so a verdict can be wrong in both directions.
"""

import argparse
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from orchestrator.host.processes import wait_until
from scripts.measuring import scratch_project
from tests.support.scripted import ScriptedServer

SIGNALS = {"kill -9": signal.SIGKILL, "SIGHUP": signal.SIGHUP, "Ctrl-C": signal.SIGINT}
FAULTS = [f"{name} of the {who}" for who in ("orchestrator", "engine") for name in SIGNALS]
FAULTS += ["kill -9 of the supervisor", "a full disk", "a stranger on the port"]
TRUE_BLOCKERS = {"tiny-nothink": [], "tiny": ["context"]}
RESUME_EVERY = 4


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
    else:  # only root can mount a small disk; a limit on file sizes is the nearest thing
        with suppress(ProcessLookupError):
            resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (0, 0))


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
    if not wait_until(lambda: not project.processes(), 20):
        yield f"orphans: {project.processes()}"
    records = {}
    for path in [*project.state.rglob("*.json"), *project.state.rglob("*.jsonl")]:
        try:
            text = path.read_text()
            records[path] = [json.loads(part) for part in (text.splitlines() if path.suffix == ".jsonl" else [text])]
        except ValueError:
            yield f"unreadable: {path}"
    gates = {path.parent.name: found[0] for path, found in records.items() if path.name == "gate.json"}
    for name, gate in gates.items():
        blockers = [check["name"] for check in gate["checks"] if check["status"] in ("fail", "unknown")]
        if (blockers, gate["passed"]) != (TRUE_BLOCKERS[name], not TRUE_BLOCKERS[name]):
            yield f"wrong verdict for {name}: {blockers}"
    if exit_code == 0 or (exit_code == 1 and len(gates) < len(TRUE_BLOCKERS)):
        yield f"wrong exit code {exit_code}"
    if (status := project.start("status")).communicate() and status.returncode:
        yield "status cannot read the state"


def _round(project: Any, fault: str, at_s: float, resume: bool) -> list[str]:
    for folder in (project.state / "runs", project.state / "servers", project.path / "cards"):
        shutil.rmtree(folder, ignore_errors=True)
    run = project.start("smoke", "tiny")
    time.sleep(at_s)
    with ExitStack() as undo:
        _inject(project, run, fault, undo)
        stderr = run.communicate(timeout=90)[1]
    problems = [*_problems(project, run.returncode), *(["a traceback"] if "traceback" in stderr.lower() else [])]
    if resume and list(project.state.glob("runs/*/run.json")):
        again = project.start("smoke", "--resume")
        output = again.communicate()
        problems += [*_problems(project, again.returncode), *([f"resume: {output}"] if again.returncode != 1 else [])]
    return problems


def _set_up(project: Any, undo: ExitStack) -> float:
    """Returns how long a run takes when nothing breaks. A three-question filing keeps that to seconds."""
    project.shorten_gate()
    project.model("tiny", extra_args=["-np", "2"])  # which halves the context that it promises
    project.model("tiny-nothink", extra_args=["-np", "1"])
    project.state.mkdir()
    if not subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", project.state], capture_output=True
    ).returncode:
        undo.callback(lambda: subprocess.run(["umount", "--lazy", project.state]))
    started = time.monotonic()
    project.run("smoke", "tiny", code=1)
    return time.monotonic() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, bad_rounds = random.Random(options.seed), 0
    with scratch_project() as project, ExitStack() as undo:
        run_s = _set_up(project, undo)
        for number in range(options.rounds):
            # Not in the first moments, when a signal meets Python's own start-up and nothing of ours has begun.
            fault, at_s = FAULTS[number % len(FAULTS)], chance.uniform(0.3, run_s)
            problems = _round(project, fault, at_s, resume=number % RESUME_EVERY == 0)
            bad_rounds += bool(problems)
            print(f"{number + 1:3}. {fault} at {at_s:.1f} s: {'; '.join(problems) or 'clean'}", flush=True)
    print(f"{options.rounds} rounds, {bad_rounds} with a problem")
    return int(bad_rounds > 0)


if __name__ == "__main__":
    sys.exit(main())
