"""Are the other machines of a vLLM server ready? Every node keeps its files at the same paths."""

import socket

from orchestrator.causes import Cause
from orchestrator.engines.launchers.ssh import ask, host_name
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Sizing
from orchestrator.engines.vllm.install import VERSION_CODE, version_in
from orchestrator.errors import BadInput, Failure, Refused, did_you_mean
from orchestrator.host import ports
from orchestrator.registry.schema import Model
from orchestrator.units import format_mib
from orchestrator.weights.files import Bundle


def head_address(model: Model) -> str:
    """Where the other nodes reach this one. Ubuntu maps a machine's own name to a loopback address."""
    given = model.node_env.get(model.nodes[0], {}).get("VLLM_HOST_IP") or model.env.get("VLLM_HOST_IP")
    name = _host_of(model.nodes[0])
    address = given or ports.address_of(name)
    if given or address == name or not ports.is_loopback(address) or len(model.nodes) < 2:
        return address
    return ports.address_towards(host_name(model, model.nodes[1])) or address


def _host_of(node: str) -> str:
    return node.rpartition("@")[2]


def require_listed(model: Model) -> None:
    for node in model.node_env.keys() - set(model.nodes):
        message = f"{model.label}: node_env is for {node}, which is not among its nodes."
        raise BadInput(Cause.BAD_VALUE, message, did_you_mean(node, model.nodes) if model.nodes else "Set nodes.")


def check(model: Model, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
    if not ports.is_ours(head_address(model)):
        message = f"{model.label}: the first node, {model.nodes[0]}, is not this machine."
        raise BadInput(Cause.BAD_VALUE, message, "List this machine first, by the address that the others reach it on.")
    for node in model.nodes[1:]:
        available_mib = _available_mib(model, node)
        _check_the_way_back(model, node)
        _check_pin(model, node, installation)
        _check_files(model, node, bundle)
        if available_mib < sizing.need_mib + model.memory_floor_mib:
            available, share = format_mib(available_mib), format_mib(sizing.need_mib)
            message = f"{node} has {available} available, and its share is {share}."
            raise Refused(Cause.DOES_NOT_FIT, message, "Stop what runs there, or lower ctx_size.")


def _available_mib(model: Model, node: str) -> float:
    """The free memory of its cards if it has discrete ones, else of the host."""
    cards = "nvidia-smi --query-gpu=memory.free --format=csv,noheader,nounits 2>/dev/null"
    lines = ask(model, node, "sh", "-c", f"grep MemAvailable /proc/meminfo; {cards}")
    host = sum(int(line.split()[1]) / 1024 for line in lines if line.startswith("MemAvailable"))
    return sum(int(line) for line in lines if line.isdecimal()) or host


def _check_the_way_back(model: Model, node: str) -> None:
    """Otherwise every rank would wait for half an hour, and then say only that it had timed out."""
    address = head_address(model)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as listener:
        place = f"/dev/tcp/{address}/{listener.getsockname()[1]}"
        said = ask(model, node, "timeout", "10", "bash", "-c", 'exec 3<>"$0" && echo reached', place)
    if "reached" not in said:
        hint = "Name this machine by its address on the link, and let the nodes through its firewall."
        message = f"{node} cannot connect to this machine at {address}."
        raise Failure(Cause.NODE_UNREACHABLE, message, hint, said="".join(said[-1:]))


def _check_pin(model: Model, node: str, installation: Installation) -> None:
    if image := installation.image:
        inspect = image.runtime, "image", "inspect", "--format", "present", image.reference
        wanted, found = "present", ask(model, node, *inspect)
    else:
        bin_dir = installation.bin_dir
        wanted, found = version_in(bin_dir), ask(model, node, bin_dir / "python", "-c", VERSION_CODE)
    if wanted not in found:
        message = f"{node} does not have the engine {installation.pin}."
        hint = f"Run `orchestrator pull {model.name}` there."
        if image:
            hint = f"Copy it: {image.runtime} save {image.reference} | ssh {node} {image.runtime} load"
        raise Failure(Cause.PIN_MISMATCH, message, hint, said="".join(found[-1:]))


def _check_files(model: Model, node: str, bundle: Bundle) -> None:
    wanted = [f"{file.size_bytes} {part.folder / file.name}" for part in bundle.parts for file in part.files]
    found = ask(model, node, "stat", "-L", "-c", "%s %n", *bundle.paths)
    for line in wanted:
        if line not in found:
            hint = f"Run `orchestrator pull {model.name}` there, or copy it to the same path."
            raise Failure(
                Cause.MISSING_FILE, f"{node} lacks {line.partition(' ')[2]}, or has another size of it.", hint
            )
