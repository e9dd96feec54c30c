"""Turn an engine's invocation into a command: a process or a container, on this box or over ssh.

Most of the work is for containers, on docker or podman. A container must be given this box's GPUs and the files that
its engine reads, and its server must be started in a way that suits the image's entrypoint.
"""

import os
import posixpath
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.engines.command import Command, Invocation, Rank, RemoteRank, inherited_variables, remote_rank
from orchestrator.engines.flags import Flags
from orchestrator.engines.pins.image import container_flags_in, image_as_written
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput
from orchestrator.host import containers, processes
from orchestrator.host.containers import Image
from orchestrator.registry.schema import Entry
from orchestrator.secrets import is_secret

# Inherited variables with these prefixes bear on a run, so they are recorded with it.
_ENGINE_VARIABLE_PREFIXES = ("GGML_", "CUDA_", "HIP_", "VLLM_", "NCCL_", "OMP_")
# A container gets only these of the shell's variables, since the fit goes by them. Others may hold the host's paths.
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")
_SHARED_MEMORY = "16g"  # a limit, not a reservation. Unlike the host's /dev/shm, it goes when the container does
_RDMA_DEVICE = "infiniband"
_NVIDIA_CDI_DEVICE = "nvidia.com/gpu=all"

# This script looks for a program inside an image. llama.cpp's own images keep theirs in /app, which is not on PATH.
# It computes the 42, so that an entrypoint which only echoes its arguments cannot seem to have answered.
_FIND_SCRIPT = (
    'for p in "$1" "/app/$1" "$PWD/$1"; do command -v "$p" >/dev/null && break; p=; done; echo "found:$((6*7)):$p"'
)
_FIND_ANSWER = re.compile(r"^found:42:(.*)", re.MULTILINE)
_VERSION_LINE = re.compile(r"^version: \d|^\d+\.\d+\.\d+\S*$", re.MULTILINE)


class _Entrance(Struct, frozen=True):
    """This says how an image's server is started.

    An image's entrypoint may be the server itself, a script that sets things up and then runs any command, a wrapper
    that starts only the server, or something that we have to bypass.
    """

    server: str  # its path in the image, or its name on PATH
    before: tuple[str, ...] = ()  # words that set up the environment, and then run the rest of the command
    wrapper: tuple[str, ...] = ()  # words that start the server, given only its arguments
    bypassed: tuple[str, ...] = ()  # an entrypoint that does neither

    def start_of(self, program: str) -> list[str]:
        """Return the words that start one of the engine's programs. They all lie in the same folder as the server."""
        folder, server_name = posixpath.split(self.server)
        if self.wrapper and program == server_name:
            return list(self.wrapper)
        return [*self.before, posixpath.join(folder, program)]


def command_for(invocation: Invocation, entry: Entry, installation: Installation | None) -> Command:
    """Return the command that starts an entry's server. With no installation, it is only a preview."""
    spec = entry.engine_spec
    if installation is None and spec.container_image:
        return _container_command(invocation, image_as_written(spec), entry)
    return _command(invocation, installation, entry)


def run_engine_program(
    invocation: Invocation, installation: Installation, timeout_s: float = 60
) -> processes.ProgramOutput:
    """Run one of an engine's programs to its end, where its server would run, and return its output."""
    command = _command(invocation, installation, None)
    if command.runtime:
        return run_container(command.argv, command.environment(), timeout_s)
    return processes.capture(command.argv, command.environment(), timeout_s, invocation.folder)


def run_container(argv: list[str], env: dict[str, str] | None = None, timeout_s: float = 60) -> processes.ProgramOutput:
    """Run a `docker run` or `podman run` command, return its output, and leave no container behind.

    Raise if the runtime failed. An exit code of the program inside is left to the caller.
    """
    runtime = argv[0]
    container = containers.Container.new(runtime)
    try:
        output = processes.capture(container.claim(argv), env, timeout_s)
    except BaseException:
        container.remove()
        raise
    if output.exit_code:  # a client that is interrupted while it creates the container exits with 1, and leaves it
        container.remove()
    if output.exit_code == containers.RUNTIME_FAILED or output.exit_code < 0:
        raise containers.runtime_failure(runtime, _runtime_error(output))
    return output


