"""serve, status, stop, log and unit."""

import sys
from contextlib import suppress
from typing import Annotated

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say
from orchestrator.cli.progress import reporting
from orchestrator.errors import Failure
from orchestrator.files import printable


def serve(
    name: o.Name,
    foreground: Annotated[bool, typer.Option("--foreground", help="Stay, and stop it on exit: for systemd.")] = False,
    replace: o.Replace = False,
    force: o.Force = False,
    health_timeout: o.HealthTimeout = None,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Launch a model and leave it running, under the memory guard.

    \b
      orchestrator serve qwen3-8b
      orchestrator serve qwen3-8b-nothink --replace
    """
    from orchestrator.app import servers
    from orchestrator.app.status import status_at_launch
    from orchestrator.cli.views.status import show_served
    from orchestrator.host import processes
    from orchestrator.serving.start import StartOptions

    project = o.open_project(registry)
    target = project.target(name, o.overrides_from(assignments))
    options = StartOptions(force=force, replace=replace, detach=not foreground, health_timeout_s=health_timeout)
    if not foreground:
        processes.ignore_hangup()  # an SSH link that drops in a twenty-minute load should not waste it
    with reporting(live=not foreground) as progress, servers.serve(project, target, options, progress) as server:
        found = status_at_launch(server)
        if foreground:
            with suppress(KeyboardInterrupt):  # how systemd stops it
                respond(as_json, found, lambda: show_served(found))
                server.wait_for_end()
            return 0
    return respond(as_json, found, lambda: show_served(found))


def status(
    names: o.Names = None,
    check: Annotated[bool, typer.Option("--check", help="Ask for a token; exit 3 unless one comes.")] = False,
    everywhere: Annotated[bool, typer.Option("--all", help="Check other projects' servers too.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Show all of your servers, and this project's runs in progress.

    \b
      orchestrator status
      orchestrator status qwen3-8b --check
    """
    from orchestrator.app import status as statuses
    from orchestrator.cli.views.status import show_status

    found = statuses.status(o.find_project(registry), names or [], check=check, everywhere=everywhere)
    return respond(
        as_json, found, lambda: show_status(found, check), Failure.exit_code if check and not found.is_well else 0
    )


def stop(
    names: o.Names = None,
    everywhere: Annotated[bool, typer.Option("--all", help="Other projects' servers too.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Stop servers. With no name, this project's, and its detached runs."""
    from orchestrator.app import servers

    done = servers.stop(o.find_project(registry), names or [], everywhere)

    def draw() -> None:
        everything = ", ".join([*done.runs, *done.stopped])
        here = " in this project" if done.others else ""
        say(f"Stopped {everything}." if everything else f"Nothing was running{here}.")
        for other in done.others:
            say((f"Still running: {other.name}, from {other.project}. `stop {other.name} --all` stops it.", "yellow"))

    return respond(as_json, done, draw)


def log(
    target: Annotated[str, typer.Argument(metavar="NAME|FILE", help="A model's last log, or any log.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print its lines, until the server ends.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Explain an engine's log: its sizes, or why it failed."""
    from orchestrator.app import servers
    from orchestrator.cli.views.launch import show_log
    from orchestrator.runs.records import to_plain

    project = o.find_project(registry)
    if follow:
        stream = sys.stderr if as_json else sys.stdout
        for text in servers.follow_log(project, target):
            print(printable(text.replace("\r\n", "\n")), end="", file=stream, flush=True)
    path, facts = servers.explain_log(project, target)
    return respond(as_json, to_plain(facts) | {"log": path}, lambda: show_log(facts, path))


def unit(name: o.Name, assignments: o.Set = None, registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Print a systemd unit that serves a model from boot.

    \b
      orchestrator unit qwen3-8b | sudo tee /etc/systemd/system/qwen3-8b.service
    """
    from orchestrator.app.servers import left_behind_warnings, unit_text

    text = unit_text(o.open_project(registry), name, assignments or [])
    for warning in left_behind_warnings():
        say(("warning: ", "bold yellow"), warning, stderr=True)
    return respond(as_json, {"unit": text}, lambda: typer.echo(text, nl=False))
