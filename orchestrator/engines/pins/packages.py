"""Release archives, each held to its sha256. With none given, the first download's hash becomes the pin.

A conda-forge package, installed by py-rattler with no conda tool on the machine.

A Python package in an environment of its own.
"""

import os
import re
import sys
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.engines.pins.store import Install, Installation, Recipe, this_platform
from orchestrator.errors import BadInput, Failure
from orchestrator.files import write_atomically
from orchestrator.host.processes import capture, executable, python_module
from orchestrator.runs.records import fingerprint
from orchestrator.secrets import with_bare_urls


def archive_recipe(urls: Sequence[str], sha256: Sequence[str] | None) -> Recipe:
    """The first archive holds the server. The others, such as CUDA's runtime, are unpacked beside it."""

    def build(install: Install) -> Installation:
        (url, expected), *others = _with_hashes(install, urls, sha256)
        pins = [_fetch(install, url, expected, install.folder / "files")]
        server = next(install.folder.rglob(executable(install.folder, "llama-server").name), None)
        if server is None:
            raise Failure(
                Cause.INSTALL_FAILED, f"{with_bare_urls(url)} holds no llama-server.", "Choose this platform's archive."
            )
        for index, (url, expected) in enumerate(others):
            unpacked = install.folder / f"files-{index}"
            pins.append(_fetch(install, url, expected, unpacked))
            for file in [path for path in unpacked.rglob("*") if not path.is_dir()]:
                file.replace(server.with_name(file.name))
        for tool in server.parent.glob("llama-*"):
            tool.chmod(0o755)  # a zip keeps no modes
        return Installation(f"archive {' + '.join(pins)}", server.parent)

    return Recipe(["archive", urls, sha256], build)


def _with_hashes(install: Install, urls: Sequence[str], sha256: Sequence[str] | None) -> list[tuple[str, str | None]]:
    urls = (urls,) if isinstance(urls, str) else urls
    hashes = (sha256,) if isinstance(sha256, str) else sha256
    if not urls or (hashes and len(hashes) != len(urls)):
        message = f'Engine "{install.spec.name}" ({install.spec.where}) has {len(urls)} archives.'
        raise BadInput(Cause.BAD_ENGINE, message, "Give one sha256 for each, in the same order.")
    return list(zip_longest(urls, hashes or ()))


def _fetch(install: Install, url: str, sha256: str | None, folder: Path) -> str:
    """Download and unpack one archive, and return its pin."""
    import httpx

    from orchestrator.weights.hub import download

    first_seen = settings.cache_dir() / "archive-hashes" / fingerprint(url)
    if not sha256 and first_seen.exists():
        sha256 = first_seen.read_text().strip()
    archive = install.folder / with_bare_urls(url).rpartition("/")[2]
    try:
        digest = download(url, archive, install.progress, sha256=sha256)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        message, said = f"Cannot download {with_bare_urls(url)}", with_bare_urls(str(error).partition("\n")[0])
        raise Failure(Cause.INSTALL_FAILED, f"{message}.", "Check the address.", said=said) from None
    _unpack(archive, folder)
    archive.unlink()
    if not sha256:
        write_atomically(first_seen, digest.encode())
        install.progress.note(f'recorded the hash of {archive.name}; to pin it everywhere, add sha256 = "{digest}"')
    return f"{url} sha256:{digest}"


def _unpack(archive: Path, folder: Path) -> None:
    import tarfile
    import zipfile

    if not hasattr(tarfile, "data_filter"):
        raise Failure(Cause.INSTALL_FAILED, "This Python cannot unpack archives safely.", "Use Python 3.11.4 or later.")
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                for name in zipped.namelist():
                    if not (folder / name).resolve().is_relative_to(folder.resolve()):
                        raise zipfile.BadZipFile(f"{name!r} would be written outside the folder")
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        said = str(error).partition("\n")[0]
        raise Failure(
            Cause.BAD_ARCHIVE, f"{archive.name} was refused.", "Check where it came from.", said=said
        ) from None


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


def conda_recipe(match_spec: str) -> Recipe:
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


def pip_recipe(requirement: str) -> Recipe:
    def build(install: Install) -> Installation:
        install.run("making its environment", [sys.executable, "-m", "venv", install.folder], "Install python3-venv.")
        bin_dir = install.folder / "bin"
        hint = "Check that this version exists for your platform and Python, or pin a container image."
        install.run(f"installing {requirement}", [bin_dir / "python", "-m", "pip", "install", requirement], hint)
        return Installation(f"pip {requirement}", bin_dir)

    return Recipe(["pip", requirement], build)