def _runtime_error(output: processes.ProgramOutput) -> str:
    """Return the line in which the runtime says what went wrong."""
    for line in output.stderr.splitlines():
        if "rror" in line:  # "Error" or "error"
            return line
    return output.last_line


def _command(invocation: Invocation, installation: Installation | None, entry: Entry | None) -> Command:
    if installation and installation.image:
        _require_mount_sources(installation.image)
        return _container_command(invocation, installation.image, entry)
    return _process_command(invocation, installation, entry)


def _process_command(invocation: Invocation, installation: Installation | None, entry: Entry | None) -> Command:
    program = invocation.program
    if installation:
        program = str(processes.executable(installation.bin_dir, program))
    argvs = [[program, *rank.arguments] for rank in invocation.ranks]
    env = invocation.ranks[0].env
    relevant = {}
    for name, value in inherited_variables(invocation).items():
        if name.startswith(_ENGINE_VARIABLE_PREFIXES):
            relevant[name] = value
    return Command(
        invocation=invocation,
        argv=argvs[0],
        env=env,
        engine_env=relevant | env,
        remote_ranks=_remote_ranks(entry, invocation, argvs, None),
        warnings=invocation.warnings,
    )


def _container_command(invocation: Invocation, image: Image, entry: Entry | None) -> Command:
    entrance = _entrance_of(image, invocation.server)
    start = entrance.start_of(invocation.program)
    argvs = [_rank_argv(image, start, invocation, rank) for rank in invocation.ranks]
    variables = _container_variables(invocation.ranks[0])
    warnings = list(invocation.warnings)
    if entrance.bypassed:
        warnings.append(f"the image's entrypoint, {entrance.bypassed[0]}, does not run our command and is bypassed")
    return Command(
        invocation=invocation,
        argv=argvs[0],
        env={name: value for name, value in variables.items() if is_secret(name, value)},
        engine_env=variables,
        remote_ranks=_remote_ranks(entry, invocation, argvs, image.runtime),
        runtime=image.runtime,
        warnings=warnings,
    )


def _remote_ranks(
    entry: Entry | None, invocation: Invocation, argvs: list[list[str]], runtime: str | None
) -> list[RemoteRank]:
    """Return a rank for each node but the first, which is this box. A program that has no entry runs only here."""
    if entry is None:
        return []
    ranks = []
    for node, argv, rank in zip(entry.nodes[1:], argvs[1:], invocation.ranks[1:], strict=True):
        ranks.append(remote_rank(entry, node, argv, rank.env, runtime))
    return ranks


# The command line of a container


def _rank_argv(image: Image, start: Sequence[str], invocation: Invocation, rank: Rank) -> list[str]:
    """Return the command that runs a rank in a container. `start` is what comes before its arguments in there."""
    given = container_flags_in(image.arguments)
    options = []
    if "--network" not in given:
        options += ["--network", "host"]
    if "--ipc" not in given and "--shm-size" not in given:
        options += ["--shm-size", _SHARED_MEMORY]
    options += ["--oom-score-adj", "500"]  # if the kernel must choose, it should kill the engine and leave sshd
    options += device_flags(image.runtime, given, spans_nodes=len(invocation.ranks) > 1)
    for name, value in _container_variables(rank).items():
        # A secret reaches the container through the client's environment. Nothing else does, since a PATH or a HOME
        # that is meant for the engine would misdirect the client.
        if is_secret(name, value):
            options += ["--env", name]
        else:
            options += ["--env", f"{name}={value}"]
    for name in rank.passed_on:
        options += ["--env", name]
    options += _mount_flags(image, invocation, rank)
    return _run_argv(image, options, [*start, *rank.arguments])


def _run_argv(image: Image, options: list[str], process: Sequence[str]) -> list[str]:
    """Return the whole `run` command: our fixed options, then these, then the user's, then the image and `process`."""
    # The supervisor keeps the log and watches the health. An image's own health check would ask another port.
    argv = [image.runtime, "run", "--rm", "--pull", "never", "--log-driver", "none", "--no-healthcheck"]
    if image.runtime == "docker":
        argv.append("--init")  # podman's init is a separate package, which may be missing
    else:
        argv += ["--security-opt", "label=disable"]  # or SELinux hides the mounts and the devices
    argv += [*options, *image.arguments]
    entrypoint_length = len(image.entrypoint)
    if image.id and tuple(process[:entrypoint_length]) == image.entrypoint:
        return [*argv, image.reference, *process[entrypoint_length:]]
    return [*argv, "--entrypoint", process[0], image.reference, *process[1:]]


