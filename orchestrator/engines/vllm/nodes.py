"""Ranks on other machines, reached with the user's own OpenSSH. Every node keeps its files at the same paths."""

import shlex
import socket
from pathlib import Path

from orchestrator import settings
from orchestrator.engines.values import Installation, Sizing
from orchestrator.engines.vllm.install import VERSION_CODE, version_in
from orchestrator.errors import BadInput, Failure, Refused
from orchestrator.host import ports, tools
from orchestrator.registry.values import Model
from orchestrator.units import format_mib
from orchestrator.weights.values import Bundle

# Never prompt, and notice a dead link within ten seconds. ssh keeps the first value given, so the user's come first.
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=3", "ServerAliveCountMax=3")
_SSH_FAILED = 255


def head_address(model: Model) -> str:
    head = model.nodes[0].rpartition("@")[2]
    try:
        return socket.gethostbyname(head)
    except OSError:
        return head


def ssh(model: Model, node: str, remote_argv: list[str]) -> list[str]:
    options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
    return ["ssh", *model.ssh_args, *options, "-T", "--", node, shlex.join(remote_argv)]


def held_rank(model: Model, node: str, argv: list[str], container: str) -> list[str]:
    holder = (settings.DATA_DIR / "remote-rank.sh").read_text(encoding="utf-8")
    return ssh(model, node, ["bash", "-c", holder, "rank", str(model.memory_floor_mib * 1024), container, *argv])


def check(model: Model, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
    if not ports.is_ours(head_address(model)):
        message = f"{model.name} ({model.where}): the first node, {model.nodes[0]}, is not this machine."
        raise BadInput("bad_value", message, "List this machine first, by the address that the others reach it on.")
    for node in model.nodes[1:]:
        available_mib = _available_mib(model, node)
        _check_pin(model, node, installation)
        _check_files(model, node, bundle)
        if available_mib < sizing.need_mib + model.memory_floor_mib:
            message = (
                f"{node} has {format_mib(available_mib)} available, and its share is {format_mib(sizing.need_mib)}."
            )
            raise Refused("does_not_fit", message, "Stop what runs there, or lower ctx_size.")


def _ask(model: Model, node: str, *remote_argv: str | Path) -> list[str]:
    """The lines that a command on the node prints."""
    lines: list[str] = []
    if tools.stream(ssh(model, node, list(map(str, remote_argv))), lines.append) == _SSH_FAILED:
        hint = f"`ssh {node} true` must work without a prompt."
        raise Failure("node_unreachable", f"Cannot reach the node {node}.", hint, said="".join(lines[-1:]).strip())
    return [line.strip() for line in lines]


def _available_mib(model: Model, node: str) -> float:
    """The free memory of its cards if it has discrete ones, else of the host."""
    cards = "nvidia-smi --query-gpu=memory.free --format=csv,noheader,nounits 2>/dev/null"
    lines = _ask(model, node, "sh", "-c", f"grep MemAvailable /proc/meminfo; {cards}")
    host = sum(int(line.split()[1]) / 1024 for line in lines if line.startswith("MemAvailable"))
    return sum(int(line) for line in lines if line.isdecimal()) or host


def _check_pin(model: Model, node: str, installation: Installation) -> None:
    if image := model.engine_spec.image:
        wanted, found = "present", _ask(model, node, "docker", "image", "inspect", "--format", "present", image)
    else:
        bin_dir = installation.bin_dir
        wanted, found = version_in(bin_dir), _ask(model, node, bin_dir / "python", "-c", VERSION_CODE)
    if wanted not in found:
        message = f"{node} does not have the engine {installation.pin}."
        raise Failure("pin_mismatch", message, f"Run `orchestrator pull {model.name}` there.", said="".join(found[-1:]))


def _check_files(model: Model, node: str, bundle: Bundle) -> None:
    wanted = [f"{file.size_bytes} {part.folder / file.name}" for part in bundle.parts for file in part.files]
    found = _ask(model, node, "stat", "-L", "-c", "%s %n", *(path for part in bundle.parts for path in part.paths))
    for line in wanted:
        if line not in found:
            hint = f"Run `orchestrator pull {model.name}` there, or copy it to the same path."
            raise Failure("missing_file", f"{node} lacks {line.partition(' ')[2]}, or has another size of it.", hint)
