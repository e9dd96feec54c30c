"""Carry out `status`: tell what is being served, what ended by itself, and how runs stand."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.activity import Activity, observe
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Verb
from orchestrator.app.run.record import Outcome, Run, RunState, read_entries, read_run
from orchestrator.app.run.steps import products
from orchestrator.app.servers import names_meant_by, select_servers, twins_running, with_their_twins
from orchestrator.causes import Cause
from orchestrator.engines.logs import last_line
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.fit.verdict import Audit
from orchestrator.registry.overrides import Overrides
from orchestrator.runs.folders import RunFolder
from orchestrator.runs.records import read_if_sound, read_record
from orchestrator.serving.health import Life, check_life
from orchestrator.serving.launch import Launch, headroom_mib
from orchestrator.serving.problems import Problem
from orchestrator.serving.server import Server, ServerState, all_servers
from orchestrator.serving.setup import differences

_RECENT_RUNS = 50


class ServerStatus(Struct, frozen=True, kw_only=True):
    """This holds what is shown of one running server. What comes from its launch is None, or empty, if that is gone."""

    name: str
    state: ServerState
    base_url: str
    model: str
    port: int
    pid: int | None
    supervisor_pid: int
    log: Path
    project: Path
    own: bool = True  # whether it belongs to the project that was asked
    kv_mib: float | None = None
    headroom_mib: float | None = None
    verdict: str | None = None
    audits: list[Audit] = []
    set: Overrides = {}
    changed: list[str] | None = None  # how its entry now differs; None if that could not be told
    activity: Activity = Activity()
    problems: list[Problem] = []
    life: Life | None = None  # set only if it was checked


class RunStatus(Struct, frozen=True, kw_only=True):
    """This holds what is shown of one run."""

    id: str
    verb: Verb
    state: RunState
    passed: bool | None
    ended: list[str]  # the names of the entries that have ended
    steps: dict[str, dict[str, bool]]  # for each entry, whether each planned step is done
    set: Overrides
    run_dir: Path
    now: str | None  # the last line of a detached run


class Status(Struct, frozen=True):
    """This holds the whole answer of `status`."""

    servers: list[ServerStatus]
    ended: list[dict[str, str | None]]  # each failed server's name, and its error
    runs: list[RunStatus]  # those in progress, and the latest
    damaged: list[Path] = []  # runs whose records cannot be read
    missing: list[str] = []  # names that were asked for, and that nothing serves
    twins: list[str] = []  # servers that run in place of a -nothink name that was asked for

    @property
    def is_well(self) -> bool:
        """Return True if a server was checked, and no problem was found with any."""
        checked = [server.life for server in self.servers if server.life]
        if not checked or self.ended or self.missing:
            return False
        return not any(life.problem for life in checked)


def read_status(project: Project, names: list[str], *, check: bool, everywhere: bool = False) -> Status:
    """Return the status of the named servers, or with no name of all that run, and of this project's runs.

    A name means its twins too. Only this project's servers are looked at, unless `everywhere` is set or there is
    no project.
    """
    servers = all_servers(project.state)
    if project.is_nowhere:
        everywhere = True
    if names and not check:  # a namesake in another project may be shown, but must not hide an outage from a check
        everywhere = True
    meant = with_their_twins(project, names)
    selected = select_servers(project, servers, meant, everywhere)
    shown = list(selected)
    if not names:
        shown += [server for server in servers if server not in selected]

    running = [server for server in shown if not server.ending]
    statuses = [_status_now(project, server, server in selected, check) for server in running]
    failed = [server for server in selected if server not in running and server.has_failed]

    known_names = {server.name for server in running + failed}
    missing = [name for name in names if known_names.isdisjoint(names_meant_by(project, name))]
    for name in missing:
        project.registry.entry(name)  # a misspelt name is bad input, and not a server that is down

    runs, damaged = _recent_runs(project)
    if names:
        runs = [run for run in runs if not run.steps.keys().isdisjoint(meant)]
    ended = [{"name": server.name, **server.failure().as_dict()} for server in failed]
    return Status(statuses, ended, runs, damaged, missing, twins_running(project, missing))


def status_at_launch(server: Server) -> ServerStatus:
    """Return a server's status from its records alone, with the headroom that it had when it became ready."""
    engine = server.process.engine
    launch = server.known_launch
    bare = ServerStatus(
        name=server.name,
        state=server.state,
        base_url=server.base_url,
        model=server.name,
        port=server.port,
        pid=engine.pid if engine else None,
        supervisor_pid=server.supervisor.pid,
        log=server.folder.server_log,
        project=server.project,
    )
    if launch is None:
        return bare
    return replace(
        bare,
        model=launch.endpoint.model,
        kv_mib=launch.kv_mib,
        headroom_mib=launch.headroom_mib,
        verdict=launch.fit.verdict,
        audits=launch.audits,
        set=launch.overrides,
    )


