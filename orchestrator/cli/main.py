"""The entry points: the list of verbs, and one command's way through it."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from orchestrator.causes import Cause
from orchestrator.cli import endings
from orchestrator.cli.code_pages import fall_back_to_ascii
from orchestrator.cli.verbs import (
    baseline,
    cards,
    entries,
    filings,
    fit,
    measure,
    moving,
    records,
    registry,
    searches,
    servers,
    smoke,
)
from orchestrator.errors import BadInput

_GROUPS: dict[str, dict[str, Callable[..., int]]] = {
    "Try a new model": {"doctor": fit.doctor, "fit": fit.fit, "pull": fit.pull, "smoke": smoke.smoke},
    "Move in, and keep the registry": {
        "init": entries.init,
        "add": entries.add,
        "import": moving.import_file,
        "remove": entries.remove,
        "list": registry.list_models,
        "show": registry.show,
    },
    "Serve, or hand over to a router": {
        "serve": servers.serve,
        "status": servers.status,
        "stop": servers.stop,
        "log": servers.log,
        "unit": servers.unit,
        "export": moving.export,
    },
    "Check and measure a server": {
        "gate": measure.gate,
        "eval": measure.evaluate,
        "bench": measure.bench,
        "probe": measure.probe,
        "run": measure.run,
        "filings": filings.filings,
    },
    "Upgrade and tune": {
        "baseline": baseline.baseline,
        "trial": searches.trial,
        "bisect": searches.bisect,
        "compare": measure.compare,
    },
    "Keep the records": {"card": cards.card, "runs": records.runs, "prune": records.prune},
}
_VERBS = {name: verb for verbs in _GROUPS.values() for name, verb in verbs.items()}


class _Grouped(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, verbs in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), self.commands[name].get_short_help_str(70)) for name in verbs])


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
    """Does this model, on this pinned engine, with these flags, fit this box and serve correctly?

    \b
      orchestrator smoke                     prove the set-up on a tiny model
      orchestrator fit deepseek-v4-flash     check memory before the download
      orchestrator serve qwen3-8b-nothink    serve a thinking-off twin
      orchestrator smoke qwen3-8b --full     gate, evaluate, update the card

    Exit codes: 0 yes, 1 no, 2 bad input, 3 something failed. Every verb takes --json.
    """


def build_app(wanted: str | None = None) -> typer.Typer:
    """The typer application. Given a verb, it holds only that one, since building them all is slow."""
    # Plain help: drawing it with rich would double the time that it takes.
    app = typer.Typer(cls=_Grouped, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(_root)
    for name, verb in _VERBS.items():
        if name == wanted or wanted not in _VERBS:
            app.command(name)(verb)
    return app


def run(arguments: list[str]) -> int:
    """Run one command and return its exit code. No exception gets past this."""
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    try:
        return _dispatch(arguments or ["--help"])
    except (Exception, KeyboardInterrupt) as raised:
        return endings.report(raised, as_json="--json" in ours)


def _dispatch(arguments: list[str]) -> int:
    verb = arguments[0]
    app = typer.main.get_command(build_app(verb))
    try:
        exit_code = app.main(arguments, "orchestrator", standalone_mode=False)
    except typer.TyperException as usage:
        from orchestrator.app.junit import junit_report

        command = f"orchestrator {verb}" if verb in _VERBS else "orchestrator"
        with junit_report(_junit_in(app, arguments), verb):
            raise BadInput(Cause.USAGE, usage.format_message(), f"See `{command} --help`.") from None
    # typer turns Ctrl-C into this code. From `run` it may also be the code of the user's tool.
    if exit_code == endings.Interrupted.exit_code and verb != "run":
        raise KeyboardInterrupt
    return int(exit_code or 0)


def _junit_in(app: Any, arguments: list[str]) -> Path | None:
    """Return the --junit file of a command line that has a mistake in it."""
    verb, *words = arguments
    if verb not in _VERBS:
        return None
    context = app.commands[verb].make_context(verb, words, resilient_parsing=True, ignore_unknown_options=True)
    path = context.params.get("junit")
    return Path(path) if path else None


def main(leading_arguments: Sequence[str] = ()) -> NoReturn:
    sys.stdout, sys.stderr = endings.forgiving(sys.stdout), endings.forgiving(sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        fall_back_to_ascii(stream)
    endings.exit_with(run([*leading_arguments, *sys.argv[1:]]))


def smoke_main() -> NoReturn:
    main(["smoke"])
