"""A rank in a Docker container."""

from orchestrator.engines.launchers.command import Invocation, Rank


def run_argv(image: str, name: str, invocation: Invocation, rank: Rank) -> list[str]:
    variables = dict.fromkeys([*rank.env, *rank.passed_on])
    return [
        *("docker", "run", "--rm", "--init", "--name", name),
        *("--gpus", "all", "--network", "host", "--ipc", "host"),
        *(word for path in invocation.reads for word in ("--volume", f"{path}:{path}:ro")),
        *(word for variable in variables for word in ("--env", variable)),  # by name, so that no value is in argv
        *("--entrypoint", invocation.program, image, *rank.arguments),
    ]


def removal_argv(name: str) -> list[str]:
    return ["docker", "rm", "--force", name]
