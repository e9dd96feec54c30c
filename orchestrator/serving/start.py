"""Start a server under a supervisor, and own it until it is stopped or detached."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.endpoint.address import Endpoint
from orchestrator.engines.launchers.command import Command
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure
from orchestrator.fit.audit import audit
from orchestrator.fit.sized import Sized
from orchestrator.host import ports, processes
from orchestrator.host.box import Box
from orchestrator.host.disk import drop_page_cache
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.fingerprint import configuration_of
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.locks import locked
from orchestrator.runs.records import write_record
from orchestrator.serving.headroom import headroom_mib
from orchestrator.serving.job import READY
from orchestrator.serving.launch import Launch
from orchestrator.serving.neighbours import beside_servers, in_the_way
from orchestrator.serving.owner import Owner
from orchestrator.serving.prepare import exposure_warnings, prepare, require_fit, size_for_launch
from orchestrator.serving.server import Server, all_servers, find_server, running_servers
from orchestrator.serving.waiting import wait_until_ready
from orchestrator.units import format_mib, format_seconds
from orchestrator.weights.identity import identify

_PORT_RELEASE_S = 70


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
    """A ready server. One that already runs with this configuration is borrowed, never loaded twice."""
    # Reading these refuses a missing key or a bad setting before any work is done.
    settings.api_key(target.model.api_key_env)
    settings.health_timeout_s()
    if borrowed := _already_serving(target, state, options, progress):
        yield borrowed
        return
    _servers_to_replace(target, running_servers(state), options)
    sized = prepare(target, state, progress, force=options.force)
    with Owner(state) as owner:
        # One load at a time for this user: two that each saw the same free memory would freeze the box together.
        with locked("load", "loading a model", progress):
            borrowed = _already_serving(target, state, options, progress)  # it may have come up while we waited
            server = borrowed or _load(sized, owner, folder, options, progress)
        if options.detach:
            owner.detach()
        yield server


def _already_serving(target: Target, state: StateFolder, options: StartOptions, progress: Progress) -> Server | None:
    server = find_server(state, target.name)
    if options.replace or not server or not server.can_be_borrowed:
        return None
    if server.launch.configuration != configuration_of(target.model):
        return None
    progress.note(f"{target.name} is already served at {server.launch.endpoint.base_url}")
    return server


def _servers_to_replace(target: Target, running: list[Server], options: StartOptions) -> list[Server]:
    """Our servers that must stop first. Raises if something holds the port that we may not stop."""
    model, host, port = target.model, target.knobs.host, target.knobs.port
    if not ports.is_ours(host):
        message = f"{model.name}: {host} is not an address of this machine."
        raise BadInput("bad_value", message, f"Correct host at {model.where}.")
    ours = in_the_way(target, running)
    if ours and not options.replace:
        other = ours[0]
        how = " with other settings" if other.name == model.name and other.can_be_borrowed else ""
        message = f"{model.name} cannot start: {other.name} is {other.state} on port {other.port}{how}."
        raise Failure("port_taken", message, f"Add --replace to swap them, or run `orchestrator stop {other.name}`.")
    if not any(server.port == port for server in ours) and ports.is_held(host, port):
        message = f"{model.name} cannot start: {ports.describe_holder(host, port)} holds port {port}."
        raise Failure("port_taken", message, f"Stop it, or give the model another port ({model.where}).")
    return ours


def _load(sized: Sized, owner: Owner, folder: EntryFolder, options: StartOptions, progress: Progress) -> Server:
    target, model = sized.target, sized.target.model
    _make_room(target, owner.state, options, progress)
    target.engine.check_peers(target.weights, target.install(progress), sized.sizing)
    if model.drop_page_cache:
        cached = [*settings.models_dir().rglob("*.gguf"), *settings.models_dir().rglob("*.safetensors")]
        progress.note(drop_page_cache({*cached, *target.weights.paths}))
    box = beside_servers(target.read_box())  # read again: a download takes long enough for memory to go
    if len(box.cards) > 1:  # the engine divides the layers by what each card has free
        sized = size_for_launch(target, box, options.force)
    command = target.command(target.weights, Allowance(sized.sizing, box.smallest_device_mib))
    launch = _planned_launch(sized, command, box, options.force)
    for warning in [*command.invocation.warnings, *exposure_warnings(target), *_warnings_before(launch)]:
        progress.warn(f"{model.name}: {warning}")
    progress.note(f"{model.name}: {launch.fit.verdict}, {launch.fit.summary} (by {launch.fit.method})")

    write_record(folder.launch, launch)
    started = time.monotonic()
    progress.working(f"{model.name}: starting")
    server = owner.spawn(model, launch, command, folder, options.shared)
    wait_until_ready(server, target, progress, options.health_timeout_s)
    owner.tell(READY)

    observed = launch.read_log(folder.server_log)
    load_s = round(time.monotonic() - started, 2)
    audits = audit(sized.sizing, observed, target.engine.pool_of)
    launch = replace(launch, load_s=load_s, observed=observed, audits=audits)
    launch = replace(launch, headroom_mib=headroom_mib(launch))
    write_record(folder.launch, launch)
    sizes = f"KV {format_mib(observed.kv_mib)}, headroom {format_mib(launch.headroom_mib)}"
    progress.note(f"{model.name}: ready in {format_seconds(load_s)}, {sizes}")
    for found in launch.audits:
        if not found.within_tolerance:
            progress.warn(f"{model.name}: the fit was off: {found}")
    if observed.outcome == "degraded":
        progress.warn(f"{model.name}: {observed.summary}. {observed.fix}")
    return server


def _make_room(target: Target, state: StateFolder, options: StartOptions, progress: Progress) -> None:
    for ended in all_servers(state):
        if ended.ending and ended.ending.reason == "supervisor_died":
            ended.stop()
    for server in _servers_to_replace(target, running_servers(state), options):
        progress.working(f"stopping {server.name}")
        server.dismiss(state)
    host, port = target.knobs.host, target.knobs.port
    if ports.is_taken(host, port):  # some builds leave it unusable for the minute of TIME_WAIT
        progress.working(f"waiting for port {port} to be released")
        processes.wait_until(lambda: not ports.is_taken(host, port), _PORT_RELEASE_S, interval_s=0.25)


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
        env=command.recorded_environment(),
        knobs=knobs,
        weights=target.weights,
        identity=identify(target.weights.main),
        box=box,
        endpoint=Endpoint(base_url, knobs.model_id, model.api_key_env, model.system_prompt, invocation.request_fields),
        sizing=sized.sizing,
        fit=require_fit(sized, box, force),
        expects_gpu=target.engine.expects_gpu(installation),
    )


def _warnings_before(launch: Launch) -> Iterator[str]:
    if not launch.pinned:
        yield f"its engine is not pinned ({launch.pin})"
    yield from launch.fit.notes
    if launch.fit.verdict != "fits":
        left = format_mib(launch.fit.headroom_mib)
        yield f"launching with the verdict {launch.fit.verdict}: at most {left} is left for all that grows later"
