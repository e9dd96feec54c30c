"""The verb `status`: show the servers and runs as they stand now."""

from typing import TYPE_CHECKING, Annotated

from msgspec import UNSET

from orchestrator.cli.options import CommonOptions, Names, option
from orchestrator.cli.output import Styled, coloured, print_json, say, show_table
from orchestrator.cli.views import JsonObject, server_json, show_overrides
from orchestrator.errors import Failure
from orchestrator.units import format_mib

if TYPE_CHECKING:
    from orchestrator.app.status import RunStatus, ServerStatus, Status


def status(
    *,
    names: Names = None,
    check: Annotated[bool, option("--check", "Ask each server for a token; exit 3 unless all answer.")] = False,
    everywhere: Annotated[bool, option("--all", "Check other projects' servers too.")] = False,
    common: CommonOptions,
) -> int:
    """Show all of your servers, and this project's runs in progress.

    \b
      orchestrator status
      orchestrator status qwen3-8b --check
    """
    from orchestrator.app.status import read_status

    current = read_status(common.find_project(), names or [], check=check, everywhere=everywhere)
    if common.as_json:
        print_json(_status_json(current))
    else:
        _show_status(current, check)
    if check and not current.is_well:
        return Failure.exit_code
    return 0


def _show_status(current: "Status", was_to_check: bool) -> None:
    if current.servers:
        show_table(("Name", "State", "URL", "KV cache", "Headroom"), map(_server_row, current.servers))
        if was_to_check and all(server.problem is UNSET for server in current.servers):
            say(("None of these is this project's, so none was checked. --all checks them.", "red"))
    elif not current.missing:
        say("Nothing is being served.")
    for server in current.servers:
        _show_remarks(server)
    for name in current.missing:
        say((f"{name} is not being served.", "red"))
    for name in current.twins:
        say((f"Its twin {name} is running.", "yellow"))
    for ended in current.ended:
        say((str(ended["message"]), "red"), f"\n  Fix: {ended['hint']}\n  Log: {ended['log']}")
    for run in current.runs:
        _show_run(run)
    for path in current.damaged:
        say((f"The records of {path} are damaged, or you may not read them.", "yellow"))


def _server_row(server: "ServerStatus") -> list[Styled]:
    state = coloured("fail" if server.problem else server.state)
    return [server.name, state, server.base_url, format_mib(server.kv_mib), format_mib(server.headroom_mib)]


def _show_remarks(server: "ServerStatus") -> None:
    """Print what the table has no column for."""
    show_overrides(server.set, f": {server.name}")
    if not server.own:
        say((f"{server.name} on port {server.port} is from {server.project}", "dim"))
    if server.changed:
        say((f"{server.name} no longer matches its entry: {'; '.join(server.changed)}.", "yellow"))
    if server.problem:
        say((f"{server.name} failed the check: {server.problem}", "red"))


def _show_run(run: "RunStatus") -> None:
    word = {None: run.state, True: "pass", False: "fail"}[run.passed]
    hint = ""
    if run.state == "interrupted" and run.verb in ("smoke", "gate", "baseline", "eval"):
        hint = f" (continue it with: orchestrator {run.verb} --resume)"
    say(f"Run {run.id}: ", coloured(word), hint)
    show_overrides(run.set)
    for name, steps in run.steps.items():
        if run.state != "finished" and name not in run.ended:
            remaining = [step for step, is_done in steps.items() if not is_done]
            say(f"  {name}, still to do: {', '.join(remaining) or 'stop the server'}")
    if run.now:
        say(f"  {run.now}")


def _status_json(current: "Status") -> JsonObject:
    return {
        "servers": [_running_json(server) for server in current.servers],
        "ended": current.ended,
        "runs": [_run_json(run) for run in current.runs],
        "damaged": current.damaged,
        "missing": current.missing,
        "twins": current.twins,
    }


def _running_json(server: "ServerStatus") -> JsonObject:
    """Return a server's keys. It has `problem` only if it was checked."""
    data = {**server_json(server), "own": server.own, "changed": server.changed}
    if server.problem is not UNSET:
        data["problem"] = server.problem
    return data


def _run_json(run: "RunStatus") -> JsonObject:
    return {
        "id": run.id,
        "verb": run.verb,
        "state": run.state,
        "passed": run.passed,
        "steps": run.steps,
        "set": run.set,
        "run_dir": run.run_dir,
        "now": run.now,
    }
