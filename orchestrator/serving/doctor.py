"""Is this box ready for a night's run? Every finding has its fix, and nothing is changed."""

import re
import shutil
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from orchestrator import settings
from orchestrator.engines import engine_for
from orchestrator.engines.pins.git import build_path
from orchestrator.errors import OrchestratorError
from orchestrator.host import ports, system
from orchestrator.host.box import Box, this_box
from orchestrator.host.disk import free_bytes
from orchestrator.host.memory import host_pool
from orchestrator.registry.load import state_folder
from orchestrator.registry.values import EngineSpec, Model, Registry
from orchestrator.serving.server import running_servers
from orchestrator.units import GIB, format_bytes, format_mib


class Finding(Struct, frozen=True):
    name: str
    status: Literal["pass", "warn", "fail"]
    detail: str
    fix: str | None = None


def examine(registry: Registry) -> list[Finding]:
    box = this_box()
    by_engine = {model.engine_spec.name: model for model in reversed(registry.models.values())}
    return [
        _gpu(box),
        _memory(),
        _disk(),
        *(finding for model in reversed(by_engine.values()) for finding in _engine(model)),
        *_entries_and_ports(registry),
        *_swap(system.swap_devices()),
        earlyoom(system.earlyoom_arguments(), bool(system.swap_devices())),
        _logout(),
    ]


def _gpu(box: Box) -> Finding:
    if box.gpu is None:
        fix = "If this box has one, check that nvidia-smi answers or that amdgpu is loaded."
        return Finding("gpu", "warn", "no NVIDIA GPU or Strix Halo found; models run on the CPU", fix)
    pool, kind = box.main_pool, "on the card" if box.cards else "unified"
    return Finding(
        "gpu", "pass", f"{box.gpu}: {format_mib(pool.available_mib)} of {format_mib(pool.total_mib)} free, {kind}"
    )


def _memory() -> Finding:
    pool = host_pool()
    detail = f"{format_mib(pool.available_mib)} of {format_mib(pool.total_mib)} available"
    if pool.available_mib < pool.total_mib / 2:
        return Finding("memory", "warn", detail, "Stop what holds the rest; `orchestrator status` lists our servers.")
    return Finding("memory", "pass", detail)


def _disk() -> Finding:
    free = free_bytes(settings.models_dir())
    detail = f"{format_bytes(free)} free for {settings.models_dir()}"
    if free >= 110 * GIB:
        return Finding("disk", "pass", detail)
    fix = "The largest models take over 100 GiB: free space, or set LOCAL_LLM_MODELS_DIR."
    return Finding("disk", "fail" if free < GIB else "warn", detail, fix)


def _engine(model: Model) -> Iterator[Finding]:
    spec = model.engine_spec
    name = f"engine {spec.name}"
    try:
        found = engine_for(model).installed()
    except OrchestratorError as error:
        yield Finding(name, "fail", error.message, error.hint)
        return
    if found:
        yield Finding(
            name, "pass" if found.pinned else "warn", found.pin, None if found.pinned else "Pin it in [engines]."
        )
    elif spec.git and not spec.commit:
        yield Finding(name, "warn", "has no commit", f"Set commit or bin_dir at {spec.where}.")
    else:
        yield Finding(name, "warn", "not installed yet", f"Run `orchestrator pull --engine-only {model.name}`.")
        if needed := _tools_for(spec):
            missing = [tool for tool in needed if not shutil.which(tool, path=build_path())]
            detail = f"missing {', '.join(missing)}" if missing else ", ".join(needed)
            yield Finding(
                f"tools for {spec.name}", "warn" if missing else "pass", detail, "Install them." if missing else None
            )


def _tools_for(spec: EngineSpec) -> list[str]:
    cuda = ["nvcc"] if "-DGGML_CUDA=ON" in spec.cmake_args else []
    return ["git", "cmake", "c++", *cuda] if spec.git else ["docker"] if spec.image else []


def _entries_and_ports(registry: Registry) -> Iterator[Finding]:
    addresses = set()
    for model in registry.models.values():
        try:
            knobs = engine_for(model).knobs()
            addresses.add((knobs.host, knobs.port))
        except OrchestratorError as error:
            yield Finding(f"model {model.name}", "fail", error.message, error.hint)
    ours = {server.port for server in running_servers(state_folder(registry))}
    taken = [(host, port) for host, port in sorted(addresses) if port not in ours and ports.is_held(host, port)]
    for host, port in taken:
        yield Finding(
            "ports", "warn", f"{ports.describe_holder(host, port)} holds {port}", "Stop it, or change the port."
        )
    if not taken:
        yield Finding("ports", "pass", f"all {len(addresses)} are free or ours")


def _swap(devices: list[str] | None) -> Iterator[Finding]:
    fix = "For recipes that fill the box, about 32 GB of zram (zstd) is a pressure valve; swap on disk only stalls."
    if devices and all("zram" in device for device in devices):
        yield Finding("swap", "pass", f"zram: {', '.join(devices)}")
    elif devices is not None:
        yield Finding("swap", "warn", f"on disk: {', '.join(devices)}" if devices else "no swap or zram", fix)


def earlyoom(arguments: list[str] | None, has_swap: bool) -> Finding:
    if arguments is None:
        return Finding("earlyoom", "pass", "not running; the memory guard watches each server")
    line = " ".join(arguments)
    if has_swap and re.search(r"-s ?100\b", line):
        return Finding(
            "earlyoom", "warn", "-s 100 kills as soon as any swap is used", "Use -s 10 in /etc/default/earlyoom."
        )
    if not re.search(r"--avoid[ =]\S*llama", line):
        fix = "For recipes that fill the box, add llama-server to --avoid; it will then pick other services instead."
        return Finding("earlyoom", "warn", "may kill a server before the memory guard's floor is reached", fix)
    return Finding("earlyoom", "pass", line)


def _logout() -> Finding:
    detail, _, fix = (system.logout_risk() or "servers survive logging out").partition(" Fix: ")
    return Finding("logout", "warn" if fix else "pass", detail, fix or None)
