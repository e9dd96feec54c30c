"""serve, stop and log.

The environment for a command that something else starts, such as systemd or llama-swap.

It goes into a file that anyone may read. So variables are carried by their exact names, and never with a secret.

unit: a systemd system unit for a foreground, guarded server. Unlike a login session, it survives logging out.
"""

import getpass
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.pins.image import runtime_of
from orchestrator.engines.target import Target, read_log
from orchestrator.errors import BadInput, Failure
from orchestrator.host import processes, system
from orchestrator.host.processes import python_module
from orchestrator.progress import Progress
from orchestrator.registry.load import NAME
from orchestrator.registry.overrides import parse_overrides
from orchestrator.runs.folders import RunFolder
from orchestrator.secrets import is_secret
from orchestrator.serving import supervisor
from orchestrator.serving.server import Server, all_servers, recorded_servers, running_servers
from orchestrator.serving.start import StartOptions, served
from orchestrator.serving.supervisor import KEEPER
from orchestrator.units import listed

_RUN_GRACE_S = 60


class Elsewhere(Struct, frozen=True):
    name: str
    project: Path


class Stopped(Struct, frozen=True):
    stopped: list[str]  # servers, by name
    runs: list[str]  # detached runs, by id
    others: list[Elsewhere] = []  # other projects' servers, which are left running


@contextmanager
def serve(project: Project, target: Target, options: StartOptions, progress: Progress) -> Iterator[Server]:
    """A ready server that other commands may borrow. Unless it is detached, it stops when the block ends."""
    folder = project.state.new_run("serve").entry(target.name)
    with served(target, project.state, folder, replace(options, shared=True), progress) as server:
        if options.detach and (risk := system.logout_risk()):
            progress.warn(risk)
        if target.entry.system_prompt:
            progress.warn(
                f"the system_prompt of {target.name} goes with our own requests only: other clients must send it"
            )
        yield server


def chosen(project: Project, servers: list[Server], names: list[str], everywhere: bool) -> list[Server]:
    """Return the servers that a command is about: this project's or everyone's, and of these names if any is given."""
    reached = [server for server in servers if everywhere or project.owns(server.home)]
    return [server for server in reached if server.name in names or not names]


def stop(project: Project, names: list[str], everywhere: bool = False) -> Stopped:
    """Stop the named servers, or with no name all servers and detached runs. Other projects' need `everywhere`."""
    runs = [] if names else _stop_detached_runs(project, everywhere)
    servers = chosen(project, all_servers(project.state), names, everywhere)
    stopped, stuck = [], []
    for server in servers:
        if server.members():
            stopped.append(server.name)
        try:
            server.dismiss()
        except Failure as error:
            stuck.append(error)
    if stuck:
        raise stuck[0]
    others = [Elsewhere(server.name, server.project) for server in chosen(project, running_servers(), names, True)]
    for name in set(names) - {server.name for server in servers}:
        _require_known(project, name, others)
    return Stopped(stopped, runs, others)


def _require_known(project: Project, name: str, others: list[Elsewhere]) -> None:
    """Refuse a name that this project does not have, so that a mistake does not look like success."""
    try:
        project.registry.entry(name)
    except BadInput as error:
        for other in others:
            if other.name == name:
                error.hint = f"It is served from {other.project}. Stop it there, or add --all."
        raise


def _stop_detached_runs(project: Project, everywhere: bool) -> list[str]:
    stopped = []
    for process, arguments in processes.running_with("orchestrator", "smoke", "--carry-on").items():
        run = RunFolder(Path(arguments[0]))
        registry = Path(arguments[arguments.index("--registry") + 1]) if "--registry" in arguments else None
        if everywhere or project.owns(replace(run.state, registry=registry)):
            processes.end(process, _RUN_GRACE_S)
            stopped.append(run.id)
    return stopped


def _is_file(name_or_path: str) -> bool:
    path = Path(name_or_path).expanduser()
    return path.is_file() or not NAME.fullmatch(name_or_path) or path.suffix in (".log", ".txt")


def _last_server(project: Project, name: str) -> Server:
    """This project's, or else another's that runs."""
    running = running_servers()
    own = [server for server in (*running, *recorded_servers(project.state)) if project.owns(server.home)]
    for server in (*own, *running):
        if server.name == name:
            return server
    raise BadInput(
        Cause.NO_LOG, f"{project.registry.entry(name).name} has never been launched here.", "Give a log's path."
    )


