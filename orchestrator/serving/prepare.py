"""This user's other servers: which of them are in a target's way, and how much memory they leave it.

Everything before a load, in the order that refuses soonest: engine, flags, fit, and only then the download.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import Failure, Refused
from orchestrator.fit.advice import WhatIf, advise
from orchestrator.fit.sized import Sized
from orchestrator.fit.verdict import Fit, judge
from orchestrator.host import processes
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST, Pool
from orchestrator.progress import Progress
from orchestrator.runs.folders import StateFolder
from orchestrator.serving.launch import Launch
from orchestrator.serving.server import Server, running_servers
from orchestrator.units import MIB

_EVERY_ADDRESS = {"0.0.0.0", "::"}


def in_the_way(target: Target, state: StateFolder) -> list[Server]:
    """The server that holds its port, from whichever project, and this project's server of its name."""

    def blocks(server: Server) -> bool:
        hosts = {server.host, target.knobs.host}
        is_here = server.home.path == state.path
        shares_address = is_here or len(hosts) == 1 or bool(hosts & _EVERY_ADDRESS)
        return (server.port == target.knobs.port and shares_address) or (is_here and server.name == target.name)

    return list(filter(blocks, running_servers()))


def box_for(target: Target, state: StateFolder) -> Box:
    """This machine as it would be with the target served in place of the twin that now holds its port."""
    return beside_servers(target.read_box(), in_the_way(target, state))


def beside_servers(box: Box, leaving: Sequence[Server] = ()) -> Box:
    """A reading of this machine, corrected for the servers that run on it, whichever registry they came from."""
    staying: list[Launch] = []
    going: list[Launch] = []
    unrecorded_mib = 0.0
    for server in running_servers():
        is_leaving = any(server.supervisor == other.supervisor for other in leaving)
        if launch := server.known_launch:
            (going if is_leaving else staying).append(launch)
        elif not is_leaving:
            unrecorded_mib += processes.activity(server.members()).mapped_bytes / MIB
    host = box.host and replace(box.host, available_mib=box.host.available_mib - unrecorded_mib)
    host = host and _corrected(host, staying, going)
    cards = tuple(_corrected(card, staying, going) for card in box.cards)
    floor_mib = max((launch.sizing.floor_mib for launch in staying), default=0)
    return replace(box, host=host, cards=cards, floor_mib=floor_mib)


def _corrected(pool: Pool, staying: list[Launch], going: list[Launch]) -> Pool:
    freed_mib = sum(launch.held_mib(pool) for launch in going if launch.observed)
    available = pool.available_mib + freed_mib
    if pool.name == HOST:  # the kernel counts mapped weights as available
        available -= sum(launch.mapped_mib for launch in staying + going)
    else:  # some drivers report only the asking process's own use
        available = min(available, pool.total_mib - sum(launch.held_mib(pool) for launch in staying))
    for launch in staying:
        planned = launch.fit_in(pool)
        if planned and not launch.observed:  # it is still loading, and has not yet taken all that it will
            available = min(available, planned.headroom_mib)
    pool = replace(pool, available_mib=min(max(available, 0), pool.total_mib))
    if pool.own_mib:  # a carve-out fills first, so it is freed by what the host did not give
        from_host_mib = sum(launch.shared_mib for launch in going if launch.observed)
        pool = replace(pool, own_mib=pool.own_mib + max(freed_mib - from_host_mib, 0))
    return pool


def admit(target: Target, state: StateFolder, progress: Progress, *, force: bool, refresh: bool = False) -> Sized:
    """Raises unless its engine takes its flags and it fits. No weights are downloaded."""
    target.engine.check_flags(target.install(progress))
    progress.working(f"{target.name}: checking the fit")
    if refresh:
        _refresh(target, progress)
    box = box_for(target, state)
    sized = size_for_launch(target, box, force)
    require_fit(sized, box, force)
    return sized


def prepare(target: Target, state: StateFolder, progress: Progress, *, force: bool, refresh: bool = False) -> Sized:
    sized, listed = admit(target, state, progress, force=force, refresh=refresh), target.weights
    target.download(progress)
    if target.weights == listed:
        return sized
    return size_for_launch(target, box_for(target, state), force)  # a conversion is another file


def _refresh(target: Target, progress: Progress) -> None:
    before = target.known_weights()
    try:
        target.refresh_weights()
    except Failure as error:
        if before is None:
            raise
        progress.warn(f"{target.name} stays at {before.main.label}, since the hub was not reached: {error.message}")
    if before and not before.main.missing and before.main.revision != target.weights.main.revision:
        progress.note(f"{target.name}: moving from {before.main.label} to {target.weights.main.label}")


def size_for_launch(target: Target, box: Box, force: bool) -> Sized:
    try:
        return Sized(target, target.engine.size(target.weights, target.installation, box))
    except Failure:
        if not force:
            raise
        return Sized(target, target.engine.size(target.weights, None, box))


def require_fit(sized: Sized, box: Box, force: bool) -> Fit:
    fit, model = judge([sized.sizing], box), sized.target.entry
    if fit.may_launch or force:
        return fit
    if fit.verdict == "unknown":
        message = f"{model.name} may not fit: it {fit.summary}, without {' or '.join(fit.unknowns)}."
        raise Refused(
            Cause.FIT_UNKNOWN, message, "Pin an engine that has llama-fit-params, or take the risk with --force."
        )
    advice = advise(WhatIf(sized, box))
    settings = " or ".join(f"{key} = {value}{advice.proviso(key)}" for key, value in advice.keys.items())
    remedy = f"Set {settings} ({model.where})" if settings else "Use a smaller quant, or free memory"
    if fit.shortfall and sized.target.knobs.gpu_layers:
        remedy = f"Check the driver with `orchestrator doctor`, or set n_gpu_layers = 0 ({model.where})"
    elif fit.shortfall:
        remedy += ", or change that flag"
    message = f"{model.name} does not fit: it {fit.summary}."
    raise Refused(Cause.DOES_NOT_FIT, message, f"{remedy}; see `orchestrator fit {model.name}`.")
