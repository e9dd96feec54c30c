"""Stop the servers that are in a load's way, and bring them back as they were if that load fails.

Start a server under a supervisor, and own it until it is stopped or detached.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.endpoint.reply import Endpoint
from orchestrator.engines.command import Command
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure, OrchestratorError, from_os_error
from orchestrator.fit.sized import Sized
from orchestrator.host import containers, ports
from orchestrator.host.box import Box
from orchestrator.host.system import drop_page_cache
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import EntrySettings, configuration_of
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import locked
from orchestrator.secrets import REMOVED, words_without_secrets
from orchestrator.serving.health import problem_of
from orchestrator.serving.launch import Launch
from orchestrator.serving.load import Owner, Timeouts, load, wait_for_port
from orchestrator.serving.prepare import beside_servers, in_the_way, prepare, require_fit, size_for_launch
from orchestrator.serving.server import Server, all_servers
from orchestrator.serving.setup import changed_files, differences, stamps_of
from orchestrator.serving.supervisor import Job
from orchestrator.units import format_mib
from orchestrator.weights.read import identify

_SLOWER_LOAD = 3  # times as long as its first load took, since its weights may have left the page cache


class _Stopped(Struct, frozen=True):
    """`job` is None if it could not be read."""

    server: Server
    job: Job | None


@contextmanager
def replacing(servers: list[Server], timeouts: Timeouts, progress: Progress) -> Iterator[None]:
    """A server that a run had started for itself is not brought back: that run has ended with it."""
    stopped = []
    try:
        for server in servers:
            if server.shared:
                stopped.append(_Stopped(server, _job_of(server)))
            progress.working(f"stopping {server.name}")
            server.dismiss()
            progress.note(f"stopped {server.name}")
        yield
    except (OrchestratorError, OSError) as raised:
        error = from_os_error(raised) if isinstance(raised, OSError) else raised
        for old in stopped:
            progress.warn(f"{error.message} Bringing {old.server.name} back.")
            error.message += f" {_bring_back(old, timeouts, progress)}"
        raise error from None
    except KeyboardInterrupt:
        for old in stopped:
            progress.warn(f"{old.server.name} was stopped, and is not brought back after an interruption")
        raise


def _job_of(server: Server) -> Job | None:
    """Its environment and the secrets in its flags are read from the engine's process, since they are never stored."""
    launch, record = server.known_launch, server.process
    engine = record.engine and record.engine.find()
    if not (launch and launch.observed and engine):
        return None
    with suppress(psutil.Error, OSError):
        env = engine.environ()
        argv = _with_secrets_of(engine.cmdline(), launch.argv)
        lacks_a_secret = any(
            REMOVED in word for words in (argv, *(rank.argv for rank in launch.remote_ranks)) for word in words
        )
        knows_ranks = bool(launch.remote_ranks) == server.folder.rank_log(1).exists()
        has_its_variables = record.container or launch.env.keys() <= env.keys()  # a container's are in its argv
        if env and has_its_variables and knows_ranks and not (record.cleanup_argv or lacks_a_secret):
            return Job(
                folder=str(server.path),
                cwd=engine.cwd(),
                argv=argv,
                env=env,
                floor_mib=_floor_mib(launch),
                address=(server.host, server.port),
                remote_ranks=[(rank.node, rank.argv) for rank in launch.remote_ranks],
                runtime=record.container.runtime if record.container else None,
            )
    return None


def _with_secrets_of(running: list[str], recorded: list[str]) -> list[str]:
    """Return the recorded command line with its secrets put back. The running one may have more words before them."""
    pairs = zip(words_without_secrets(running), running, strict=True)
    secrets = iter([word for shown, word in pairs if shown != word])
    return [next(secrets, word) if REMOVED in word else word for word in recorded]


def _floor_mib(launch: Launch) -> float:
    if launch.files:
        return launch.sizing.floor_mib
    # The first release did not record it. This is the default, or less for a server that ran closer than that.
    return min(EntrySettings().memory_floor_mib, (launch.headroom_mib or 0) / 2)


def _bring_back(old: _Stopped, timeouts: Timeouts, progress: Progress) -> str:
    """Returns a sentence on how it went."""
    name = old.server.name
    try:
        _load_again(old, timeouts, progress)
    except (OrchestratorError, OSError) as error:
        reason = error.message if isinstance(error, OrchestratorError) else from_os_error(error).message
        return f"The {name} that it replaced is down too, and could not be brought back: {reason}"
    return f"The {name} that it was to replace is serving again."


