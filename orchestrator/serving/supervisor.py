"""What passes between a command and its supervisor. Kept apart so that the supervisor imports little.

Keep an engine's log within bounds, and follow it.

The engine appends to the file itself, so that nothing of ours can hold it up. Its first lines, which are the load's,
always stay. When it passes the limit, the rest moves to a second file in place of what was there.

The parent of one engine. It watches memory and its owner, stops the whole tree, and records why.

It is a process of its own so that it outlives `serve`, and so that it is still there when its owner is killed.
Its one argument is a label for `discovery`; the job comes on its standard input.
"""

import codecs
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from orchestrator.host import memory, ports, processes
from orchestrator.host.containers import Container
from orchestrator.host.memory import host_pool
from orchestrator.host.processes import ProcessId, adopt_descendants, dying_with_us
from orchestrator.runs.folders import EntryFolder, older_part
from orchestrator.runs.records import write_record
from orchestrator.units import MIB, format_mib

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


KEPT_BYTES = 4 * MIB
LIMIT_BYTES = 16 * MIB
_LOG_FILES_POLL_S = 0.1


def keep_bounded(log: Path) -> None:
    with suppress(OSError):  # it has been deleted
        if log.stat().st_size <= LIMIT_BYTES:
            return
        draft = log.with_name(f".{log.name}.tmp")
        with log.open("r+b", buffering=0) as file:
            file.seek(KEPT_BYTES)
            with suppress(OSError), draft.open("wb", buffering=0) as older:  # on a full disk they are lost
                shutil.copyfileobj(file, older)
            file.truncate(KEPT_BYTES)
        with log.open("ab") as file:
            file.write(f"\n[the lines that followed are in {older_part(log).name}]\n".encode())
        draft.replace(older_part(log))


def _moved_at(log: Path) -> int | None:
    with suppress(OSError):
        return older_part(log).stat().st_mtime_ns
    return None


def _follow_bytes(log: Path, has_ended: Callable[[], bool]) -> Iterator[bytes]:
    with log.open("rb", buffering=0) as file:
        moved_at = _moved_at(log)
        while True:
            is_last_look = has_ended()
            if moved_at != _moved_at(log):  # what we had not yet read has gone to the other file
                moved_at = _moved_at(log)
                yield file.read(max(KEPT_BYTES - file.tell(), 0))
                with suppress(OSError):
                    yield older_part(log).read_bytes()[file.tell() - KEPT_BYTES :]
                file.seek(KEPT_BYTES)
            if data := file.read(MIB):
                yield data
            elif is_last_look:
                return
            else:
                time.sleep(_LOG_FILES_POLL_S)


def follow_log(log: Path, has_ended: Callable[[], bool]) -> Iterator[str]:
    """Its text from the start, and then as it is written."""
    return codecs.iterdecode(_follow_bytes(log, has_ended), "utf-8", errors="replace")


_POLL_S = 0.2
_KNOCK_S = 2
_CENSUS_LOADING_S, _CENSUS_READY_S = 1, 30  # a census walks /proc, and the tree changes only while it loads
_GRACE_S = 5  # vLLM loses a SIGTERM that arrives while it loads
_REMOTE_EXIT_S = 15
_KILLED_INSIDE = 128 + 9


