"""The verb `init`: write a first registry."""

from typing import Annotated

from orchestrator.cli.options import CommonOptions, option
from orchestrator.cli.output import print_json, say


def init(
    *,
    halo: Annotated[bool, option("--halo", "Write the registry for a Strix Halo, whatever this machine is.")] = False,
    common: CommonOptions,
) -> int:
    """Write a starter registry in this folder."""
    from orchestrator.app import entries

    path = entries.init(common.registry, halo)
    if common.as_json:
        print_json({"path": path.absolute()})
    else:
        say(f"Wrote {path}. Next: orchestrator list")
    return 0