def _load_again(old: _Stopped, timeouts: Timeouts, progress: Progress) -> None:
    server, job = old.server, old.job
    if job is None:
        raise Failure(Cause.BAD_RECORD, "it was not ready, or how it was started is not known.")
    launch = server.launch
    argv = _with_its_own_files(server, job)
    timeouts = Timeouts(max(timeouts.health_s, _SLOWER_LOAD * (launch.load_s or 0), 60), max(timeouts.stall_s, 60))
    launch = replace(launch, argv=argv, load_s=None, observed=None, audits=[], headroom_mib=None)
    job = replace(job, folder=str(server.home.new_run("serve").entry(server.name).path), argv=argv)
    wait_for_port(server.host, server.port, progress)
    with Owner(server.home, shared=True) as owner:
        load(launch, job, server.folder.template, owner, timeouts, progress, force=True)  # it is as it was
        owner.detach()


def _with_its_own_files(server: Server, job: Job) -> list[str]:
    """Return its command line, with our copy in place of a template that has been edited. No other file may differ."""
    argv, folder = job.argv, Path(job.cwd)
    changed, template = changed_files(server.launch, server.loaded_at), server.launch.knobs.template_file
    if template and folder / template in changed and server.folder.template.exists():
        changed.remove(folder / template)
        argv = [str(server.folder.template) if word == template else word for word in argv]
    if changed:
        raise Failure(Cause.CONFIGURATION_CHANGED, f"{changed[0].name} has changed since it was loaded.")
    return argv


class StartOptions(Struct, frozen=True, kw_only=True):
    force: bool = False  # launch whatever the fit says
    replace: bool = False  # stop our own servers that hold the port
    shared: bool = False  # other commands may borrow it
    detach: bool = False  # leave it running afterwards
    health_timeout_s: float | None = None


@contextmanager
def served(
    target: Target, state: StateFolder, folder: EntryFolder, options: StartOptions, progress: Progress
) -> Iterator[Server]:
    """A ready server. One that already runs with these weights, pin and flags is borrowed, never loaded twice."""
    # Reading these refuses a missing key or a bad setting before any work is done.
    settings.api_key(target.engine.api_key_env)
    target.require_closed()
    health_s = options.health_timeout_s or settings.health_timeout_s() or target.entry.health_timeout_s
    timeouts = Timeouts(health_s, target.entry.stall_timeout_s)
    if borrowed := _already_serving(target, state, options, progress):
        yield borrowed
        return
    _clear_leftovers(target, state)
    _servers_to_replace(target, state, options)
    if target.installation is None:
        target.install(progress)
        target.require_closed()  # again, now that its build can be asked
    sized = prepare(target, state, progress, force=options.force)
    with Owner(state, options.shared) as owner:
        # One load at a time for this user: two that each saw the same free memory would freeze the box together.
        with locked("load", "loading a model", progress):
            server = _already_serving(target, state, options, progress)  # it may have come up while we waited
            if server is None:
                with replacing(_servers_to_replace(target, state, options), timeouts, progress):
                    try:
                        server = _load(sized, owner, folder, options.force, timeouts, progress)
                    except BaseException:
                        owner.release()  # the old server needs the port and the memory
                        raise
        if options.detach:
            owner.detach()
        yield server


def _already_serving(target: Target, state: StateFolder, options: StartOptions, progress: Progress) -> Server | None:
    """Raises if the entry's server runs but is not the one that the entry would now start, or does not work."""
    namesakes = (one for one in in_the_way(target, state) if one.name == target.name and one.home.path == state.path)
    server = next(namesakes, None)
    if options.replace or not server or not server.can_be_borrowed:
        return None
    hint = f"Add --replace to load it afresh, or run `orchestrator stop {server.name}`."
    if found := differences(server.launch, target, server.loaded_at):
        message = f"{server.name} is served on port {server.port}, but not as its entry now is: {'; '.join(found)}."
        raise Failure(Cause.PORT_TAKEN, message, hint)
    if problem := problem_of(server):
        message = f"{server.name} holds port {server.port} but produces nothing."
        raise Failure(Cause.CANNOT_GENERATE, message, hint, said=problem, log=server.folder.server_log)
    progress.note(f"{target.name} is already served at {server.launch.endpoint.base_url}")
    return server


