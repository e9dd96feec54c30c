"""What a full log costs `status` and one round of the watchdog, as ratios within this run."""

import time

from orchestrator.serving.health import Pulse
from orchestrator.serving.server import running_servers
from orchestrator.serving.supervisor import LIMIT_BYTES
from scripts.measuring import orchestrator, report, scratch_project
from tests.support.puppet import use_puppet
from tests.support.watching import Watched

_RUNS = 15
_WATCHDOG_ROUND_S = 30


def _round_s(pulse: Pulse) -> float:
    started = time.process_time()
    for _ in range(_RUNS):
        pulse.trouble()
    return (time.process_time() - started) / _RUNS


def main() -> None:
    with scratch_project() as project:
        use_puppet(project)
        server = Watched(project)
        (supervised,) = [running for running in running_servers() if running.port == project.port]
        pulse = Pulse(supervised)
        empty = orchestrator(project, "status", runs=_RUNS)
        empty_round_s = _round_s(pulse)

        # The log is filled with copies of what the server logged for some real requests.
        start = server.log.stat().st_size
        for turn in range(20):
            server.ask("word " * (300 + 10 * turn), max_tokens=20)
        server.status()
        requests = server.log.read_bytes()[start:]
        with server.log.open("ab") as log:
            log.write(requests * ((LIMIT_BYTES - server.log.stat().st_size) // len(requests) - 1))
        full = orchestrator(project, "status", runs=_RUNS)

        report("requests in the full log", server.status()["activity"]["requests"], "")
        report("status on an empty log", empty.wall_s, "s")
        report("status on a log of 16 MiB, against that", full.wall_s / empty.wall_s, "x", goal=2)
        report("a watchdog's rounds on an empty log", 100 * empty_round_s / _WATCHDOG_ROUND_S, "%")
        report("a watchdog's rounds on a log of 16 MiB", 100 * _round_s(pulse) / _WATCHDOG_ROUND_S, "%", goal=0.5)


if __name__ == "__main__":
    main()
