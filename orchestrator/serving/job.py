"""What passes between a command and its supervisor. Kept apart so that the supervisor imports little."""

from typing import Literal

from msgspec import Struct

from orchestrator.host.containers import Container
from orchestrator.host.processes import ProcessId

KEEPER = "orchestrator.serving.keeper"
# Lines on the supervisor's standard input, after the job. If that closes before DETACH, the owner has died.
READY, DETACH = b"ready\n", b"detach\n"


class Job(Struct, frozen=True, kw_only=True):
    """What a supervisor is to run. It is sent through a pipe and never stored, since `env` may hold a key."""

    folder: str
    cwd: str
    argv: list[str]
    env: dict[str, str]
    floor_mib: float
    address: tuple[str, int]
    remote_ranks: list[tuple[str, list[str]]] = []
    runtime: str | None = None  # if `argv` runs a container


Reason = Literal["stopped", "owner_gone", "memory_guard", "oom_killed", "rank_died", "exited", "supervisor_died"]


class Ending(Struct, frozen=True):
    reason: Reason
    detail: str
    exit_code: int | None = None
    rank: int = 0

    @property
    def was_wanted(self) -> bool:
        """True if someone stopped it, and false if it failed."""
        return self.reason in ("stopped", "owner_gone")


class ProcessRecord(Struct, kw_only=True):
    """What a supervisor has seen. Another command can clean up from it if the supervisor is killed."""

    engine: ProcessId | None = None  # for a container, its client
    members: list[ProcessId] = []
    shared_memory: list[int] = []
    container: Container | None = None
    first_inside: ProcessId | None = None
    cleanup_argv: list[str] = []  # how the first release removed its container
    ending: Ending | None = None
