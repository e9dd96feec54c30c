"""Windows holds processes together in jobs. OpenSSH puts each login in one, and kills all of it when the login ends.

Processes, known by pid and start time so that a reused pid is never signalled.

Make the operating system hold a process tree together, so that not even kill -9 leaves an orphan.

Other programs that we run to completion. Arguments never pass through a shell.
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

_EXTENDED_LIMIT_INFORMATION = 9
_LIMIT_WORDS, _FLAGS_AT = 36, 4  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64-bit Windows, and its LimitFlags


class Limits(IntFlag):
    BREAKAWAY_OK = 0x800
    SILENT_BREAKAWAY_OK = 0x1000
    KILL_ON_JOB_CLOSE = 0x2000

    @property
    def lets_children_leave(self) -> bool:
        return bool(self & (Limits.BREAKAWAY_OK | Limits.SILENT_BREAKAWAY_OK))


def limits_of_our_job() -> Limits:
    """None at all outside a job, and on other systems."""
    limits = (ctypes.c_uint32 * _LIMIT_WORDS)()
    if sys.platform == "win32":
        query = ctypes.WinDLL("kernel32").QueryInformationJobObject
        query(None, _EXTENDED_LIMIT_INFORMATION, limits, ctypes.sizeof(limits), None)
    return Limits(limits[_FLAGS_AT])


def join_one_that_dies_with_us() -> None:
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * _LIMIT_WORDS)()
        limits[_FLAGS_AT] = Limits.KILL_ON_JOB_CLOSE
        if not (
            kernel.SetInformationJobObject(job, _EXTENDED_LIMIT_INFORMATION, limits, ctypes.sizeof(limits))
            and kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))
        ):
            raise ctypes.WinError(ctypes.get_last_error())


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


_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_descendants() -> None:
    """Keep every descendant under this process."""
    join_one_that_dies_with_us()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def dying_with_us(*, gently: bool) -> Callable[[], None] | None:
    """The `preexec_fn` for a child that must end when this process does."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()
    number = signal.SIGTERM if gently else signal.SIGKILL

    def bind_to_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
        if os.getppid() != parent:  # it died before the line above
            os._exit(1)
        with suppress(OSError):  # if the kernel must choose, it should take the engine and leave sshd
            Path("/proc/self/oom_score_adj").write_text("500")

    return bind_to_parent


SSH_FAILED = 255  # ssh's exit code when the link failed, and not the remote command


class ProgramOutput(Struct, frozen=True):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def text(self) -> str:
        return f"{self.stdout}\n{self.stderr}"

    @property
    def last_line(self) -> str:
        return self.text.strip().rpartition("\n")[2].strip()


def capture(
    argv: Sequence[str | Path], env: Mapping[str, str] | None = None, timeout_s: float = 60, cwd: Path | None = None
) -> ProgramOutput:
    """A short command's output, whatever its exit code. Engines go through here, so it also works on Windows."""
    try:
        done = subprocess.run(argv, cwd=cwd, env=env, timeout=timeout_s, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise _cannot_run(argv[0], error.strerror) from None
    except subprocess.TimeoutExpired:
        raise Failure(Cause.TOOL_HUNG, f"{argv[0]} gave no answer in {timeout_s:.0f} s.", "Run it by hand.") from None
    return ProgramOutput(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))


def stream(argv: Sequence[str | Path], on_line: Callable[[str], object], env: Mapping[str, str] | None = None) -> int:
    """Run a long command such as a build, handing over each line as it comes. Returns the exit code."""
    if sys.platform == "win32":  # which `sh` does not support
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
    return folder / (f"{name}.exe" if sys.platform == "win32" else name)


def python_module(module: str, *arguments: str | Path) -> list[str]:
    """The command for one of our own modules. -P keeps a folder called `orchestrator` here from shadowing it."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def _cannot_run(program: str | Path, reason: str | None) -> Failure:
    hint = "Install it; `orchestrator doctor` checks tools."
    return Failure(Cause.TOOL_MISSING, f"Cannot run {program}: {reason}.", hint)
