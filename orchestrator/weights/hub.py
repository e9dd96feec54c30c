"""The Hugging Face hub: what a repository holds, the start of a file, and whole files."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import httpx
from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure, OrchestratorError
from orchestrator.progress import Progress
from orchestrator.units import MIB
from orchestrator.weights.download import after, download
from orchestrator.weights.files import WeightFile, Weights
from orchestrator.weights.retries import http_client, retrying


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except OrchestratorError:
        raise
    except HFValidationError:
        raise BadInput(Cause.BAD_REPO, f"{repo} is not a repository name.", "Write it as OWNER/NAME.") from None
    except Exception as error:  # the hub client's HTTP library, and so its error types, vary by release
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # our own disk
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            message = f"The hub refuses {repo} (HTTP {status}): it is gated or private, or the name is wrong."
            hint = "Check the name. If it is gated, accept its terms on the hub and set HF_TOKEN."
            raise BadInput(Cause.GATED_REPO, message, hint) from None
        if status == 404:
            message = f"The hub does not have {repo}, or not this revision or file of it."
            hint = "Check repo, revision and file; `pull` takes the newest commit."
            raise BadInput(Cause.NOT_ON_HUB, message, hint) from None
        said = str(error).partition("\n")[0] or type(error).__name__
        hint = "Check the network and HF_ENDPOINT, then try again: downloads resume."
        raise Failure(Cause.HUB_UNREACHABLE, f"Cannot fetch {repo} from the hub.", hint, said=said) from None


def list_files(repo: str, revision: str | None) -> tuple[str, list[WeightFile], str | None]:
    """The commit that `revision` names, its files and its licence."""
    if constants.HF_HUB_OFFLINE:
        message = f"{repo} has no such weights on this machine, and HF_HUB_OFFLINE is set."
        raise Failure(Cause.HUB_UNREACHABLE, message, "Unset it, or correct repo, quant or file.")
    with _explained(repo):
        api = HfApi()
        info = retrying()(api.model_info, repo, revision=revision, timeout=20)
        commit = str(info.sha)
        tree = retrying()(lambda: list(api.list_repo_tree(repo, revision=commit, recursive=True)))
    files = [
        WeightFile(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else None)
        for entry in tree
        if isinstance(entry, RepoFile) and _stays_inside(entry.path)
    ]
    for name in (commit, *(file.sha256 for file in files if file.sha256)):  # these become names of files
        if not name.isalnum():
            raise Failure(Cause.HUB_UNREACHABLE, f"The hub gave {name!r} as a hash in {repo}.", "Check HF_ENDPOINT.")
    licences = (tag.removeprefix("license:") for tag in info.tags or () if tag.startswith("license:"))
    return commit, files, next(licences, None)


def _stays_inside(name: str) -> bool:
    return not (name.startswith("/") or ".." in PurePosixPath(name).parts or "\\" in name or ":" in name)


def _url(weights: Weights, file: WeightFile) -> str:
    if constants.HF_HUB_OFFLINE:
        raise Failure(Cause.HUB_UNREACHABLE, f"{file.name} is not here, and HF_HUB_OFFLINE is set.", "Unset it.")
    return hf_hub_url(str(weights.repo), file.name, revision=weights.revision)


def read_start(weights: Weights, file: WeightFile) -> Generator[bytes]:
    """A file's bytes from the start, fetched only as they are drawn."""
    with _explained(str(weights.repo)), http_client() as http:
        url, offset, step = _url(weights, file), 0, MIB // 4

        def open_range() -> httpx.Response:
            wanted = {"Range": f"bytes={offset}-{min(offset + step, file.size_bytes) - 1}"}
            request = http.build_request("GET", url, headers=build_hf_headers() | wanted)
            return http.send(request, stream=True).raise_for_status()

        while offset < file.size_bytes:
            response = retrying()(open_range)
            try:
                if response.status_code == httpx.codes.PARTIAL_CONTENT:
                    yield response.read()
                    offset, step = offset + step, 2 * MIB
                    continue
                # This server ignores Range and is sending everything; closing the response stops it.
                yield from after(offset, response.iter_bytes())
                return
            finally:
                response.close()


def fetch(weights: Weights, file: WeightFile, partial_path: Path, progress: Progress) -> None:
    with _explained(str(weights.repo)):
        download(
            _url(weights, file),
            weights.folder / file.name,
            progress,
            size_bytes=file.size_bytes,
            sha256=file.sha256,
            headers=build_hf_headers(),
            partial_path=partial_path,
        )