def _servers_to_replace(target: Target, state: StateFolder, options: StartOptions) -> list[Server]:
    """Our servers that must stop first. Raises if something holds the port that we may not stop."""
    model, host, port = target.entry, target.knobs.host, target.knobs.port
    if not ports.is_ours(host):
        message = f"{model.name}: {host} is not an address of this machine."
        raise BadInput(Cause.BAD_VALUE, message, f"Correct host at {model.where}.")
    ours = in_the_way(target, state)
    if ours and not options.replace:
        other = ours[0]
        whose = "" if other.home.path == state.path else f", from {other.project}"
        message = f"{model.name} cannot start: {other.name} is {other.state} on port {other.port}{whose}."
        stop = f"orchestrator stop {other.name}{' --all' if whose else ''}"
        raise Failure(Cause.PORT_TAKEN, message, f"Add --replace to swap them, or run `{stop}`.")
    if not any(server.port == port for server in ours) and ports.is_held(host, port):
        message = f"{model.name} cannot start: {ports.describe_holder(host, port)} holds port {port}."
        raise Failure(Cause.PORT_TAKEN, message, f"Stop it, or give the model another port ({model.where}).")
    return ours


def _clear_leftovers(target: Target, state: StateFolder) -> None:
    """The workers of a server whose supervisor was killed may still hold memory, and its container the port too."""
    for server in all_servers(state):
        if server.ending and server.ending.reason == "supervisor_died":
            server.stop()
    if target.installation and target.installation.image:
        containers.remove_abandoned(target.installation.image.runtime)


def _load(
    sized: Sized, owner: Owner, folder: EntryFolder, force: bool, timeouts: Timeouts, progress: Progress
) -> Server:
    target, model, knobs = sized.target, sized.target.entry, sized.target.knobs
    wait_for_port(knobs.host, knobs.port, progress)
    target.engine.check_peers(target.weights, target.install(progress), sized.sizing)
    if model.drop_page_cache:
        cached = [*settings.models_dir().rglob("*.gguf"), *settings.models_dir().rglob("*.safetensors")]
        progress.note(drop_page_cache({*cached, *target.weights.paths}))
    box = beside_servers(target.read_box())  # read again: a download takes long enough for memory to go
    if len(box.cards) > 1:  # the engine divides the layers by what each card has free
        sized = size_for_launch(target, box, force)
    command = target.command(target.weights, Allowance.on(box, sized.sizing))
    launch = _planned_launch(sized, command, box, force)
    for warning in [*command.warnings, *_warnings_before(launch)]:
        progress.warn(f"{model.name}: {warning}")
    progress.note(f"{model.name}: {launch.fit.verdict}, {launch.fit.summary} (by {launch.fit.method})")
    job = Job(
        folder=str(folder.path),
        cwd=str(model.folder),
        argv=command.argv,
        env=command.environment(),
        floor_mib=model.memory_floor_mib,
        address=(knobs.host, knobs.port),
        remote_ranks=[(rank.node, rank.argv) for rank in command.remote_ranks],
        runtime=command.runtime,
    )
    template = model.folder / knobs.template_file if knobs.template_file else None
    return load(launch, job, template, owner, timeouts, progress, force=force)


def _planned_launch(sized: Sized, command: Command, box: Box, force: bool) -> Launch:
    target, model, knobs = sized.target, sized.target.entry, sized.target.knobs
    installation, invocation = target.install(SILENT), command.invocation
    base_url = f"{ports.url_for(knobs.host, knobs.port)}/v1"
    return Launch(
        name=model.name,
        kind=model.kind,
        configuration=configuration_of(model),
        overrides=target.overrides,
        engine=model.engine_spec.kind,
        pin=installation.pin,
        pinned=installation.pinned,
        argv=command.argv,
        tuning=invocation.tuning,
        env=command.engine_env,
        knobs=knobs,
        weights=target.weights,
        identity=identify(target.weights.main),
        box=box,
        endpoint=Endpoint(
            base_url, knobs.model_id, target.engine.api_key_env, model.system_prompt, invocation.request_fields
        ),
        sizing=sized.sizing,
        fit=require_fit(sized, box, force),
        expects_gpu=target.engine.expects_gpu(installation),
        remote_ranks=command.remote_ranks,
        files=stamps_of(target, target.weights),
    )


def _warnings_before(launch: Launch) -> Iterator[str]:
    if not launch.pinned:
        yield f"its engine is not pinned ({launch.pin})"
    yield from launch.fit.notes
    if launch.fit.verdict != "fits":
        left = format_mib(launch.fit.headroom_mib)
        yield f"launching with the verdict {launch.fit.verdict}: at most {left} is left for all that grows later"
