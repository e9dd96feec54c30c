"""A run's life: created, claimed by one command at a time, resumed, detached, finished."""

import subprocess
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from orchestrator.errors import BadInput, Failure
from orchestrator.host import processes, tools
from orchestrator.host.processes import ProcessId
from orchestrator.registry.load import state_folder
from orchestrator.registry.values import Registry
from orchestrator.runs.folders import RunFolder, StateFolder
from orchestrator.runs.locks import locked
from orchestrator.runs.records import read_record, to_plain, write_record
from orchestrator.runs.run import Run
from orchestrator.serving.launch import configuration_of
from orchestrator.smoke.plan import Plan


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _configuration(registry: Registry, names: list[str]) -> dict[str, str]:
    return {name: configuration_of(registry.model(name), with_gate=True) for name in names}


def _me() -> tuple[int, str]:
    me = processes.this_process()
    return me.pid, me.started


def read_run(folder: RunFolder) -> Run:
    run = read_record(folder.record, Run)
    if run is None:
        raise BadInput("no_run", f"{folder.path} is not a run directory.", "`orchestrator status` lists the latest.")
    return run


def plan_of(run: Run) -> Plan:
    return msgspec.convert(run.plan, Plan)


def is_active(run: Run) -> bool:
    return run.finished is None and run.owner is not None and ProcessId(*run.owner).alive


def create(registry: Registry, plan: Plan) -> RunFolder:
    configuration = _configuration(registry, plan.names)
    folder = state_folder(registry).new_run(plan.verb)
    run = Run(
        verb=plan.verb, started=now(), names=plan.names, plan=to_plain(plan), configuration=configuration, owner=_me()
    )
    write_record(folder.record, run)
    return folder


def latest(state: StateFolder, wanted: Plan) -> RunFolder:
    """The newest run of this verb on these names, or on any if none is given."""
    for folder in reversed(state.runs()):
        run = read_run(folder)
        if run.verb == wanted.verb and run.plan:
            plan = plan_of(run)
            same_remote = not wanted.remote or (plan.remote and plan.remote.endpoint == wanted.remote.endpoint)
            if same_remote and wanted.names in ([], plan.names):
                return folder
    raise BadInput(
        "no_run", f"There is no such {wanted.verb} run to resume in {state.path}.", "Run it without --resume."
    )


def claim(registry: Registry, folder: RunFolder, wanted: Plan) -> None:
    """Take over a run, if no one else has it and nothing that its results depend on has changed."""
    with locked("runs", "resuming a run"):
        run = read_run(folder)
        if is_active(run):
            raise BadInput("run_active", f"Run {folder.id} is still going.", "Follow it with `orchestrator status`.")
        plan, current = plan_of(run), _configuration(registry, run.names)
        changed = [name for name in run.names if current[name] != run.configuration[name]]
        asked = {"eval": wanted.eval, "grid": wanted.grid, "gate_overrides": to_plain(wanted.gate_overrides)}
        changed += [part for part, value in asked.items() if value and to_plain(value) != to_plain(getattr(plan, part))]
        if changed:
            message = f"Run {folder.id} cannot be resumed: the configuration of {', '.join(changed)} has changed."
            raise BadInput("configuration_changed", message, "Change it back, or start a new run without --resume.")
        write_record(folder.record, replace(run, owner=_me(), plan=to_plain(replace(plan, start=wanted.start))))


def finish(folder: RunFolder, did_work: bool) -> None:
    run = read_run(folder)
    if did_work or not run.finished:
        write_record(folder.record, replace(run, finished=now(), times_finished=run.times_finished + 1))


def reopen(folder: RunFolder) -> None:
    write_record(folder.record, replace(read_run(folder), finished=None))


def detach(registry: Registry, folder: RunFolder, junit: Path | None) -> int:
    """Hand the run to a process that the terminal cannot reach. Returns its pid."""
    where: list[str | Path] = [] if registry.packaged else ["--registry", registry.path]
    where += ["--junit", junit] if junit else []
    argv = tools.python_module("orchestrator", "smoke", "--carry-on", folder.path, *where)
    with folder.console_log.open("ab") as log:
        child = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log, **processes.detached())
    with child.stdin or log:  # the child waits for this pipe to close, and so never reads a record that is still ours
        started = processes.identify(child.pid)
        if started is None:
            raise Failure("detach_failed", "The detached run ended at once.", log=folder.console_log)
        write_record(folder.record, replace(read_run(folder), owner=(started.pid, started.started), finished=None))
    return child.pid


def stop_detached(state: StateFolder) -> list[str]:
    """Interrupt the runs that no terminal can, and return their ids."""
    stopped = []
    for folder in state.runs():
        if folder.console_log.exists() and is_active(run := read_run(folder)) and run.owner:
            processes.end(ProcessId(*run.owner), grace_s=60)
            stopped.append(folder.id)
    return stopped
