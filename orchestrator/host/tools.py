"""Other programs that we run to completion. Arguments never pass through a shell."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import Failure

SSH_FAILED = 255  # ssh's exit code when the link failed, and not the remote command


class Output(Struct, frozen=True):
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
) -> Output:
    """A short command's output, whatever its exit code. Engines go through here, so it also works on Windows."""
    try:
        done = subprocess.run(argv, cwd=cwd, env=env, timeout=timeout_s, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise _cannot_run(argv[0], error.strerror) from None
    except subprocess.TimeoutExpired:
        raise Failure(Cause.TOOL_HUNG, f"{argv[0]} gave no answer in {timeout_s:.0f} s.", "Run it by hand.") from None
    return Output(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))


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
