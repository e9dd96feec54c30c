"""A release archive, held to its sha256. With none given, the first download's hash becomes the pin."""

from pathlib import Path

from orchestrator import settings
from orchestrator.engines.pins.store import Install, Installation, Recipe
from orchestrator.errors import Failure
from orchestrator.host.tools import executable
from orchestrator.runs.records import fingerprint
from orchestrator.textfile import write_atomically


def recipe(url: str, sha256: str | None) -> Recipe:
    def build(install: Install) -> Installation:
        import httpx

        from orchestrator.weights.download import download

        first_seen = settings.cache_dir() / "archive-hashes" / fingerprint(url)
        expected = sha256
        if not expected and first_seen.exists():
            expected = first_seen.read_text().strip()
        archive = install.folder / url.rpartition("/")[2].partition("?")[0]
        try:
            digest = download(url, archive, install.progress, sha256=expected)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            said = str(error).partition("\n")[0]
            raise Failure("install_failed", f"Cannot download {url}.", "Check the address.", said=said) from None
        install.log.write_text(f"downloaded {url}\nsha256 {digest}\n")
        _unpack(archive, install.folder / "files")
        archive.unlink()
        server = next(install.folder.rglob(executable(install.folder, "llama-server").name), None)
        if server is None:
            raise Failure("install_failed", f"{url} holds no llama-server.", "Choose this platform's archive.")
        for tool in server.parent.glob("llama-*"):
            tool.chmod(0o755)  # a zip keeps no modes
        if expected is None:
            write_atomically(first_seen, digest.encode())
            install.progress.note(f'recorded the archive\'s hash; to pin it everywhere, add sha256 = "{digest}"')
        return Installation(f"archive {url} sha256:{digest}", server.parent)

    return Recipe(["archive", url, sha256], build)


def _unpack(archive: Path, folder: Path) -> None:
    import tarfile
    import zipfile

    if not hasattr(tarfile, "data_filter"):
        raise Failure("install_failed", "This Python cannot unpack archives safely.", "Use Python 3.11.4 or later.")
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
        raise Failure("bad_archive", f"{archive.name} was refused.", "Check where it came from.", said=said) from None
