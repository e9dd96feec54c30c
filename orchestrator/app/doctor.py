"""Carry out `doctor`: tell whether this box is ready for a night's run.

Every diagnosis that is not a pass has its fix, and nothing is changed.
"""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.engines.pins.image import require_host_network, runtime_of
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.target import Target
from orchestrator.errors import OrchestratorError
from orchestrator.host import ports, system
from orchestrator.host.box import Box, this_box
from orchestrator.host.containers import ask_runtime
from orchestrator.host.memory import host_pool
from orchestrator.registry.schema import EngineSpec, Entry
from orchestrator.serving.server import running_servers
from orchestrator.units import GIB, format_bytes, format_mib

_ROOM_FOR_A_LARGE_MODEL_BYTES = 110 * GIB


class Diagnosis(Struct, frozen=True):
    """A Diagnosis is what was found about one part of the box."""

    name: str
    status: Literal["pass", "warn", "fail"]
    detail: str
    fix: str | None = None


def examine(project: Project) -> list[Diagnosis]:
    """Return a diagnosis of the hardware, of each engine that an entry uses, of the ports and of the system."""
    diagnoses = [_gpu(this_box()), _memory(), _disk()]
    for entry in _first_entry_of_each_engine(project):
        diagnoses += _engine(entry)
    diagnoses += _entries_and_ports(project)
    swap_devices = system.swap_devices()
    if swap_devices is not None:
        diagnoses.append(_swap(swap_devices))
    diagnoses.append(earlyoom(system.earlyoom_arguments(), bool(swap_devices)))
    diagnoses.append(_logout())
    return diagnoses


def earlyoom(arguments: list[str] | None, has_swap: bool) -> Diagnosis:
    """Judge whether earlyoom would kill a healthy server. `arguments` is None if it is not running."""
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


def _gpu(box: Box) -> Diagnosis:
    if box.gpu is None:
        fix = "If this box has one, check that nvidia-smi answers or that amdgpu is loaded."
        return Diagnosis("gpu", "warn", "no NVIDIA or AMD GPU found", fix)
    free = f"{format_mib(box.main_pool.available_mib)} of {format_mib(box.main_pool.total_mib)} free"
    place = "unified" if box.is_unified else "on the card"
    return Diagnosis("gpu", "pass", f"{box.gpu}: {free}, {place}")


def _memory() -> Diagnosis:
    pool = host_pool()
    detail = f"{format_mib(pool.available_mib)} of {format_mib(pool.total_mib)} available"
    if pool.available_mib < pool.total_mib / 2:
        return Diagnosis("memory", "warn", detail, "Stop what holds the rest; `orchestrator status` lists our servers.")
    return Diagnosis("memory", "pass", detail)


def _disk() -> Diagnosis:
    free_bytes = system.free_bytes(settings.models_dir())
    detail = f"{format_bytes(free_bytes)} free for {settings.models_dir()}"
    fix = "The largest models take over 100 GiB: free space, or set LOCAL_LLM_MODELS_DIR."
    if free_bytes < GIB:
        return Diagnosis("disk", "fail", detail, fix)
    if free_bytes < _ROOM_FOR_A_LARGE_MODEL_BYTES:
        return Diagnosis("disk", "warn", detail, fix)
    return Diagnosis("disk", "pass", detail)


def _first_entry_of_each_engine(project: Project) -> list[Entry]:
    """Return an entry for each engine in use. The default engine counts, since the next entry will get it."""
    registry = project.registry
    entries = list(registry.entries.values())
    if default := registry.engines.get(registry.defaults.get("engine", "")):
        entries.append(Entry(name="doctor", where=default.where, folder=registry.path.parent, engine_spec=default))
    by_title: dict[str, Entry] = {}
    for entry in entries:
        by_title.setdefault(_engine_title(entry), entry)
    return list(by_title.values())


def _engine_title(entry: Entry) -> str:
    """Return what an entry's engine is listed as. An entry with an image of its own has an engine of its own."""
    title = "engine"
    if entry.engine_spec.name:
        title += f" {entry.engine_spec.name}"
    if entry.image:
        title += f" {entry.image}"
    return title


