"""serve, stop and log."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.app.run_record import read_run
from orchestrator.engines.kinds import read_log
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.host import processes, system
from orchestrator.progress import Progress
from orchestrator.registry.load import NAME
from orchestrator.runs.folders import StateFolder
from orchestrator.serving.server import Server, all_servers, find_server
from orchestrator.serving.start import StartOptions, served

_RUN_GRACE_S = 60


class Stopped(Struct, frozen=True):
    stopped: list[str]  # servers, by name
    runs: list[str]  # detached runs, by id


@contextmanager
def serve(project: Project, target: Target, options: StartOptions, progress: Progress) -> Iterator[Server]:
    """A ready server that other commands may borrow. Unless it is detached, it stops when the block ends."""
    folder = project.state.new_run("serve").entry(target.name)
    with served(target, project.state, folder, replace(options, shared=True), progress) as server:
        if options.detach and (risk := system.logout_risk()):
            progress.warn(risk)
        yield server


def stop(project: Project, names: list[str]) -> Stopped:
    """No name means every server, and every detached run."""
    for name in set(names) - {server.name for server in all_servers(project.state)}:
        project.registry.model(name)  # a misspelt name must not look like success
    runs = [] if names else _stop_detached_runs(project.state)
    stopped = []
    for server in all_servers(project.state):
        if not names or server.name in names:
            if server.members():
                stopped.append(server.name)
            server.dismiss(project.state)
    return Stopped(stopped, runs)


def _stop_detached_runs(state: StateFolder) -> list[str]:
    stopped = []
    for folder in (folder for folder in state.runs() if folder.console_log.exists()):
        run = read_run(folder)
        if run.is_active and run.owner:
            processes.end(processes.ProcessId(*run.owner), _RUN_GRACE_S)
            stopped.append(folder.id)
    return stopped


def explain_log(project: Project, name_or_path: str) -> tuple[Path, LogFacts]:
    """Any log, or the last one of a model's server together with how that server ended."""
    path = Path(name_or_path).expanduser()
    if path.is_file() or not NAME.fullmatch(name_or_path) or path.suffix in (".log", ".txt"):
        return path, read_log(path)
    server = find_server(project.state, name_or_path)
    if server is None:
        name = project.registry.model(name_or_path).name
        raise BadInput("no_log", f"{name} has never been launched here.", "Give a log's path.")
    facts = server.read_log(server.folder.server_log)
    if server.has_failed:
        failure = server.failure()
        facts = replace(facts, outcome="fatal", cause=failure.cause, summary=failure.message, fix=failure.hint)
    return server.folder.server_log, facts
