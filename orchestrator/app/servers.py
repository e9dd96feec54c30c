"""Carry out `serve` and `stop`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure, OrchestratorError, Refused, from_os_error
from orchestrator.host import processes, system
from orchestrator.host.processes import ProcessId
from orchestrator.progress import Progress
from orchestrator.registry.schema import NOTHINK
from orchestrator.runs.folders import RunFolder
from orchestrator.runs.records import read_if_sound
from orchestrator.serving.prepare import admit
from orchestrator.serving.server import Server, all_servers, running_servers
from orchestrator.serving.start import StartOptions, require_startable, served
from orchestrator.units import format_list

ServerOrError = Server | OrchestratorError

_RUN_GRACE_S = 60


class Elsewhere(Struct, frozen=True):
    """This names a server of another project."""

    name: str
    project: Path


class Stopped(Struct, frozen=True):
    """This holds what `stop` did."""

    stopped: list[str]  # servers, by name
    runs: list[str]  # detached runs, by id
    others: list[Elsewhere] = []  # other projects' servers, which are left running
    twins: list[str] = []  # servers that are left running, since only their -nothink twin was named


class _DetachedRun(Struct, frozen=True):
    """This holds a run that --detach started, and that is still going."""

    process: ProcessId
    folder: RunFolder
    entry_name: str | None  # of the entry that it is at work on; None if its record is gone


@contextmanager
def serve(project: Project, target: Target, options: StartOptions, progress: Progress) -> Iterator[Server]:
    """Yield a ready server that other commands may borrow. Unless it is detached, it stops when the block ends."""
    folder = project.state.new_run("serve").entry(target.name)
    with served(target, project.state, folder, replace(options, shared=True), progress) as server:
        if options.detach and (risk := system.logout_risk()):
            progress.warn(risk)
        if target.entry.system_prompt:
            progress.warn(
                f"the system_prompt of {target.name} goes with our own requests only: other clients must send it"
            )
        yield server


def serve_together(
    project: Project, targets: list[Target], options: StartOptions, progress: Progress
) -> dict[str, ServerOrError]:
    """Load several entries that fit together, and leave them running. Return each one's server or error, by name.

    What can be known before a load is raised before the first. After that, one failure does not stop the rest.
    """
    _require_own_ports(targets)
    for target in targets:
        require_startable(target, project.state, options)
    for target in targets:
        admit(target, project.state, progress, force=options.force)
    if not options.force:
        _require_fit_together(project, targets, progress)

    results: dict[str, ServerOrError] = {}
    for target in targets:
        try:
            with serve(project, target, options, progress) as server:
                results[target.name] = server
            progress.note(f"{target.name} is serving, and stays up if another fails")
        except OrchestratorError as error:
            results[target.name] = error
        except OSError as error:
            results[target.name] = from_os_error(error)

    for name, result in results.items():  # a later load may have made the guard stop an earlier one
        if isinstance(result, Server):
            try:
                result.require_alive()
            except OrchestratorError as error:
                results[name] = error
    return results


def _require_own_ports(targets: list[Target]) -> None:
    for first, second in combinations(targets, 2):
        port = first.knobs.port
        if port != second.knobs.port:
            continue
        if first.entry.is_twin_of(second.entry):
            message = f"{first.name} and {second.name} are twins, which take turns on port {port}."
            hint = "Serve one of them. To have both, give one a table with a port of its own."
        else:
            message = f"{first.name} and {second.name} both use port {port}."
            hint = f"Give one of them another port ({second.entry.where})."
        if "port" in second.overrides:
            hint = "--set applies to all of them, so give each its port in the registry."
        raise BadInput(Cause.USAGE, message, hint)


def _require_fit_together(project: Project, targets: list[Target], progress: Progress) -> None:
    from orchestrator.app.fit import Question, fit  # `stop` has no use for it

    together = fit(project, Question(targets=targets, wants_advice=False)).fit
    names = [target.name for target in targets]
    if together.may_launch:
        progress.note(f"together: {together.verdict}, {together.summary}")
        return
    hint = f"Serve fewer, or make one smaller; see `orchestrator fit {' '.join(names)}`."
    if together.verdict == "unknown":
        message = f"{format_list(names)} may not fit together: the set {together.summary}. Nothing was started."
        raise Refused(Cause.FIT_UNKNOWN, message, hint)
    message = f"{format_list(names)} do not fit together: the set {together.summary}. Nothing was started."
    raise Refused(Cause.DOES_NOT_FIT, message, hint)


def names_meant_by(project: Project, name: str) -> list[str]:
    """Return a name with those of its twins. A -nothink name stands alone, and a broken registry is no obstacle."""
    if name.endswith(NOTHINK):
        return [name]
    try:
        registry = project.registry
        declared = [entry.name for entry in registry.with_twins([name])]
    except (OrchestratorError, OSError):
        return [name, name + NOTHINK]
    return declared + [twin + NOTHINK for twin in declared if twin + NOTHINK not in registry.entries]


def with_their_twins(project: Project, names: list[str]) -> list[str]:
    return [meant for name in names for meant in names_meant_by(project, name)]


def twins_running(project: Project, names: list[str]) -> list[str]:
    """Return the names of this project's running servers that are twins of these names, but are not meant by them."""
    models = [name.removesuffix(NOTHINK) for name in names]
    unmeant = set(with_their_twins(project, models)) - set(with_their_twins(project, names))
    if not unmeant:
        return []
    return [server.name for server in select_servers(project, running_servers(), list(unmeant), everywhere=False)]


