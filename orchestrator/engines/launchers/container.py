"""A rank in a container, on docker or podman."""

import os
from collections.abc import Sequence

from orchestrator.engines.launchers.command import Invocation, Rank
from orchestrator.engines.launchers.container_devices import device_flags
from orchestrator.engines.launchers.container_mounts import mount_flags
from orchestrator.engines.pins.container_args import flags_in
from orchestrator.host import containers, tools
from orchestrator.host.images import Image
from orchestrator.secrets import is_secret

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


def run_to_its_end(argv: list[str], env: dict[str, str] | None = None, timeout_s: float = 60) -> tools.Output:
    container = containers.Container.new(argv[0])
    try:
        output = tools.capture(container.claim(argv), env, timeout_s)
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
