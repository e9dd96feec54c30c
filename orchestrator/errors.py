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

_MOST_CHOICES_SHOWN = 12


class OrchestratorError(Exception):
    """An OrchestratorError says what went wrong in `message`, and how to fix it in `hint`.

    `cause` is a stable name for programs, `said` quotes whatever failed, and `log` is a file with more. Errors quote
    their input and are both printed and stored, so secrets are taken out of them here.
    """

    exit_code = 3

    def __init__(
        self, cause: Cause, message: str, hint: str | None = None, *, said: str | None = None, log: Path | None = None
    ) -> None:
        self.cause = cause
        self.message = safe_to_show(message)
        self.hint = _safe_if_given(hint)
        self.said = _safe_if_given(said)
        self.log = log
        super().__init__(self.message)

    def __str__(self) -> str:
        lines = [self.message]
        if self.said:
            lines.append(f"  It said: {self.said}")
        if self.hint:
            lines.append(f"  Fix: {self.hint}")
        if self.log:
            lines.append(f"  Log: {self.log}")
        return "\n".join(lines)

    def as_dict(self) -> dict[str, str | None]:
        """Return the error as `--json` shows it."""
        log = str(self.log) if self.log else None
        return {"cause": self.cause, "message": self.message, "hint": self.hint, "said": self.said, "log": log}


class Refused(OrchestratorError):
    """The answer is no: for example, the model does not fit."""

    exit_code = 1


class BadInput(OrchestratorError):
    """The command line, the registry or a file that they name is wrong."""

    exit_code = 2


class Failure(OrchestratorError):
    """The engine, the network or the machine failed."""

    exit_code = 3


def from_os_error(error: OSError) -> Failure:
    """Return the Failure that explains an error of the operating system."""
    message = str(error.strerror or error)
    if error.filename:
        message += f": {error.filename}"
    message += "."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        hint = "Free some space, then run it again; `smoke --resume` keeps what is done."
        return Failure(Cause.DISK_FULL, message, hint)
    return Failure(Cause.OS_ERROR, message, "Check that the path exists and that you may use it.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return the hint for an unknown word: the choice that is nearest to it, or else a list of the choices."""
    from difflib import get_close_matches

    known = sorted(choices)
    if not known:
        return "None is defined."
    if nearest := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {nearest[0]}?"
    if len(known) > _MOST_CHOICES_SHOWN:
        return f"Use one of: {', '.join(known[:_MOST_CHOICES_SHOWN])}, …"
    return f"Use one of: {', '.join(known)}."


def _safe_if_given(text: str | None) -> str | None:
    if not text:
        return text
    return safe_to_show(text)
