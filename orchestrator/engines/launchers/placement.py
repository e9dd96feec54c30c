"""Choose a launcher for each rank: a process or a container, here or over ssh."""

import os

from orchestrator.engines.launchers import container, ssh
from orchestrator.engines.launchers.command import Command, Invocation, RemoteRank
from orchestrator.engines.launchers.container_mounts import require_sources
from orchestrator.engines.launchers.entrypoint import entrance_of
from orchestrator.engines.pins import image as images
from orchestrator.engines.pins.store import Installation
from orchestrator.host import tools
from orchestrator.host.images import Image
from orchestrator.registry.schema import Model
from orchestrator.secrets import is_secret

_ENGINE_VARIABLES = ("GGML_", "CUDA_", "HIP_", "VLLM_", "NCCL_", "OMP_")


def command_for(invocation: Invocation, model: Model, installation: Installation | None) -> Command:
    spec = model.engine_spec
    if installation is None and spec.container_image:
        return _in_containers(invocation, images.as_written(spec), model)
    return _command(invocation, installation, model)


def answer_of(invocation: Invocation, installation: Installation, timeout_s: float = 60) -> tools.Output:
    """Run one of an engine's programs to its end, where its server would run."""
    command = _command(invocation, installation, None)
    if command.runtime:
        return container.run_to_its_end(command.argv, command.environment(), timeout_s)
    return tools.capture(command.argv, command.environment(), timeout_s, invocation.folder)


def _command(invocation: Invocation, installation: Installation | None, model: Model | None) -> Command:
    if installation and installation.image:
        require_sources(installation.image)
        return _in_containers(invocation, installation.image, model)
    program = str(tools.executable(installation.bin_dir, invocation.program)) if installation else invocation.program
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


def _in_containers(invocation: Invocation, image: Image, model: Model | None) -> Command:
    entrance = entrance_of(image, invocation.server)
    start = entrance.start_of(invocation.program)
    argvs = [container.run_argv(image, start, invocation, rank) for rank in invocation.ranks]
    variables, warnings = container.variables_of(invocation.ranks[0]), list(invocation.warnings)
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
    model: Model | None, invocation: Invocation, argvs: list[list[str]], runtime: str | None
) -> list[RemoteRank]:
    if model is None:
        return []
    others = zip(model.nodes[1:], argvs[1:], invocation.ranks[1:], strict=True)
    return [RemoteRank(node, ssh.hold_argv(model, node, argv, rank.env, runtime)) for node, argv, rank in others]