def _engine(entry: Entry) -> Iterator[Diagnosis]:
    """Diagnose an entry's engine and then, if it is usable, the container runtime or the tools that it needs."""
    spec = entry.engine_spec
    try:
        # With no keys of its own, so that a mistake in the entry is not put down to its engine.
        target = Target(Entry(name="doctor", where=entry.where, folder=entry.folder, engine_spec=spec))
        installation = target.installation
        if installation and installation.image:
            target.engine.check_flags(installation)  # which starts a container, with this box's devices
    except OrchestratorError as error:
        yield Diagnosis(_engine_title(entry), "fail", error.message, error.hint)
        return
    if mismatch := target.engine_mismatch:  # a registry may hold the engines of several boxes
        yield Diagnosis(_engine_title(entry), "warn", mismatch.message, mismatch.hint)
        return
    yield _pin(entry, installation)
    if spec.container_image:
        yield _runtime(spec)
    elif tools := target.engine.tools_needed(installation):
        yield _tools(spec, tools)


def _pin(entry: Entry, installation: Installation | None) -> Diagnosis:
    title = _engine_title(entry)
    spec = entry.engine_spec
    if installation is None:
        if spec.git and not spec.commit:
            return Diagnosis(title, "warn", "has no commit", f"Set commit or bin_dir at {spec.where}.")
        if spec.image and spec.image == entry.needs.image:
            return Diagnosis(title, "warn", f"{spec.image} is not built yet", "Build it.")
        return Diagnosis(title, "pass", "pinned, and installed on first use")
    if installation.warning:
        return Diagnosis(title, "warn", installation.pin, installation.warning)
    if not installation.pinned:
        return Diagnosis(title, "warn", installation.pin, "Pin it in [engines].")
    return Diagnosis(title, "pass", installation.pin)


def _tools(spec: EngineSpec, is_there_by_tool: dict[str, bool]) -> Diagnosis:
    title = f"tools for {spec.name}"
    missing = [tool for tool, is_there in is_there_by_tool.items() if not is_there]
    if missing:
        return Diagnosis(title, "warn", f"missing {', '.join(missing)}", "Install them.")
    return Diagnosis(title, "pass", ", ".join(is_there_by_tool))


def _runtime(spec: EngineSpec) -> Diagnosis:
    title = f"tools for {spec.name}"
    runtime = runtime_of(spec)
    try:
        ask_runtime(runtime, "ps", "--quiet")
        require_host_network(spec)
    except OrchestratorError as error:
        return Diagnosis(title, "warn", f"{error.message} {error.said or ''}".strip(), error.hint)
    return Diagnosis(title, "pass", runtime)


def _entries_and_ports(project: Project) -> Iterator[Diagnosis]:
    """Yield a failure for each entry that could not start, and then a diagnosis of the ports that the entries use."""
    addresses = set()
    for entry in project.registry.entries.values():
        try:
            target = project.target(entry.name)
            addresses.add((target.knobs.host, target.knobs.port))
            target.require_ready()
            target.require_closed()
        except OrchestratorError as error:
            yield Diagnosis(f"model {entry.name}", "fail", error.message, error.hint)

    our_ports = {server.port for server in running_servers()}
    all_are_usable = True
    for host, port in sorted(addresses):
        if port not in our_ports and ports.has_listener(host, port):
            all_are_usable = False
            holder = ports.describe_holder(host, port)
            yield Diagnosis("ports", "warn", f"{holder} holds {port}", "Stop it, or change the port.")
    if all_are_usable:
        yield Diagnosis("ports", "pass", f"all {len(addresses)} are free or ours")


def _swap(devices: list[str]) -> Diagnosis:
    fix = "For recipes that fill the box, about 32 GB of zram (zstd) is a pressure valve; swap on disk only stalls."
    if not devices:
        return Diagnosis("swap", "warn", "no swap or zram", fix)
    if all("zram" in device for device in devices):
        return Diagnosis("swap", "pass", f"zram: {', '.join(devices)}")
    return Diagnosis("swap", "warn", f"on disk: {', '.join(devices)}", fix)


def _logout() -> Diagnosis:
    risk = system.logout_risk() or "servers survive logging out"
    detail, _, fix = risk.partition(" Fix: ")
    if fix:
        return Diagnosis("logout", "warn", detail, fix)
    return Diagnosis("logout", "pass", detail)
