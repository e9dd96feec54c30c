"""Start a server under a supervisor, or borrow one that already runs, and own it until it is stopped or detached.

With --replace, our servers that are in its way are stopped first, and can be brought back as they were.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
from orchestrator.fit.prompt_cache import with_cache_that_fits
from orchestrator.fit.sized import Sized
from orchestrator.host import containers, ports
from orchestrator.host.box import Box
from orchestrator.host.hardware import processor_name
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import entry_fingerprint
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import locked
from orchestrator.secrets import REMOVED, words_without_secrets
from orchestrator.serving.health import check_life
from orchestrator.serving.launch import Launch
from orchestrator.serving.load import Owner, Timeouts, load, wait_for_port
from orchestrator.serving.prepare import beside_servers, drop_caches, in_the_way, prepare, require_fit, size_for_launch
from orchestrator.serving.server import Server, all_servers, running_servers
from orchestrator.serving.setup import changed_files, differences, stamps_of
from orchestrator.serving.supervisor import Job
from orchestrator.units import format_mib
from orchestrator.weights.read import identify

# Below the home folder, and subject to no variable: a login shell and a systemd unit agree on little else.
_USER_LOCKS = ".local/state/llm-orchestrator-locks"
# The time that a server gets to come back.
_SLOWER_LOAD = 3  # times as long as its first load took, since its weights may have left the page cache
_SHORTEST_TIMEOUT_S = 60


class StartOptions(Struct, frozen=True, kw_only=True):
    """This holds the user's choices about how a server is started."""

    force: bool = False  # launch whatever the fit says
    replace: bool = False  # stop our own servers that hold the port
    shared: bool = False  # other commands may borrow it
    detach: bool = False  # leave it running afterwards
    health_timeout_s: float | None = None


class _Displaced(Struct, frozen=True):
    """This holds a server that was stopped to make way, and what is needed to start it again."""

    server: Server
    launch: Launch | None  # None if its record is gone
    job: Job | None  # None if it could not be read from the engine's process


@contextmanager
def served(
    target: Target, state: StateFolder, folder: EntryFolder, options: StartOptions, progress: Progress
) -> Iterator[Server]:
    """Yield a ready server, and stop it when the block ends unless it is detached or borrowed.

    A server that already runs with these weights, pin and flags is borrowed, never loaded twice.
    """
    # These refuse a step that is not done, a missing key or a bad setting before any work is done.
    target.require_ready()
    settings.api_key(target.engine.api_key_env)
    target.require_closed()
    timeouts = timeouts_for(target, options)

    if borrowed := _server_to_borrow(target, state, options, progress):
        yield borrowed
        return

    _clear_leftovers(target, state)
    _servers_to_replace(target, state, options)  # to refuse a taken port before a build or a download
    if target.installation is None:
        target.install(progress, force=options.force)
        target.require_closed()  # again, now that its build can be asked
    sized = prepare(target, state, progress, force=options.force)

    with Owner(state, options.shared) as owner:
        with _one_load_at_a_time(progress):
            server = _server_to_borrow(target, state, options, progress)  # it may have come up while we waited
            if server is None:
                with _replacing(_servers_to_replace(target, state, options), timeouts, progress):
                    try:
                        server = _load_target(sized, owner, folder, options.force, timeouts, progress)
                    except BaseException:
                        owner.release()  # the old server needs the port and the memory
                        raise
        if options.detach:
            owner.detach()
        try:
            yield server
        finally:
            if options.shared and server.has_failed:  # it is not dismissed, so that `status` can say why it ended
                server.stop()
                owner.detach()


def require_startable(target: Target, state: StateFolder, options: StartOptions) -> None:
    """Raise what `served` would raise before it does any work, such as for a missing key or a taken port."""
    target.require_ready()
    settings.api_key(target.engine.api_key_env)
    target.require_closed()
    if _server_to_borrow(target, state, options, SILENT) is None:
        _clear_leftovers(target, state)
        _servers_to_replace(target, state, options)