def select_servers(project: Project, servers: list[Server], names: list[str], everywhere: bool) -> list[Server]:
    """Return the servers that a command is about: this project's or everyone's, and of these names if any is given."""
    if not everywhere:
        servers = [server for server in servers if project.owns(server.home)]
    if names:
        servers = [server for server in servers if server.name in names]
    return servers


def stop(project: Project, names: list[str], everywhere: bool = False) -> Stopped:
    """Stop the named servers and the detached runs that are at work on those names, or with no name all of them.

    A name means its twins too. Other projects' servers and runs are reached only with `everywhere`.
    """
    meant = with_their_twins(project, names)
    # Runs go first, or one that is still building or downloading would load a model afterwards.
    runs = _detached_runs(project, everywhere)
    if names:
        runs = [run for run in runs if run.entry_name in meant]
    for run in runs:
        processes.end(run.process, _RUN_GRACE_S)

    servers = select_servers(project, all_servers(project.state), meant, everywhere)
    stopped = _dismiss_all(servers)

    still_running = select_servers(project, running_servers(), meant, everywhere=True)
    others = [Elsewhere(server.name, server.project) for server in still_running]
    reached_names = {server.name for server in servers} | {run.entry_name for run in runs}
    for name in names:
        if reached_names.isdisjoint(names_meant_by(project, name)):
            _require_known(project, name, others)
    return Stopped(stopped, [run.folder.id for run in runs], others, twins_running(project, names))


def _dismiss_all(servers: list[Server]) -> list[str]:
    """Dismiss every server, and return the names of those that were running. A stuck one raises only at the end."""
    stopped = []
    errors = []
    for server in servers:
        if server.members():
            stopped.append(server.name)
        try:
            server.dismiss()
        except Failure as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return stopped


def _require_known(project: Project, name: str, others: list[Elsewhere]) -> None:
    """Refuse a name that this project does not have, so that a mistake does not look like success."""
    try:
        project.registry.entry(name)
    except BadInput as error:
        for other in others:
            if other.name == name:
                error.hint = f"It is served from {other.project}. Stop it there, or add --all."
        raise


def _detached_runs(project: Project, everywhere: bool) -> list[_DetachedRun]:
    """Return this project's detached runs, or everyone's, whatever their verb.

    They are found in the process table, as `-m orchestrator VERB --carry-on RUN_FOLDER`, which needs no file.
    """
    runs = []
    for process, arguments in processes.running_with("-m", "orchestrator").items():
        if len(arguments) < 3 or arguments[1] != "--carry-on":
            continue
        folder = RunFolder(Path(arguments[2]))
        registry = None
        if "--registry" in arguments:
            registry = Path(arguments[arguments.index("--registry") + 1])
        if everywhere or project.owns(replace(folder.state, registry=registry)):
            runs.append(_DetachedRun(process, folder, _entry_in_hand(folder, process)))
    return runs


def _entry_in_hand(folder: RunFolder, process: ProcessId) -> str | None:
    """Return the name of the entry that a run is working on, which is the first that it has not finished.

    Return None if the process has ended, or if the run cannot be read.
    """
    from orchestrator.app.run.record import Outcome, Run  # slow to import, and most stops meet no run

    run = read_if_sound(folder.record, Run)
    running = process.find()
    if run is None or not run.names or running is None:
        return None
    for name in run.names[:-1]:
        path = folder.entry(name).outcome
        outcome = read_if_sound(path, Outcome)
        if outcome is None:
            return name
        is_being_retried = not outcome.is_final and path.stat().st_mtime < running.create_time()
        if is_being_retried:
            return name
    return run.names[-1]
