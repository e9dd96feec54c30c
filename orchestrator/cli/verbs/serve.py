"""The verb `serve`: start an entry's server and leave it running."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

from orchestrator.causes import Cause
from orchestrator.cli.options import CommonOptions, LaunchOptions, name_argument, option, overrides_from
from orchestrator.cli.output import Styled, coloured, print_json, say, show_error, show_progress, show_table
from orchestrator.cli.views import JsonObject, server_json, show_overrides
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.units import format_list

if TYPE_CHECKING:
    from orchestrator.app.servers import ServerOrError
    from orchestrator.app.status import ServerStatus


def serve(
    *,
    names: Annotated[list[str], name_argument("NAME...")],
    foreground: Annotated[
        bool, option("--foreground", "Keep running, and stop the server on exit. This suits systemd.")
    ] = False,
    launch: LaunchOptions,
    common: CommonOptions,
) -> int:
    """Launch models and leave them running.

    Several must fit together. A guard stops a server if the machine is about to run out of memory.

    \b
      orchestrator serve qwen3-8b
      orchestrator serve qwen3-8b-nothink --replace
      orchestrator serve qwen3-8b smollm2-135m
    """
    from orchestrator.app import servers
    from orchestrator.app.status import status_at_launch
    from orchestrator.host import processes
    from orchestrator.host.systemd import take_link

    systemd = take_link()
    project = common.open_project()
    targets = [project.target(name, overrides_from(launch.assignments)) for name in dict.fromkeys(names)]
    if foreground and len(targets) > 1:
        raise BadInput(Cause.USAGE, "--foreground holds one server.", "Give each entry a command or a unit of its own.")
    options = launch.start_options(detach=not foreground)
    if not foreground:
        processes.ignore_hangup()  # an SSH link that drops in a twenty-minute load should not waste it

    if len(targets) > 1:
        with show_progress() as progress:
            results = servers.serve_together(project, targets, options, progress)
        return _report_several(results, common.as_json)

    (target,) = targets
    if foreground and systemd:
        from orchestrator.app.service import run_service

        with show_progress(bar=False) as progress:
            run_service(project, target, options, progress, systemd, partial(_report_server, as_json=common.as_json))
        return 0

    with show_progress(bar=not foreground) as progress, servers.serve(project, target, options, progress) as server:
        status = status_at_launch(server)
        if foreground:
            with suppress(KeyboardInterrupt):  # this is how a router stops it
                _report_server(status, common.as_json)
                server.wait_for_end()
            return 0
    _report_server(status, common.as_json)
    return 0


def _report_several(results: dict[str, "ServerOrError"], as_json: bool) -> int:
    from orchestrator.app.status import status_at_launch

    errors = {}
    serving = []
    models: list[JsonObject] = []
    for name, result in results.items():
        if isinstance(result, OrchestratorError):
            errors[name] = result
            models.append({"name": name, "error": result.as_dict()})
        else:
            serving.append(status_at_launch(result))
            models.append({**server_json(serving[-1]), "error": None})

    if as_json:
        data: JsonObject = {"passed": not errors, "models": models}
        if errors:  # a program finds the error where every other verb puts it
            data["error"] = next(iter(errors.values())).as_dict()
        print_json(data)
    else:
        _show_several(serving, errors)
    return max((error.exit_code for error in errors.values()), default=0)


def _show_several(serving: list["ServerStatus"], errors: dict[str, OrchestratorError]) -> None:
    for error in errors.values():
        show_error(error)
    rows: list[list[Styled]] = [[server.name, coloured(server.state), server.base_url] for server in serving]
    rows += [[name, coloured("ERROR"), ""] for name in errors]
    show_table(("Name", "State", "URL"), rows)
    if errors:
        say((f"{format_list(list(errors))} could not be served.", "red"))
    if serving:
        show_overrides(serving[0].set)
        say(f"Stop what is running with: orchestrator stop {' '.join(server.name for server in serving)}")


def _report_server(server: "ServerStatus", as_json: bool) -> None:
    if as_json:
        print_json(server_json(server))
        return
    say((server.name, "bold"), " is serving at ", (server.base_url, "green"))
    show_overrides(server.set)
    say(f"Log: {server.log}\nStop it with: orchestrator stop {server.name}")
