"""Be the parent of one engine: watch the memory and the owner, keep the log bounded, stop the tree, and record why.

The supervisor is a process of its own, so that it outlives `serve` and is still there when its owner is killed.
Its one argument is a label by which `running_servers` finds it, and its job comes on its standard input.
It stays beside the engine on a box that is nearly full, so this module must import little.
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
from orchestrator.host.processes import ProcessId, adopt_descendants, die_with_parent_hook
from orchestrator.runs.folders import KEPT_LOG_BYTES, EntryFolder, older_part
from orchestrator.runs.records import write_record
from orchestrator.units import MIB, format_mib

KEEPER = "orchestrator.serving.keeper"

# Lines on the supervisor's standard input, after the job. If that closes before DETACH, the owner has died.
READY = b"ready\n"
DETACH = b"detach\n"

LIMIT_BYTES = 16 * MIB  # of a log

_POLL_S = 0.2
_LOG_POLL_S = 0.1
_PORT_CHECK_S = 2
# A census walks /proc, and the tree changes only while it loads.
_CENSUS_LOADING_S = 1
_CENSUS_READY_S = 30
_GRACE_S = 5  # vLLM loses a SIGTERM that arrives while it loads
_REMOTE_EXIT_S = 15
# The exit code after a SIGKILL: of our own child, and of the client of a container in which it happened.
_KILLED = -9
_KILLED_INSIDE = 128 + 9

Reason = Literal[
    "stopped", "owner_gone", "memory_guard", "oom_killed", "rank_died", "exited", "supervisor_died", "stalled"
]


class Job(Struct, frozen=True, kw_only=True):
    """A Job is what a supervisor is to run. It is sent through a pipe and never stored, since `env` may hold a key."""

    folder: str
    cwd: str
    argv: list[str]
    env: dict[str, str]
    floor_mib: float
    address: tuple[str, int]
    remote_ranks: list[tuple[str, list[str]]] = []  # each one's node, and the ssh command that starts it
    runtime: str | None = None  # if `argv` runs a container


class Ending(Struct, frozen=True):
    """An Ending is why a server ended."""

    reason: Reason
    detail: str
    exit_code: int | None = None
    rank: int = 0

    @property
    def was_wanted(self) -> bool:
        """Return True if someone stopped the server, and False if it failed."""
        return self.reason in ("stopped", "owner_gone")


class ProcessRecord(Struct, kw_only=True):
    """This holds what a supervisor has seen, from which another command can clean up if the supervisor is killed."""

    engine: ProcessId | None = None  # for a container, its client
    members: list[ProcessId] = []
    shared_memory: list[int] = []  # inodes
    container: Container | None = None
    first_inside: ProcessId | None = None  # the container's first process
    ending: Ending | None = None


class Supervisor:
    """A Supervisor runs one job from its start to its end. Rank 0 is the engine here, and the others are ssh links."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = EntryFolder(Path(job.folder))
        self.record = ProcessRecord()
        if job.runtime:
            self.record.container = Container.new(job.runtime)
        self.keeper: subprocess.Popen[bytes] | None = None
        self.ranks: list[subprocess.Popen[bytes]] = []
        self.children: list[ProcessId] = []
        self.endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()  # safe to put to from a signal handler
        self.is_ready = False
        self.next_census_at = 0.0
        self.own_id = processes.this_process()
        self.others_shared_memory = set(memory.existing_shared_memory())
        self.oom_kills_before = processes.oom_kill_count()

    def run(self) -> None:
        """Start the engine, watch it until there is a reason to end, and stop all of it."""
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
        """Start every rank, and then the threads that follow them and the owner."""
        container = self.record.container
        own_argv = self.job.argv
        if container:
            # We adopt nothing here: podman leaves helpers behind that other containers share.
            keeper_argv = processes.python_module(KEEPER, container.runtime)
            self.keeper = subprocess.Popen(keeper_argv, stdin=subprocess.PIPE, **processes.detached_popen_options())
            own_argv = container.claim(own_argv)
            self._save()
        else:
            adopt_descendants()

        self._start_rank(own_argv)
        for _, argv in self.job.remote_ranks:
            self._start_rank(argv)
        self.record.engine = processes.identify(self.ranks[0].pid)

        # Only now: forking with a preexec_fn is not safe once there are threads.
        threading.Thread(target=self._follow_owner, daemon=True).start()
        for rank in range(len(self.ranks)):
            threading.Thread(target=self._follow_rank, args=[rank], daemon=True).start()
        if container:
            threading.Thread(target=self._look_inside, args=[container], daemon=True).start()

    def _start_rank(self, argv: list[str]) -> None:
        """Start the next rank. It appends to its log by itself, so that nothing of ours can hold it up."""
        rank = len(self.ranks)
        bind_to_us = die_with_parent_hook(gently=self.record.container is not None)  # a client passes SIGTERM on
        with self.folder.rank_log(rank).open("ab") as log:
            process = subprocess.Popen(
                argv,
                cwd=self.job.cwd,
                env=self.job.env,
                bufsize=0,
                stdin=subprocess.PIPE if rank else subprocess.DEVNULL,  # a remote rank gets heartbeats
                stdout=log,
                stderr=log,
                preexec_fn=bind_to_us,
                **processes.detached_popen_options(),
            )
        self.ranks.append(process)
        if child := processes.identify(process.pid):
            self.children.append(child)

    def _look_inside(self, container: Container) -> None:
        """Find the container's first process.

        This has a thread, since a runtime can be slow to answer and the memory guard must not wait for it.
        """
        is_running = False
        while not is_running and self.ranks[0].returncode is None:
            time.sleep(_POLL_S)
            is_running, self.record.first_inside = container.first_process()
        self.next_census_at = 0.0

    def _follow_owner(self) -> None:
        """Read the owner's lines, and end the server if the pipe closes before it is detached."""
        for line in sys.stdin.buffer:
            if line == DETACH:
                return
            if line == READY:
                self.is_ready = True
                self.next_census_at = 0.0
        self.endings.put(Ending("owner_gone", "the command that started it ended"))

    def _follow_rank(self, rank: int) -> None:
        """Wait for a rank to exit, and then end the server."""
        code = self.ranks[rank].wait()
        if rank == 0:
            self.endings.put(self._why_engine_exited(code))
        else:
            self.endings.put(self._why_remote_rank_exited(rank, code))

    def _why_engine_exited(self, code: int) -> Ending:
        killed_code = _KILLED_INSIDE if self.job.runtime else _KILLED
        if code == killed_code and processes.oom_kill_count() != self.oom_kills_before:
            return Ending("oom_killed", "the kernel killed it for lack of memory", code)
        if code < 0 and self.job.runtime:
            return Ending("exited", f"its {self.job.runtime} client was killed by signal {-code}", code)
        if code < 0:
            return Ending("exited", f"it was killed by signal {-code}", code)
        return Ending("exited", f"it exited with code {code}", code)  # even 0, which is how vLLM leaves after a crash

    def _why_remote_rank_exited(self, rank: int, code: int) -> Ending:
        node, _ = self.job.remote_ranks[rank - 1]
        if code == processes.SSH_FAILED:
            return Ending("rank_died", f"the link to {node} (rank {rank}) dropped", code, rank)
        return Ending("rank_died", f"rank {rank} on {node} died", code, rank)

    def _watch(self) -> Ending:
        """Keep watch until there is a reason to end the server, and return that reason."""
        next_port_check_at = 0.0
        while True:
            if ending := self._memory_guard():
                return ending
            self._take_census_if_due()
            if self.is_ready and time.monotonic() >= next_port_check_at:
                # Interrupted during a request, llama-server closes its port and then hangs, holding its memory.
                if ports.refuses_connections(*self.job.address):
                    return self._next_ending(_PORT_CHECK_S) or Ending("exited", "it stopped listening on its port")
                next_port_check_at = time.monotonic() + _PORT_CHECK_S
            for rank in range(len(self.ranks)):
                _keep_bounded(self.folder.rank_log(rank))
            self._send_heartbeats()
            if ending := self._next_ending(_POLL_S):
                return ending

    def _memory_guard(self) -> Ending | None:
        """Return an ending if the available memory has fallen under the floor."""
        available_mib = host_pool().available_mib
        if available_mib >= self.job.floor_mib:
            return None
        floor = format_mib(self.job.floor_mib)
        detail = f"available memory fell to {format_mib(available_mib)}, under the floor of {floor}"
        return Ending("memory_guard", f"the memory guard stopped it: {detail}")

    def _send_heartbeats(self) -> None:
        for link in self.ranks[1:]:
            if link.stdin:
                with suppress(OSError):
                    link.stdin.write(b"\n")

    def _next_ending(self, timeout_s: float) -> Ending | None:
        try:
            return self.endings.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _members(self) -> list[ProcessId]:
        """Return the live processes that make up the server."""
        if self.record.container is None:
            return processes.family([*processes.descendants(self.own_id), *self.record.members])
        # What a container's client starts belongs to the runtime, so the client counts without its descendants.
        inside = [member for member in self.record.members if member not in self.children]
        if self.record.first_inside:
            inside.append(self.record.first_inside)
        live_children = [child for child in self.children if child.alive]
        return processes.family(inside) + live_children

    def _take_census_if_due(self) -> None:
        if time.monotonic() >= self.next_census_at:
            interval_s = _CENSUS_READY_S if self.is_ready else _CENSUS_LOADING_S
            self.next_census_at = time.monotonic() + interval_s
            self._take_census()

    def _take_census(self) -> list[ProcessId]:
        """Record the processes and the shared memory that they have mapped, and return the processes."""
        members = sorted(self._members(), key=lambda member: member.pid)
        mapped = memory.shared_memory_of(member.pid for member in members) - self.others_shared_memory
        inodes = sorted(mapped | set(self.record.shared_memory))
        if members != self.record.members or inodes != self.record.shared_memory:
            self.record.members = members
            self.record.shared_memory = inodes
            self._save()
        return members

    def _stop(self, ending: Ending) -> None:
        """End every process, remove the container and the shared memory, and record the ending."""
        if ending.reason == "memory_guard":  # there is no time to be tidy first
            for member in self.record.members:
                processes.signal_to_end(member, kill=True)
        self._take_census()

        # A remote rank's ssh ends only when that node is clean, so it is waited for rather than signalled.
        link_pids = {link.pid for link in self.ranks[1:]}
        for link in self.ranks[1:]:
            if link.stdin:
                with suppress(OSError):
                    link.stdin.close()
        if self.record.container:
            self._remove_container(self.record.container)

        def local_members() -> list[ProcessId]:
            # A census at each look, since an engine that is still loading goes on making shared memory.
            return [member for member in self._take_census() if member.pid not in link_pids]

        processes.end_all(local_members, _GRACE_S if ending.was_wanted else 0)
        processes.wait_until(lambda: not self._members(), _REMOTE_EXIT_S)
        processes.end_all(self._members, grace_s=0)
        memory.remove_abandoned_shared_memory(set(self.record.shared_memory))
        self.record.ending = ending
        self._save()

    def _remove_container(self, container: Container) -> None:
        container.remove()
        if self.record.engine:
            processes.end(self.record.engine, _GRACE_S)
        # Again, since its client may have been creating it. If that fails, the keeper tries once we have gone.
        if container.remove() and self.keeper:
            self.keeper.kill()

    def _save(self) -> None:
        with suppress(OSError):  # a full disk must not stop the guard
            write_record(self.folder.process, self.record)


