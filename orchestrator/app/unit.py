"""unit: a systemd system unit for a foreground, guarded server. Unlike a login session, it survives logging out."""

import getpass

from orchestrator.app.environment import environment_for
from orchestrator.app.project import Project
from orchestrator.engines.pins.image import runtime_of
from orchestrator.host.tools import python_module
from orchestrator.registry.overrides import parse_overrides
from orchestrator.serving.job import KEEPER


def quote(word: str) -> str:
    """One word as systemd reads it, which is not as a shell does: % starts a specifier even inside quotes."""
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\r", "\\r"), ("%", "%%")):
        word = word.replace(special, escaped)
    return f'"{word}"'


def unit_text(project: Project, name: str, assignments: list[str]) -> str:
    """`assignments` are KEY=VALUE, for the unit to pass to --set."""
    target = project.target(name, parse_overrides(assignments))
    target.require_closed()
    model, api_key_env = target.model, target.engine.api_key_env
    if api_key_env and not model.api_key_env:  # it is this shell's, and the unit must not start without it
        assignments = [*assignments, f"api_key_env={api_key_env}"]
    serve = python_module("orchestrator", "serve", name, "--foreground", *(f"--set={one}" for one in assignments))
    runtime = runtime_of(model.engine_spec) if model.engine_spec.container_image else None
    key_file = f"/etc/orchestrator/{model.name}.env"
    key_lines = [f"# Set {api_key_env} in this file, with mode 600.", f"EnvironmentFile={key_file}"]
    lines = [
        f"# Save as /etc/systemd/system/{model.name}.service, then: systemctl enable --now {model.name}.service",
        "[Unit]",
        f"Description=orchestrator: {model.name}",
        "Wants=network-online.target",
        # A server that starts before the driver falls back to the CPU in silence.
        "After=network-online.target nvidia-persistenced.service",
        *["Wants=docker.service", "After=docker.service"] * (runtime == "docker"),
        "StartLimitIntervalSec=1h",
        "StartLimitBurst=3",
        "",
        "[Service]",
        f"User={getpass.getuser()}",
        *(f"Environment={quote(f'{key}={value}')}" for key, value in environment_for(project).items()),
        *(key_lines if api_key_env else []),
        f"ExecStart={_command_line(serve)}",
        *(_container_lines(runtime) if runtime else []),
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


def _command_line(argv: list[str]) -> str:
    program, *arguments = argv
    return " ".join([quote(program), *(quote(word).replace("$", "$$") for word in arguments)])


def _container_lines(runtime: str) -> list[str]:
    lines = [
        "# A container is outside this unit's cgroup, and would outlive a kill.",
        f"ExecStopPost={_command_line(python_module(KEEPER, runtime))}",
    ]
    if runtime == "podman" and getpass.getuser() != "root":
        lines.append(f"# Rootless podman needs: loginctl enable-linger {getpass.getuser()}")
    return lines
