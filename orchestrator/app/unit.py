"""unit: a systemd system unit for a foreground, guarded server. Unlike a login session, it survives logging out."""

import getpass
import os

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.host.tools import python_module
from orchestrator.registry.overrides import parse_overrides

_CARRIED_OVER = ("LOCAL_LLM_LLAMA_BIN_DIR", "LOCAL_LLM_HEALTH_TIMEOUT_S", "HF_HOME", "HF_ENDPOINT", "PATH")


def quote(word: str) -> str:
    """One word as systemd reads it, which is not as a shell does: % starts a specifier even inside quotes."""
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\r", "\\r"), ("%", "%%")):
        word = word.replace(special, escaped)
    return f'"{word}"'


def unit_text(project: Project, name: str, assignments: list[str]) -> str:
    """`assignments` are KEY=VALUE, for the unit to pass to --set."""
    model = project.target(name, parse_overrides(assignments)).model
    program, *arguments = python_module("orchestrator", "serve", name, "--foreground")
    arguments += [f"--set={assignment}" for assignment in assignments]
    environment = {
        "LOCAL_LLM_MODELS_TOML": str(project.path),
        "LOCAL_LLM_STATE_DIR": str(project.state.path),
        "LOCAL_LLM_CACHE_DIR": str(settings.cache_dir()),
        "LOCAL_LLM_MODELS_DIR": str(settings.models_dir()),
    } | {key: os.environ[key] for key in _CARRIED_OVER if key in os.environ}
    key_file = f"/etc/orchestrator/{model.name}.env"
    key_lines = [f"# Put {model.api_key_env}=... in this file, with mode 600.", f"EnvironmentFile={key_file}"]
    lines = [
        f"# Save as /etc/systemd/system/{model.name}.service, then: systemctl enable --now {model.name}.service",
        "[Unit]",
        f"Description=orchestrator: {model.name}",
        "Wants=network-online.target",
        # A server that starts before the driver falls back to the CPU in silence.
        "After=network-online.target nvidia-persistenced.service",
        "StartLimitIntervalSec=1h",
        "StartLimitBurst=3",
        "",
        "[Service]",
        f"User={getpass.getuser()}",
        *(f"Environment={quote(f'{key}={value}')}" for key, value in environment.items()),
        *(key_lines if model.api_key_env else []),
        f"ExecStart={' '.join([quote(program), *(quote(word).replace('$', '$$') for word in arguments)])}",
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
