"""Every error that a user can meet. The class decides the exit code.

OrchestratorError
├── Refused    1  the answer is no
├── BadInput   2  the input or the configuration is wrong
└── Failure    3  the engine, the network or the machine failed
"""

import errno
from collections.abc import Iterable
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.secrets import safe_to_show

_MOST_CHOICES = 12


class OrchestratorError(Exception):
    """An error with its fix in `hint`. `cause` is a stable name for programs, and `said` quotes what failed.

    Errors quote their input and are both printed and stored, so secrets are taken out of them here.
    """

    exit_code = 3

    def __init__(
        self, cause: Cause, message: str, hint: str | None = None, *, said: str | None = None, log: Path | None = None
    ) -> None:
        self.cause = cause
        self.message = safe_to_show(message)
        self.hint = hint and safe_to_show(hint)
        self.said = said and safe_to_show(said)
        super().__init__(self.message)
        self.log = log

    def __str__(self) -> str:
        details = {"It said": self.said, "Fix": self.hint, "Log": self.log}
        return "\n".join([self.message, *(f"  {label}: {text}" for label, text in details.items() if text)])

    def as_dict(self) -> dict[str, str | None]:
        log = str(self.log) if self.log else None
        return {"cause": self.cause, "message": self.message, "hint": self.hint, "said": self.said, "log": log}


class Refused(OrchestratorError):
    exit_code = 1


class BadInput(OrchestratorError):
    exit_code = 2


class Failure(OrchestratorError):
    exit_code = 3


def from_os_error(error: OSError) -> Failure:
    message = ": ".join(str(part) for part in (error.strerror or error, error.filename) if part) + "."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(
            Cause.DISK_FULL, message, "Free some space, then run it again; `smoke --resume` keeps what is done."
        )
    return Failure(Cause.OS_ERROR, message, "Check that the path exists and that you may use it.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    known = sorted(choices)
    if close := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {close[0]}?"
    if len(known) > _MOST_CHOICES:
        return f"Use one of: {', '.join(known[:_MOST_CHOICES])}, …"
    return f"Use one of: {', '.join(known)}." if known else "None is defined."
