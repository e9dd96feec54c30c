"""A download that resumes, and appears under its name only when whole.

huggingface_hub's own download starts again from zero after an interruption, which at 50 GB a shard costs hours.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from orchestrator.errors import Failure
from orchestrator.progress import Progress
from orchestrator.units import MIB, format_bytes

TIMEOUT = httpx.Timeout(120, connect=15)


def is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in (408, 429, 500, 502, 503, 504)
    return isinstance(error, httpx.TransportError)


def retrying() -> Retrying:
    retry = retry_if_exception(is_transient)
    return Retrying(retry=retry, stop=stop_after_attempt(4), wait=wait_exponential(0.25), reraise=True)


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def download(
    url: str,
    path: Path,
    progress: Progress,
    *,
    size_bytes: int | None = None,
    sha256: str | None = None,
    headers: dict[str, str] | None = None,
) -> str:
    """Download a file and return its sha256. HTTP errors are left to the caller, who knows what they mean."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)

    def report(done: int, total: int | None) -> None:
        progress.working(f"downloading {path.name}, {format_bytes(done)}", done, total)

    retrying()(_fetch_rest, url, partial, headers or {}, size_bytes, report)
    progress.working(f"verifying {path.name}")
    with partial.open("rb") as file:
        digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
    if digest != (sha256 or digest).lower() or size != (size_bytes or size):
        partial.unlink()
        found = f"sha256 {digest}, not {sha256}" if sha256 else f"{size:,} bytes, not {size_bytes:,}"
        hint = "Try again. If it differs again, the file has changed at its source: find out why before you trust it."
        raise Failure("checksum_mismatch", f"{path.name} came with {found}.", hint)
    partial.replace(path)
    return digest


def _fetch_rest(
    url: str, partial: Path, headers: dict[str, str], size: int | None, report: Callable[[int, int | None], None]
) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    if size and have >= size:
        return
    headers = headers | {"Accept-Encoding": "identity"}
    if have:
        headers["Range"] = f"bytes={have}-"
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT) as response:
        response.raise_for_status()
        resumed = response.status_code == httpx.codes.PARTIAL_CONTENT
        with partial.open("ab" if resumed else "wb", buffering=MIB) as file:
            total = size or (file.tell() + int(response.headers.get("content-length", 0))) or None
            for data in response.iter_bytes():
                file.write(data)
                report(file.tell(), total)
