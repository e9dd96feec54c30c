"""The entry points: find a command's verb, run it, and end with the right exit code.

Exit code 1 means that the answer is no. Nothing else may produce it: neither a crash, nor a closed pipe, nor a
character that the terminal lacks.
"""

import codecs
import importlib
import inspect
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn, TextIO

import typer
from typer.core import TyperGroup

from orchestrator.causes import Cause
from orchestrator.cli.options import expand_groups
from orchestrator.cli.output import show_error
from orchestrator.errors import BadInput, Failure, OrchestratorError, did_you_mean, from_os_error
from orchestrator.secrets import safe_to_show

# Each verb, and the heading under which --help lists it.
_VERBS = {
    **dict.fromkeys(["fit", "smoke", "serve", "card"], "The four jobs"),
    **dict.fromkeys(["init", "doctor", "add", "import", "pull", "list", "show", "remove"], "Set up your models"),
    **dict.fromkeys(["status", "stop", "log", "unit", "export"], "Keep them running"),
    **dict.fromkeys(["gate", "clients", "eval", "bench", "run"], "Check and measure a server"),
    **dict.fromkeys(["baseline", "trial", "bisect", "compare"], "Upgrade and tune"),
    **dict.fromkeys(["runs", "prune"], "Keep the records"),
    **dict.fromkeys(["probe", "filings"], "Seldom needed"),
}
_RESERVED_BY_PYTHON = ("eval", "import", "list")  # the module and the function of these verbs end in an underscore

_ASCII_HANDLER = "orchestrator-ascii"
_ASCII_MARKS = {
    **dict(zip("█▓▒░▞▚·•●–—─━×÷", "#=+:%~.**----x/", strict=True)),
    "…": "...",
    "±": "+/-",
    "←": "<-",
}


class _Interrupted(OrchestratorError):
    """The user or the system asked the command to end."""

    exit_code = 130


class _LazyVerbs(TyperGroup):
    """This is the top-level command. It builds a verb only when asked for it, since building them all is slow."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _VERBS:
            return None
        return build_command(cmd_name)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the verbs under their headings, each with the first line of its help."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for verb, heading in _VERBS.items():
            summary = inspect.cleandoc(_import_verb(verb).__doc__ or "").partition("\n")[0]
            sections.setdefault(heading, []).append((verb.ljust(8), summary))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


class _ForgivingPipe(io.FileIO):
    """This pipe drops output once its reader has gone. Otherwise typer and rich would exit with 1."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def main(leading_arguments: Sequence[str] = ()) -> NoReturn:
    """Run the command in `sys.argv`, and exit."""
    sys.stdout = _safe_stream(sys.stdout)
    sys.stderr = _safe_stream(sys.stderr)
    exit_code = run([*leading_arguments, *sys.argv[1:]])
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        os._exit(exit_code)  # a normal exit would try the dead terminal again, and turn the code into 120
    sys.exit(exit_code)


def smoke_main() -> NoReturn:
    """Run `orchestrator smoke` with the arguments in `sys.argv`, and exit."""
    main(["smoke"])


def run(arguments: list[str]) -> int:
    """Run one command and return its exit code. No exception gets past this."""
    own_arguments = arguments
    if "--" in arguments:  # what follows is another program's command line
        own_arguments = arguments[: arguments.index("--")]
    try:
        return _dispatch(arguments or ["--help"])
    except (Exception, KeyboardInterrupt) as raised:
        error = _as_error(raised)
        _report(error, as_json="--json" in own_arguments)
        return error.exit_code


def build_command(verb: str) -> Any:
    """Return the typer command that parses and runs one verb."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(verb)(expand_groups(_import_verb(verb)))
    return typer.main.get_command(app)


def _import_verb(verb: str) -> Callable[..., int]:
    name = verb
    if verb in _RESERVED_BY_PYTHON:
        name += "_"
    module = importlib.import_module(f"orchestrator.cli.verbs.{name}")
    function: Callable[..., int] = getattr(module, name)
    return function


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"orchestrator {version('llm-orchestrator')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Check that a self-hosted model fits this box and is served correctly, before you trust it.

    \b
      orchestrator fit deepseek-v4-flash     will it fit? Downloads no weights
      orchestrator smoke                     serve a tiny model and gate it
      orchestrator serve qwen3-8b-nothink    serve a model with thinking off
      orchestrator card qwen3-8b             update its page from its runs

    An entry is a model with its settings, in the registry, models.toml. Its twin, NAME-nothink, has thinking off. The
    gate is the set of checks that a server must pass.

    Exit codes: 0 yes, 1 no, 2 bad input, 3 something failed. Every verb takes --json.
    """


