"""A conda-forge package, installed by py-rattler with no conda tool on the machine."""

import os
import re
import sys
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.pins.store import Install, Installation, Recipe, this_platform
from orchestrator.errors import Failure
from orchestrator.host.tools import capture, python_module

_SPEC = re.compile(r"(?P<name>[\w.:/-]+)[\s=]*(?P<version>[^\s=]*)[\s=]*(?P<build>.*)")


def _for_this_platform(match_spec: str) -> str:
    if this_platform() == "osx-arm64":  # conda-forge's only build there is the one for Metal
        return re.sub(r"(?<=[ =])cpu_?\*$", "mps_*", match_spec)
    return match_spec


def version_in(match_spec: str) -> str:
    return _SPEC.sub(r"\g<version>", match_spec.strip())


def at_version(match_spec: str, version: str) -> str:
    """The same package and kind of build. A build's own hash is let go, since another version has another."""
    name, build = _SPEC.sub(r"\g<name> \g<build>", match_spec.strip()).split(" ", 1)
    build = re.sub(r"h[0-9a-f]{7}_\d+$", "*", build)
    return f"{name} {version if version == '*' else f'=={version}'} {build}".strip()


def versions_of(match_spec: str) -> list[str]:
    """Every version that has this kind of build, oldest first."""
    output = capture(python_module(__name__, _for_this_platform(at_version(match_spec, "*"))), timeout_s=600)
    if output.exit_code:
        raise Failure(
            Cause.INSTALL_FAILED, "conda-forge's builds were not listed.", "Check the network.", said=output.last_line
        )
    return output.stdout.split()


def recipe(match_spec: str) -> Recipe:
    match_spec = _for_this_platform(match_spec)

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


async def _list(match_spec: str) -> str:
    from rattler import Gateway, MatchSpec

    found = await Gateway().query(["conda-forge"], [this_platform()], [match_spec], recursive=False)  # type: ignore[list-item]
    versions = {record.version for records in found for record in records if MatchSpec(match_spec).matches(record)}
    return " ".join(map(str, sorted(versions)))


if __name__ == "__main__":
    import asyncio

    try:
        work = _install(sys.argv[1], Path(sys.argv[2])) if sys.argv[2:] else _list(sys.argv[1])
        report, exit_code = asyncio.run(work), 0
    except Exception as error:
        report, exit_code = f"error: {' '.join(str(error).split())}", 1
    sys.stdout.write(f"{report}\n")
    sys.stdout.flush()
    os._exit(exit_code)  # rattler's threads can crash an interpreter that shuts down around them
