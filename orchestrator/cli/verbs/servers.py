"""serve, status, stop, log and unit."""

from contextlib import suppress
from typing import Annotated

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say
from orchestrator.cli.progress import reporting
from orchestrator.errors import Failure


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
    check: Annotated[bool, typer.Option("--check", help="Ask each server for a token; this evicts its cache.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Show what is being served, and runs in progress."""
    from orchestrator.app import status as statuses
    from orchestrator.cli.views.status import show_status

    found = statuses.status(o.open_project(registry), check)
    frozen = any(server.problem for server in found.servers)
    return respond(as_json, found, lambda: show_status(found), Failure.exit_code if frozen else 0)


def stop(names: o.Names = None, registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Stop servers. With no name, stop them all, and any detached run."""
    from orchestrator.app import servers

    done = servers.stop(o.open_project(registry), names or [])
    everything = ", ".join([*done.runs, *done.stopped])
    return respond(as_json, done, lambda: say(f"Stopped {everything}." if everything else "Nothing was running."))


def log(
    target: Annotated[str, typer.Argument(metavar="NAME|FILE", help="A model's last log, or any log.")],
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Explain an engine's log: its sizes, or why it failed."""
    from orchestrator.app import servers
    from orchestrator.app.project import Project
    from orchestrator.cli.views.launch import show_log
    from orchestrator.runs.records import to_plain

    path, facts = servers.explain_log(Project(registry), target)  # a file needs no registry, so none is read yet
    return respond(as_json, to_plain(facts) | {"log": path}, lambda: show_log(facts, path))


def unit(name: o.Name, assignments: o.Set = None, registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Print a systemd unit that serves a model from boot.

    \b
      orchestrator unit qwen3-8b | sudo tee /etc/systemd/system/qwen3-8b.service
    """
    from orchestrator.app.unit import unit_text

    text = unit_text(o.open_project(registry), name, assignments or [])
    return respond(as_json, {"unit": text}, lambda: typer.echo(text, nl=False))
