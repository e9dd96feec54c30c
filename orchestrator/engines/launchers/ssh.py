"""Other machines, reached with the user's own OpenSSH."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import Failure
from orchestrator.host import tools
from orchestrator.registry.schema import Model

# Never prompt, and notice a dead link within ten seconds. ssh keeps the first value given, so the user's come first.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=3", "ServerAliveCountMax=3")


def _ssh_argv(model: Model, node: str, remote_argv: list[str]) -> list[str]:
    options = [word for option in _OPTIONS for word in ("-o", option)]
    return ["ssh", *model.ssh_args, *options, "-T", "--", node, shlex.join(remote_argv)]


def hold_argv(model: Model, node: str, argv: list[str], env: dict[str, str], runtime: str | None) -> list[str]:
    """Run `argv` on the node, under a memory guard, until our heartbeat stops. A container's has its `env` in it."""
    holder = (settings.DATA_DIR / "remote-rank.sh").read_text(encoding="utf-8")
    floor_kib = str(model.memory_floor_mib * 1024)
    variables = [] if runtime else ["env", *map("=".join, env.items())]
    return _ssh_argv(model, node, ["bash", "-c", holder, "rank", floor_kib, runtime or "", argv[0], *variables, *argv])


def ask(model: Model, node: str, *remote_argv: str | Path) -> list[str]:
    """The lines that a command on the node prints."""
    lines: list[str] = []
    if tools.stream(_ssh_argv(model, node, list(map(str, remote_argv))), lines.append) == tools.SSH_FAILED:
        hint = f"`ssh {node} true` must work without a prompt."
        raise Failure(Cause.NODE_UNREACHABLE, f"Cannot reach the node {node}.", hint, said="".join(lines[-1:]).strip())
    return [line.strip() for line in lines]


def host_name(model: Model, node: str) -> str:
    """What ssh would connect to: a node's name may be an alias in the user's configuration."""
    with suppress(Failure):
        settings_in_force = tools.capture(["ssh", *model.ssh_args, "-G", "--", node]).stdout
        if found := re.search(r"^hostname (\S+)", settings_in_force, re.MULTILINE):
            return found[1]
    return node.rpartition("@")[2]