def _container_variables(rank: Rank) -> dict[str, str]:
    return {name: os.environ[name] for name in _DEVICE_VARIABLES if name in os.environ} | rank.env


# Devices


def device_flags(runtime: str, given: Flags, *, spans_nodes: bool, dev: Path = Path("/dev")) -> list[str]:
    """Return the flags that give a container this box's GPUs and, if its server spans nodes, the RDMA link.

    `given` holds the user's own flags. Where those choose devices, their choice replaces ours.
    """
    words = []
    given_devices = [flag.value.partition(":")[0] for flag in given.items if flag.name == "--device"]
    user_chose_nvidia = "--gpus" in given or any("nvidia" in device for device in given_devices)
    if _has_nvidia(dev) and not user_chose_nvidia:
        words += _nvidia_flags(runtime, spans_nodes)

    wanted = ["dri", "kfd"]
    if spans_nodes:
        wanted.append(_RDMA_DEVICE)
    present = [name for name in wanted if (dev / name).exists()]
    for name in present:
        if not any(device.startswith(f"/dev/{name}") for device in given_devices):
            words += ["--device", f"/dev/{name}"]
    if "kfd" in present:  # ROCm maps memory with calls that the default profile forbids
        words += ["--security-opt", "seccomp=unconfined"]
    if _RDMA_DEVICE in present:
        words += ["--ulimit", "memlock=-1", "--cap-add", "IPC_LOCK"]
    if present and "--group-add" not in given:
        words += _group_flags(runtime, [dev / name for name in present])
    return words


def _nvidia_flags(runtime: str, spans_nodes: bool) -> list[str]:
    """Return the flags for NVIDIA's GPUs, which are CDI's wherever the runtime has a spec for them.

    With --gpus, an older toolkit's container loses its GPU when systemd reloads. Other nodes may have no spec.
    """
    if runtime == "podman" or (not spans_nodes and containers.Docker.ask().has_device(_NVIDIA_CDI_DEVICE)):
        return ["--device", _NVIDIA_CDI_DEVICE]
    return ["--gpus", "all"]


def _has_nvidia(dev: Path) -> bool:
    wsl_driver = dev.parent / "usr/lib/wsl/lib/libcuda.so.1"
    return (dev / "nvidiactl").exists() or wsl_driver.exists()


def _group_flags(runtime: str, devices: list[Path]) -> list[str]:
    """Return the flags that put a container's user in the groups that own these devices.

    Groups go by number, since a name such as `render` would be looked up in the image, where it differs or is missing.
    """
    if runtime == "podman":
        return ["--group-add", "keep-groups"]
    groups = set()
    for device in devices:
        for path in (device, *device.glob("*")):
            if not path.is_dir():
                groups.add(path.stat().st_gid)
    groups.discard(0)  # root's
    words = []
    for group in sorted(groups):
        words += ["--group-add", str(group)]
    return words


# Mounts


def _mount_flags(image: Image, invocation: Invocation, rank: Rank) -> list[str]:
    """Return the flags that mount the engine's files, its compile caches and the user's own mounts.

    The user's mounts come last, and replace any of ours in the same place.
    """
    flags_by_place = {}
    for path in (*invocation.reads, *rank.reads):
        place = posixpath.normpath(path.as_posix())
        flags_by_place[place] = _read_only_mount(path, place)
    for path in invocation.named_files:
        place = _place_in_container(path, image, invocation)
        flags_by_place[place] = _read_only_mount(path, place)
    if image.id and image.home:
        # A volume starts with what the image has there, and belongs to the container's user. A folder does neither.
        short_id = image.id.removeprefix("sha256:")[:12]
        for folder in invocation.caches:
            place = posixpath.join(image.home, folder)
            cache_name = posixpath.basename(folder).lstrip(".")
            flags_by_place[place] = ["--volume", f"orchestrator-{short_id}-{cache_name}:{place}"]

    given_volumes = [flag.value for flag in container_flags_in(image.arguments).items if flag.name == "--volume"]
    for mount in (*image.mounts, *given_volumes):
        place_and_options = mount.partition(":")[2]
        place = place_and_options.partition(":")[0].rstrip("/")
        flags_by_place.pop(place, None)

    words = []
    for flags in flags_by_place.values():
        words += flags
    return words + _user_mount_flags(image)