def explain_log(project: Project, name_or_path: str) -> tuple[Path, LogFacts]:
    """Any log, or the last one of a model's server together with how that server ended."""
    if _is_file(name_or_path):
        path = Path(name_or_path).expanduser()
        return path, read_log(path)
    server = _last_server(project, name_or_path)
    facts = server.read_log(server.folder.server_log)
    if server.has_failed:
        failure = server.failure()
        facts = replace(facts, outcome="fatal", cause=failure.cause, summary=failure.message, fix=failure.hint)
    return server.folder.server_log, facts


def follow_log(project: Project, name_or_path: str) -> Iterator[str]:
    """A server's log until the server ends, or any log for ever."""
    if _is_file(name_or_path):
        path, _ = explain_log(project, name_or_path)  # which refuses one that cannot be read
        return supervisor.follow_log(path, lambda: False)
    server = _last_server(project, name_or_path)
    processes.wait_until(lambda: server.folder.server_log.exists() or server.ending, 5)
    path, _ = explain_log(project, name_or_path)
    return supervisor.follow_log(path, lambda: server.ending is not None)


_OURS = "LOCAL_LLM_LLAMA_BIN_DIR LOCAL_LLM_HEALTH_TIMEOUT_S"
_SYSTEM = "PATH LD_LIBRARY_PATH XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME SSL_CERT_FILE SSL_CERT_DIR"
_PROXIES = "HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy"
_HUB = "HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_HUB_OFFLINE HF_ENDPOINT HF_TOKEN_PATH LLAMA_CACHE"
_DEVICES = """
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_HOME CUDA_PATH NVIDIA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES
    ROCR_VISIBLE_DEVICES ROCM_PATH HSA_OVERRIDE_GFX_VERSION HSA_ENABLE_SDMA AMD_VULKAN_ICD RADV_PERFTEST
    VK_ICD_FILENAMES VK_DRIVER_FILES
"""
_ENGINES = """
    GGML_VK_VISIBLE_DEVICES GGML_CUDA_ENABLE_UNIFIED_MEMORY GGML_CUDA_NO_PINNED VLLM_CACHE_ROOT VLLM_HOST_IP
    NCCL_SOCKET_IFNAME NCCL_IB_HCA NCCL_IB_DISABLE GLOO_SOCKET_IFNAME OMP_NUM_THREADS MKL_NUM_THREADS MAX_JOBS
    PYTORCH_CUDA_ALLOC_CONF TORCH_CUDA_ARCH_LIST TRITON_CACHE_DIR TRITON_PTXAS_PATH
"""
_CONTAINERS = """
    DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_CERT_PATH DOCKER_TLS_VERIFY CONTAINER_HOST CONTAINER_CONNECTION
    CONTAINERS_CONF CONTAINERS_STORAGE_CONF CONTAINERS_REGISTRIES_CONF
"""
_CARRIED = {
    name for names in (_OURS, _SYSTEM, _PROXIES, _HUB, _DEVICES, _ENGINES, _CONTAINERS) for name in names.split()
}
_BEAR_ON_A_SERVER = ("GGML_", "VLLM_", "NCCL_", "HIP_", "HSA_", "RADV_", "OMP_", "PYTORCH_", "TRITON_", "FLASHINFER_")


def carried_variables() -> dict[str, str]:
    """Return those of this shell's variables that may be written to a file."""
    named = {name: value for name, value in sorted(os.environ.items()) if name in _CARRIED}
    return {name: value for name, value in named.items() if not is_secret(name, value)}


def environment_for(project: Project) -> dict[str, str]:
    return carried_variables() | {
        "LOCAL_LLM_MODELS_TOML": str(project.path),
        "LOCAL_LLM_STATE_DIR": str(project.state.path),
        "LOCAL_LLM_CACHE_DIR": str(settings.cache_dir()),
        "LOCAL_LLM_MODELS_DIR": str(settings.models_dir()),
    }


def left_behind_warnings() -> list[str]:
    """Name the variables that a server would get from this shell, and that are not carried."""
    wanted = [name for name in sorted(os.environ) if name in _CARRIED or name.startswith(_BEAR_ON_A_SERVER)]
    carried = carried_variables()
    left = [name for name in wanted if name not in carried and not is_secret(name)]
    if not left:
        return []
    return [f"this shell's {listed(left)} will not be carried over: set what the server needs in the entry's env"]


def quote(word: str) -> str:
    """One word as systemd reads it, which is not as a shell does: % starts a specifier even inside quotes."""
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\r", "\\r"), ("%", "%%")):
        word = word.replace(special, escaped)
    return f'"{word}"'


def unit_text(project: Project, name: str, assignments: list[str]) -> str:
    """`assignments` are KEY=VALUE, for the unit to pass to --set."""
    target = project.target(name, parse_overrides(assignments))
    target.require_closed()
    model, api_key_env = target.entry, target.engine.api_key_env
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
