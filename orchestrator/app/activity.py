"""Sum up what a running server is doing, and find its problems, for `status`."""

from msgspec import Struct

from orchestrator.engines.traffic import acceptance, cache_ratio, decode_tps
from orchestrator.host import nvidia
from orchestrator.host.sensors import GpuReading
from orchestrator.runs.records import read_if_sound
from orchestrator.serving.health import look_carefully
from orchestrator.serving.launch import Launch
from orchestrator.serving.problems import GateSpeeds, Problem, find_problems
from orchestrator.serving.server import Server
from orchestrator.serving.setup import Setup
from orchestrator.units import MIB

_GATES_SEARCHED = 30


class Activity(Struct, frozen=True, kw_only=True):
    """This holds what a server is doing. The three rates are those of its recent requests. What is unknown is None."""

    requests: int | None = None
    refused: int | None = None
    counts_are_partial: bool = False  # its oldest requests have left its log
    in_flight: int | None = None
    stuck_s: float | None = None  # how long its work, or its answer to us, is known to have stood still
    decode_tps: float | None = None
    cache_ratio: float | None = None
    draft_acceptance: float | None = None
    memory_mib: float | None = None
    fit_mib: float | None = None  # what its fit allows for, once its caches are full
    gpus: list[GpuReading] = []


class _StoredDocument(Struct, frozen=True):
    prompt_tokens: int | None = None
    decode_tps: float | None = None


class _StoredGate(Struct, frozen=True):
    """This is the part of a gate's record that tells of speed. The whole of it is slow to import."""

    passed: bool
    documents: list[_StoredDocument] = []
    gpu_clock_mhz: float | None = None


def observe(server: Server, launch: Launch) -> tuple[Activity, list[Problem]]:
    """Return a ready server's activity and its problems, with no request for a token."""
    look = look_carefully(server, launch)
    traffic = look.traffic
    recent = traffic.recent_use
    activity = Activity(
        requests=traffic.requests,
        refused=traffic.refused,
        counts_are_partial=traffic.has_lost_requests,
        in_flight=traffic.in_flight,
        stuck_s=None if look.stuck_since is None else round(look.stuck_s, 1),
        decode_tps=decode_tps(recent),
        cache_ratio=cache_ratio(recent),
        draft_acceptance=acceptance(recent),
        memory_mib=_memory_mib(server, launch),
        fit_mib=round(launch.memory_mib + launch.sizing.growth_mib),
        gpus=look.gpus,
    )
    gate = _gate_speeds(server, launch) if activity.decode_tps else None
    return activity, find_problems(look, launch, gate)


def _memory_mib(server: Server, launch: Launch) -> float | None:
    """Return what a server holds in all pools, or None if some of it cannot be seen."""
    private_mib = server.private_mib()
    if private_mib is None or launch.remote_ranks or launch.sizing.uses_workers:
        return None
    held_mib = private_mib + launch.mapped_mib
    if not launch.expects_gpu:
        return round(held_mib)
    by_pid = nvidia.used_bytes_by_pid() or {}
    on_gpus_bytes = sum(by_pid.get(member.pid, 0) for member in server.members())
    if not on_gpus_bytes:
        return None
    return round(held_mib + on_gpus_bytes / MIB)


def _gate_speeds(server: Server, launch: Launch) -> GateSpeeds | None:
    """Return the speeds of the fastest recent gate that this set-up passed.

    The newest would not do, since a nightly gate passes a server that has slowed.
    """
    setup = Setup.of_launch(launch)
    folders = [run.entry(server.name) for run in server.home.runs()]
    gates = []
    for folder in [folder for folder in folders if folder.result("gate").exists()][-_GATES_SEARCHED:]:
        gate = read_if_sound(folder.result("gate"), _StoredGate)
        gated = read_if_sound(folder.launch, Launch)
        if not (gate and gate.passed and gated) or Setup.of_launch(gated).diff(setup):
            continue
        speeds = {one.prompt_tokens: one.decode_tps for one in gate.documents if one.prompt_tokens and one.decode_tps}
        if speeds:
            gates.append(GateSpeeds(folder.run.id, speeds, gate.gpu_clock_mhz))
    return max(gates, key=lambda gate: (max(gate.tps_by_depth), min(gate.tps_by_depth.values())), default=None)