def _user_mount_flags(image: Image) -> list[str]:
    words = []
    for mount in image.mounts:
        words += ["--volume", mount]
    return words


def _require_mount_sources(image: Image) -> None:
    """Raise if the source of a user's mount is missing. Docker would make an empty folder there, owned by root."""
    for mount in image.mounts:
        source = Path(mount.partition(":")[0])
        if source.is_absolute() and not source.exists():
            raise BadInput(Cause.MISSING_FILE, f"There is no {source} to mount.", "Create it, or correct mounts.")


def _place_in_container(path: Path, image: Image, invocation: Invocation) -> str:
    """Return where to mount a file that the flags name.

    It keeps its own path, unless it was named by a relative one. Then it goes under the image's working folder, which
    we do not change because the image may depend on it.
    """
    rank = invocation.ranks[0]
    folder = invocation.folder
    is_named_in_full = any(str(path) in word for word in (*rank.arguments, *rank.env.values()))
    if is_named_in_full or folder is None or not path.is_relative_to(folder):
        return posixpath.normpath(path.as_posix())
    workdir = container_flags_in(image.arguments).get("--workdir") or image.workdir
    return posixpath.normpath(posixpath.join(workdir, path.relative_to(folder).as_posix()))


def _read_only_mount(path: Path, place: str) -> list[str]:
    if ":" not in f"{path}{place}":
        return ["--volume", f"{path}:{place}:ro"]
    # --volume splits at colons. --mount takes CSV, in which a quote is doubled.
    source = str(path).replace('"', '""')
    destination = place.replace('"', '""')
    return ["--mount", f'type=bind,"source={source}","target={destination}",readonly']


# Entrypoints


@cache
def _entrance_of(image: Image, server: str) -> _Entrance:
    """Return how to start the server in this image. Where the image's record does not show it, run the image to see."""
    if image.id is None:  # it has not been pulled, so there is nothing to ask
        return _Entrance(server)
    entrypoint = image.entrypoint
    for index, word in enumerate(entrypoint):
        if posixpath.basename(word) == server:
            return _Entrance(word, before=entrypoint[:index])  # the image's own flags are dropped

    is_fixed_command = "-c" in entrypoint and "$@" not in " ".join(entrypoint)
    may_take_arguments = bool(entrypoint) and not is_fixed_command
    if may_take_arguments and (path := _find_server(server, image, before=entrypoint)):
        return _Entrance(path, before=entrypoint)

    path = _find_server(server, image, before=()) or _server_in_default_command(server, image)
    if may_take_arguments and _entrypoint_prints_a_version(image):
        return _Entrance(path, wrapper=entrypoint)
    return _Entrance(path, bypassed=entrypoint)


def _find_server(server: str, image: Image, before: Sequence[str]) -> str | None:
    """Look for the server with a shell that is started after the words `before`. Return None if no shell ran."""
    output = _run_isolated(image, [*before, "sh", "-c", _FIND_SCRIPT, "sh", server])
    answer = _FIND_ANSWER.search(output.stdout)
    if answer is None:
        return None
    return answer[1].strip() or _server_in_default_command(server, image)


def _server_in_default_command(server: str, image: Image) -> str:
    """Return the server's path as the image's default command gives it, or else its bare name."""
    for word in image.command:
        if posixpath.basename(word) == server:
            return word
    return server


def _entrypoint_prints_a_version(image: Image) -> bool:
    output = _run_isolated(image, [*image.entrypoint, "--version"])
    return output.exit_code == 0 and _VERSION_LINE.search(output.text) is not None


def _run_isolated(image: Image, process: Sequence[str]) -> processes.ProgramOutput:
    """Run a process in an image with no GPU, weights or network, since an unknown entrypoint may do anything."""
    options = []
    if "--network" not in container_flags_in(image.arguments):
        options += ["--network", "none"]
    options += _user_mount_flags(image)
    return run_container(_run_argv(image, options, process))
