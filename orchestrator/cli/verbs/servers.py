"""serve, status, stop, log and unit."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say
from orchestrator.errors import BadInput


def serve(
    name: o.Name,
    foreground: Annotated[bool, typer.Option("--foreground", help="Stay, and stop it on exit: for systemd.")] = False,
    replace: o.Replace = False,
    force: o.Force = False,
    health_timeout: o.HealthTimeout = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Launch a model and leave it running, under the memory guard.

    \b
      orchestrator serve qwen3-8b
      orchestrator serve qwen3-8b-nothink --replace
    """
    from orchestrator.cli.progress import reporting
    from orchestrator.cli.views.launch import server_json, show_served
    from orchestrator.host import processes, system
    from orchestrator.registry.load import load_registry, state_folder
    from orchestrator.serving.start import StartOptions, served

    loaded = load_registry(registry)
    model, state = loaded.model(name), state_folder(loaded)
    options = StartOptions(
        force=force, replace=replace, shared=True, detach=not foreground, health_timeout_s=health_timeout
    )
    if not foreground:
        processes.ignore_hangup()  # an SSH link that drops in a twenty-minute load should not waste it
    server = None
    try:
        with (
            reporting(live=not foreground) as progress,
            served(model, state, state.new_run("serve").entry(name), options, progress) as server,
        ):
            if not foreground and (risk := system.logout_risk()):
                progress.warn(risk)
            if foreground:
                respond(as_json, server_json(server), lambda: show_served(server))
                sys.stdout.flush()
                server.wait_for_end()
                return 0
    except KeyboardInterrupt:
        if server and foreground:
            return 0  # how systemd stops it
        raise
    return respond(as_json, server_json(server), lambda: show_served(server))


def status(
    check: Annotated[bool, typer.Option("--check", help="Ask each server for a token; this evicts its cache.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Show what is being served, and runs in progress."""
    from orchestrator.cli.views.status import gather, show_status
    from orchestrator.registry.load import load_registry, state_folder

    found = gather(state_folder(load_registry(registry)), check)
    frozen = any(server.get("problem") for server in found["servers"])
    return respond(as_json, found, lambda: show_status(found), 3 if frozen else 0)


def stop(names: o.Names = None, registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Stop servers. With no name, stop them all, and any detached run."""
    from orchestrator.registry.load import load_registry, state_folder
    from orchestrator.serving.server import all_servers
    from orchestrator.smoke.runs import stop_detached

    loaded = load_registry(registry)
    state = state_folder(loaded)
    known = {server.name for server in all_servers(state)}
    for name in set(names or []) - known:
        loaded.model(name)  # a misspelt name must not look like success
    runs, stopped = [] if names else stop_detached(state), []
    for server in all_servers(state):
        if not names or server.name in names:
            stopped += [server.name] if server.members() else []
            server.dismiss(state)
    everything = ", ".join([*runs, *stopped])
    return respond(
        as_json,
        {"stopped": stopped, "runs": runs},
        lambda: say(f"Stopped {everything}." if everything else "Nothing was running."),
    )


def log(
    target: Annotated[str, typer.Argument(metavar="NAME|FILE", help="A model's last log, or any log.")],
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Explain an engine's log: its sizes, or why it failed."""
    from orchestrator.cli.views.launch import show_log
    from orchestrator.engines import read_log
    from orchestrator.registry.load import NAME, load_registry, state_folder
    from orchestrator.runs.records import to_plain
    from orchestrator.serving.server import find_server

    path, server = Path(target).expanduser(), None
    if not path.is_file() and NAME.fullmatch(target) and path.suffix not in (".log", ".txt"):
        loaded = load_registry(registry)
        server = find_server(state_folder(loaded), target)
        if server is None:
            raise BadInput("no_log", f"{loaded.model(target).name} has never been launched here.", "Give a log's path.")
        path = server.folder.server_log
    facts = read_log(path)
    if server and facts.cause == "cpu_fallback" and not server.launch.knobs.gpu_layers:  # it was meant for the CPU
        facts.outcome, facts.cause, facts.summary, facts.said, facts.fix = "ready", None, None, None, None
    if server and server.ending and server.ending.reason not in ("stopped", "owner_gone"):
        failure = server.failure()
        facts.outcome, facts.cause, facts.summary, facts.fix = "fatal", failure.cause, failure.message, failure.hint
    return respond(as_json, to_plain(facts) | {"log": path}, lambda: show_log(facts, path))


def unit(name: o.Name, registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Print a systemd unit that serves a model from boot.

    \b
      orchestrator unit qwen3-8b | sudo tee /etc/systemd/system/qwen3-8b.service
    """
    from orchestrator.registry.load import load_registry
    from orchestrator.serving.unit import unit_text

    loaded = load_registry(registry)
    text = unit_text(loaded, loaded.model(name))
    return respond(as_json, {"unit": text}, lambda: typer.echo(text, nl=False))
