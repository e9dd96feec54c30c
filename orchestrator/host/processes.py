"""Finding, running and ending processes, on each operating system.

A process is known by its pid and its start time, so that a reused pid is never signalled. The operating system is made
to hold a process tree together, so that not even kill -9 leaves an orphan. Arguments never pass through a shell.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntFlag
from pathlib import Path
from typing import Any

import psutil
from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import Failure
from orchestrator.units import MIB

SSH_FAILED = 255  # ssh's exit code when the link failed, and not the remote command

# Linux
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_START_TIME_FIELD = 19  # in /proc/PID/stat, counted from the field after the program's name

# JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64-bit Windows: its class, its size in 32-bit words, and its word LimitFlags.
_JOB_LIMITS_CLASS = 9
_JOB_LIMITS_WORDS = 36
_JOB_LIMIT_FLAGS_INDEX = 4


class ProcessId(Struct, frozen=True):
    """A ProcessId names one process for good, even after its pid has been reused."""

    pid: int
    started: str

    def find(self) -> psutil.Process | None:
        """Return the process, or None if it has ended."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if identify(self.pid) == self and not _has_exited(process):
                return process
        return None

    @property
    def alive(self) -> bool:
        return self.find() is not None


class Activity(Struct, frozen=True):
    """This holds the memory that some processes occupy, and the reading and computing that they have done."""

    resident_bytes: int = 0
    read_bytes: int = 0
    cpu_s: float = 0
    mapped_bytes: int = 0  # the part of the resident memory that files back

    @property
    def private_mib(self) -> float:
        """Return the resident memory that no file backs."""
        return (self.resident_bytes - self.mapped_bytes) / MIB


class ProgramOutput(Struct, frozen=True):
    """This holds what a program printed, and how it ended."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def text(self) -> str:
        """Return stdout, followed by stderr."""
        return f"{self.stdout}\n{self.stderr}"

    @property
    def last_line(self) -> str:
        return self.text.strip().rpartition("\n")[2].strip()


class JobLimits(IntFlag):
    """These are the limit flags of a Windows job, which is how Windows holds processes together.

    OpenSSH puts each login in a job, and kills all of that job when the login ends.
    """

    BREAKAWAY_OK = 0x800
    SILENT_BREAKAWAY_OK = 0x1000
    KILL_ON_JOB_CLOSE = 0x2000

    @property
    def lets_children_leave(self) -> bool:
        return bool(self & (JobLimits.BREAKAWAY_OK | JobLimits.SILENT_BREAKAWAY_OK))


# Finding processes


def identify(pid: int) -> ProcessId | None:
    """Return the identity of the process that has this pid now, or None if there is no such process."""
    try:
        if sys.platform == "linux":
            # Ticks since boot, because psutil's wall-clock start time moves when NTP steps the clock.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            ticks = fields[_START_TIME_FIELD].decode()
            boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return ProcessId(pid, f"{boot_id}:{ticks}")
        return ProcessId(pid, f"{psutil.Process(pid).create_time():.2f}")
    except (OSError, IndexError, psutil.Error):
        return None


def this_process() -> ProcessId:
    return identify(os.getpid()) or ProcessId(os.getpid(), "")


def running_with(*words: str) -> dict[ProcessId, list[str]]:
    """Return this user's processes whose command lines have these words in a row, each with the words that follow."""
    user = psutil.Process().username()
    parent_of = {}
    arguments_of = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # the process has just ended
            arguments = _words_after(words, process.cmdline())
            if arguments is not None and process.username() == user:
                parent_of[process.pid] = process.ppid()
                arguments_of[process.pid] = arguments

    matches = {}
    for pid, arguments in arguments_of.items():
        if parent_of[pid] in arguments_of:
            continue  # a child has its parent's command line until it has started its own program
        if process_id := identify(pid):
            matches[process_id] = arguments
    return matches


def descendants(root: ProcessId) -> list[ProcessId]:
    """Return the children of a process, their children, and so on."""
    process = root.find()
    if process is None:
        return []
    try:
        children = process.children(recursive=True)
    except psutil.Error:
        return []
    process_ids = []
    for child in children:
        if process_id := identify(child.pid):
            process_ids.append(process_id)
    return process_ids


