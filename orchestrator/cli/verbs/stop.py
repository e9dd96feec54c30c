"""The verb `stop`: stop servers and detached runs."""

from typing import TYPE_CHECKING, Annotated

from orchestrator.cli.options import CommonOptions, Names, option
from orchestrator.cli.output import print_json, say

if TYPE_CHECKING:
    from orchestrator.app.servers import Stopped


def stop(
    *,
    names: Names = None,
    everywhere: Annotated[bool, option("--all", "Stop other projects' servers too.")] = False,
    common: CommonOptions,
) -> int:
    """Stop servers.

    With no name, it stops all of this project's servers and detached runs. A name means its twins too.
    """
    from orchestrator.app import servers

    result = servers.stop(common.find_project(), names or [], everywhere)
    if common.as_json:
        others = [{"name": server.name, "project": server.project} for server in result.others]
        print_json({"stopped": result.stopped, "runs": result.runs, "others": others, "twins": result.twins})
    else:
        _show_stopped(result)
    return 0


def _show_stopped(result: "Stopped") -> None:
    if result.runs or result.stopped:
        say(f"Stopped {', '.join([*result.runs, *result.stopped])}.")
    elif result.twins:
        say("Nothing of that name was running.")
    elif result.others:
        say("Nothing was running in this project.")
    else:
        say("Nothing was running.")
    for name in result.twins:
        say((f"Still running: its twin {name}. `stop {name}` stops it.", "yellow"))
    for server in result.others:
        say((f"Still running: {server.name}, from {server.project}. `stop {server.name} --all` stops it.", "yellow"))
