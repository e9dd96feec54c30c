"""Windows holds processes together in jobs. OpenSSH puts each login in one, and kills all of it when the login ends."""

import ctypes
import sys
from enum import IntFlag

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
