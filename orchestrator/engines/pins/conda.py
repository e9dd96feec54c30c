"""A conda-forge package, installed by py-rattler with no conda tool on the machine."""

import os
import re
import sys
from pathlib import Path

from orchestrator.engines.pins.store import Install, Installation, Recipe, this_platform
from orchestrator.host.tools import python_module


def recipe(match_spec: str) -> Recipe:
    if this_platform() == "osx-arm64":  # conda-forge's only build there is the one for Metal
        match_spec = re.sub(r"(?<=[ =])cpu_?\*$", "mps_*", match_spec)

    def build(install: Install) -> Installation:
        hint = (
            f"Check the network. If conda-forge has no {match_spec} for {this_platform()}, give the model an engine "
            'built from git (such as engine = "spark"), or set LOCAL_LLM_LLAMA_BIN_DIR to a build of your own.'
        )
        # In a process of its own: the solver holds the whole package index in memory.
        argv = python_module(__name__, match_spec, install.folder)
        pin = install.run(f"installing {match_spec} from conda-forge", argv, hint)
        return Installation(pin, install.folder / ("Library/bin" if sys.platform == "win32" else "bin"))

    return Recipe(["conda", match_spec], build)


async def _install(match_spec: str, prefix: Path) -> str:
    from rattler import MatchSpec, VirtualPackage, install, solve

    records = await solve(["conda-forge"], [match_spec], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)
    engine = next(record for record in records if MatchSpec(match_spec).matches(record))
    return f"conda {engine.name.normalized} {engine.version} {engine.build} sha256:{(engine.sha256 or b'').hex()}"


if __name__ == "__main__":
    import asyncio

    try:
        report, exit_code = asyncio.run(_install(sys.argv[1], Path(sys.argv[2]))), 0
    except Exception as error:
        report, exit_code = f"error: {' '.join(str(error).split())}", 1
    sys.stdout.write(f"{report}\n")
    sys.stdout.flush()
    os._exit(exit_code)  # rattler's threads can crash an interpreter that shuts down around them
