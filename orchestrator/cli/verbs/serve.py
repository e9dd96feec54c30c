"""The verb `serve`: start an entry's server and leave it running."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from orchestrator.cli.options import CommonOptions, LaunchOptions, Name, option, overrides_from
from orchestrator.cli.output import print_json, say, show_progress
from orchestrator.cli.views import server_json, show_overrides

if TYPE_CHECKING:
    from orchestrator.app.status import ServerStatus


def serve(
    *,
    name: Name,
    foreground: Annotated[
        bool, option("--foreground", "Keep running, and stop the server on exit. This suits systemd.")
    ] = False,
    launch: LaunchOptions,
    common: CommonOptions,
) -> int:
    """Launch a model and leave it running.

    A guard stops the server if the machine is about to run out of memory.

    \b
      orchestrator serve qwen3-8b
      orchestrator serve qwen3-8b-nothink --replace
    """
    from orchestrator.app import servers
    from orchestrator.app.status import status_at_launch
    from orchestrator.host import processes

    project = common.open_project()
    target = project.target(name, overrides_from(launch.assignments))
    options = launch.start_options(detach=not foreground)
    if not foreground:
        processes.ignore_hangup()  # an SSH link that drops in a twenty-minute load should not waste it

    with show_progress(bar=not foreground) as progress, servers.serve(project, target, options, progress) as server:
        status = status_at_launch(server)
        if foreground:
            with suppress(KeyboardInterrupt):  # this is how systemd stops it
                _report_server(status, common.as_json)
                server.wait_for_end()
            return 0
    _report_server(status, common.as_json)
    return 0


def _report_server(server: "ServerStatus", as_json: bool) -> None:
    if as_json:
        print_json(server_json(server))
        return
    say((server.name, "bold"), " is serving at ", (server.base_url, "green"))
    show_overrides(server.set)
    say(f"Log: {server.log}\nStop it with: orchestrator stop {server.name}")
