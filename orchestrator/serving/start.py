"""Start a server under a supervisor, and own it until it is stopped or detached."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.endpoint.address import Endpoint
from orchestrator.engines.launchers.command import Command
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure
from orchestrator.fit.sized import Sized
from orchestrator.host import containers, ports
from orchestrator.host.box import Box
from orchestrator.host.disk import drop_page_cache
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.fingerprint import configuration_of
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.locks import locked
from orchestrator.serving.discovery import all_servers
from orchestrator.serving.health import problem_of
from orchestrator.serving.job import Job
from orchestrator.serving.launch import Launch
from orchestrator.serving.load import load, wait_for_port
from orchestrator.serving.neighbours import beside_servers, in_the_way
from orchestrator.serving.owner import Owner
from orchestrator.serving.prepare import prepare, require_fit, size_for_launch
from orchestrator.serving.replacing import replacing
from orchestrator.serving.sameness import differences, stamps_of
from orchestrator.serving.server import Server
from orchestrator.serving.waiting import Timeouts
from orchestrator.units import format_mib
from orchestrator.weights.identity import identify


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
    health_s = options.health_timeout_s or settings.health_timeout_s() or target.model.health_timeout_s
    timeouts = Timeouts(health_s, target.model.stall_timeout_s)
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
    model, host, port = target.model, target.knobs.host, target.knobs.port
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
    target, model, knobs = sized.target, sized.target.model, sized.target.knobs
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
    target, model, knobs = sized.target, sized.target.model, sized.target.knobs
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