def follow_log(log: Path, has_ended: Callable[[], bool]) -> Iterator[str]:
    """Yield a log's text from its start, and then as it is written, until `has_ended` returns True."""
    return codecs.iterdecode(_follow_bytes(log, has_ended), "utf-8", errors="replace")


def _keep_bounded(log: Path) -> None:
    """Move all but the first lines of a log that has passed the limit to a second file, in place of what was there.

    A line that is written at that instant can be lost. Windows cannot shrink a log while the engine has it open.
    """
    with suppress(OSError):  # it has been deleted
        if log.stat().st_size <= LIMIT_BYTES:
            return
        draft = log.with_name(f".{log.name}.tmp")
        with log.open("r+b", buffering=0) as file:
            file.seek(KEPT_LOG_BYTES)
            with suppress(OSError), draft.open("wb", buffering=0) as older:  # on a full disk the lines are lost
                shutil.copyfileobj(file, older)
            file.truncate(KEPT_LOG_BYTES)
        with log.open("ab") as file:
            file.write(f"\n[the lines that followed are in {older_part(log).name}]\n".encode())
        draft.replace(older_part(log))


def _follow_bytes(log: Path, has_ended: Callable[[], bool]) -> Iterator[bytes]:
    with log.open("rb", buffering=0) as file:
        moved_at = _lines_moved_at(log)
        while True:
            is_last_look = has_ended()
            if moved_at != _lines_moved_at(log):  # what we had not yet read has gone to the second file
                moved_at = _lines_moved_at(log)
                yield file.read(max(KEPT_LOG_BYTES - file.tell(), 0))
                with suppress(OSError):
                    yield older_part(log).read_bytes()[file.tell() - KEPT_LOG_BYTES :]
                file.seek(KEPT_LOG_BYTES)
            if data := file.read(MIB):
                yield data
            elif is_last_look:
                return
            else:
                time.sleep(_LOG_POLL_S)


def _lines_moved_at(log: Path) -> int | None:
    """Return when a log's lines last moved to its second file, or None if they never have."""
    try:
        return older_part(log).stat().st_mtime_ns
    except OSError:
        return None


def main() -> None:
    first_line = sys.stdin.buffer.readline()
    if first_line.endswith(b"\n"):  # otherwise the owner died before it had sent the job
        Supervisor(msgspec.json.decode(first_line, type=Job)).run()
    os._exit(0)  # a thread may still be blocked on standard input, which would abort a normal shutdown


if __name__ == "__main__":
    main()
