"""The entry points: the list of verbs, and how every outcome becomes an exit code."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from orchestrator.cli.output import print_json, show_error
from orchestrator.cli.verbs import cards, filings, fit, measure, registry, servers, smoke
from orchestrator.errors import BadInput, OrchestratorError, from_os_error

INTERRUPTED = 130

_GROUPS: dict[str, dict[str, Callable[..., int]]] = {
    "The whole job": {"smoke": smoke.smoke, "card": cards.card},
    "Models": {"init": registry.init, "add": registry.add, "list": registry.list_models, "show": registry.show},
    "Before a load": {"doctor": fit.doctor, "fit": fit.fit, "pull": fit.pull},
    "Serving": {
        "serve": servers.serve,
        "status": servers.status,
        "stop": servers.stop,
        "log": servers.log,
        "unit": servers.unit,
    },
    "Measuring": {
        "gate": measure.gate,
        "eval": measure.evaluate,
        "bench": measure.bench,
        "compare": measure.compare,
        "probe": measure.probe,
        "run": measure.run,
        "filings": filings.filings,
    },
}
_VERBS = {name: verb for verbs in _GROUPS.values() for name, verb in verbs.items()}


class _Grouped(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, verbs in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(7), self.commands[name].get_short_help_str(70)) for name in verbs])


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
    """With only the wanted verb, if that is one: building them all takes a tenth of a quick verb's time."""
    # Plain help: drawing it with rich would double the time that it takes.
    app = typer.Typer(cls=_Grouped, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(_root)
    for name, verb in _VERBS.items():
        if name == wanted or wanted not in _VERBS:
            app.command(name)(verb)
    return app


def run(arguments: list[str]) -> int:
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    try:
        command = typer.main.get_command(build_app(next(iter(arguments), None)))
        exit_code = int(command.main(arguments or ["--help"], "orchestrator", standalone_mode=False) or 0)
        if exit_code != INTERRUPTED or ours[:1] == ["run"]:
            return exit_code
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        error = OrchestratorError("interrupted", "Interrupted. Whatever this command had started is stopped.")
        error.exit_code = INTERRUPTED
    except typer.TyperException as usage:
        verb = [word for word in ours[:1] if word in _VERBS]
        error = BadInput("usage", usage.format_message(), f"See `{' '.join(['orchestrator', *verb])} --help`.")
    except OrchestratorError as raised:
        error = raised
    except OSError as raised:
        error = from_os_error(raised)
    with suppress(OSError):  # the terminal may be what went away
        print_json({"error": error.as_dict()}) if "--json" in ours else show_error(error)
    return error.exit_code


def _exit(exit_code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        os._exit(exit_code)  # a normal exit would try the dead terminal again, and turn the code into 120
    sys.exit(exit_code)


def main() -> NoReturn:
    _exit(run(sys.argv[1:]))


def smoke_main() -> NoReturn:
    _exit(run(["smoke", *sys.argv[1:]]))
