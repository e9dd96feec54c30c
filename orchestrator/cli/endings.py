"""How a command ends when something goes wrong: with an exit code that is never mistaken for a verdict."""

import io
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TextIO

from orchestrator.causes import Cause
from orchestrator.cli.output import show_error
from orchestrator.errors import Failure, OrchestratorError, from_os_error
from orchestrator.secrets import safe_to_show


class Interrupted(OrchestratorError):
    exit_code = 130


def report(raised: BaseException, as_json: bool) -> int:
    """Tell the user about any exception. Returns the exit code."""
    error = _as_error(raised)
    with suppress(Exception):  # the terminal may be what went away
        if as_json:
            # The standard encoder, since it also takes text that is not valid Unicode.
            print(json.dumps({"error": error.as_dict()}, indent=2), flush=True)
        else:
            show_error(error)
    return error.exit_code


def _as_error(raised: BaseException) -> OrchestratorError:
    match raised:
        case OrchestratorError():
            return raised
        case KeyboardInterrupt():
            return Interrupted(Cause.INTERRUPTED, "Interrupted. Whatever this command had started is stopped.")
        case OSError():
            return from_os_error(raised)
    message = "orchestrator met a case that it does not handle. This is not a verdict on the model."
    said = f"{type(raised).__name__}: {raised}"[:500]
    return Failure(Cause.INTERNAL_ERROR, message, "Report it, with the log.", said=said, log=_saved_traceback(raised))


def _saved_traceback(raised: BaseException) -> Path | None:
    import tempfile
    import traceback

    from orchestrator import settings

    for folder in (settings.cache_dir() / "crashes", Path(tempfile.gettempdir())):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            handle, path = tempfile.mkstemp(".txt", "orchestrator-traceback-", folder)
            with os.fdopen(handle, "w", encoding="utf-8", errors="replace") as file:
                file.write(safe_to_show("".join(traceback.format_exception(raised))))
            return Path(path)
    return None


class _Pipe(io.FileIO):
    """Output that nobody reads any more is dropped. Otherwise typer and rich would exit with 1, which means no."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def forgiving(stream: TextIO | None) -> TextIO:
    """A standard stream that may be closed, or lose its reader, without changing the exit code."""
    if stream is None:
        return Path(os.devnull).open("w", encoding="utf-8")
    if stream.isatty():
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


def exit_with(exit_code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        os._exit(exit_code)  # a normal exit would try the dead terminal again, and turn the code into 120
    sys.exit(exit_code)
