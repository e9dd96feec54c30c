"""Processes, known by pid and start time so that a reused pid is never signalled."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from msgspec import Struct

from orchestrator.host.windows_jobs import limits_of_our_job


class ProcessId(Struct, frozen=True):
    pid: int
    started: str

    def find(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if identify(self.pid) == self and not _has_exited(process):
                return process
        return None

    @property
    def alive(self) -> bool:
        return self.find() is not None


def _has_exited(process: psutil.Process) -> bool:
    # A process shows as a zombie once its first thread ends, while the others may still hold its memory and port.
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def identify(pid: int) -> ProcessId | None:
    try:
        if sys.platform == "linux":
            # Ticks since boot: psutil's wall-clock start time moves when NTP steps the clock.
            ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
            return ProcessId(pid, f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}:{ticks}")
        return ProcessId(pid, f"{psutil.Process(pid).create_time():.2f}")
    except (OSError, IndexError, psutil.Error):
        return None


def this_process() -> ProcessId:
    return identify(os.getpid()) or ProcessId(os.getpid(), "")


def running_with(*words: str) -> dict[ProcessId, list[str]]:
    """This user's processes that have these words in a row on their command line, each with the words after them."""
    user, found, parents = psutil.Process().username(), {}, {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # it has just ended
            argv = process.cmdline()
            at = argv.index(words[0]) if words[0] in argv else len(argv)
            if tuple(argv[at : at + len(words)]) == words and process.username() == user:
                parents[process.pid] = process.ppid()
                found[process.pid] = argv[at + len(words) :]
    # A child has its parent's command line until it has started its own program.
    ids = {pid: identify(pid) for pid in found if parents[pid] not in found}
    return {known: found[pid] for pid, known in ids.items() if known}


def is_suspended(target: ProcessId) -> bool:
    with suppress(psutil.Error):
        process = target.find()
        return process is not None and process.status() == psutil.STATUS_STOPPED
    return False


def descendants(root: ProcessId) -> list[ProcessId]:
    with suppress(psutil.Error):
        if process := root.find():
            return [found for child in process.children(recursive=True) if (found := identify(child.pid))]
    return []


def family(roots: Iterable[ProcessId]) -> list[ProcessId]:
    """The processes in `roots` that are alive, and all of their descendants."""
    members = {member for root in roots for member in (root, *descendants(root))}
    return [member for member in members if member.alive]


def send(target: ProcessId, *, kill: bool = False) -> None:
    with suppress(psutil.Error):
        if process := target.find():
            send_signal = process.kill if kill else process.terminate
            send_signal()
            if is_suspended(target):  # or it would never act on the signal
                process.resume()


def wait_until(condition: Callable[[], object], timeout_s: float, interval_s: float = 0.02) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval_s)
    return True


def end_all(find_members: Callable[[], list[ProcessId]], grace_s: float, timeout_s: float = 120) -> bool:
    """Ask processes to end, then kill them. They are looked up afresh each time, since a dying parent can fork."""
    if grace_s:
        for member in find_members():
            send(member)
        wait_until(lambda: not find_members(), grace_s)

    def all_killed() -> bool:
        members = find_members()
        for member in members:
            send(member, kill=True)
        return not members

    return wait_until(all_killed, timeout_s)


def end(target: ProcessId, grace_s: float) -> bool:
    return end_all(lambda: [target] if target.alive else [], grace_s)


def detached() -> dict[str, Any]:
    """Popen arguments for a child that the terminal's Ctrl-C and hang-up do not reach."""
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        if limits_of_our_job().lets_children_leave:  # asking where it is not allowed is an error
            flags |= subprocess.CREATE_BREAKAWAY_FROM_JOB
        return {"creationflags": flags}
    return {"start_new_session": True}


def ignore_hangup() -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def on_termination(handler: Callable[[int, Any], object]) -> None:
    """Handle SIGINT and SIGTERM, and SIGHUP unless nohup has asked for it to be ignored."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


class Activity(Struct, frozen=True):
    resident_bytes: int = 0
    read_bytes: int = 0
    cpu_s: float = 0
    mapped_bytes: int = 0  # the part of the resident memory that files back


def activity(members: Iterable[ProcessId]) -> Activity:
    resident, read, cpu, mapped = 0, 0, 0.0, 0
    for member in members:
        with suppress(psutil.Error, AttributeError):  # macOS has no I/O counters
            if process := member.find():
                memory = process.memory_info()
                resident += memory.rss
                mapped += getattr(memory, "shared", 0)
                cpu += sum(process.cpu_times()[:2])
                read += process.io_counters().read_bytes
    return Activity(resident, read, cpu, mapped)


def oom_kill_count() -> int | None:
    """How many processes the kernel has killed for memory since boot."""
    with suppress(OSError, KeyError):
        return int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())["oom_kill"])
    return None
