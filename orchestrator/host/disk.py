"""Free space, sparse files and the page cache."""

import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.units import MIB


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
