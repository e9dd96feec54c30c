"""The verb `init`: write a first registry."""

from typing import Annotated

from orchestrator.cli.options import CommonOptions, option
from orchestrator.cli.output import print_json, say


def init(
    *,
    halo: Annotated[bool, option("--halo", "Write the registry for a Strix Halo, whatever this machine is.")] = False,
    common: CommonOptions,
) -> int:
    """Write a first registry, with the engine for this box."""
    from orchestrator.app import entries
    from orchestrator.app.project import shipped_names

    project = entries.init(common.registry, halo)
    engine = project.registry.defaults["engine"]
    if common.as_json:
        print_json({"path": project.path, "engine": engine})
    else:
        others = [name for name in shipped_names() if name not in project.registry.entries]
        say(f"Wrote {project.path}, with the engine {engine} and a tiny model to start with.")
        say(f"`orchestrator add NAME` copies a shipped entry: {', '.join(others)}.")
        say("Next: orchestrator smoke")
    return 0