def _status_now(project: Project, server: Server, is_selected: bool, check: bool) -> ServerStatus:
    """Return a server's status. One that the command is not about is only listed."""
    launch = server.known_launch
    server_status = replace(
        status_at_launch(server),
        own=project.owns(server.home),
        headroom_mib=headroom_mib(launch) if launch else None,
        changed=_changes(project, server),
    )
    if not is_selected:
        return server_status
    if check:
        server_status = replace(server_status, life=_degradation(launch) or check_life(server))
    if launch and server_status.state is ServerState.READY:
        activity, problems = observe(server, launch)
        server_status = replace(server_status, activity=activity, problems=problems)
        if check and problems and problems[0].kind.is_breakdown:  # this look is later than the check's
            server_status = replace(server_status, life=Life(problems[0].detail))
    return server_status


def _degradation(launch: Launch | None) -> Life | None:
    """Return what is wrong with a load that was forced to go on, such as having landed on the CPU."""
    if launch and launch.observed and launch.observed.outcome == "degraded":
        return Life(launch.observed.summary)
    return None


def _changes(project: Project, server: Server) -> list[str] | None:
    """Return how the server's entry now differs from its load, or None if that cannot be told."""
    launch = server.known_launch
    if server.registry:
        project = Project.of(server.home)
    if launch is None or not project.owns(server.home):
        return None
    try:
        project.add_default_pair()
        return differences(launch, project.target(server.name, launch.overrides))
    except OrchestratorError as error:
        if error.cause == Cause.UNKNOWN_MODEL:
            return ["the registry no longer has it"]
        return None
    except OSError:
        return None


def _recent_runs(project: Project) -> tuple[list[RunStatus], list[Path]]:
    """Return the runs in progress and the latest run, and the folders of any of them whose records cannot be read."""
    try:
        folders = project.state.runs()[-_RECENT_RUNS:]
    except PermissionError:
        return [], [project.state.path]
    runs = []
    damaged = []
    for folder in folders:
        run = read_if_sound(folder.record, Run)
        is_active = run is not None and run.is_active
        if is_active or folder == folders[-1]:
            try:
                runs.append(_run_status(folder, run or read_run(folder)))
            except (BadInput, PermissionError):
                damaged.append(folder.path)
    return runs, damaged


def _run_status(folder: RunFolder, run: Run) -> RunStatus:
    ended = []
    for entry_folder in folder.entries():
        if outcome := read_record(entry_folder.outcome, Outcome):
            ended.append(outcome.name)

    planned_steps = [step for step in products() if step.wanted(run.plan)]
    steps = {}
    for name in run.plan.entry_names:
        steps[name] = {step.name: step.finished(folder.entry(name)) is not None for step in planned_steps}

    now = None
    if run.is_active and folder.console_log.exists():
        now = last_line(folder.console_log)
    return RunStatus(
        id=folder.id,
        verb=run.verb,
        state=run.state,
        passed=_passed(folder, run),
        ended=ended,
        steps=steps,
        set=run.plan.overrides,
        run_dir=folder.path,
        now=now,
    )


def _passed(folder: RunFolder, run: Run) -> bool | None:
    """Return whether a run passed, or None if it has not ended, or measured something and judged nothing."""
    verdicts = [result.verdict for result in read_entries(folder, run.plan.entry_names)]
    if not run.finished or len(verdicts) < len(run.plan.entry_names):
        return None
    if False in verdicts:
        return False
    if None in verdicts:
        return None
    return True
