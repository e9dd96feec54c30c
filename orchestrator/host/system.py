"""The operating system around a server: its processor, its disks, and the settings that could end it overnight.

No setting is ever changed here.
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

from orchestrator.host.processes import JobLimits, limits_of_our_job
from orchestrator.units import MIB, counted

_LOGIND_DEFAULTS = {"KillUserProcesses": "no", "KillExcludeUsers": "root"}
_LOGIND_SETTING = re.compile(r"^\s*(\w+)\s*=\s*(.*?)\s*$", re.MULTILINE)
_STAT_BLOCK_BYTES = 512


def describe_processor(root: Path = Path("/")) -> str:
    """Return the processor's name and its number of cores, as words."""
    cpuinfo = _text_if_present(root / "proc/cpuinfo")
    if model_name := re.search(r"^model name\s*: (.+)", cpuinfo, re.MULTILINE):
        name = model_name[1]
    else:
        name = platform.processor() or platform.machine()
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    return f"{name} with {counted(cores, 'core')}"


def logout_risk(root: Path = Path("/")) -> str | None:
    """Return why logging out would kill a server that is started from here, with the fix, or None if it would not."""
    if platform.system() == "Windows":
        return _windows_logout_risk(limits_of_our_job())
    cgroup = _text_if_present(root / "proc/self/cgroup")
    user = getpass.getuser() if "user.slice" in cgroup else ""

    is_in_a_login_session = re.search(r"session-\w+\.scope", cgroup)
    if is_in_a_login_session and _logind_kills_processes_of(user, root):
        return (
            "logind has KillUserProcesses=yes, so logging out kills this server. "
            "Fix: run it as a system unit (`orchestrator unit NAME`), or set KillUserProcesses=no in logind.conf."
        )
    is_under_a_user_manager = re.search(r"user@\d+\.service", cgroup)
    if is_under_a_user_manager and not (root / "var/lib/systemd/linger" / user).exists():
        return (
            "systemd stops your user manager, and this server with it, when you log out. "
            f"Fix: `loginctl enable-linger {user}`, or run it as a system unit (`orchestrator unit NAME`)."
        )
    return None


def swap_devices(root: Path = Path("/")) -> list[str] | None:
    """Return the swap devices in use, or None where the system does not say."""
    swaps = root / "proc/swaps"
    if not swaps.exists():
        return None
    rows = swaps.read_text().splitlines()[1:]
    return [row.split()[0] for row in rows]


def earlyoom_arguments() -> list[str] | None:
    """Return earlyoom's command line, or None if it is not running."""
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "earlyoom":
            return process.info["cmdline"] or []
    return None


def free_bytes(path: Path) -> int:
    """Return the free space on the disk that holds this path, or that will hold it once it is made."""
    nearest_existing = next(folder for folder in (path, *path.parents) if folder.exists())
    return shutil.disk_usage(nearest_existing).free


def supports_sparse_files(folder: Path) -> bool:
    """Return True if a file in this folder can have a hole. If not, extending one to 97 GB would write 97 GB."""
    if sys.platform == "win32":
        return False  # a file there is sparse only when marked so, and Python's truncate writes zeros regardless
    probe = folder / "sparse-probe"
    try:
        with probe.open("wb") as file:
            file.truncate(16 * MIB)
        return probe.stat().st_blocks * _STAT_BLOCK_BYTES < MIB
    except OSError:
        return False
    finally:
        probe.unlink(missing_ok=True)


def drop_page_cache(model_files: Iterable[Path], switch: Path = Path("/proc/sys/vm/drop_caches")) -> str:
    """Empty the page cache as far as this user may, without ever prompting, and return words for how far that was."""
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


def _windows_logout_risk(job: JobLimits) -> str:
    fix = (
        "Fix: start `orchestrator serve NAME --foreground` from a scheduled task "
        "that runs whether or not you are signed in."
    )
    if JobLimits.KILL_ON_JOB_CLOSE in job and not job.lets_children_leave:
        return f"This terminal's job kills every process in it when the terminal closes, this server too. {fix}"
    return f"A server outlives this terminal, but Windows ends it when you sign out. {fix}"


def _logind_kills_processes_of(user: str, root: Path) -> bool:
    """Return True if logind.conf and its drop-ins say to kill this user's processes at logout."""
    drop_ins: list[Path] = []
    for base in ("usr/lib", "run", "etc"):
        drop_ins += (root / base / "systemd/logind.conf.d").glob("*.conf")
    drop_ins.sort(key=lambda path: path.name)

    settings = dict(_LOGIND_DEFAULTS)
    for path in (root / "etc/systemd/logind.conf", *drop_ins):
        with suppress(OSError):
            settings.update(_LOGIND_SETTING.findall(path.read_text()))
    kills = settings["KillUserProcesses"].lower() in ("yes", "true", "1", "on")
    return kills and user not in settings["KillExcludeUsers"].split()


def _text_if_present(path: Path) -> str:
    return path.read_text() if path.exists() else ""
