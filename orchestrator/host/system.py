"""The processor, and the settings that decide whether a server lives through the night. Everything here only reads.

Free space, sparse files and the page cache.
"""

import getpass
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator.host.processes import Limits, limits_of_our_job
from orchestrator.units import MIB, counted


def logout_risk(root: Path = Path("/")) -> str | None:
    """Why logging out would kill a server started from here, with the fix. None if it would not."""
    if platform.system() == "Windows":
        return _windows_risk(limits_of_our_job())
    membership = root / "proc/self/cgroup"
    cgroup = membership.read_text() if membership.exists() else ""
    user = getpass.getuser() if "user.slice" in cgroup else ""
    if re.search(r"session-\w+\.scope", cgroup) and _kills_user_processes(root, user):
        return (
            "logind has KillUserProcesses=yes, so logging out kills this server. "
            "Fix: run it as a system unit (`orchestrator unit NAME`), or set KillUserProcesses=no in logind.conf."
        )
    if re.search(r"user@\d+\.service", cgroup) and not (root / "var/lib/systemd/linger" / user).exists():
        return (
            "systemd stops your user manager, and this server with it, when you log out. "
            f"Fix: `loginctl enable-linger {user}`, or run it as a system unit (`orchestrator unit NAME`)."
        )
    return None


def _windows_risk(job: Limits) -> str:
    fix = "Fix: start `orchestrator serve NAME --foreground` from a scheduled task that runs whether or not you are in."
    if Limits.KILL_ON_JOB_CLOSE in job and not job.lets_children_leave:
        return f"This terminal's job kills every process in it when the terminal closes, this server too. {fix}"
    return f"A server outlives this terminal, but Windows ends it when you sign out. {fix}"


def _kills_user_processes(root: Path, user: str) -> bool:
    folders = [root / base / "systemd/logind.conf.d" for base in ("usr/lib", "run", "etc")]
    drop_ins = [path for folder in folders for path in folder.glob("*.conf")]
    values = {"KillUserProcesses": "no", "KillExcludeUsers": "root"}
    for path in (root / "etc/systemd/logind.conf", *sorted(drop_ins, key=lambda path: path.name)):
        with suppress(OSError):
            values |= dict(re.findall(r"^\s*(\w+)\s*=\s*(.*?)\s*$", path.read_text(), re.MULTILINE))
    kills = values["KillUserProcesses"].lower() in ("yes", "true", "1", "on")
    return kills and user not in values["KillExcludeUsers"].split()


def processor(root: Path = Path("/")) -> str:
    """Its name and its number of cores."""
    info = root / "proc/cpuinfo"
    name = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.MULTILINE)
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    return f"{name[1] if name else platform.processor() or platform.machine()} with {counted(cores, 'core')}"


def swap_devices(root: Path = Path("/")) -> list[str] | None:
    """The swap devices in use, or None where the system does not say."""
    swaps = root / "proc/swaps"
    return [line.split()[0] for line in swaps.read_text().splitlines()[1:]] if swaps.exists() else None


def earlyoom_arguments() -> list[str] | None:
    """earlyoom's command line, or None if it is not running."""
    processes = psutil.process_iter(["name", "cmdline"])
    return next((p.info["cmdline"] or [] for p in processes if p.info["name"] == "earlyoom"), None)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def supports_sparse_files(folder: Path) -> bool:
    """Whether a file here can have a hole. If not, extending one to 97 GB would write 97 GB."""
    if sys.platform == "win32":
        return False  # a file there is sparse only when marked so, and Python's truncate writes zeros regardless
    probe = folder / "sparse-probe"
    try:
        with probe.open("wb") as file:
            file.truncate(16 * MIB)
        return probe.stat().st_blocks * 512 < MIB
    except OSError:
        return False
    finally:
        probe.unlink(missing_ok=True)


def drop_page_cache(model_files: Iterable[Path], switch: Path = Path("/proc/sys/vm/drop_caches")) -> str:
    """Empty the page cache as far as we are allowed to, without ever prompting, and say how far that was."""
    if sys.platform != "linux":
        return "page cache left alone: only Linux lets it be dropped"
    with suppress(OSError), switch.open("wb", buffering=0) as control:
        os.sync()
        control.write(b"3")
        return "dropped the system's page cache"
    evicted = 0
    for path in model_files:
        with suppress(OSError), path.open("rb") as file:
            os.fdatasync(file.fileno())  # pages of a fresh download are dirty, and dirty pages stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            evicted += 1
    return f"evicted {evicted} model file(s) from the page cache (the system-wide drop needs root)"
