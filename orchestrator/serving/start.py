"""Start a server under a supervisor, and own it until it is stopped or detached."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.endpoint.values import Endpoint
from orchestrator.engines import engine_for, read_log
from orchestrator.engines.values import Allowance, Command, Installation
from orchestrator.errors import BadInput, Failure
from orchestrator.fit.audit import audit
from orchestrator.fit.plan import Sized
from orchestrator.host import ports, processes
from orchestrator.host.box import Box
from orchestrator.host.disk import drop_page_cache
from orchestrator.progress import Progress
from orchestrator.registry.values import Model
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.locks import locked
from orchestrator.runs.records import write_record
from orchestrator.serving.job import READY
from orchestrator.serving.launch import Launch, configuration_of
from orchestrator.serving.owner import Owner
from orchestrator.serving.prepare import box_beside, exposure_warnings, in_the_way, prepare, require_fit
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
    model: Model, state: StateFolder, folder: EntryFolder, options: StartOptions, progress: Progress
) -> Iterator[Server]:
    """A ready server. One that already runs with this configuration is borrowed, never loaded twice."""
    settings.api_key(model.api_key_env)
    settings.health_timeout_s()
    if borrowed := _already_serving(model, state, options, progress):
        yield borrowed
        return
    running = running_servers(state)
    leaving = _clear_to_replace(model, running, options)
    sized, installation = prepare(model, box_beside(running, leaving), progress, force=options.force)
    with Owner(state) as owner:
        # One load at a time for this user: two that each saw the same free memory would freeze the box together.
        with locked("load", "loading a model", progress):
            server = _already_serving(model, state, options, progress) or _load(
                sized, installation, owner, folder, options, progress
            )
        if options.detach:
            owner.detach()
        yield server


def _already_serving(model: Model, state: StateFolder, options: StartOptions, progress: Progress) -> Server | None:
    server = find_server(state, model.name)
    if options.replace or not server or not server.shared or server.state != "ready":
        return None
    if server.launch.configuration != configuration_of(model):
        return None
    progress.note(f"{model.name} is already served at {server.launch.endpoint.base_url}")
    return server


def _clear_to_replace(model: Model, running: list[Server], options: StartOptions) -> list[Server]:
    """Our servers that must stop first. Raises if something holds the port that we may not stop."""
    knobs, ours = engine_for(model).knobs(), in_the_way(model, running)
    if not ports.is_ours(knobs.host):
        raise BadInput(
            "bad_value",
            f"{model.name}: {knobs.host} is not an address of this machine.",
            f"Correct host at {model.where}.",
        )
    if ours and not options.replace:
        other = ours[0]
        how = " with other settings" if other.name == model.name and other.shared and other.state == "ready" else ""
        message = f"{model.name} cannot start: {other.name} is {other.state} on port {other.port}{how}."
        raise Failure("port_taken", message, f"Add --replace to swap them, or run `orchestrator stop {other.name}`.")
    if not any(server.port == knobs.port for server in ours) and ports.is_held(knobs.host, knobs.port):
        message = f"{model.name} cannot start: {ports.describe_holder(knobs.host, knobs.port)} holds port {knobs.port}."
        raise Failure("port_taken", message, f"Stop it, or give the model another port ({model.where}).")
    return ours


def _load(
    sized: Sized,
    installation: Installation,
    owner: Owner,
    folder: EntryFolder,
    options: StartOptions,
    progress: Progress,
) -> Server:
    model, state = sized.model, owner.state
    _make_room(model, state, options, progress)
    engine_for(model).check_peers(sized.bundle, installation, sized.sizing)
    if model.drop_page_cache:
        cached = [*settings.models_dir().rglob("*.gguf"), *settings.models_dir().rglob("*.safetensors")]
        progress.note(drop_page_cache({*cached, *(path for part in sized.bundle.parts for path in part.paths)}))
    # Again, because a download takes long enough for the memory to have gone.
    launch, command = _plan_launch(sized, installation, box_beside(running_servers(state)), options.force)
    for warning in _warnings(model, launch, command):
        progress.warn(f"{model.name}: {warning}")
    progress.note(f"{model.name}: {launch.fit.verdict}, {launch.fit.summary} (by {launch.fit.method})")

    write_record(folder.launch, launch)
    started = time.monotonic()
    progress.working(f"{model.name}: starting")
    server = owner.spawn(model, launch, command, folder, options.shared)
    wait_until_ready(server, model, progress, options.health_timeout_s)
    owner.tell(READY)

    observed = read_log(folder.server_log)
    load_s = round(time.monotonic() - started, 2)
    launch = replace(launch, load_s=load_s, observed=observed, audits=audit(sized.sizing, observed))
    launch = replace(launch, headroom_mib=server.headroom_mib(observed))
    write_record(folder.launch, launch)
    sizes = f"KV {format_mib(observed.kv_mib)}, headroom {format_mib(launch.headroom_mib)}"
    progress.note(f"{model.name}: ready in {format_seconds(load_s)}, {sizes}")
    for found in launch.audits:
        if not found.within_tolerance:
            progress.warn(f"{model.name}: the fit was off: {found}")
    if observed.outcome == "degraded" and launch.knobs.gpu_layers:
        progress.warn(f"{model.name}: {observed.summary}. {observed.fix}")
    return server


def _make_room(model: Model, state: StateFolder, options: StartOptions, progress: Progress) -> None:
    for ended in all_servers(state):
        if ended.ending and ended.ending.reason == "supervisor_died":
            ended.stop()
    for server in _clear_to_replace(model, running_servers(state), options):
        progress.working(f"stopping {server.name}")
        server.dismiss(state)
    knobs = engine_for(model).knobs()
    if ports.is_taken(knobs.host, knobs.port):  # some builds leave it unusable for the minute of TIME_WAIT
        progress.working(f"waiting for port {knobs.port} to be released")
        processes.wait_until(lambda: not ports.is_taken(knobs.host, knobs.port), _PORT_RELEASE_S, interval_s=0.25)


def _plan_launch(sized: Sized, installation: Installation, box: Box, force: bool) -> tuple[Launch, Command]:
    model, engine = sized.model, engine_for(sized.model)
    fit, knobs = require_fit(sized, box, force), engine.knobs()
    command = engine.command(sized.bundle, installation, Allowance(sized.sizing, box.smallest_device_mib))
    base_url = f"{ports.url_for(knobs.host, knobs.port)}/v1"
    launch = Launch(
        name=model.name,
        kind=model.kind,
        configuration=configuration_of(model),
        engine=model.engine_spec.kind,
        pin=installation.pin,
        pinned=installation.pinned,
        argv=command.argv,
        tuning=command.tuning,
        env=command.recorded_environment(),
        knobs=knobs,
        weights=sized.bundle,
        identity=identify(sized.bundle.main),
        box=box,
        endpoint=Endpoint(base_url, knobs.model_id, model.api_key_env, model.system_prompt, command.request_fields),
        sizing=sized.sizing,
        fit=fit,
    )
    return launch, command


def _warnings(model: Model, launch: Launch, command: Command) -> Iterator[str]:
    yield from command.warnings
    yield from exposure_warnings(model, launch.knobs)
    if not launch.pinned:
        yield f"its engine is not pinned ({launch.pin})"
    if launch.fit.verdict != "fits":
        left = format_mib(launch.fit.headroom_mib)
        yield f"launching with the verdict {launch.fit.verdict}: at most {left} is left for all that grows later"