@contextmanager
def stopped_meanwhile(
    target: Target,
    state: StateFolder,
    options: StartOptions,
    progress: Progress,
    serve_anew: Callable[[Server], bool] = lambda _: False,
) -> Iterator[None]:
    """Stop our servers that are in the target's way, and bring them back as they were however the block ends.

    It does nothing without `options.replace`. A server that cannot be brought back gets a warning, and a sentence in
    the block's error if there is one: the block's own result stands. `serve_anew` may start a stopped server's
    successor, and returns True if it has.
    """
    if not options.replace:
        yield
        return

    timeouts = timeouts_for(target, options)
    displaced: list[_Displaced] = []
    block_error = None
    try:
        _make_way(in_the_way(target, state), displaced, progress)
        yield
    except OrchestratorError as error:
        block_error = error
        raise
    finally:
        for old in displaced:
            name = old.server.name
            progress.note(f"bringing {name} back")
            problem = None
            if not serve_anew(old.server):
                with _one_load_at_a_time(progress):
                    problem = _bring_back(old, timeouts, progress)
            if problem is None:
                progress.note(f"{name} is serving again")
                continue
            warning = f"{name} was stopped to make way, and could not be brought back: {problem}"
            progress.warn(warning)
            if block_error:
                block_error.message += f" {warning}"


def timeouts_for(target: Target, options: StartOptions) -> Timeouts:
    """Return a load's time limits. A flag beats the environment, which beats the entry."""
    health_s = options.health_timeout_s or settings.health_timeout_s() or target.entry.health_timeout_s
    return Timeouts(health_s, target.entry.stall_timeout_s)


@contextmanager
def _one_load_at_a_time(progress: Progress) -> Iterator[None]:
    """Hold this user's load lock. Two loads that each saw the same free memory would freeze the box together."""
    activity = "loading a model"
    with ExitStack() as stack:
        try:
            folder = Path.home() / _USER_LOCKS
            folder.mkdir(0o700, parents=True, exist_ok=True)  # whoever can open a lock's file can hold the lock
            stack.enter_context(locked(folder / "load.lock", activity, progress))
        except (OSError, RuntimeError):  # a service's account may have no home folder
            progress.warn("the home folder cannot be written, so only loads that share this cache folder take turns")
            stack.enter_context(locked("load", activity, progress))
        yield


def _server_to_borrow(target: Target, state: StateFolder, options: StartOptions, progress: Progress) -> Server | None:
    """Return the entry's running server, if it may be borrowed.

    Raise if that server is not the one that the entry would now start, or does not work.
    """
    server = _running_server_of(target, state)
    if options.replace or server is None or not server.can_be_borrowed:
        return None
    hint = f"Add --replace to load it afresh, or run `orchestrator stop {server.name}`."
    if changes := differences(server.launch, target):
        message = f"{server.name} is served on port {server.port}, but not as its entry now is: {'; '.join(changes)}."
        raise Failure(Cause.PORT_TAKEN, message, hint)
    if problem := check_life(server).problem:
        message = f"{server.name} holds port {server.port} but produces nothing."
        raise Failure(Cause.CANNOT_GENERATE, message, hint, said=problem, log=server.folder.server_log)
    progress.note(f"{target.name} is already served at {server.launch.endpoint.base_url}")
    return server


def _running_server_of(target: Target, state: StateFolder) -> Server | None:
    for server in running_servers():
        if server.name == target.name and server.home.path == state.path:
            return server
    return None


def _servers_to_replace(target: Target, state: StateFolder, options: StartOptions) -> list[Server]:
    """Return our servers that must stop first. Raise if the port is held by something that we may not stop."""
    entry = target.entry
    host = target.knobs.host
    port = target.knobs.port
    if not ports.is_local_address(host):
        message = f"{entry.name}: {host} is not an address of this machine."
        raise BadInput(Cause.BAD_VALUE, message, f"Correct host at {entry.where}.")

    blockers = in_the_way(target, state)
    if blockers and not options.replace:
        raise _blocked_by(blockers[0], entry.name, state)

    is_held_by_us = any(server.port == port for server in blockers)
    if not is_held_by_us and ports.has_listener(host, port):
        message = f"{entry.name} cannot start: {ports.describe_holder(host, port)} holds port {port}."
        raise Failure(Cause.PORT_TAKEN, message, f"Stop it, or give the model another port ({entry.where}).")
    return blockers


def _blocked_by(blocker: Server, name: str, state: StateFolder) -> Failure:
    """Return the error for an entry that cannot start because another of our servers is in its way."""
    reason = f"{blocker.name} is {blocker.state} on port {blocker.port}"
    command = f"orchestrator stop {blocker.name}"
    if blocker.home.path != state.path:
        reason += f", from {blocker.project}"
        command += " --all"
    hint = f"Add --replace to swap them, or run `{command}`."
    return Failure(Cause.PORT_TAKEN, f"{name} cannot start: {reason}.", hint)


def _clear_leftovers(target: Target, state: StateFolder) -> None:
    """End what killed supervisors left behind: workers that still hold memory, and containers that hold a port."""
    for server in all_servers(state):
        if server.ending and server.ending.reason == "supervisor_died":
            server.stop()
    if target.installation and target.installation.image:
        containers.remove_abandoned(target.installation.image.runtime)