def family(roots: Iterable[ProcessId]) -> list[ProcessId]:
    """Return the processes in `roots` that are alive, and all of their descendants."""
    members = set()
    for root in roots:
        members.add(root)
        members.update(descendants(root))
    return [member for member in members if member.alive]


def is_suspended(process_id: ProcessId) -> bool:
    """Return True if the process has been stopped, as by Ctrl-Z or SIGSTOP."""
    process = process_id.find()
    try:
        return process is not None and process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def activity(members: Iterable[ProcessId]) -> Activity:
    """Return the activity of these processes, added together."""
    resident_bytes = 0
    mapped_bytes = 0
    read_bytes = 0
    cpu_s = 0.0
    for member in members:
        process = member.find()
        if process is None:
            continue
        with suppress(psutil.Error, AttributeError):  # macOS has no I/O counters
            memory = process.memory_info()
            resident_bytes += memory.rss
            mapped_bytes += getattr(memory, "shared", 0)
            times = process.cpu_times()
            cpu_s += times.user + times.system
            read_bytes += process.io_counters().read_bytes
    return Activity(resident_bytes, read_bytes, cpu_s, mapped_bytes)


def oom_kill_count() -> int | None:
    """Return how many processes the kernel has killed for memory since boot, or None if it does not say."""
    try:
        lines = Path("/proc/vmstat").read_text().splitlines()
        counters = dict(line.split() for line in lines)
        return int(counters["oom_kill"])
    except (OSError, KeyError):
        return None


def _has_exited(process: psutil.Process) -> bool:
    # A process shows as a zombie once its first thread ends, while the others may still hold its memory and port.
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def _words_after(words: tuple[str, ...], argv: list[str]) -> list[str] | None:
    """Return the rest of a command line after these words, or None if it does not have them in a row."""
    if words[0] not in argv:
        return None
    start = argv.index(words[0])
    stop = start + len(words)
    if tuple(argv[start:stop]) != words:
        return None
    return argv[stop:]


# Ending processes


def signal_to_end(process_id: ProcessId, *, kill: bool = False) -> None:
    """Ask a process to end, or kill it, without waiting."""
    process = process_id.find()
    if process is None:
        return
    with suppress(psutil.Error):
        if kill:
            process.kill()
        else:
            process.terminate()
        if is_suspended(process_id):  # or it would never act on the signal
            process.resume()


def end(process_id: ProcessId, grace_s: float) -> bool:
    """Ask a process to end, and kill it after `grace_s`. Return True once it is gone."""
    return end_all(lambda: [process_id] if process_id.alive else [], grace_s)


def end_all(find_members: Callable[[], list[ProcessId]], grace_s: float, timeout_s: float = 120) -> bool:
    """Ask processes to end, and kill them after `grace_s`. Return True once they are all gone.

    They are looked up afresh each time, since a dying parent can fork.
    """
    if grace_s:
        for member in find_members():
            signal_to_end(member)
        wait_until(lambda: not find_members(), grace_s)

    def all_killed() -> bool:
        members = find_members()
        for member in members:
            signal_to_end(member, kill=True)
        return not members

    return wait_until(all_killed, timeout_s)


def wait_until(condition: Callable[[], object], timeout_s: float, interval_s: float = 0.02) -> bool:
    """Poll the condition until it holds. Return False if the time runs out first."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval_s)
    return True


# Signals, and which processes live and die together


def detached_popen_options() -> dict[str, Any]:
    """Return the Popen arguments for a child that the terminal's Ctrl-C and hang-up do not reach."""
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        if limits_of_our_job().lets_children_leave:  # asking where it is not allowed is an error
            flags |= subprocess.CREATE_BREAKAWAY_FROM_JOB
        return {"creationflags": flags}
    return {"start_new_session": True}


def ignore_hangup() -> None:
    """Let this process live on when its terminal closes."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def on_termination(handler: Callable[[int, Any], object]) -> None:
    """Handle SIGINT and SIGTERM, and SIGHUP unless nohup has asked for it to be ignored."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


