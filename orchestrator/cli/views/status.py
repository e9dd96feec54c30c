"""What is being served, what ended by itself, and how runs stand."""

from typing import Any

from orchestrator.cli.output import say, table, verdict
from orchestrator.cli.views.launch import server_json
from orchestrator.endpoint.client import Client
from orchestrator.engines.logs import last_line
from orchestrator.runs.folders import RunFolder, StateFolder
from orchestrator.runs.records import read_record
from orchestrator.runs.run import Outcome, Run
from orchestrator.serving.server import Server, all_servers
from orchestrator.serving.waiting import first_result_problem
from orchestrator.smoke.runs import is_active, read_run
from orchestrator.units import format_mib

_RECENT_RUNS = 50
_CHECK_TIMEOUT_S = 30


def gather(state: StateFolder, check: bool) -> dict[str, Any]:
    servers = [(server, server.ending) for server in all_servers(state)]
    recent = [(folder, read_run(folder)) for folder in state.runs()[-_RECENT_RUNS:]]
    return {
        "servers": [_running(server, check) for server, ending in servers if ending is None],
        "ended": [
            {"name": server.name, **server.failure().as_dict()}
            for server, ending in servers
            if ending and ending.reason not in ("stopped", "owner_gone")
        ],
        "runs": [_run(folder, run) for folder, run in recent if is_active(run) or folder == recent[-1][0]],
    }


def _running(server: Server, check: bool) -> dict[str, Any]:
    found = server_json(server) | {"headroom_mib": server.headroom_mib()}
    if check and found["state"] == "ready":
        with Client(server.launch.endpoint, _CHECK_TIMEOUT_S) as client:
            found["problem"] = first_result_problem(client, server.launch.kind)
    return found


def _run(folder: RunFolder, run: Run) -> dict[str, Any]:
    outcomes = [outcome for entry in folder.entries() if (outcome := read_record(entry.outcome, Outcome))]
    state = "running" if is_active(run) else "finished" if run.finished else "interrupted"
    return {
        "id": folder.id,
        "verb": run.verb,
        "state": state,
        "passed": all(outcome.passed for outcome in outcomes) if state == "finished" else None,
        "done": [outcome.name for outcome in outcomes],
        "run_dir": folder.path,
        "now": last_line(folder.console_log) if state == "running" and folder.console_log.exists() else None,
    }


def show_status(found: dict[str, Any]) -> None:
    rows = [
        (
            s["name"],
            verdict("fail" if s.get("problem") else s["state"]),
            s["base_url"],
            format_mib(s["kv_mib"]),
            format_mib(s["headroom_mib"]),
        )
        for s in found["servers"]
    ]
    table(("Model", "State", "URL", "KV", "Headroom"), rows) if rows else say("Nothing is being served.")
    for server in found["servers"]:
        if server.get("problem"):
            say(f"{server['name']} produces nothing: {server['problem']}")
    for ended in found["ended"]:
        say((ended["message"], "red"), f"\n  Fix: {ended['hint']}\n  Log: {ended['log']}")
    for run in found["runs"]:
        word = run["state"] if run["passed"] is None else "pass" if run["passed"] else "fail"
        resume = f" (orchestrator {run['verb']} --resume)" if word == "interrupted" and run["verb"] == "smoke" else ""
        say(f"Run {run['id']}: ", verdict(word), resume, f"\n  {run['now']}" if run["now"] else "")
