"""The flags that give a container this box's GPUs, and its RDMA link.

What a container sees of this machine: the files that its engine reads, the user's mounts, and compile caches.

A rank in a container, on docker or podman.

How an image starts its server. An entrypoint may be that server, wrap it, or set things up and run any command.

Choose a launcher for each rank: a process or a container, here or over ssh.
"""

import os
import posixpath
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.engines import command as ssh
from orchestrator.engines.command import Command, Invocation, Rank, RemoteRank
from orchestrator.engines.flags import Flags
from orchestrator.engines.pins import image as images
from orchestrator.engines.pins.image import flags_in
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput
from orchestrator.host import containers, processes
from orchestrator.host.containers import Image
from orchestrator.registry.schema import Entry
from orchestrator.secrets import is_secret

_RDMA = "infiniband"


def device_flags(runtime: str, given: Flags, *, spans_nodes: bool, dev: Path = Path("/dev")) -> list[str]:
    """`given` are the user's own, whose choice of NVIDIA cards replaces ours."""
    is_podman, words = runtime == "podman", []
    chosen = [flag.value.partition(":")[0] for flag in given.items if flag.name == "--device"]
    if _has_nvidia(dev) and "--gpus" not in given and not any("nvidia" in device for device in chosen):
        words += ["--device", "nvidia.com/gpu=all"] if is_podman else ["--gpus", "all"]
    names = ["dri", "kfd", *[_RDMA] * spans_nodes]
    present = [name for name in names if (dev / name).exists()]
    for name in present:
        if not any(device.startswith(f"/dev/{name}") for device in chosen):
            words += ["--device", f"/dev/{name}"]
    if "kfd" in present:  # ROCm maps memory with calls that the default profile forbids
        words += ["--security-opt", "seccomp=unconfined"]
    if _RDMA in present:
        words += ["--ulimit", "memlock=-1", "--cap-add", "IPC_LOCK"]
    if present and "--group-add" not in given:
        groups = ["keep-groups"] if is_podman else _groups_of([dev / name for name in present])
        words += [word for group in groups for word in ("--group-add", group)]
    return words


def _has_nvidia(dev: Path) -> bool:
    under_wsl = dev.parent / "usr/lib/wsl/lib/libcuda.so.1"
    return (dev / "nvidiactl").exists() or under_wsl.exists()


def _groups_of(devices: list[Path]) -> list[str]:
    """By number: a name such as `render` would be looked up in the image, where it differs or is missing."""
    nodes = [node for device in devices for node in (device, *device.glob("*")) if not node.is_dir()]
    return [str(group) for group in sorted({node.stat().st_gid for node in nodes}) if group]


def mount_flags(image: Image, invocation: Invocation, rank: Rank) -> list[str]:
    """The user's come last, and replace any of ours in the same place."""
    sources = {posixpath.normpath(path.as_posix()): path for path in (*invocation.reads, *rank.reads)}
    sources |= {_place_of(path, image, invocation): path for path in invocation.named_files}
    ours = {place: _read_only(path, place) for place, path in sources.items()}
    if image.id and image.home:
        # A volume starts with what the image has there, and belongs to the container's user. A folder does neither.
        volume = f"orchestrator-{image.id.removeprefix('sha256:')[:12]}"
        for folder in invocation.caches:
            place = posixpath.join(image.home, folder)
            ours[place] = ["--volume", f"{volume}-{posixpath.basename(folder).lstrip('.')}:{place}"]
    given = [*image.mounts, *(flag.value for flag in flags_in(image.arguments).items if flag.name == "--volume")]
    for mount in given:
        ours.pop(mount.partition(":")[2].partition(":")[0].rstrip("/"), None)
    theirs = [["--volume", mount] for mount in image.mounts]
    return [word for words in (*ours.values(), *theirs) for word in words]


def require_sources(image: Image) -> None:
    """Docker would make an empty folder in the place of one that is missing, and give it to root."""
    for source in (Path(mount.partition(":")[0]) for mount in image.mounts):
        if source.is_absolute() and not source.exists():
            raise BadInput(Cause.MISSING_FILE, f"There is no {source} to mount.", "Create it, or correct mounts.")


def _place_of(path: Path, image: Image, invocation: Invocation) -> str:
    """Its own path, unless it was named by a relative one. An image may need its own working folder."""
    rank, folder = invocation.ranks[0], invocation.folder
    is_named_in_full = any(str(path) in word for word in (*rank.arguments, *rank.env.values()))
    if is_named_in_full or not (folder and path.is_relative_to(folder)):
        return posixpath.normpath(path.as_posix())
    workdir = flags_in(image.arguments).get("--workdir") or image.workdir
    return posixpath.normpath(posixpath.join(workdir, path.relative_to(folder).as_posix()))


