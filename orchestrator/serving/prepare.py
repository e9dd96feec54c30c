"""Do all that comes before a load, in the order that refuses soonest: engine, flags, fit, and only then the download.

The fit takes this user's other servers into account: some are in the target's way and will go, and the rest keep
their memory.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.engines.limits import CONTAINER_LIMIT
from orchestrator.engines.sizing import NO_GPU
from orchestrator.engines.target import Target
from orchestrator.errors import Failure, Refused
from orchestrator.fit.advice import WhatIf, advise
from orchestrator.fit.sized import Sized
from orchestrator.fit.verdict import Fit, judge
from orchestrator.host import processes
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST, Pool
from orchestrator.host.system import drop_page_cache
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSettings
from orchestrator.runs.folders import StateFolder
from orchestrator.serving.launch import Launch
from orchestrator.serving.server import Server, running_servers
from orchestrator.units import MIB


def prepare(target: Target, state: StateFolder, progress: Progress, *, force: bool, refresh: bool = False) -> Sized:
    """Admit a target, download its weights, and return it with its sizing."""
    sized = admit(target, state, progress, force=force, refresh=refresh)
    listed_weights = target.weights
    target.download(progress)
    if target.weights == listed_weights:
        return sized
    return size_for_launch(target, box_for(target, state), force)  # a conversion is another file


def admit(target: Target, state: StateFolder, progress: Progress, *, force: bool, refresh: bool = False) -> Sized:
    """Return a target with its sizing, or raise unless its engine takes its flags and it fits.

    The engine is installed, but no weights are downloaded. With `refresh`, the hub is asked for a newer commit.
    """
    target.require_ready()
    if target.installation and not force:
        target.require_usable_engine()
    target.engine.check_flags(target.install(progress, force=force))
    progress.working(f"{target.name}: checking the fit")
    if refresh:
        _refresh_weights(target, progress)
    box = box_for(target, state)
    sized = size_for_launch(target, box, force)
    if not force:
        target.engine.check_files(target.weights, target.installation)
    lacks_memory = not judge([sized.sizing], box).may_launch and not sized.sizing.shortfall
    if lacks_memory and target.entry.drop_page_cache and not force:
        drop_caches(target, progress)  # which also makes a GPU's driver give back what it has kept
        box = box_for(target, state)
        sized = size_for_launch(target, box, force)
    require_fit(sized, box, force)
    return sized


def drop_caches(target: Target, progress: Progress) -> None:
    """Empty the page cache as far as this user may."""
    stored = [*settings.models_dir().rglob("*.gguf"), *settings.models_dir().rglob("*.safetensors")]
    progress.note(drop_page_cache({*stored, *target.weights.paths}))


def size_for_launch(target: Target, box: Box, force: bool) -> Sized:
    """Size a target by asking its engine. If that fails and the load is forced, size it without the engine."""
    try:
        sizing = target.size(target.weights, target.installation, box)
    except Failure:
        if not force:
            raise
        sizing = target.size(target.weights, None, box)
    return Sized(target, sizing)


def require_fit(sized: Sized, box: Box, force: bool) -> Fit:
    """Return the fit, or raise with advice if it does not allow a launch and the launch is not forced."""
    fit = judge([sized.sizing], box)
    if fit.may_launch or force:
        return fit
    name = sized.target.entry.name
    if fit.verdict == "unknown" and not fit.unknowns:  # only the low end of its range fits
        message = f"{name} may not fit: it {fit.summary}. Running out of this memory can freeze the box."
        raise Refused(Cause.FIT_UNKNOWN, message, f"{_remedy(sized, box, fit)}; or take the risk with --force.")
    if fit.verdict == "unknown":
        message = f"{name} may not fit: it {fit.summary}, without {' or '.join(fit.unknowns)}."
        hint = f"Cap or leave out what is not counted ({sized.target.entry.where})"
        if fit.method == "formula" and sized.target.entry.engine_spec.kind == EngineSettings().kind:
            hint += ", pin an engine that has llama-fit-params"
        hint += ", or take the risk with --force."
        raise Refused(Cause.FIT_UNKNOWN, message, hint)
    hint = f"{_remedy(sized, box, fit)}; see `orchestrator fit {name}`."
    notes = "".join(f" Note: {note}." for note in box.notes)
    raise Refused(Cause.DOES_NOT_FIT, f"{name} does not fit: it {fit.summary}.{notes}", hint)


def in_the_way(target: Target, state: StateFolder) -> list[Server]:
    """Return the server that holds the target's port, from whichever project, and this project's server of its name."""
    knobs = target.knobs
    return [server for server in running_servers() if server.blocks(target.name, knobs.host, knobs.port, state)]


def box_for(target: Target, state: StateFolder) -> Box:
    """Return this machine as it would be once the servers in the target's way have stopped."""
    return beside_servers(target.read_box(), in_the_way(target, state))


