"""doctor: is this box ready for a night's run? Every finding has its fix, and nothing is changed."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.engines.pins.image import runtime_of
from orchestrator.engines.target import Target
from orchestrator.errors import OrchestratorError
from orchestrator.host import ports, system
from orchestrator.host.box import Box, this_box
from orchestrator.host.containers import ask_runtime
from orchestrator.host.memory import host_pool
from orchestrator.host.system import free_bytes
from orchestrator.registry.schema import EngineSpec, Entry
from orchestrator.serving.server import running_servers
from orchestrator.units import GIB, format_bytes, format_mib


class Diagnosis(Struct, frozen=True):
    name: str
    status: Literal["pass", "warn", "fail"]
    detail: str
    fix: str | None = None


def examine(project: Project) -> list[Diagnosis]:
    box = this_box()
    by_engine = {_title_of(model): model for model in reversed(project.registry.entries.values())}
    return [
        _gpu(box),
        _memory(),
        _disk(),
        *(finding for model in reversed(by_engine.values()) for finding in _engine(model)),
        *_entries_and_ports(project),
        *_swap(system.swap_devices()),
        earlyoom(system.earlyoom_arguments(), bool(system.swap_devices())),
        _logout(),
    ]


def _gpu(box: Box) -> Diagnosis:
    if box.gpu is None:
        fix = "If this box has one, check that nvidia-smi answers or that amdgpu is loaded."
        return Diagnosis("gpu", "warn", "no NVIDIA or AMD GPU found", fix)
    free = f"{format_mib(box.main_pool.available_mib)} of {format_mib(box.main_pool.total_mib)} free"
    return Diagnosis("gpu", "pass", f"{box.gpu}: {free}, {'unified' if box.is_unified else 'on the card'}")


def _memory() -> Diagnosis:
    pool = host_pool()
    detail = f"{format_mib(pool.available_mib)} of {format_mib(pool.total_mib)} available"
    if pool.available_mib < pool.total_mib / 2:
        return Diagnosis("memory", "warn", detail, "Stop what holds the rest; `orchestrator status` lists our servers.")
    return Diagnosis("memory", "pass", detail)


def _disk() -> Diagnosis:
    free = free_bytes(settings.models_dir())
    detail = f"{format_bytes(free)} free for {settings.models_dir()}"
    if free >= 110 * GIB:
        return Diagnosis("disk", "pass", detail)
    fix = "The largest models take over 100 GiB: free space, or set LOCAL_LLM_MODELS_DIR."
    return Diagnosis("disk", "fail" if free < GIB else "warn", detail, fix)


def _title_of(model: Entry) -> str:
    return " ".join(filter(None, ["engine", model.engine_spec.name, model.image]))


def _engine(model: Entry) -> Iterator[Diagnosis]:
    spec, name = model.engine_spec, _title_of(model)
    try:
        # With no keys of its own, so that a mistake in the entry is not put down to its engine.
        target = Target(Entry(name="doctor", where=model.where, folder=model.folder, engine_spec=spec))
        found = target.installation
        if found and found.image:
            target.engine.check_flags(found)  # which starts a container, with this box's devices
    except OrchestratorError as error:
        yield Diagnosis(name, "fail", error.message, error.hint)
        return
    if found and found.warning:
        yield Diagnosis(name, "warn", found.pin, found.warning)
    elif found and found.pinned:
        yield Diagnosis(name, "pass", found.pin)
    elif found:
        yield Diagnosis(name, "warn", found.pin, "Pin it in [engines].")
    elif spec.git and not spec.commit:
        yield Diagnosis(name, "warn", "has no commit", f"Set commit or bin_dir at {spec.where}.")
    else:
        yield Diagnosis(name, "warn", "not installed yet", f"Run `orchestrator pull --engine-only {model.name}`.")
    if spec.container_image:
        yield _runtime(spec)
    elif needed := target.engine.tools_needed(found):
        missing = [tool for tool, is_there in needed.items() if not is_there]
        if missing:
            yield Diagnosis(f"tools for {spec.name}", "warn", f"missing {', '.join(missing)}", "Install them.")
        else:
            yield Diagnosis(f"tools for {spec.name}", "pass", ", ".join(needed))


def _runtime(spec: EngineSpec) -> Diagnosis:
    runtime, name = runtime_of(spec), f"tools for {spec.name}"
    try:
        ask_runtime(runtime, "ps", "--quiet")
    except OrchestratorError as error:
        return Diagnosis(name, "warn", f"{error.message} {error.said or ''}".strip(), error.hint)
    return Diagnosis(name, "pass", runtime)


def _entries_and_ports(project: Project) -> Iterator[Diagnosis]:
    addresses = set()
    for model in project.registry.entries.values():
        try:
            target = project.target(model.name)
            addresses.add((target.knobs.host, target.knobs.port))
            target.require_closed()
        except OrchestratorError as error:
            yield Diagnosis(f"model {model.name}", "fail", error.message, error.hint)
    ours = {server.port for server in running_servers()}
    taken = [(host, port) for host, port in sorted(addresses) if port not in ours and ports.is_held(host, port)]
    for host, port in taken:
        holder = ports.describe_holder(host, port)
        yield Diagnosis("ports", "warn", f"{holder} holds {port}", "Stop it, or change the port.")
    if not taken:
        yield Diagnosis("ports", "pass", f"all {len(addresses)} are free or ours")


def _swap(devices: list[str] | None) -> Iterator[Diagnosis]:
    fix = "For recipes that fill the box, about 32 GB of zram (zstd) is a pressure valve; swap on disk only stalls."
    if devices and all("zram" in device for device in devices):
        yield Diagnosis("swap", "pass", f"zram: {', '.join(devices)}")
    elif devices is not None:
        yield Diagnosis("swap", "warn", f"on disk: {', '.join(devices)}" if devices else "no swap or zram", fix)


def earlyoom(arguments: list[str] | None, has_swap: bool) -> Diagnosis:
    if arguments is None:
        return Diagnosis("earlyoom", "pass", "not running; the memory guard watches each server")
    line = " ".join(arguments)
    if has_swap and re.search(r"-s ?100\b", line):
        fix = "Use -s 10 in /etc/default/earlyoom."
        return Diagnosis("earlyoom", "warn", "-s 100 kills as soon as any swap is used", fix)
    if not re.search(r"--avoid[ =]\S*llama", line):
        fix = "For recipes that fill the box, add llama-server to --avoid; it will then pick other services instead."
        return Diagnosis("earlyoom", "warn", "may kill a server before the memory guard's floor is reached", fix)
    return Diagnosis("earlyoom", "pass", line)


def _logout() -> Diagnosis:
    detail, _, fix = (system.logout_risk() or "servers survive logging out").partition(" Fix: ")
    return Diagnosis("logout", "warn" if fix else "pass", detail, fix or None)