def _dispatch(arguments: list[str]) -> int:
    """Parse the arguments, run their verb, and return its exit code."""
    verb = arguments[0]
    if verb not in _VERBS and not verb.startswith("-"):
        hint = f"{did_you_mean(verb, _VERBS)} `orchestrator --help` lists the verbs."
        raise BadInput(Cause.USAGE, f"There is no verb {verb}.", hint)

    # The help is plain text, since drawing it with rich would double the time that it takes.
    app = typer.Typer(cls=_LazyVerbs, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(_root)
    try:
        exit_code = typer.main.get_command(app).main(arguments, "orchestrator", standalone_mode=False)
    except typer.TyperException as mistake:
        _raise_usage_error(mistake.format_message(), arguments)

    # typer turns Ctrl-C into this code. From `run` it may also be the code of the user's tool.
    if exit_code == _Interrupted.exit_code and verb != "run":
        raise KeyboardInterrupt
    return int(exit_code or 0)


def _raise_usage_error(message: str, arguments: list[str]) -> NoReturn:
    """Raise BadInput for a command line that does not parse.

    The error also goes into the command's --junit file, where an earlier run's pass would otherwise stay.
    """
    from orchestrator.app.junit import junit_report

    verb, *words = arguments
    if verb not in _VERBS:
        raise BadInput(Cause.USAGE, message, "See `orchestrator --help`.") from None
    context = build_command(verb).make_context(verb, words, resilient_parsing=True, ignore_unknown_options=True)
    junit = context.params.get("junit")
    with junit_report(Path(junit) if junit else None, verb):
        raise BadInput(Cause.USAGE, message, f"See `orchestrator {verb} --help`.") from None


def _as_error(raised: BaseException) -> OrchestratorError:
    """Return any exception as an error with a cause and an exit code."""
    match raised:
        case OrchestratorError():
            return raised
        case KeyboardInterrupt():
            return _Interrupted(Cause.INTERRUPTED, "Interrupted. Whatever this command had started is stopped.")
        case OSError():
            return from_os_error(raised)
    message = "orchestrator met a case that it does not handle. This is not a verdict on the model."
    said = f"{type(raised).__name__}: {raised}"[:500]
    return Failure(Cause.INTERNAL_ERROR, message, "Report it, with the log.", said=said, log=_save_traceback(raised))


def _report(error: OrchestratorError, as_json: bool) -> None:
    with suppress(Exception):  # the terminal may be what went away
        if as_json:
            # Unlike msgspec, the standard encoder also takes text that is not valid Unicode.
            print(json.dumps({"error": error.as_dict()}, indent=2), flush=True)
        else:
            show_error(error)


def _save_traceback(raised: BaseException) -> Path | None:
    """Write the traceback to a new file and return its path, or None if no folder can take it."""
    import tempfile
    import traceback

    from orchestrator import settings

    text = safe_to_show("".join(traceback.format_exception(raised)))
    for folder in (settings.cache_dir() / "crashes", Path(tempfile.gettempdir())):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            handle, path = tempfile.mkstemp(".txt", "orchestrator-traceback-", folder)
            with os.fdopen(handle, "w", encoding="utf-8", errors="replace") as file:
                file.write(text)
            return Path(path)
    return None


def _safe_stream(stream: TextIO | None) -> TextIO:
    """Return a standard stream that may be closed, lose its reader or lack a character, and still take any text."""
    if stream is None:
        stream = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115 - it stays open until the process ends
    elif not stream.isatty():
        pipe = io.BufferedWriter(_ForgivingPipe(stream.fileno(), "w", closefd=False))
        stream = io.TextIOWrapper(pipe, stream.encoding, line_buffering=True)
    if hasattr(stream, "reconfigure"):
        codecs.register_error(_ASCII_HANDLER, _spell_in_ascii)
        stream.reconfigure(errors=_ASCII_HANDLER)
    return stream


def _spell_in_ascii(error: UnicodeError) -> tuple[str, int]:
    """Replace the characters that a stream's encoding lacks. A Windows pipe, for one, lacks those of our bars."""
    assert isinstance(error, UnicodeEncodeError)
    missing = error.object[error.start : error.end]
    return "".join(_ASCII_MARKS.get(character, "?") for character in missing), error.end