def adopt_descendants() -> None:
    """Keep every descendant under this process, even after its own parent has died."""
    _join_job_that_dies_with_us()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent_hook(*, gently: bool) -> Callable[[], None] | None:
    """Return the `preexec_fn` for a child that must end when this process does. Only Linux has one."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    parent_pid = os.getpid()
    death_signal = signal.SIGTERM if gently else signal.SIGKILL

    def bind_to_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, int(death_signal), 0, 0, 0)
        if os.getppid() != parent_pid:  # the parent died before the line above
            os._exit(1)
        with suppress(OSError):  # if the kernel must choose, it should take the engine and leave sshd
            Path("/proc/self/oom_score_adj").write_text("500")

    return bind_to_parent


def limits_of_our_job() -> JobLimits:
    """Return the limits of the Windows job that this process is in. Outside a job, and off Windows, no flag is set."""
    limits = (ctypes.c_uint32 * _JOB_LIMITS_WORDS)()
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.QueryInformationJobObject(None, _JOB_LIMITS_CLASS, limits, ctypes.sizeof(limits), None)
    return JobLimits(limits[_JOB_LIMIT_FLAGS_INDEX])


def _join_job_that_dies_with_us() -> None:
    """On Windows, put this process in a new job, whose members are all killed when this process ends."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        kernel.GetCurrentProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * _JOB_LIMITS_WORDS)()
        limits[_JOB_LIMIT_FLAGS_INDEX] = JobLimits.KILL_ON_JOB_CLOSE
        if not kernel.SetInformationJobObject(job, _JOB_LIMITS_CLASS, limits, ctypes.sizeof(limits)):
            raise ctypes.WinError(ctypes.get_last_error())
        if not kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess())):
            raise ctypes.WinError(ctypes.get_last_error())


# Running other programs to completion


def capture(
    argv: Sequence[str | Path], env: Mapping[str, str] | None = None, timeout_s: float = 60, cwd: Path | None = None
) -> ProgramOutput:
    """Run a short command and return its output, whatever its exit code.

    Engines are run through here, so it uses `subprocess`, which also works on Windows.
    """
    try:
        done = subprocess.run(argv, cwd=cwd, env=env, timeout=timeout_s, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise _cannot_run(argv[0], error.strerror) from None
    except subprocess.TimeoutExpired:
        raise Failure(Cause.TOOL_HUNG, f"{argv[0]} gave no answer in {timeout_s:.0f} s.", "Run it by hand.") from None
    return ProgramOutput(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))


def stream(argv: Sequence[str | Path], on_line: Callable[[str], object], env: Mapping[str, str] | None = None) -> int:
    """Run a long command such as a build, hand over each line as it comes, and return the exit code."""
    if sys.platform == "win32":  # `sh` does not support Windows, so there the lines all come at the end
        output = capture(argv, env, timeout_s=6 * 3600)
        for line in output.text.splitlines(keepends=True):
            on_line(line)
        return output.exit_code

    import sh

    try:
        command = sh.Command(str(argv[0]))
    except sh.CommandNotFound:
        raise _cannot_run(argv[0], "it is not installed") from None
    running: Any = command(
        *map(str, argv[1:]),
        _env=dict(env or os.environ),
        _iter=True,
        _bg_exc=False,
        _err_to_out=True,
        _tty_out=False,
        _decode_errors="replace",
        _new_session=True,
    )
    try:
        for line in running:
            on_line(line)
        running.wait()
    except sh.ErrorReturnCode as error:
        return int(error.exit_code)
    except BaseException:
        running.kill_group()  # a build's compilers must not outlive Ctrl-C
        raise
    return 0


def executable(folder: Path, name: str) -> Path:
    """Return the path of a program in a folder, with the suffix that this operating system gives programs."""
    if sys.platform == "win32":
        return folder / f"{name}.exe"
    return folder / name


def python_module(module: str, *arguments: str | Path) -> list[str]:
    """Return the command that runs one of our own modules.

    -P keeps a folder called `orchestrator` in the working directory from shadowing the package.
    """
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def _cannot_run(program: str | Path, reason: str | None) -> Failure:
    hint = "Install it; `orchestrator doctor` checks tools."
    return Failure(Cause.TOOL_MISSING, f"Cannot run {program}: {reason}.", hint)