def _load_target(
    sized: Sized, owner: Owner, folder: EntryFolder, force: bool, timeouts: Timeouts, progress: Progress
) -> Server:
    """Judge the fit against the memory that is free now, and load the target."""
    target = sized.target
    entry = target.entry
    knobs = target.knobs
    wait_for_port(knobs.host, knobs.port, progress)
    target.engine.check_peers(target.weights, target.install(progress), sized.sizing)
    if entry.drop_page_cache:
        drop_caches(target, progress)

    box = beside_servers(target.read_box())  # read again: a download takes long enough for memory to go
    if len(box.cards) > 1:  # the engine divides the layers by what each card has free
        sized = size_for_launch(target, box, force)
    sized = with_cache_that_fits(sized, box)
    command = target.command(target.weights, Allowance.on(box, sized.sizing))
    launch = _planned_launch(sized, command, box, force)
    for warning in [*command.warnings, *_warnings_before(launch)]:
        progress.warn(f"{entry.name}: {warning}")
    progress.note(f"{entry.name}: {launch.fit.verdict}, {launch.fit.summary} (by {launch.fit.method})")

    job = Job(
        folder=str(folder.path),
        cwd=str(entry.folder),
        argv=command.argv,
        env=command.environment(),
        floor_mib=entry.memory_floor_mib,
        address=(knobs.host, knobs.port),
        remote_ranks=[(rank.node, rank.argv) for rank in command.remote_ranks],
        runtime=command.runtime,
    )
    template = entry.folder / knobs.template_file if knobs.template_file else None
    return load(launch, job, template, owner, timeouts, progress, force=force)


def _planned_launch(sized: Sized, command: Command, box: Box, force: bool) -> Launch:
    """Return the record of the load that is about to start. Raise if it no longer fits."""
    target = sized.target
    entry = target.entry
    knobs = target.knobs
    installation = target.install(SILENT)
    endpoint = Endpoint(
        f"{ports.url_for(knobs.host, knobs.port)}/v1",
        knobs.model_id,
        target.engine.api_key_env,
        entry.system_prompt,
        command.invocation.request_fields,
    )
    return Launch(
        name=entry.name,
        kind=entry.kind,
        configuration=entry_fingerprint(entry),
        overrides=target.overrides,
        engine=entry.engine_spec.kind,
        pin=installation.pin,
        pinned=installation.pinned,
        argv=command.argv,
        tuning=command.invocation.tuning,
        env=command.engine_env,
        knobs=knobs,
        weights=target.weights,
        identity=identify(target.weights.main),
        box=box,
        processor=processor_name(),
        endpoint=endpoint,
        sizing=sized.sizing,
        fit=require_fit(sized, box, force),
        expects_gpu=target.engine.expects_gpu(installation),
        remote_ranks=command.remote_ranks,
        files=stamps_of(target, target.weights),
        stall_timeout_s=entry.stall_timeout_s,
    )


def _warnings_before(launch: Launch) -> Iterator[str]:
    if not launch.pinned:
        yield f"its engine is not pinned ({launch.pin})"
    yield from launch.fit.notes
    if launch.fit.doubt:
        yield f"it may not start, since it {launch.fit.doubt}"
    if launch.fit.verdict != "fits":
        left = format_mib(launch.fit.headroom_mib)
        yield f"launching with the verdict {launch.fit.verdict}: at most {left} is left for all that grows later"


@contextmanager
def _replacing(servers: list[Server], timeouts: Timeouts, progress: Progress) -> Iterator[None]:
    """Stop these servers for good, unless the block fails: then bring them back, and say so in its error.

    The caller holds the load lock.
    """
    displaced: list[_Displaced] = []
    try:
        _make_way(servers, displaced, progress)
        yield
    except (OrchestratorError, OSError) as raised:
        error = from_os_error(raised) if isinstance(raised, OSError) else raised
        for old in displaced:
            name = old.server.name
            progress.warn(f"{error.message} Bringing {name} back.")
            if problem := _bring_back(old, timeouts, progress):
                error.message += f" The {name} that it replaced is down too, and could not be brought back: {problem}"
            else:
                error.message += f" The {name} that it was to replace is serving again."
        raise error from None
    except KeyboardInterrupt:
        for old in displaced:
            progress.warn(f"{old.server.name} was stopped, and is not brought back after an interruption")
        raise