class Supervisor:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = EntryFolder(Path(job.folder))
        self.record = ProcessRecord(container=Container.new(job.runtime) if job.runtime else None)
        self.keeper: subprocess.Popen[bytes] | None = None
        self.ranks: list[subprocess.Popen[bytes]] = []
        self.children: list[ProcessId] = []
        self.endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()  # safe to put to from a signal handler
        self.ready = False
        self.next_census = 0.0
        self.me = processes.this_process()
        self.others_shared_memory = set(memory.existing_shared_memory())
        self.oom_kills_before = processes.oom_kill_count()

    def run(self) -> None:
        processes.ignore_hangup()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.endings.put(Ending("stopped", "it was asked to stop")))
        try:
            self._start()
            ending = self._watch()
        except OSError as error:
            ending = Ending("exited", f"it could not be started: {error}")
        self._stop(ending)

    def _start(self) -> None:
        container, own_argv = self.record.container, self.job.argv
        if container:
            # We adopt nothing here: podman leaves helpers behind that other containers share.
            keeper_argv = processes.python_module(KEEPER, container.runtime)
            self.keeper = subprocess.Popen(keeper_argv, stdin=subprocess.PIPE, **processes.detached())
            own_argv = container.claim(own_argv)
            self._save()
        else:
            adopt_descendants()
        bind_to_us = dying_with_us(gently=container is not None)  # a client passes SIGTERM on
        for rank, argv in enumerate([own_argv, *(argv for _, argv in self.job.remote_ranks)]):
            with self.folder.rank_log(rank).open("ab") as log:
                process = subprocess.Popen(
                    argv,
                    cwd=self.job.cwd,
                    env=self.job.env,
                    bufsize=0,
                    stdin=subprocess.PIPE if rank else subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    preexec_fn=bind_to_us,
                    **processes.detached(),
                )
            self.ranks.append(process)
            self.children += filter(None, [processes.identify(process.pid)])
        self.record.engine = processes.identify(self.ranks[0].pid)
        # Only now: forking with a preexec_fn is not safe once there are threads.
        threading.Thread(target=self._follow_owner, daemon=True).start()
        for rank in range(len(self.ranks)):
            threading.Thread(target=self._follow_rank, args=[rank], daemon=True).start()
        if container:
            threading.Thread(target=self._look_inside, args=[container], daemon=True).start()

    def _look_inside(self, container: Container) -> None:
        """In a thread, since a runtime can be slow to answer and the guard must not wait for it."""
        is_running = False
        while not is_running and self.ranks[0].returncode is None:
            time.sleep(_POLL_S)
            is_running, self.record.first_inside = container.first_process()
        self.next_census = 0.0

    def _follow_owner(self) -> None:
        for line in sys.stdin.buffer:
            if line == DETACH:
                return
            if line == READY:
                self.ready, self.next_census = True, 0.0
        self.endings.put(Ending("owner_gone", "the command that started it ended"))

    def _follow_rank(self, rank: int) -> None:
        self.endings.put(self._why_it_exited(rank, self.ranks[rank].wait()))

    def _why_it_exited(self, rank: int, code: int) -> Ending:
        if rank:
            node = self.job.remote_ranks[rank - 1][0]
            if code == processes.SSH_FAILED:
                return Ending("rank_died", f"the link to {node} (rank {rank}) dropped", code, rank)
            return Ending("rank_died", f"rank {rank} on {node} died", code, rank)
        killed = _KILLED_INSIDE if self.job.runtime else -9
        if code == killed and processes.oom_kill_count() != self.oom_kills_before:
            return Ending("oom_killed", "the kernel killed it for lack of memory", code)
        if code < 0 and self.job.runtime:
            return Ending("exited", f"its {self.job.runtime} client was killed by signal {-code}", code)
        if code < 0:
            return Ending("exited", f"it was killed by signal {-code}", code)
        return Ending("exited", f"it exited with code {code}", code)  # even 0, which is how vLLM leaves after a crash

    def _watch(self) -> Ending:
        next_knock = 0.0
        while True:
            available = host_pool().available_mib
            if available < self.job.floor_mib:
                left, floor = format_mib(available), format_mib(self.job.floor_mib)
                detail = f"available memory fell to {left}, under the floor of {floor}"
                return Ending("memory_guard", f"the memory guard stopped it: {detail}")
            if time.monotonic() >= self.next_census:
                self.next_census = time.monotonic() + (_CENSUS_READY_S if self.ready else _CENSUS_LOADING_S)
                self._take_census()
            if self.ready and time.monotonic() >= next_knock:
                # Interrupted during a request, llama-server closes its port and then hangs, holding its memory.
                if ports.refuses_connections(*self.job.address):
                    return self._next_ending(_KNOCK_S) or Ending("exited", "it stopped listening on its port")
                next_knock = time.monotonic() + _KNOCK_S
            for rank in range(len(self.ranks)):
                keep_bounded(self.folder.rank_log(rank))
            for remote in self.ranks[1:]:
                with suppress(OSError):
                    remote.stdin and remote.stdin.write(b"\n")
            if ending := self._next_ending(_POLL_S):
                return ending

    def _next_ending(self, timeout_s: float) -> Ending | None:
        with suppress(queue.Empty):
            return self.endings.get(timeout=timeout_s)
        return None

    def _members(self) -> list[ProcessId]:
        if self.record.container is None:
            return processes.family([*processes.descendants(self.me), *self.record.members])
        # What a client starts belongs to its runtime.
        inside = [member for member in self.record.members if member not in self.children]
        inside = processes.family(filter(None, [self.record.first_inside, *inside]))
        return inside + [child for child in self.children if child.alive]

    def _take_census(self) -> list[ProcessId]:
        """Records the processes and the shared memory that they have mapped, and returns the processes."""
        members = sorted(self._members(), key=lambda member: member.pid)
        mapped = memory.shared_memory_of(member.pid for member in members) - self.others_shared_memory
        inodes = sorted(mapped | set(self.record.shared_memory))
        if (members, inodes) != (self.record.members, self.record.shared_memory):
            self.record.members, self.record.shared_memory = members, inodes
            self._save()
        return members

    def _stop(self, ending: Ending) -> None:
        if ending.reason == "memory_guard":  # there is no time to be tidy first
            for member in self.record.members:
                processes.send(member, kill=True)
        self._take_census()
        # A remote rank's ssh ends only when that node is clean, so it is waited for rather than signalled.
        links = {remote.pid for remote in self.ranks[1:]}
        for remote in self.ranks[1:]:
            with suppress(OSError):
                remote.stdin and remote.stdin.close()
        if self.record.container:
            self._remove(self.record.container)
        grace_s = _GRACE_S if ending.was_wanted else 0
        # A census at each look, since an engine that is still loading goes on making shared memory.
        processes.end_all(lambda: [member for member in self._take_census() if member.pid not in links], grace_s)
        processes.wait_until(lambda: not self._members(), _REMOTE_EXIT_S)
        processes.end_all(self._members, grace_s=0)
        memory.remove_abandoned_shared_memory(set(self.record.shared_memory))
        self.record.ending = ending
        self._save()

    def _remove(self, container: Container) -> None:
        container.remove()
        if self.record.engine:
            processes.end(self.record.engine, _GRACE_S)
        # Again, since its client may have been creating it. If that fails, the keeper tries once we have gone.
        if container.remove() and self.keeper:
            self.keeper.kill()

    def _save(self) -> None:
        with suppress(OSError):  # a full disk must not stop the guard
            write_record(self.folder.process, self.record)


if __name__ == "__main__":
    if (first_line := sys.stdin.buffer.readline()).endswith(b"\n"):
        Supervisor(msgspec.json.decode(first_line, type=Job)).run()
    os._exit(0)  # a thread may still be blocked on standard input, which would abort a normal shutdown
