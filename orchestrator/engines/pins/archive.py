"""Release archives, each held to its sha256. With none given, the first download's hash becomes the pin."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.engines.pins.store import Install, Installation, Recipe
from orchestrator.errors import BadInput, Failure
from orchestrator.host.tools import executable
from orchestrator.runs.records import fingerprint
from orchestrator.secrets import with_bare_urls
from orchestrator.textfile import write_atomically


def recipe(urls: Sequence[str], sha256: Sequence[str] | None) -> Recipe:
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

    from orchestrator.weights.download import download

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
