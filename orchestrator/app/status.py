"""status: what is being served, what ended by itself, and how runs stand."""

from pathlib import Path
from typing import Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from orchestrator.app.plan import Verb
from orchestrator.app.project import Project
from orchestrator.app.run_record import Outcome, Run, read_run
from orchestrator.app.steps import steps_of
from orchestrator.endpoint.client import Client
from orchestrator.engines.logs import last_line
from orchestrator.fit.audit import Audit
from orchestrator.registry.overrides import Overrides
from orchestrator.runs.folders import RunFolder
from orchestrator.runs.records import read_record
from orchestrator.serving.headroom import headroom_mib
from orchestrator.serving.server import Server, ServerState, all_servers
from orchestrator.serving.waiting import first_result_problem

_RECENT_RUNS = 50
_CHECK_TIMEOUT_S = 30


class ServerStatus(Struct, frozen=True, kw_only=True):
    name: str
    state: ServerState
    base_url: str
    model: str
    port: int
    pid: int | None
    supervisor_pid: int
    log: Path
    kv_mib: float | None
    headroom_mib: float | None
    verdict: str
    audits: list[Audit]
    set: Overrides
    problem: str | UnsetType | None = UNSET  # set only if it was asked for a token


class RunStatus(Struct, frozen=True, kw_only=True):
    id: str
    verb: Verb
    state: Literal["running", "finished", "interrupted"]
    passed: bool | None
    done: list[str]  # the entries that have ended
    steps: dict[str, dict[str, bool]]  # for each entry, whether each planned step is done
    set: Overrides
    run_dir: Path
    now: str | None  # the last line of a detached run


class Status(Struct, frozen=True):
    servers: list[ServerStatus]
    ended: list[dict[str, str | None]]  # each server's name, and its error
    runs: list[RunStatus]  # those in progress, and the latest


def status(project: Project, check: bool) -> Status:
    """With `check`, each ready server is asked for a token."""
    servers = all_servers(project.state)
    running = [server for server in servers if not server.ending]
    failed = [server for server in servers if server not in running and server.has_failed]
    recent = [(folder, read_run(folder)) for folder in project.state.runs()[-_RECENT_RUNS:]]
    return Status(
        [_status_now(server, check) for server in running],
        [{"name": server.name, **server.failure().as_dict()} for server in failed],
        [_run_status(folder, run) for folder, run in recent if run.is_active or folder == recent[-1][0]],
    )


def status_at_launch(server: Server) -> ServerStatus:
    launch, engine = server.launch, server.process.engine
    return ServerStatus(
        name=server.name,
        state=server.state,
        base_url=launch.endpoint.base_url,
        model=launch.endpoint.model,
        port=server.port,
        pid=engine.pid if engine else None,
        supervisor_pid=server.supervisor.pid,
        log=server.folder.server_log,
        kv_mib=launch.kv_mib,
        headroom_mib=launch.headroom_mib,
        verdict=launch.fit.verdict,
        audits=launch.audits,
        set=launch.overrides,
    )


def _status_now(server: Server, check: bool) -> ServerStatus:
    launch = server.launch
    found = replace(status_at_launch(server), headroom_mib=headroom_mib(launch))
    if not check or found.state is not ServerState.READY:
        return found
    with Client(launch.endpoint, _CHECK_TIMEOUT_S) as client:
        return replace(found, problem=first_result_problem(client, launch.kind))


def _run_status(folder: RunFolder, run: Run) -> RunStatus:
    outcomes = list(filter(None, (read_record(entry.outcome, Outcome) for entry in folder.entries())))
    steps = {
        name: {step.name: step.finished(folder.entry(name)) is not None for step in steps_of(run.plan)}
        for name in run.plan.entry_names
    }
    unfinished: Literal["running", "interrupted"] = "running" if run.is_active else "interrupted"
    return RunStatus(
        id=folder.id,
        verb=run.verb,
        state="finished" if run.finished else unfinished,
        passed=all(outcome.passed for outcome in outcomes) if run.finished else None,
        done=[outcome.name for outcome in outcomes],
        steps=steps,
        set=run.plan.overrides,
        run_dir=folder.path,
        now=last_line(folder.console_log) if run.is_active and folder.console_log.exists() else None,
    )
