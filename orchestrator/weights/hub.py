"""When a request to the hub is worth another try, and how long to wait for it.

A download over several connections. It resumes, and appears under its name only when whole and right.

Neither huggingface_hub nor hf_xet resumes after an interruption, which at 50 GB a shard costs hours.

The Hugging Face hub: what a repository holds, the start of a file, and whole files.
"""

import hashlib
import queue
import re
import ssl
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

import httpx
import truststore
from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from orchestrator.causes import Cause
from orchestrator.endpoint.client import wait_asked_s
from orchestrator.errors import BadInput, Failure, OrchestratorError
from orchestrator.progress import Progress
from orchestrator.units import MIB, format_bytes, format_seconds
from orchestrator.weights.bookkeeping import PartialFile, Span
from orchestrator.weights.files import WeightFile, Weights

LONGEST_WAIT_S = 3600
_TIMEOUT = httpx.Timeout(60, connect=15)
_BACK_OFF = wait_exponential(0.25, max=30)


def http_client() -> httpx.Client:
    """It trusts the system's certificates, as the hub's own client does for listings."""
    roots = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.Client(follow_redirects=True, timeout=_TIMEOUT, verify=roots)


def asked_to_wait_s(error: BaseException | None) -> float:
    response: Any = getattr(error, "response", None)  # the hub's client has an HTTP library of its own
    return (response is not None and wait_asked_s(response)) or 0


