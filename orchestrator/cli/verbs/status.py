"""The verb `status`: show the servers and runs as they stand now."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from orchestrator.causes import Cause
from orchestrator.cli.options import CommonOptions, Names, option
from orchestrator.cli.output import Styled, coloured, print_json, redrawn, say, show_table
from orchestrator.cli.views import JsonObject, server_json, show_overrides
from orchestrator.errors import BadInput, Failure
from orchestrator.units import counted, format_figure, format_mib, format_seconds

_WATCH_S = 3
_NOTABLE_PAUSE_S = 10

if TYPE_CHECKING:
    from orchestrator.app.activity import Activity
    from orchestrator.app.status import RunStatus, ServerStatus, Status


def status(
    *,
    names: Names = None,
    check: Annotated[bool, option("--check", "Exit 3 unless each server is seen to work.")] = False,
    watch: Annotated[bool, option("--watch", "Keep it on the screen, until Ctrl-C.")] = False,
    everywhere: Annotated[bool, option("--all", "Look at other projects' servers too.")] = False,
    common: CommonOptions,
) -> int:
    """Show what your servers are doing, and runs in progress.

    \b
      orchestrator status
      orchestrator status qwen3-8b --check
    """
    from orchestrator.app.status import read_status

    def read() -> "Status":
        return read_status(common.find_project(), names or [], check=check, everywhere=everywhere)

    if watch and (check or common.as_json):
        hint = "For a monitor, run `orchestrator status --check --json` at intervals."
        raise BadInput(Cause.USAGE, "--watch is for the screen, and goes with neither --check nor --json.", hint)
    if watch:
        _watch(read)
        return 0

    current = read()
    if common.as_json:
        print_json(_status_json(current))
    else:
        _show_status(current, check)
    if check and not current.is_well:
        return Failure.exit_code
    return 0


def _watch(read: Callable[[], "Status"]) -> None:
    from orchestrator.host import processes

    processes.on_termination(signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            current = read()
            with redrawn():
                say((f"{time.strftime('%H:%M:%S')}, every {_WATCH_S} s. Ctrl-C ends this.", "dim"))
                _show_status(current, was_to_check=False)
            time.sleep(_WATCH_S)


def _show_status(current: "Status", was_to_check: bool) -> None:
    if current.servers:
        show_table(("Name", "State", "URL", "KV cache", "Headroom"), map(_server_row, current.servers))
        if was_to_check and all(server.life is None for server in current.servers):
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
    state = coloured(server.state)
    if (server.life and server.life.problem) or any(problem.kind.is_breakdown for problem in server.problems):
        state = coloured("fail")
    return [server.name, state, server.base_url, format_mib(server.kv_mib), format_mib(server.headroom_mib)]


def _show_remarks(server: "ServerStatus") -> None:
    """Print what the table has no column for."""
    show_overrides(server.set, f": {server.name}")
    if not server.own:
        say((f"{server.name} on port {server.port} is from {server.project}", "dim"))
    if server.changed:
        say((f"{server.name} no longer matches its entry: {'; '.join(server.changed)}.", "yellow"))
    _show_activity(server.name, server.activity)
    for problem in server.problems:
        colour = "red" if problem.kind.is_breakdown else "yellow"
        say((f"  {problem.kind}: {problem.detail}", colour), f"\n    Next: {problem.fix}")
    if server.life and server.life.problem:
        say((f"{server.name} failed the check: {server.life.problem}", "red"))
    elif server.life:
        say((f"{server.name} passed the check", "green"), f", by {server.life.relied_on}.")


def _show_activity(name: str, activity: "Activity") -> None:
    """Print a line on a server's requests and one on its memory and GPUs. What is unknown is left out."""
    if activity.fit_mib is None:  # it is not ready
        return
    say((f"{name}: ", "bold"), ", ".join(_words_on_requests(activity)))
    held = f"memory {format_mib(activity.memory_mib)}, against a fit of {format_mib(activity.fit_mib)} with full caches"
    parts = [held]
    for gpu in activity.gpus:
        figures = [(gpu.clock_mhz, " MHz"), (gpu.power_w, " W"), (gpu.busy_percent, "% busy")]
        if known := [format_figure(figure, ",.0f") + unit for figure, unit in figures if figure is not None]:
            parts.append(f"{gpu.name} {', '.join(known)}")
    say("  " + "; ".join(parts))


def _words_on_requests(activity: "Activity") -> list[str]:
    if activity.requests is None:
        words = ["its requests cannot be counted"]
    else:
        at_least = "at least " if activity.counts_are_partial else ""
        words = [f"{at_least}{counted(activity.requests, 'request')}", f"{activity.refused} refused"]
    if activity.in_flight:
        words.append(f"{activity.in_flight} in flight")
    elif activity.stuck_s is not None:
        words.append("not answering for its counters")
    elif activity.in_flight == 0:
        words.append("idle")
    if activity.stuck_s and activity.stuck_s > _NOTABLE_PAUSE_S:
        words.append(f"no progress for {format_seconds(activity.stuck_s)}")
    if activity.decode_tps is not None:
        words.append(f"{activity.decode_tps:,.1f} tokens/s")
    if activity.cache_ratio is not None:
        words.append(f"cache reuse {activity.cache_ratio:.0%}")
    if activity.draft_acceptance is not None:
        words.append(f"drafts accepted {activity.draft_acceptance:.0%}")
    return words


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
    """Return a server's keys. It has `problem` and `relied_on` only if it was checked."""
    data = {
        **server_json(server),
        "own": server.own,
        "changed": server.changed,
        "activity": server.activity,
        "problems": server.problems,
    }
    if server.life:
        data["problem"] = server.life.problem
        data["relied_on"] = server.life.relied_on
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
