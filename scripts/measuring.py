"""What the scripts share: a scratch project on the real engine, and the cost of one command."""

import os
import re
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from tests.support.project import COMMAND, TEST_CACHE, Project, pull_default_model


@dataclass(frozen=True)
class Cost:
    """`peak_mb` is the command's own process; `child_peak_mb` is the largest that it started."""

    wall_s: float
    cpu_s: float
    peak_mb: float
    child_peak_mb: float
    exit_code: int
    stdout: str


@contextmanager
def scratch_project() -> Iterator[Any]:
    tiny = pull_default_model(TEST_CACHE)
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        project.env |= {"LOCAL_LLM_CACHE_DIR": f"{folder}/cache", "LOCAL_LLM_STATE_DIR": str(project.state)}
        project.env["HOME"] = folder  # which holds the lock that lets one model load at a time
        project.use(tiny)
        try:
            with mock.patch.dict(os.environ, project.env):
                yield project
        finally:
            project.close()


def peak_mb(pid: int) -> float:
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024 / 1e6
    return 0


def cost_of(argv: Sequence[object], project: Any, sample_s: float = 0.02) -> Cost:
    own, children, done = [0.0], [0.0], threading.Event()
    with tempfile.TemporaryFile("w+") as stdout:
        started = time.perf_counter()
        env = os.environ | project.env
        child = subprocess.Popen(
            list(map(str, argv)), cwd=project.path, env=env, stdout=stdout, stderr=subprocess.DEVNULL
        )

        def sample() -> None:
            while not done.wait(sample_s):
                own.append(peak_mb(child.pid))
                with suppress(OSError):
                    pids = Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().split()
                    children.extend(peak_mb(int(pid)) for pid in pids)

        threading.Thread(target=sample, daemon=True).start()
        _, status, usage = os.wait4(child.pid, 0)
        wall_s, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        done.set()
        stdout.seek(0)
        return Cost(wall_s, usage.ru_utime + usage.ru_stime, max(own), max(children), child.returncode, stdout.read())


def orchestrator(project: Any, *arguments: object, runs: int = 1, sample_s: float = 0.02) -> Cost:
    """The run with the median wall time."""
    costs = [cost_of([*COMMAND, *arguments], project, sample_s) for _ in range(runs)]
    if max(cost.exit_code for cost in costs) > 1:
        raise SystemExit(f"orchestrator {arguments} failed: {costs[0].stdout}")
    middle = statistics.median_low(cost.wall_s for cost in costs)
    return next(cost for cost in costs if cost.wall_s == middle)


def report(what: str, value: float, unit: str, goal: float | None = None) -> None:
    verdict = "" if goal is None else f"  {'meets' if value <= goal else 'MISSES'} the goal of {goal:g}"
    print(f"{what:<58}{value:>9.2f} {unit:<4}{verdict}", flush=True)