def _read_only(path: Path, place: str) -> list[str]:
    if ":" not in f"{path}{place}":
        return ["--volume", f"{path}:{place}:ro"]
    source, target = (text.replace('"', '""') for text in (str(path), place))
    return ["--mount", f'type=bind,"source={source}","target={target}",readonly']


# Of the shell's variables a container gets only these, as the fit goes by them. Others hold the host's paths.
_CHOOSE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")
_SHARED_MEMORY = "16g"  # a limit, not a reservation. Unlike the host's /dev/shm, it goes when the container does


def variables_of(rank: Rank) -> dict[str, str]:
    return {name: os.environ[name] for name in _CHOOSE_DEVICES if name in os.environ} | rank.env


def run_argv(image: Image, start: Sequence[str], invocation: Invocation, rank: Rank) -> list[str]:
    """`start` is what runs the program inside, before its arguments."""
    given = flags_in(image.arguments)
    options = ["--network", "host"] * ("--network" not in given)
    if "--ipc" not in given and "--shm-size" not in given:
        options += ["--shm-size", _SHARED_MEMORY]
    options += ["--oom-score-adj", "500"]  # if the kernel must choose, it should take the engine and leave sshd
    options += device_flags(image.runtime, given, spans_nodes=len(invocation.ranks) > 1)
    for name, value in variables_of(rank).items():
        # The client inherits only a secret: a PATH or a HOME that is meant for the engine would misdirect it.
        options += ["--env", name if is_secret(name, value) else f"{name}={value}"]
    options += [word for name in rank.passed_on for word in ("--env", name)]
    return _argv(image, [*options, *mount_flags(image, invocation, rank)], [*start, *rank.arguments])


def bare_argv(image: Image, process: Sequence[str]) -> list[str]:
    """With no GPU, weights or network of ours, since an unknown entrypoint may do anything."""
    options = ["--network", "none"] * ("--network" not in flags_in(image.arguments))
    mounts = [word for mount in image.mounts for word in ("--volume", mount)]
    return _argv(image, options + mounts, process)


def run_to_its_end(
    argv: list[str], env: dict[str, str] | None = None, timeout_s: float = 60
) -> processes.ProgramOutput:
    container = containers.Container.new(argv[0])
    try:
        output = processes.capture(container.claim(argv), env, timeout_s)
    except BaseException:
        container.remove()
        raise
    if output.exit_code:  # a client that is interrupted while it creates the container says 1, and leaves it
        container.remove()
    if output.exit_code == containers.RUNTIME_FAILED or output.exit_code < 0:
        said = next((line for line in output.stderr.splitlines() if "rror" in line), output.last_line)
        raise containers.runtime_failure(argv[0], said)
    return output


def _argv(image: Image, options: list[str], process: Sequence[str]) -> list[str]:
    # The supervisor keeps the log and watches the health; an image's own check would ask another port.
    argv = [image.runtime, "run", "--rm", "--pull", "never", "--log-driver", "none", "--no-healthcheck"]
    if image.runtime == "docker":
        argv.append("--init")  # podman's is a package of its own
    else:
        argv += ["--security-opt", "label=disable"]  # or SELinux hides the mounts and the devices
    argv += [*options, *image.arguments]
    kept = len(image.entrypoint)
    if image.id and tuple(process[:kept]) == image.entrypoint:
        return [*argv, image.reference, *process[kept:]]
    return [*argv, "--entrypoint", process[0], image.reference, *process[1:]]


# llama.cpp's own images keep their programs in /app, which is not on PATH.
_FIND = 'for p in "$1" "/app/$1" "$PWD/$1"; do command -v "$p" >/dev/null && break; p=; done; echo "found:$((6*7)):$p"'
_FOUND = re.compile(r"^found:42:(.*)", re.MULTILINE)  # which an entrypoint that only echoes its arguments cannot print
_A_VERSION = re.compile(r"^version: \d|^\d+\.\d+\.\d+\S*$", re.MULTILINE)


class Entrance(Struct, frozen=True):
    server: str  # its path in the image, or its name on PATH
    before: tuple[str, ...] = ()  # what sets up the environment
    wrapper: tuple[str, ...] = ()  # what starts the server by itself, given only its arguments
    bypassed: tuple[str, ...] = ()

    def start_of(self, program: str) -> list[str]:
        """Any other program lies beside the server."""
        if self.wrapper and program == posixpath.basename(self.server):
            return list(self.wrapper)
        return [*self.before, posixpath.join(posixpath.dirname(self.server), program)]