def is_transient(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None:
        return isinstance(error, httpx.TransportError)
    return status in (408, 429, 500, 502, 503, 504) and asked_to_wait_s(error) <= LONGEST_WAIT_S


def _wait_s(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_BACK_OFF(state), asked_to_wait_s(error))


def retrying() -> Retrying:
    return Retrying(retry=retry_if_exception(is_transient), stop=stop_after_attempt(4), wait=_wait_s, reraise=True)


CONNECTIONS = 12
# Each span is a request, and the hub limits those. Smaller spans keep the hash close behind the download.
_SMALLEST_SPAN_BYTES, _LARGEST_SPAN_BYTES = 4 * MIB, 64 * MIB
_SPANS_A_CONNECTION = 4
_SAVE_EVERY_S = 0.5
_BATCH_READS = 8  # of up to 64 KiB each
_TRIES = 6
_OUTAGE_S = 1800  # how long a download that has been moving waits for the network to come back
_HINT = "Try again. If it differs again, the file has changed at its source: find out why before you trust it."


class _RangeIgnored(Exception):
    """The server sends the whole file, whatever is asked for."""


class _WrongReply(Exception):
    """The server sent other bytes than were asked for. All that came in other replies is still good."""


def download(
    url: str,
    path: Path,
    progress: Progress,
    *,
    size_bytes: int | None = None,
    sha256: str | None = None,
    headers: dict[str, str] | None = None,
    partial_path: Path | None = None,
) -> str:
    """Download a file and return its sha256. HTTP errors are left to the caller, who knows what they mean."""
    partial = PartialFile(partial_path or path.with_name(f"{path.name}.partial"), size_bytes)
    for folder in (path.parent, partial.path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    if not partial.done_bytes:
        partial.discard()
        partial.path.touch()
    even_share = (size_bytes or 0) // (CONNECTIONS * _SPANS_A_CONNECTION)
    partial.divide(min(max(even_share, _SMALLEST_SPAN_BYTES), _LARGEST_SPAN_BYTES))

    def transfer() -> str:
        return _Transfer(url, headers or {}, partial, path.name, progress, has_a_hash=bool(sha256)).run()

    try:
        try:
            digest = transfer()
        except _RangeIgnored:
            partial.join()
            digest = transfer()
    except Failure:
        if not sha256:  # nothing would show whether the bytes so far are right
            partial.discard()
        raise
    if sha256 and digest != sha256.lower():
        partial.discard()
        raise Failure(Cause.CHECKSUM_MISMATCH, f"{path.name} came with sha256 {digest}, not {sha256}.", _HINT)
    partial.flush()  # or after a power cut the name could stand for a file with holes
    partial.path.replace(path)
    partial.discard()
    return digest


class _Transfer:
    """Threads fetch spans into the file, while the caller's thread hashes as much of it as is whole."""

    def __init__(
        self,
        url: str,
        headers: dict[str, str],
        partial: PartialFile,
        name: str,
        progress: Progress,
        *,
        has_a_hash: bool,
    ) -> None:
        self._has_a_hash = has_a_hash
        self._url, self._headers = url, headers | {"Accept-Encoding": "identity"}
        self._partial, self._name, self._progress = partial, name, progress
        self._waiting = iter([span for span in partial.spans if not span.is_done])
        self._errors: queue.SimpleQueue[Exception] = queue.SimpleQueue()
        self._finished = threading.Event()
        self._writing = threading.Lock()
        self._started_at, self._bytes_before = time.monotonic(), partial.done_bytes
        self._moved_at: float | None = None
        self._quiet_until = 0.0
        self._wrong_replies = count(1)

    def run(self) -> str:
        saver = self._start(self._save_now_and_then)
        with http_client() as http:
            for _ in range(min(CONNECTIONS, len(self._partial.spans))):
                self._start(lambda: self._fetch_spans(http))
            try:
                return self._hash()
            finally:
                self._finished.set()
                saver.join()
                with suppress(OSError):  # a full disk may be why it ends
                    self._partial.save()

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def reporting_errors() -> None:
            try:
                work()
            except Exception as error:
                self._errors.put(error)

        # A daemon, so that Ctrl-C does not wait for a connection that has stalled.
        thread = threading.Thread(target=reporting_errors, daemon=True)
        thread.start()
        return thread

    def _hash(self) -> str:
        digest, hashed = hashlib.sha256(), 0
        with self._partial.path.open("rb", buffering=0) as file:
            while hashed != self._partial.spans[-1].end:
                self._report(hashed)
                ready = min(self._partial.unbroken_bytes - hashed, 4 * MIB)
                with suppress(queue.Empty):
                    raise self._errors.get(timeout=0 if ready else 0.02)
                data = file.read(ready)
                if ready and not data:
                    raise Failure(Cause.CHECKSUM_MISMATCH, f"{self._name} was cut short on the disk.", "Try again.")
                digest.update(data)
                hashed += len(data)
        return digest.hexdigest()

    def _report(self, hashed_bytes: int) -> None:
        now, done, total = time.monotonic(), self._partial.done_bytes, self._partial.size_bytes
        text = f"downloading {self._name}, {format_bytes(done)}"
        if done == total:
            text, done = f"verifying {self._name}", hashed_bytes
        elif now < self._quiet_until:
            text += f"; the server asks for a pause of {format_seconds(self._quiet_until - now)}"
        elif total and done > self._bytes_before and now > self._started_at:
            speed = (done - self._bytes_before) / (now - self._started_at)
            text += f" at {speed / 1e6:,.0f} MB/s, {format_seconds((total - done) / speed)} left"
        self._progress.working(text, done, total)

    def _save_now_and_then(self) -> None:
        while not self._finished.wait(_SAVE_EVERY_S):
            self._partial.save()

    def _fetch_spans(self, http: httpx.Client) -> None:
        for span in self._waiting:
            while not (span.is_done or self._finished.is_set()):
                retrying().copy(stop=self._gives_up, sleep=self._pause)(self._advance, http, span)

    def _gives_up(self, state: RetryCallState) -> bool:
        has_hope = self._moved_at is not None and time.monotonic() - self._moved_at < _OUTAGE_S
        return self._finished.is_set() or (state.attempt_number >= _TRIES and not has_hope)

    def _pause(self, seconds: float) -> None:
        self._finished.wait(max(seconds, 0))

    def _advance(self, http: httpx.Client, span: Span) -> None:
        """One request. If it breaks off after some bytes it has not failed, so the count of tries starts again."""
        self._pause(self._quiet_until - time.monotonic())
        before = span.position
        try:
            self._request(http, span)
        except _WrongReply:
            if not self._has_a_hash or next(self._wrong_replies) >= _TRIES:
                message = f"The server sent other bytes of {self._name}, or more of them, than were asked for."
                raise Failure(Cause.CHECKSUM_MISMATCH, message, _HINT) from None
        except httpx.HTTPError as error:
            if not is_transient(error):
                raise
            self._quiet_until = max(self._quiet_until, time.monotonic() + asked_to_wait_s(error))
            if span.position == before:
                raise

    def _request(self, http: httpx.Client, span: Span) -> None:
        is_whole_file = len(self._partial.spans) == 1
        headers = dict(self._headers)
        if span.position or not is_whole_file:
            headers["Range"] = f"bytes={span.position}-{'' if span.end is None else span.end - 1}"
        with http.stream("GET", self._url, headers=headers) as response:
            response.raise_for_status()
            if response.status_code == httpx.codes.PARTIAL_CONTENT:
                start = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
                if start and int(start[1]) != span.position:
                    raise _WrongReply
                self._write(response.iter_bytes(), span)
            elif is_whole_file:
                self._write(after(span.position, response.iter_bytes()), span)
            else:
                raise _RangeIgnored

    def _write(self, body: Iterator[bytes], span: Span) -> None:
        position = span.position
        with self._partial.path.open("r+b") as file:
            file.seek(position)
            for data in _in_batches(body):
                if self._finished.is_set():
                    return
                if span.end is not None and position + len(data) > span.end:
                    raise _WrongReply
                with self._writing:  # the kernel takes one writer of a file at a time, and the others spin there
                    position += file.write(data)
                    file.flush()
                self._moved_at = time.monotonic()
                if position != span.end:  # the last bytes count only once no more follow
                    span.position = position
        if span.end not in (None, position):
            raise httpx.ReadError("the reply ended early")
        span.end = span.position = position


def _in_batches(body: Iterator[bytes]) -> Iterator[bytes]:
    """Few large writes cost less than many small ones. What came before a connection dropped is not lost."""
    batch: list[bytes] = []
    since = time.monotonic()
    try:
        for data in body:
            batch.append(data)
            if len(batch) >= _BATCH_READS or time.monotonic() - since > _SAVE_EVERY_S:
                yield b"".join(batch)
                batch, since = [], time.monotonic()
    except httpx.TransportError:
        yield from filter(None, [b"".join(batch)])
        raise
    yield from filter(None, [b"".join(batch)])


def after(skipped_bytes: int, body: Iterator[bytes]) -> Iterator[bytes]:
    for data in body:
        if len(data) > skipped_bytes:
            yield data[skipped_bytes:]
        skipped_bytes = max(skipped_bytes - len(data), 0)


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
