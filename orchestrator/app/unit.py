"""Carry out `unit`: write the systemd unit that serves an entry from boot. `service.py` is what then runs in it."""

import getpass
import math
import re

from msgspec import Struct

from orchestrator.app.mounts import folders_needed
from orchestrator.app.project import Project
from orchestrator.app.service import start_time_s
from orchestrator.app.variables import environment_for
from orchestrator.engines.pins.image import runtime_of
from orchestrator.engines.target import Target
from orchestrator.host.processes import python_module
from orchestrator.registry.overrides import parse_overrides
from orchestrator.runs.records import fingerprint
from orchestrator.serving import supervisor
from orchestrator.serving.start import StartOptions

_MOST_STARTS = 3
_RESTART_PAUSE_S = 30
_STOP_TIME_S = 200  # a little more than `Server.stop` waits

_NOT_IN_A_UNITS_NAME = re.compile(r"[^A-Za-z0-9_.-]")
_SYSTEMD_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "%": "%%"})


class Unit(Struct, frozen=True):
    """A Unit is the file of a systemd service."""

    name: str
    text: str


def unit_for(project: Project, name: str, assignments: list[str]) -> Unit:
    """Return a system unit for a guarded server, which unlike a login session survives logging out.

    `assignments` are KEY=VALUE, for the unit to pass to --set.
    """
    target = project.target(name, parse_overrides(assignments))
    target.require_ready()
    target.require_closed()
    unit_name = _unit_name(target.name)
    lines = [
        f"# Save as /etc/systemd/system/{unit_name}, then: systemctl enable --now {unit_name}",
        "[Unit]",
        f"Description=orchestrator: {target.name}",
        *_dependency_lines(project, target),
        *_start_limit_lines(target),
        "",
        "[Service]",
        *_command_lines(project, target, assignments),
        *_supervision_lines(target),
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return Unit(unit_name, "\n".join(lines) + "\n")


def _unit_name(entry_name: str) -> str:
    """Return a file name that systemd accepts, and that differs for each entry."""
    stem = _NOT_IN_A_UNITS_NAME.sub("_", entry_name)
    if stem != entry_name:
        stem += f"-{fingerprint(entry_name)[:6]}"
    return f"{stem}.service"


def _dependency_lines(project: Project, target: Target) -> list[str]:
    lines = [
        "Wants=network-online.target",
        # A server that starts before the driver falls back to the CPU in silence.
        "After=network-online.target nvidia-persistenced.service",
    ]
    if _runtime(target) == "docker":
        lines += ["Wants=docker.service", "After=docker.service"]
    for folder in folders_needed(project, target):
        lines.append(f"RequiresMountsFor={_quoted(str(folder))}")
    return lines


def _start_limit_lines(target: Target) -> list[str]:
    """Return the bound on restarts. systemd counts starts within an interval, which slow failures must not outlast."""
    slowest_cycle_s = _start_s(target) + _watchdog_s(target) + _STOP_TIME_S + _RESTART_PAUSE_S
    return [f"StartLimitIntervalSec={_MOST_STARTS * slowest_cycle_s}", f"StartLimitBurst={_MOST_STARTS}"]


def _command_lines(project: Project, target: Target, assignments: list[str]) -> list[str]:
    """Return the lines that say what is run, by whom and with which variables."""
    user = getpass.getuser()
    lines = [f"User={user}"]
    for variable, value in environment_for(project).items():
        lines.append("Environment=" + _quoted(f"{variable}={value}"))

    if api_key_env := target.engine.api_key_env:
        lines.append(f"# Set {api_key_env} in this file, with mode 600.")
        lines.append(f"EnvironmentFile=/etc/orchestrator/{target.name}.env")
        if not target.entry.api_key_env:  # the key is this shell's, and the unit must not start without it
            assignments = [*assignments, f"api_key_env={api_key_env}"]
    set_flags = [f"--set={assignment}" for assignment in assignments]
    serve_argv = python_module("orchestrator", "serve", target.name, "--foreground", *set_flags)
    lines.append(f"ExecStart={_command_line(serve_argv)}")

    if runtime := _runtime(target):
        lines.append("# A container is outside this unit's cgroup, and would outlive a kill.")
        lines.append(f"ExecStopPost={_command_line(python_module(supervisor.KEEPER, runtime))}")
        if runtime == "podman" and user != "root":
            lines.append(f"# Rootless podman needs: loginctl enable-linger {user}")
    return lines


def _supervision_lines(target: Target) -> list[str]:
    """Return the lines that say when the server is ready, when it has hung, and what follows each ending."""
    return [
        "Type=notify",
        f"TimeoutStartSec={_start_s(target)}",
        f"WatchdogSec={_watchdog_s(target)}",
        "KillMode=mixed",
        f"TimeoutStopSec={_STOP_TIME_S}",
        "# A crashed engine's core would be as large as its model.",
        "LimitCORE=0",
        "Restart=on-failure",
        f"RestartSec={_RESTART_PAUSE_S}",
        "# 1 is a model that does not fit, 2 is a wrong registry, and 130 is a stop during the load.",
        "RestartPreventExitStatus=1 2 130",
        "SuccessExitStatus=130",
    ]


def _start_s(target: Target) -> int:
    return math.ceil(start_time_s(target, StartOptions()))


def _watchdog_s(target: Target) -> int:
    return math.ceil(target.entry.stall_timeout_s)


def _runtime(target: Target) -> str | None:
    """Return the program that runs the target's container, or None if it has none."""
    spec = target.entry.engine_spec
    if spec.container_image:
        return runtime_of(spec)
    return None


def _quoted(word: str) -> str:
    """Return one word as systemd reads it. Unlike in a shell, % starts a specifier even inside quotes."""
    return f'"{word.translate(_SYSTEMD_ESCAPES)}"'


def _command_line(argv: list[str]) -> str:
    """Return a command as the value of an Exec line, where systemd expands $ in the arguments only."""
    program, *arguments = argv
    quoted_arguments = [_quoted(word).replace("$", "$$") for word in arguments]
    return " ".join([_quoted(program), *quoted_arguments])
