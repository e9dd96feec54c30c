"""Outlives a killed supervisor to remove its container, which is no process's child and would stay.

It waits for its standard input to close. Its one argument is the runtime.
"""

import sys
import time

from orchestrator.host.containers import remove_abandoned

_PAUSES_S = (0.1, 1, 4)  # a client that was cut off may still be creating one


def main(runtime: str) -> None:
    sys.stdin.buffer.read()
    for pause_s in _PAUSES_S:
        time.sleep(pause_s)
        remove_abandoned(runtime)


if __name__ == "__main__":
    main(sys.argv[1])
