"""status: what is being served, what ended by itself, and how runs stand."""

from pathlib import Path

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.app.run.plan import Verb
from orchestrator.app.run.record import Outcome, Run, RunState, read_entries, read_run
from orchestrator.app.run.steps import products
from orchestrator.app.servers import chosen
from orchestrator.causes import Cause
from orchestrator.engines.logs import last_line
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.fit.verdict import Audit
from orchestrator.registry.overrides import Overrides
from orchestrator.runs.folders import RunFolder
from orchestrator.runs.records import read_if_sound, read_record
from orchestrator.serving.health import problem_of
from orchestrator.serving.launch import Launch, headroom_mib
from orchestrator.serving.server import Server, ServerState, all_servers
from orchestrator.serving.setup import differences

_RECENT_RUNS = 50


class ServerStatus(Struct, frozen=True, kw_only=True):
    """What its launch recorded is None, or empty, if that record is gone."""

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
    problem: str | UnsetType | None = UNSET  # set only if it was checked


class RunStatus(Struct, frozen=True, kw_only=True):
    id: str
    verb: Verb
    state: RunState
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
    damaged: list[Path] = []  # runs whose records cannot be read
    missing: list[str] = []  # names that were asked for, and that nothing serves

    @property
    def is_well(self) -> bool:
        """Return True if a server was checked, and no problem was found with any."""
        checked = [server for server in self.servers if server.problem is not UNSET]
        return bool(checked) and not (self.ended or self.missing or any(server.problem for server in checked))


def status(project: Project, names: list[str], *, check: bool, everywhere: bool = False) -> Status:
    """With no name, every running server is shown. Only this project's are checked."""
    servers = all_servers(project.state)
    # A namesake in another project may be shown, but must not hide an outage from a check.
    meant = chosen(project, servers, names, everywhere or project.is_nowhere or bool(names and not check))
    shown = meant if names else sorted(servers, key=lambda server: server not in meant)
    running = [server for server in shown if not server.ending]
    found = [_status_now(project, server, check and server in meant) for server in running]
    failed = [server for server in meant if server not in running and server.has_failed]
    missing = [name for name in names if all(server.name != name for server in running + failed)]
    for name in missing:
        project.registry.entry(name)  # a misspelt name is bad input, and not a server that is down

    recent = [(folder, read_if_sound(folder.record, Run)) for folder in project.state.runs()[-_RECENT_RUNS:]]
    runs, damaged = [], []
    for folder, run in recent:
        if folder == recent[-1][0] or (run and run.is_active):
            try:
                runs.append(_run_status(folder, run or read_run(folder)))
            except BadInput:
                damaged.append(folder.path)
    return Status(found, [{"name": one.name, **one.failure().as_dict()} for one in failed], runs, damaged, missing)


def status_at_launch(server: Server) -> ServerStatus:
    launch, engine = server.known_launch, server.process.engine
    found = ServerStatus(
        name=server.name,
        state=server.state,
        base_url=server.base_url,
        model=launch.endpoint.model if launch else server.name,
        port=server.port,
        pid=engine.pid if engine else None,
        supervisor_pid=server.supervisor.pid,
        log=server.folder.server_log,
        project=server.project,
    )
    if launch is None:
        return found
    memory = replace(found, kv_mib=launch.kv_mib, headroom_mib=launch.headroom_mib)
    return replace(memory, verdict=launch.fit.verdict, audits=launch.audits, set=launch.overrides)


def _status_now(project: Project, server: Server, check: bool) -> ServerStatus:
    launch, own = server.known_launch, project.owns(server.home)
    return replace(
        status_at_launch(server),
        own=own,
        headroom_mib=headroom_mib(launch) if launch else None,
        changed=_changes(project, server),
        problem=(problem_of(server) or _degradation(launch)) if check else UNSET,
    )


def _degradation(launch: Launch | None) -> str | None:
    observed = launch.observed if launch else None
    return observed.summary if observed and observed.outcome == "degraded" else None


def _changes(project: Project, server: Server) -> list[str] | None:
    launch = server.known_launch
    if server.registry:
        project = Project.of(server.home)
    if launch is None or not project.owns(server.home):
        return None
    try:
        project.add_default_pair()
        return differences(launch, project.target(server.name, launch.overrides), server.loaded_at)
    except (OrchestratorError, OSError) as error:
        return ["the registry no longer has it"] if getattr(error, "cause", None) == Cause.UNKNOWN_MODEL else None


def _passed(folder: RunFolder, run: Run) -> bool | None:
    """Return None for a run that has not ended, or that measured something and judged nothing."""
    verdicts = [entry.verdict for entry in read_entries(folder, run.plan.entry_names)]
    if not run.finished or len(verdicts) < len(run.plan.entry_names):
        return None
    if False in verdicts:
        return False
    return None if None in verdicts else True


def _run_status(folder: RunFolder, run: Run) -> RunStatus:
    outcomes = list(filter(None, (read_record(entry.outcome, Outcome) for entry in folder.entries())))
    wanted = [product for product in products() if product.wanted(run.plan)]
    steps = {
        name: {step.name: step.finished(folder.entry(name)) is not None for step in wanted}
        for name in run.plan.entry_names
    }
    return RunStatus(
        id=folder.id,
        verb=run.verb,
        state=run.state,
        passed=_passed(folder, run),
        done=[outcome.name for outcome in outcomes],
        steps=steps,
        set=run.plan.overrides,
        run_dir=folder.path,
        now=last_line(folder.console_log) if run.is_active and folder.console_log.exists() else None,
    )
