"""What every kind of round does."""

import random
import resource
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.host.processes import wait_until

SIGNALS = {"kill -9": signal.SIGKILL, "SIGHUP": signal.SIGHUP, "Ctrl-C": signal.SIGINT}
DAMAGES = ("deleted", "emptied", "cut short", "overwritten")
STARTED_S = 0.3  # before this, a signal meets Python's own start-up and nothing of ours has begun


def limit_files(pid: int, size_bytes: int) -> None:
    """The nearest thing to a full disk that any user can make."""
    with suppress(ProcessLookupError):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (size_bytes, size_bytes))


def damage(path: Path, chance: random.Random) -> None:
    data = path.read_bytes()
    match chance.choice(DAMAGES):
        case "deleted":
            path.unlink()
        case "emptied":
            path.write_bytes(b"")
        case "cut short":
            path.write_bytes(data[: len(data) // 2])
        case _:
            path.write_bytes(chance.randbytes(len(data)))


def damage_some(paths: list[Path], chance: random.Random) -> None:
    for path in chance.sample(sorted(paths), chance.randint(1, len(paths))):
        damage(path, chance)


def timed(project: Any, *arguments: str, code: int = 0) -> float:
    started = time.monotonic()
    project.run_apart(*arguments, code=code)
    return time.monotonic() - started


def ending(command: subprocess.Popen[str], *codes: int) -> Iterator[str]:
    """Waits for it. With no codes, any will do."""
    stdout, stderr = command.communicate(timeout=120)
    if "traceback" in stderr.lower() or (codes and command.returncode not in codes):
        yield f"{command.args!r} ended with {command.returncode}: {stdout[-300:]} {stderr[-500:]}"


def orphans(project: Any) -> Iterator[str]:
    if not wait_until(lambda: not project.processes(), 20):
        yield f"orphans: {project.processes()}"
