"""Servers and runs, as they stand now."""

from msgspec import UNSET

from orchestrator.app.run.plan import Verb
from orchestrator.app.status import RunStatus, ServerStatus, Status
from orchestrator.cli.output import say, show_overrides, table, verdict
from orchestrator.units import format_mib


def show_served(server: ServerStatus) -> None:
    say((server.name, "bold"), " is serving at ", (server.base_url, "green"))
    show_overrides(server.set)
    say(f"Log: {server.log}\nStop it with: orchestrator stop {server.name}")


def show_status(found: Status, check: bool) -> None:
    rows = []
    for server in found.servers:
        state = verdict("fail" if server.problem else server.state)
        rows.append((server.name, state, server.base_url, format_mib(server.kv_mib), format_mib(server.headroom_mib)))
    if rows:
        table(("Model", "State", "URL", "KV", "Headroom"), rows)
    elif not found.missing:
        say("Nothing is being served.")
    if check and rows and not any(server.problem is not UNSET for server in found.servers):
        say(("None of these is this project's, so none was checked. --all checks them.", "red"))
    for server in found.servers:
        show_overrides(server.set, f": {server.name}")
        if not server.own:
            say((f"{server.name} on port {server.port} is from {server.project}", "dim"))
        if server.changed:
            say((f"{server.name} is not what its entry now is: {'; '.join(server.changed)}.", "yellow"))
        if server.problem:
            say((f"{server.name} failed the check: {server.problem}", "red"))
    for name in found.missing:
        say((f"{name} is not being served.", "red"))
    for ended in found.ended:
        say((str(ended["message"]), "red"), f"\n  Fix: {ended['hint']}\n  Log: {ended['log']}")
    for run in found.runs:
        _show_run(run)
    for path in found.damaged:
        say((f"The records of {path} are damaged.", "yellow"))


def _show_run(run: RunStatus) -> None:
    word = {None: run.state, True: "pass", False: "fail"}[run.passed]
    can_resume = run.state == "interrupted" and run.verb is Verb.SMOKE
    say(f"Run {run.id}: ", verdict(word), " (orchestrator smoke --resume)" if can_resume else "")
    show_overrides(run.set)
    for name, steps in run.steps.items():
        if run.state != "finished" and name not in run.done:
            say(f"  {name}, still to do: {', '.join(step for step, is_done in steps.items() if not is_done) or 'stop'}")
    if run.now:
        say(f"  {run.now}")
