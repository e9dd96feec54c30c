"""The parent of one engine. It watches memory and its owner, stops the whole tree, and records why.

It is a process of its own so that it outlives `serve`, and so that it is still there when its owner is killed.
Its one argument is a label for `discovery`; the job comes on its standard input.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from orchestrator.host import ports, processes, shared_memory, tools
from orchestrator.host.containers import Container
from orchestrator.host.memory import host_pool
from orchestrator.host.parenting import adopt_descendants, dying_with_us
from orchestrator.host.processes import ProcessId
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import write_record
from orchestrator.serving.job import DETACH, KEEPER, READY, Ending, Job, ProcessRecord
from orchestrator.serving.log_files import keep_bounded
from orchestrator.units import format_mib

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
        self.others_shared_memory = set(shared_memory.existing())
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
            keeper_argv = tools.python_module(KEEPER, container.runtime)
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
            if code == tools.SSH_FAILED:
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
        mapped = shared_memory.mapped_by(member.pid for member in members) - self.others_shared_memory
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
        shared_memory.remove_abandoned(set(self.record.shared_memory))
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