def _make_way(servers: list[Server], displaced: list[_Displaced], progress: Progress) -> None:
    """Stop servers, adding each to `displaced` first so that the caller knows of it even if this is cut short.

    A server that a run had started for itself is left out, and so is never brought back: that run ends with it.
    """
    for server in servers:
        if server.shared:
            displaced.append(_Displaced(server, server.known_launch, _job_of(server)))
        progress.working(f"stopping {server.name}")
        server.dismiss()
        progress.note(f"stopped {server.name}")


def _job_of(server: Server) -> Job | None:
    """Return the job that would start a ready server again, or None if that cannot be known.

    Its environment and the secrets in its flags are read from the engine's process, since they are never stored.
    """
    launch = server.known_launch
    record = server.process
    if launch is None or not launch.observed or record.engine is None:
        return None
    engine = record.engine.find()
    if engine is None:
        return None
    try:
        env = engine.environ()
        argv = _with_secrets_of(engine.cmdline(), launch.argv)
        cwd = engine.cwd()
    except (psutil.Error, OSError):
        return None

    has_its_variables = record.container or launch.env.keys() <= env.keys()  # a container's are in its argv
    if not env or not has_its_variables:
        return None
    if _lacks_a_secret(argv) or any(_lacks_a_secret(rank.argv) for rank in launch.remote_ranks):
        return None
    return Job(
        folder=str(server.path),
        cwd=cwd,
        argv=argv,
        env=env,
        floor_mib=launch.sizing.floor_mib,
        address=(server.host, server.port),
        remote_ranks=[(rank.node, rank.argv) for rank in launch.remote_ranks],
        runtime=record.container.runtime if record.container else None,
    )


def _with_secrets_of(running: list[str], recorded: list[str]) -> list[str]:
    """Return the recorded command line with its secrets put back. The running one may have more words before them."""
    pairs = zip(words_without_secrets(running), running, strict=True)
    secrets = [word for shown, word in pairs if shown != word]
    argv = []
    for word in recorded:
        if REMOVED in word and secrets:
            argv.append(secrets.pop(0))
        else:
            argv.append(word)
    return argv


def _lacks_a_secret(argv: list[str]) -> bool:
    return any(REMOVED in word for word in argv)


def _bring_back(old: _Displaced, timeouts: Timeouts, progress: Progress) -> str | None:
    """Start a displaced server again. Return the reason if that fails, or None if it is serving."""
    if old.launch is None or old.job is None:
        return "it was not ready, or how it was started is not known."
    try:
        _load_again(old.server, old.launch, old.job, timeouts, progress)
    except OrchestratorError as error:
        return error.message
    except OSError as error:
        return from_os_error(error).message
    return None


def _load_again(server: Server, launch: Launch, job: Job, timeouts: Timeouts, progress: Progress) -> None:
    """Load a stopped server as it was, in a new run's folder, and leave it running."""
    if server.supervisor.alive:  # stopping it was interrupted
        server.stop()
    for other in running_servers():
        if not other.ending and other.blocks(server.name, server.host, server.port, server.home):
            raise Failure(Cause.PORT_TAKEN, f"{other.name} has since been started on port {other.port}.")

    argv = _with_its_own_files(server, launch, job)
    timeouts = Timeouts(
        health_s=max(timeouts.health_s, _SLOWER_LOAD * (launch.load_s or 0), _SHORTEST_TIMEOUT_S),
        stall_s=max(timeouts.stall_s, _SHORTEST_TIMEOUT_S),
    )
    folder = server.home.new_run("serve").entry(server.name)
    launch = replace(launch, argv=argv, load_s=None, observed=None, audits=[], headroom_mib=None)
    job = replace(job, folder=str(folder.path), argv=argv)
    wait_for_port(server.host, server.port, progress)
    with Owner(server.home, shared=True) as owner:
        # Forced, since it may have been forced the first time.
        load(launch, job, server.folder.template, owner, timeouts, progress, force=True)
        owner.detach()


def _with_its_own_files(server: Server, launch: Launch, job: Job) -> list[str]:
    """Return the job's command line, with our copy in place of a chat template that has been edited.

    Raise if any other file that the server read has changed.
    """
    argv = job.argv
    changed = changed_files(launch)
    template = launch.knobs.template_file
    our_copy = server.folder.template
    if template and Path(job.cwd, template) in changed and our_copy.exists():
        changed.remove(Path(job.cwd, template))
        argv = [str(our_copy) if word == template else word for word in argv]
    if changed:
        raise Failure(Cause.CONFIGURATION_CHANGED, f"{changed[0].name} has changed since it was loaded.")
    return argv
