"""Choose a launcher for each rank: a process or a container, here or over ssh."""

from orchestrator.engines.launchers import container, ssh
from orchestrator.engines.launchers.command import Command, Invocation, RemoteRank
from orchestrator.engines.pins.store import Installation
from orchestrator.host.tools import executable
from orchestrator.registry.schema import Model


def command_for(invocation: Invocation, model: Model, port: int, installation: Installation | None) -> Command:
    image = model.engine_spec.container_image
    program = str(executable(installation.bin_dir, invocation.program)) if installation else invocation.program

    def container_name(index: int) -> str:
        return f"orchestrator-{port}-rank{index}" if image else ""

    def argv(index: int) -> list[str]:
        if image:
            return container.run_argv(image, container_name(index), invocation, invocation.ranks[index])
        return [program, *invocation.ranks[index].arguments]

    remote_ranks = [
        RemoteRank(node, ssh.hold_argv(model, node, argv(index), invocation.ranks[index].env, container_name(index)))
        for index, node in enumerate(model.nodes[1:], 1)
    ]
    cleanup_argv = container.removal_argv(container_name(0)) if image else []
    return Command(invocation=invocation, argv=argv(0), remote_ranks=remote_ranks, cleanup_argv=cleanup_argv)
