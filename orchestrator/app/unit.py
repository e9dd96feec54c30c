"""Carry out `unit`: write the systemd unit that serves an entry from boot."""

import getpass

from orchestrator.app.project import Project
from orchestrator.app.variables import environment_for
from orchestrator.engines.pins.image import runtime_of
from orchestrator.host.processes import python_module
from orchestrator.registry.overrides import parse_overrides
from orchestrator.serving import supervisor

_SYSTEMD_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "%": "%%"})


def unit_text(project: Project, name: str, assignments: list[str]) -> str:
    """Return a systemd system unit for a guarded server, which unlike a login session survives logging out.

    `assignments` are KEY=VALUE, for the unit to pass to --set.
    """
    target = project.target(name, parse_overrides(assignments))
    target.require_closed()
    entry = target.entry
    api_key_env = target.engine.api_key_env
    if api_key_env and not entry.api_key_env:  # the key is this shell's, and the unit must not start without it
        assignments = [*assignments, f"api_key_env={api_key_env}"]
    set_flags = [f"--set={assignment}" for assignment in assignments]
    serve_argv = python_module("orchestrator", "serve", name, "--foreground", *set_flags)
    runtime = runtime_of(entry.engine_spec) if entry.engine_spec.container_image else None

    lines = [
        f"# Save as /etc/systemd/system/{entry.name}.service, then: systemctl enable --now {entry.name}.service",
        "[Unit]",
        f"Description=orchestrator: {entry.name}",
        "Wants=network-online.target",
        # A server that starts before the driver falls back to the CPU in silence.
        "After=network-online.target nvidia-persistenced.service",
    ]
    if runtime == "docker":
        lines += ["Wants=docker.service", "After=docker.service"]
    lines += ["StartLimitIntervalSec=1h", "StartLimitBurst=3", "", "[Service]", f"User={getpass.getuser()}"]
    for variable, value in environment_for(project).items():
        lines.append("Environment=" + _quoted(f"{variable}={value}"))
    if api_key_env:
        lines.append(f"# Set {api_key_env} in this file, with mode 600.")
        lines.append(f"EnvironmentFile=/etc/orchestrator/{entry.name}.env")
    lines.append(f"ExecStart={_command_line(serve_argv)}")
    if runtime:
        lines += _container_lines(runtime)
    lines += [
        "KillMode=mixed",
        "TimeoutStopSec=200",
        "Restart=on-failure",
        "RestartSec=30",
        "# A model that does not fit, or a wrong registry, will be no better in 30 seconds.",
        "RestartPreventExitStatus=1 2",
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(lines) + "\n"


def _quoted(word: str) -> str:
    """Return one word as systemd reads it. Unlike in a shell, % starts a specifier even inside quotes."""
    return f'"{word.translate(_SYSTEMD_ESCAPES)}"'


def _command_line(argv: list[str]) -> str:
    """Return a command as the value of an Exec line, where systemd expands $ in the arguments only."""
    program, *arguments = argv
    quoted_arguments = [_quoted(word).replace("$", "$$") for word in arguments]
    return " ".join([_quoted(program), *quoted_arguments])


def _container_lines(runtime: str) -> list[str]:
    lines = [
        "# A container is outside this unit's cgroup, and would outlive a kill.",
        f"ExecStopPost={_command_line(python_module(supervisor.KEEPER, runtime))}",
    ]
    if runtime == "podman" and getpass.getuser() != "root":
        lines.append(f"# Rootless podman needs: loginctl enable-linger {getpass.getuser()}")
    return lines
