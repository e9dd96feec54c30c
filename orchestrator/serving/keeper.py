"""Remove the container of a supervisor that was killed.

A container is no process's child, so it would stay. The keeper waits for its standard input to close, which happens
however the supervisor dies. Its one argument is the container runtime.

Users' systemd units run `python -m orchestrator.serving.keeper`, so this module must keep its name.
"""

import sys
import time

from orchestrator.host.containers import remove_abandoned

_PAUSES_S = (0.1, 1, 4)  # a client that was cut off may still be creating a container, so look several times


def main(runtime: str) -> None:
    sys.stdin.buffer.read()
    for pause_s in _PAUSES_S:
        time.sleep(pause_s)
        remove_abandoned(runtime)


if __name__ == "__main__":
    main(sys.argv[1])
