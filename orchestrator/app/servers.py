"""serve, stop and log."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.engines.kinds import read_log
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure
from orchestrator.host import processes, system
from orchestrator.progress import Progress
from orchestrator.registry.load import NAME
from orchestrator.runs.folders import RunFolder
from orchestrator.serving import log_files
from orchestrator.serving.discovery import all_servers, recorded_servers, running_servers
from orchestrator.serving.server import Server
from orchestrator.serving.start import StartOptions, served

_RUN_GRACE_S = 60


class Elsewhere(Struct, frozen=True):
    name: str
    project: Path


class Stopped(Struct, frozen=True):
    stopped: list[str]  # servers, by name
    runs: list[str]  # detached runs, by id
    others: list[Elsewhere] = []  # other projects' servers, which are left running


@contextmanager
def serve(project: Project, target: Target, options: StartOptions, progress: Progress) -> Iterator[Server]:
    """A ready server that other commands may borrow. Unless it is detached, it stops when the block ends."""
    folder = project.state.new_run("serve").entry(target.name)
    with served(target, project.state, folder, replace(options, shared=True), progress) as server:
        if options.detach and (risk := system.logout_risk()):
            progress.warn(risk)
        if target.model.system_prompt:
            progress.warn(
                f"the system_prompt of {target.name} goes with our own requests only: other clients must send it"
            )
        yield server


def chosen(project: Project, servers: list[Server], names: list[str], everywhere: bool) -> list[Server]:
    """Return the servers that a command is about: this project's or everyone's, and of these names if any is given."""
    reached = [server for server in servers if everywhere or project.owns(server.home)]
    return [server for server in reached if server.name in names or not names]


def stop(project: Project, names: list[str], everywhere: bool = False) -> Stopped:
    """Stop the named servers, or with no name all servers and detached runs. Other projects' need `everywhere`."""
    runs = [] if names else _stop_detached_runs(project, everywhere)
    servers = chosen(project, all_servers(project.state), names, everywhere)
    stopped, stuck = [], []
    for server in servers:
        if server.members():
            stopped.append(server.name)
        try:
            server.dismiss()
        except Failure as error:
            stuck.append(error)
    if stuck:
        raise stuck[0]
    others = [Elsewhere(server.name, server.project) for server in chosen(project, running_servers(), names, True)]
    for name in set(names) - {server.name for server in servers}:
        _require_known(project, name, others)
    return Stopped(stopped, runs, others)


def _require_known(project: Project, name: str, others: list[Elsewhere]) -> None:
    """Refuse a name that this project does not have, so that a mistake does not look like success."""
    try:
        project.registry.model(name)
    except BadInput as error:
        for other in others:
            if other.name == name:
                error.hint = f"It is served from {other.project}. Stop it there, or add --all."
        raise


def _stop_detached_runs(project: Project, everywhere: bool) -> list[str]:
    stopped = []
    for process, arguments in processes.running_with("orchestrator", "smoke", "--carry-on").items():
        run = RunFolder(Path(arguments[0]))
        registry = Path(arguments[arguments.index("--registry") + 1]) if "--registry" in arguments else None
        if everywhere or project.owns(replace(run.state, registry=registry)):
            processes.end(process, _RUN_GRACE_S)
            stopped.append(run.id)
    return stopped


def _is_file(name_or_path: str) -> bool:
    path = Path(name_or_path).expanduser()
    return path.is_file() or not NAME.fullmatch(name_or_path) or path.suffix in (".log", ".txt")


def _last_server(project: Project, name: str) -> Server:
    """This project's, or else another's that runs."""
    running = running_servers()
    own = [server for server in (*running, *recorded_servers(project.state)) if project.owns(server.home)]
    for server in (*own, *running):
        if server.name == name:
            return server
    raise BadInput(
        Cause.NO_LOG, f"{project.registry.model(name).name} has never been launched here.", "Give a log's path."
    )


def explain_log(project: Project, name_or_path: str) -> tuple[Path, LogFacts]:
    """Any log, or the last one of a model's server together with how that server ended."""
    if _is_file(name_or_path):
        path = Path(name_or_path).expanduser()
        return path, read_log(path)
    server = _last_server(project, name_or_path)
    facts = server.read_log(server.folder.server_log)
    if server.has_failed:
        failure = server.failure()
        facts = replace(facts, outcome="fatal", cause=failure.cause, summary=failure.message, fix=failure.hint)
    return server.folder.server_log, facts


def follow_log(project: Project, name_or_path: str) -> Iterator[str]:
    """A server's log until the server ends, or any log for ever."""
    if _is_file(name_or_path):
        path, _ = explain_log(project, name_or_path)  # which refuses one that cannot be read
        return log_files.follow(path, lambda: False)
    server = _last_server(project, name_or_path)
    processes.wait_until(lambda: server.folder.server_log.exists() or server.ending, 5)
    path, _ = explain_log(project, name_or_path)
    return log_files.follow(path, lambda: server.ending is not None)