@cache
def entrance_of(image: Image, server: str) -> Entrance:
    """Where the image's record does not show it, the image is asked."""
    entrypoint = image.entrypoint
    if image.id is None:
        return Entrance(server)
    for index, word in enumerate(entrypoint):
        if posixpath.basename(word) == server:
            return Entrance(word, before=entrypoint[:index])
    is_a_fixed_command = "-c" in entrypoint and "$@" not in " ".join(entrypoint)
    may_take_arguments = bool(entrypoint) and not is_a_fixed_command
    if may_take_arguments and (path := _path_of(server, image, entrypoint)):
        return Entrance(path, before=entrypoint)
    path = _path_of(server, image, ()) or _as_its_command_has_it(server, image)
    if may_take_arguments and _says_a_version(image):
        return Entrance(path, wrapper=entrypoint)
    return Entrance(path, bypassed=entrypoint)


def _path_of(server: str, image: Image, before: Sequence[str]) -> str | None:
    """None if no shell ran."""
    output = run_to_its_end(bare_argv(image, [*before, "sh", "-c", _FIND, "sh", server]))
    found = _FOUND.search(output.stdout)
    if found is None:
        return None
    return found[1].strip() or _as_its_command_has_it(server, image)


def _as_its_command_has_it(server: str, image: Image) -> str:
    return next((word for word in image.command if posixpath.basename(word) == server), server)


def _says_a_version(image: Image) -> bool:
    output = run_to_its_end(bare_argv(image, [*image.entrypoint, "--version"]))
    return output.exit_code == 0 and _A_VERSION.search(output.text) is not None


_ENGINE_VARIABLES = ("GGML_", "CUDA_", "HIP_", "VLLM_", "NCCL_", "OMP_")


def command_for(invocation: Invocation, model: Entry, installation: Installation | None) -> Command:
    spec = model.engine_spec
    if installation is None and spec.container_image:
        return _in_containers(invocation, images.as_written(spec), model)
    return _command(invocation, installation, model)


def answer_of(invocation: Invocation, installation: Installation, timeout_s: float = 60) -> processes.ProgramOutput:
    """Run one of an engine's programs to its end, where its server would run."""
    command = _command(invocation, installation, None)
    if command.runtime:
        return run_to_its_end(command.argv, command.environment(), timeout_s)
    return processes.capture(command.argv, command.environment(), timeout_s, invocation.folder)


def _command(invocation: Invocation, installation: Installation | None, model: Entry | None) -> Command:
    if installation and installation.image:
        require_sources(installation.image)
        return _in_containers(invocation, installation.image, model)
    program = (
        str(processes.executable(installation.bin_dir, invocation.program)) if installation else invocation.program
    )
    argvs = [[program, *rank.arguments] for rank in invocation.ranks]
    env = invocation.ranks[0].env
    inherited = {name: value for name, value in os.environ.items() if name not in invocation.unset}
    return Command(
        invocation=invocation,
        argv=argvs[0],
        env=env,
        engine_env={name: value for name, value in inherited.items() if name.startswith(_ENGINE_VARIABLES)} | env,
        remote_ranks=_remote_ranks(model, invocation, argvs, None),
        warnings=invocation.warnings,
    )


def _in_containers(invocation: Invocation, image: Image, model: Entry | None) -> Command:
    entrance = entrance_of(image, invocation.server)
    start = entrance.start_of(invocation.program)
    argvs = [run_argv(image, start, invocation, rank) for rank in invocation.ranks]
    variables, warnings = variables_of(invocation.ranks[0]), list(invocation.warnings)
    if entrance.bypassed:
        warnings.append(f"the image's entrypoint, {entrance.bypassed[0]}, runs no command for us and is bypassed")
    return Command(
        invocation=invocation,
        argv=argvs[0],
        env={name: value for name, value in variables.items() if is_secret(name, value)},
        engine_env=variables,
        remote_ranks=_remote_ranks(model, invocation, argvs, image.runtime),
        runtime=image.runtime,
        warnings=warnings,
    )


def _remote_ranks(
    model: Entry | None, invocation: Invocation, argvs: list[list[str]], runtime: str | None
) -> list[RemoteRank]:
    if model is None:
        return []
    others = zip(model.nodes[1:], argvs[1:], invocation.ranks[1:], strict=True)
    return [RemoteRank(node, ssh.hold_argv(model, node, argv, rank.env, runtime)) for node, argv, rank in others]