def beside_servers(box: Box, leaving: Sequence[Server] = ()) -> Box:
    """Return a reading of this machine, corrected for the servers that run on it, from whichever project.

    The memory of the `leaving` servers counts as free.
    """
    leaving_supervisors = {server.supervisor for server in leaving}
    staying: list[Launch] = []
    going: list[Launch] = []
    unrecorded_mib = 0.0  # mapped by servers whose records are gone
    for server in running_servers():
        launch = server.known_launch
        if server.supervisor in leaving_supervisors:
            if launch:
                going.append(launch)
        elif launch:
            staying.append(launch)
        else:
            unrecorded_mib += processes.activity(server.members()).mapped_bytes / MIB

    host = box.host
    if host:
        host = replace(host, available_mib=host.available_mib - unrecorded_mib)
        host = _corrected(host, staying, going)
    cards = tuple(_corrected(card, staying, going) for card in box.cards)
    floor_mib = max((launch.sizing.floor_mib for launch in staying), default=0)
    return replace(box, host=host, cards=cards, floor_mib=floor_mib)


def _corrected(pool: Pool, staying: list[Launch], going: list[Launch]) -> Pool:
    """Return a pool with what is truly available in it once the `going` loads have stopped."""
    loaded_and_going = [launch for launch in going if launch.observed]
    freed_mib = sum(launch.surely_held_mib(pool) for launch in loaded_and_going)
    available_mib = pool.available_mib + freed_mib
    if pool.name == HOST:  # the kernel counts mapped weights as available
        available_mib -= sum(launch.mapped_mib for launch in staying + going)
    else:  # some drivers report only the asking process's own use
        held_mib = sum(launch.held_mib(pool) for launch in staying)
        available_mib = min(available_mib, pool.total_mib - held_mib)

    for launch in staying:
        planned = launch.fit_in(pool)
        if planned and not launch.observed:  # it is still loading, and has not yet taken all that it will
            available_mib = min(available_mib, planned.headroom_mib)
    pool = replace(pool, available_mib=min(max(available_mib, 0), pool.total_mib))

    if pool.own_mib:  # a carve-out fills first, so it is freed by what the host did not give
        from_host_mib = sum(launch.shared_mib for launch in loaded_and_going)
        pool = replace(pool, own_mib=pool.own_mib + max(freed_mib - from_host_mib, 0))
    return pool


def _refresh_weights(target: Target, progress: Progress) -> None:
    """Move the target to the hub's newest commit. Weights that are already known stay if the hub is not reached."""
    before = target.known_weights()
    try:
        target.refresh_weights()
    except Failure as error:
        if before is None:
            raise
        progress.warn(f"{target.name} stays at {before.main.label}, since the hub was not reached: {error.message}")
    if before and not before.main.missing and before.main.revision != target.weights.main.revision:
        progress.note(f"{target.name}: moving from {before.main.label} to {target.weights.main.label}")


def _remedy(sized: Sized, box: Box, fit: Fit) -> str:
    """Return what the user can do about a target that does not fit."""
    where = sized.target.entry.where
    if fit.shortfall and CONTAINER_LIMIT in fit.shortfall:
        return f"Raise or remove that limit in container_args ({sized.target.entry.engine_spec.where})"
    if fit.shortfall == NO_GPU:
        return f"Check the driver with `orchestrator doctor`, or set n_gpu_layers = 0 ({where})"
    advice = advise(WhatIf(sized, box))
    settings = [f"{key} = {value}{advice.proviso(key)}" for key, value in advice.keys.items()]
    remedy = "Use a smaller quant, or free memory"
    if settings:
        remedy = f"Set {' or '.join(settings)} ({where})"
    if fit.shortfall:
        remedy += ", or change that flag"
    return remedy
