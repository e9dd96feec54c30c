"""How soon a ready or a dead llama-server is noticed, and what the guard and the watchdog cost meanwhile."""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from orchestrator import api
from orchestrator.errors import Failure
from scripts.measuring import peak_mb, report, scratch_project
from tests.support.systemd import Listener

ROUNDS = 10
WATCH_S = 120


class _Noticed(api.Progress):
    at = 0.0

    def working(self, text: str, done: float | None = None, total: float | None = None) -> None:
        if "first token" in text:
            self.at = time.perf_counter()


def _readiness_lag_s(project: Any) -> float:
    """Against a second watcher that asks every 2 ms."""
    healthy_at, noticed = list[float](), _Noticed()

    def watch() -> None:
        while not healthy_at:
            with suppress(OSError), socket.create_connection(("127.0.0.1", project.port)) as connection:
                connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                if b" 200 " in connection.recv(20):
                    healthy_at.append(time.perf_counter())
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    with api.serve("tiny", registry=project.registry_path, progress=noticed):
        return noticed.at - healthy_at[0]


def _death_lag_s(project: Any) -> float:
    """From kill -9 in the load until the command has the error."""
    killed_at = list[float]()

    def kill() -> None:
        while not killed_at:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if (
                        child.name() == "llama-server"
                        and "--port" in child.cmdline()
                        and "--version" not in child.cmdline()
                    ):
                        time.sleep(0.05)
                        child.kill()
                        killed_at.append(time.perf_counter())
            time.sleep(0.01)

    threading.Thread(target=kill, daemon=True).start()
    try:
        with api.serve("tiny", registry=project.registry_path):
            raise SystemExit("the engine was ready before it could be killed")
    except Failure:
        return time.perf_counter() - killed_at[0]


def _report_watching(project: Any) -> None:
    """Report what the guard and a unit's own process cost beside an idle server, with the default watchdog."""
    systemd: Any = Listener()
    project.env |= systemd.env(project.entry("tiny").stall_timeout_s)
    service = psutil.Process(project.start("serve", "tiny", "--foreground").pid)
    systemd.wait_for("READY=1")
    (guard,) = service.children()
    watchers = {"guard": guard, "watchdog": service}
    for process in watchers.values():
        process.cpu_percent()
    time.sleep(WATCH_S)
    for name, process in watchers.items():
        report(f"{name}: share of one core over {WATCH_S} s", process.cpu_percent(), "%", 0.5)
    report("guard: peak memory", peak_mb(guard.pid), "MB", 30)
    report("watchdog: peak memory", peak_mb(service.pid), "MB")
    report("watchdog: times fed", systemd.fields.count("WATCHDOG=1"), "")


def main() -> None:
    with scratch_project() as project:
        os.environ.update(project.env)
        report(
            f"readiness noticed, worst of {ROUNDS}",
            1000 * max(_readiness_lag_s(project) for _ in range(ROUNDS)),
            "ms",
            100,
        )
        report(
            f"dead engine reported, worst of {ROUNDS}",
            1000 * max(_death_lag_s(project) for _ in range(ROUNDS)),
            "ms",
            300,
        )
        _report_watching(project)


if __name__ == "__main__":
    main()
