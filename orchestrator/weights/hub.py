"""Fetching from the Hugging Face hub: what a repository holds, the start of a file, and whole files.

A whole file comes through our own downloader, which uses several connections, resumes, and gives the file its name
only when it is whole and right. Neither huggingface_hub nor hf_xet resumes after an interruption, which at 50 GB a
shard costs hours. hf_xet also buffers gigabytes, on a box that may be nearly full.

This module is slow to import, so others import it only when they are about to use the network.
"""

import hashlib
import itertools
import logging
import queue
import re
import ssl
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import httpx
import truststore
from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_token, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from orchestrator.causes import Cause
from orchestrator.endpoint.client import retry_after_s
from orchestrator.errors import BadInput, Failure, OrchestratorError
from orchestrator.progress import Progress
from orchestrator.units import MIB, format_bytes, format_seconds
from orchestrator.weights.bookkeeping import PartialFile, Span
from orchestrator.weights.files import WeightFile, Weights, is_sha256

# Any request
_TIMEOUT = httpx.Timeout(60, connect=15)
_LISTING_TIMEOUT_S = 20
_TRIES = 4
_BACK_OFF = wait_exponential(0.25, max=30)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_LONGEST_WAIT_S = 3600  # a server that asks for a longer pause is not waited for
_LONGEST_SILENT_WAIT_S = 5
# These go by name, since the hub's client has an HTTP library of its own. A timeout is left out, so that a network that
# swallows requests costs one wait before the copy on this machine is used.
_DROPPED_CONNECTIONS = ("NetworkError", "RemoteProtocolError")

# The start of a file
_FIRST_RANGE_BYTES = MIB // 4
_LATER_RANGE_BYTES = 2 * MIB

# A whole file
_CONNECTIONS = 12
_SPANS_PER_CONNECTION = 4
_SMALLEST_SPAN_BYTES = 4 * MIB  # each span is a request, and the hub limits those
_LARGEST_SPAN_BYTES = 64 * MIB  # smaller spans keep the hash close behind the download
_HASH_STEP_BYTES = 4 * MIB
_READS_PER_BATCH = 8  # of up to 64 KiB each
_SAVE_EVERY_S = 0.5
_DOWNLOAD_TRIES = 6
_LONGEST_OUTAGE_S = 1800  # how long a download that has been moving waits for the network to come back
_MISMATCH_HINT = "Try again. If it differs again, the file has changed at its source: find out why before you trust it."


class _RangeIgnored(Exception):
    """The server sends the whole file, whatever is asked for."""


class _WrongReply(Exception):
    """The server sent other bytes than were asked for. All that came in other replies is still good."""


# The hub


def list_files(repo: str, revision: str | None) -> tuple[str, list[WeightFile], str | None]:
    """Return the commit that `revision` names, the files of that commit, and the repository's licence."""
    if constants.HF_HUB_OFFLINE:
        message = f"HF_HUB_OFFLINE is set, so {repo} cannot be looked up."
        raise Failure(Cause.HUB_UNREACHABLE, message, "Unset it, or name weights that are on this machine.")
    with _explaining_errors(repo):
        api = HfApi(token=_token())
        info = _retrying()(api.model_info, repo, revision=revision, timeout=_LISTING_TIMEOUT_S)
        commit = str(info.sha)
        _require_plain_hash(commit, repo)
        files = []
        for item in _retrying()(_list_tree, api.endpoint, repo, commit):
            if _stays_inside_its_folder(item.path):
                files.append(WeightFile(item.path, item.size, _sha256_of(item, repo, commit)))
    return commit, files, _licence_among(info.tags or [])


def read_start(weights: Weights, file: WeightFile) -> Generator[bytes]:
    """Yield a file's bytes from its start, fetching them only as they are drawn."""
    with _explaining_errors(str(weights.repo)), http_client() as http:
        url = _file_url(weights, file)
        offset = 0
        range_bytes = _FIRST_RANGE_BYTES
        while offset < file.size_bytes:
            end = min(offset + range_bytes, file.size_bytes)
            with closing(_retrying()(_open_range, http, url, offset, end)) as response:
                if response.status_code != httpx.codes.PARTIAL_CONTENT:
                    # This server ignores Range and is sending everything; closing the response stops it.
                    yield from _skipping(offset, response.iter_bytes())
                    return
                yield response.read()
            offset = end
            range_bytes = _LATER_RANGE_BYTES


def fetch(weights: Weights, file: WeightFile, partial_path: Path, progress: Progress) -> None:
    """Download one file of these weights into their folder. Until it is whole, it lies at `partial_path`."""
    with _explaining_errors(str(weights.repo)):
        download(
            _file_url(weights, file),
            weights.folder / file.name,
            progress,
            size_bytes=file.size_bytes,
            sha256=file.sha256,
            headers=build_hf_headers(token=_token()),
            partial_path=partial_path,
        )


def _list_tree(endpoint: str, repo: str, commit: str) -> list[RepoFile]:
    """Return the files of a commit, from all pages. The hub's client would wait for a silent page forever."""
    files = []
    url: str | None = f"{endpoint}/api/models/{repo}/tree/{commit}?recursive=true"
    with http_client() as http:
        while url:
            page = http.get(url, headers=build_hf_headers(token=_token()), timeout=_LISTING_TIMEOUT_S)
            page.raise_for_status()
            files += [RepoFile(**item) for item in page.json() if item["type"] == "file"]  # type: ignore[no-untyped-call]
            url = page.links.get("next", {}).get("url")
    return files


def _token() -> Literal[False] | None:
    """Return None, so that the hub's client finds the user's token, or False if it is in a file that we cannot read."""
    try:
        get_token()
    except OSError:  # a container that ran as root often owns the whole folder
        return False
    return None


def _sha256_of(item: RepoFile, repo: str, commit: str) -> str | None:
    """Return a listed file's sha256, or None if the hub has none for it.

    A gated repository lists asterisks to those who may not download it. The file's own address then gives either the
    hash or the hub's refusal, so a listing is never recorded with its hashes hidden.
    """
    if item.lfs is None:
        return None
    if is_sha256(item.lfs.sha256):
        return item.lfs.sha256
    url = hf_hub_url(repo, item.path, revision=commit)
    etag = _retrying()(get_hf_file_metadata, url, token=_token()).etag
    if etag and is_sha256(etag):
        return etag
    return None


@contextmanager
def _explaining_errors(repo: str) -> Iterator[None]:
    """Turn whatever goes wrong in talking to the hub into an error with a cause and a fix."""
    try:
        yield
    except OrchestratorError:
        raise
    except HFValidationError:
        raise BadInput(Cause.BAD_REPO, f"{repo} is not a repository name.", "Write it as OWNER/NAME.") from None
    except Exception as error:  # the hub client's HTTP library, and so its error types, vary by release
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # the fault is our own disk's
        raise _hub_error(repo, error) from None


def _hub_error(repo: str, error: Exception) -> OrchestratorError:
    status = _status_of(error)
    headers = getattr(_response_of(error), "headers", {})
    said = headers.get("X-Error-Message")
    if _is_refused_by_storage(error):
        message = f"The hub allows {repo}, but its storage at {_response_of(error).url.host} refuses it (HTTP 403)."
        hint = "Try again: downloads resume. If it lasts, check that your proxy or firewall allows that host."
        return Failure(Cause.HUB_UNREACHABLE, message, hint)
    if headers.get("X-Error-Code") == "EgressLimitReached":
        message = f"The hub refuses {repo}: this account has used up its allowance for downloads."
        return Failure(Cause.HUB_UNREACHABLE, message, "Raise it on the hub, or wait: downloads resume.", said=said)
    if status == 429:
        message = f"The hub is limiting our requests for {repo} (HTTP 429)."
        hint = f"Try again in {format_seconds(_pause_asked_s(error))}. With HF_TOKEN set, the limits are higher."
        return Failure(Cause.HUB_UNREACHABLE, message, hint, said=said)
    if status in (401, 403):
        message = f"The hub refuses {repo} (HTTP {status}): it is gated or private, or the name is wrong."
        hint = "Check the name. If it is gated, accept its terms on the hub and set HF_TOKEN."
        return BadInput(Cause.GATED_REPO, message, hint, said=said)
    if status == 404:
        message = f"The hub does not have {repo}, or not this revision or file of it."
        hint = "Check repo, revision and file; `pull` takes the newest commit."
        return BadInput(Cause.NOT_ON_HUB, message, hint)
    said = said or str(error).strip().partition("\n")[0] or type(error).__name__
    hint = "Check the network and HF_ENDPOINT, then try again: downloads resume."
    return Failure(Cause.HUB_UNREACHABLE, f"Cannot fetch {repo} from the hub.", hint, said=said)


def _require_plain_hash(text: str, repo: str) -> None:
    """Raise unless a hash is only letters and digits, since it becomes the name of a file or a folder."""
    if not text.isalnum():
        raise Failure(Cause.HUB_UNREACHABLE, f"The hub gave {text!r} as a hash in {repo}.", "Check HF_ENDPOINT.")


def _stays_inside_its_folder(name: str) -> bool:
    return not (name.startswith("/") or ".." in PurePosixPath(name).parts or "\\" in name or ":" in name)


def _licence_among(tags: list[str]) -> str | None:
    for tag in tags:
        if tag.startswith("license:"):
            return tag.removeprefix("license:")
    return None


def _file_url(weights: Weights, file: WeightFile) -> str:
    if constants.HF_HUB_OFFLINE:
        raise Failure(Cause.HUB_UNREACHABLE, f"{file.name} is not here, and HF_HUB_OFFLINE is set.", "Unset it.")
    return hf_hub_url(str(weights.repo), file.name, revision=weights.revision)


def _open_range(http: httpx.Client, url: str, start: int, end: int) -> httpx.Response:
    """Ask for the bytes from `start` up to `end`, and return the response with its body unread."""
    headers = build_hf_headers(token=_token()) | {"Range": f"bytes={start}-{end - 1}"}
    request = http.build_request("GET", url, headers=headers)
    return http.send(request, stream=True).raise_for_status()


# The downloader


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
    """Download a file from any server and return its sha256.

    HTTP errors are left to the caller, who knows what they mean.
    """
    partial = PartialFile(partial_path or path.with_name(f"{path.name}.partial"), size_bytes)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.path.parent.mkdir(parents=True, exist_ok=True)
    if not partial.done_bytes:
        partial.discard()
        partial.path.touch()
    partial.divide(_span_bytes(size_bytes))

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
        raise Failure(Cause.CHECKSUM_MISMATCH, f"{path.name} came with sha256 {digest}, not {sha256}.", _MISMATCH_HINT)
    partial.flush()  # or after a power cut the name could stand for a file with holes
    partial.path.replace(path)
    partial.discard()
    return digest


class _Transfer:
    """A Transfer is one attempt to complete a partial file.

    Threads fetch spans into the file, while the caller's thread hashes as much of the file as is whole.
    """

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
        self._url = url
        self._headers = headers | {"Accept-Encoding": "identity"}
        self._partial = partial
        self._name = name
        self._progress = progress
        self._has_a_hash = has_a_hash
        self._started_at = time.monotonic()
        self._bytes_at_start = partial.done_bytes

        # The threads share all of these.
        self._waiting_spans = iter([span for span in partial.spans if not span.is_done])
        self._errors: queue.SimpleQueue[Exception] = queue.SimpleQueue()
        self._finished = threading.Event()
        self._write_lock = threading.Lock()
        self._wrong_reply_counter = itertools.count(1)
        self._last_write_at: float | None = None
        self._paused_until = 0.0

    def run(self) -> str:
        """Fetch all that is missing and return the file's sha256. However it ends, the spans are saved."""
        saver = self._start_thread(self._save_now_and_then)
        with http_client() as http:
            for _ in range(min(_CONNECTIONS, len(self._partial.spans))):
                self._start_thread(lambda: self._fetch_spans(http))
            try:
                return self._hash_as_it_arrives()
            finally:
                self._finished.set()
                saver.join()
                with suppress(OSError):  # a full disk may be why the transfer ends
                    self._partial.save()

    def _start_thread(self, work: Callable[[], None]) -> threading.Thread:
        """Start a thread whose error, if it has one, is raised in the caller's thread."""

        def work_and_report() -> None:
            try:
                work()
            except Exception as error:
                self._errors.put(error)

        # A daemon, so that Ctrl-C does not wait for a connection that has stalled.
        thread = threading.Thread(target=work_and_report, daemon=True)
        thread.start()
        return thread

    def _hash_as_it_arrives(self) -> str:
        digest = hashlib.sha256()
        hashed_bytes = 0
        with self._partial.path.open("rb", buffering=0) as file:
            while hashed_bytes != self._partial.spans[-1].end:
                self._report_progress(hashed_bytes)
                ready_bytes = min(self._partial.unbroken_bytes - hashed_bytes, _HASH_STEP_BYTES)
                self._raise_any_error(wait_s=0 if ready_bytes else 0.02)
                data = file.read(ready_bytes)
                if ready_bytes and not data:
                    raise Failure(Cause.CHECKSUM_MISMATCH, f"{self._name} was cut short on the disk.", "Try again.")
                digest.update(data)
                hashed_bytes += len(data)
        return digest.hexdigest()

    def _raise_any_error(self, wait_s: float) -> None:
        """Raise the error of another thread, if one comes within this time."""
        with suppress(queue.Empty):
            raise self._errors.get(timeout=wait_s)

    def _report_progress(self, hashed_bytes: int) -> None:
        done_bytes = self._partial.done_bytes
        total_bytes = self._partial.size_bytes
        if done_bytes == total_bytes:
            self._progress.working(f"verifying {self._name}", hashed_bytes, total_bytes)
            return
        now = time.monotonic()
        text = f"downloading {self._name}, {format_bytes(done_bytes)}"
        if now < self._paused_until:
            text += f"; the server asks for a pause of {format_seconds(self._paused_until - now)}"
        elif total_bytes and done_bytes > self._bytes_at_start and now > self._started_at:
            bytes_per_s = (done_bytes - self._bytes_at_start) / (now - self._started_at)
            left_s = (total_bytes - done_bytes) / bytes_per_s
            text += f" at {bytes_per_s / 1e6:,.0f} MB/s, {format_seconds(left_s)} left"
        self._progress.working(text, done_bytes, total_bytes)

    def _save_now_and_then(self) -> None:
        while not self._finished.wait(_SAVE_EVERY_S):
            self._partial.save()

    def _fetch_spans(self, http: httpx.Client) -> None:
        """Take one waiting span after another, and fetch each to its end."""
        for span in self._waiting_spans:
            while not (span.is_done or self._finished.is_set()):
                retrying = _retrying().copy(stop=self._should_give_up, sleep=self._pause, before_sleep=None)
                retrying(self._advance, http, span)

    def _should_give_up(self, state: RetryCallState) -> bool:
        if self._finished.is_set():
            return True
        if self._last_write_at is not None and time.monotonic() - self._last_write_at < _LONGEST_OUTAGE_S:
            return False
        return state.attempt_number >= _DOWNLOAD_TRIES

    def _pause(self, seconds: float) -> None:
        """Sleep, but no longer than the transfer lasts."""
        self._finished.wait(max(seconds, 0))

    def _advance(self, http: httpx.Client, span: Span) -> None:
        """Make one request for the rest of a span.

        A request that breaks off after some bytes has not failed, so it raises nothing and the count of tries starts
        again.
        """
        self._pause(self._paused_until - time.monotonic())
        position_before = span.position
        try:
            self._request(http, span)
        except _WrongReply:
            if not self._has_a_hash or next(self._wrong_reply_counter) >= _DOWNLOAD_TRIES:
                message = f"The server sent other bytes of {self._name}, or more of them, than were asked for."
                raise Failure(Cause.CHECKSUM_MISMATCH, message, _MISMATCH_HINT) from None
        except httpx.HTTPError as error:
            if not _is_transient(error):
                raise
            self._paused_until = max(self._paused_until, time.monotonic() + _pause_asked_s(error))
            if span.position == position_before:
                raise

    def _request(self, http: httpx.Client, span: Span) -> None:
        is_whole_file = len(self._partial.spans) == 1
        headers = dict(self._headers)
        if span.position or not is_whole_file:
            last_byte = "" if span.end is None else span.end - 1
            headers["Range"] = f"bytes={span.position}-{last_byte}"
        with http.stream("GET", self._url, headers=headers) as response:
            response.raise_for_status()
            if response.status_code == httpx.codes.PARTIAL_CONTENT:
                sent_from = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
                if sent_from and int(sent_from[1]) != span.position:
                    raise _WrongReply
                self._write(response.iter_bytes(), span)
            elif is_whole_file:
                self._write(_skipping(span.position, response.iter_bytes()), span)
            else:
                raise _RangeIgnored

    def _write(self, body: Iterator[bytes], span: Span) -> None:
        """Write a reply's body at the span's position, and move that position on."""
        position = span.position
        with self._partial.path.open("r+b") as file:
            file.seek(position)
            for data in _in_batches(body):
                if self._finished.is_set():
                    return
                if span.end is not None and position + len(data) > span.end:
                    raise _WrongReply
                with self._write_lock:  # the kernel takes one writer of a file at a time, and the others spin there
                    position += file.write(data)
                    file.flush()
                self._last_write_at = time.monotonic()
                if position != span.end:  # the last bytes count only once no more follow
                    span.position = position
        if span.end not in (None, position):
            raise httpx.ReadError("the reply ended early")
        span.end = position
        span.position = position


def _span_bytes(size_bytes: int | None) -> int:
    """Return how large the spans of a file of this size should be."""
    even_share = (size_bytes or 0) // (_CONNECTIONS * _SPANS_PER_CONNECTION)
    return min(max(even_share, _SMALLEST_SPAN_BYTES), _LARGEST_SPAN_BYTES)


def _in_batches(body: Iterator[bytes]) -> Iterator[bytes]:
    """Yield a body in larger pieces, since a few large writes cost less than many small ones.

    What came before a connection dropped is yielded before the error is raised.
    """
    batch: list[bytes] = []
    batch_started_at = time.monotonic()
    try:
        for data in body:
            batch.append(data)
            if len(batch) >= _READS_PER_BATCH or time.monotonic() - batch_started_at > _SAVE_EVERY_S:
                yield b"".join(batch)
                batch = []
                batch_started_at = time.monotonic()
    except httpx.TransportError:
        if any(batch):
            yield b"".join(batch)
        raise
    if any(batch):
        yield b"".join(batch)


def _skipping(skipped_bytes: int, body: Iterator[bytes]) -> Iterator[bytes]:
    """Yield a body without its first bytes."""
    for data in body:
        if len(data) > skipped_bytes:
            yield data[skipped_bytes:]
        skipped_bytes = max(skipped_bytes - len(data), 0)


# Requests and retries


def http_client() -> httpx.Client:
    """Return a client that trusts the system's certificates, as the hub's own client does for listings."""
    system_roots = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.Client(follow_redirects=True, timeout=_TIMEOUT, verify=system_roots)


def _retrying() -> Retrying:
    """Return a caller that tries a function again after each transient error, a few times."""
    return Retrying(
        retry=retry_if_exception(_is_transient),
        stop=stop_after_attempt(_TRIES),
        wait=_wait_before_retry_s,
        before_sleep=_announce_long_wait,
        reraise=True,
    )


def _announce_long_wait(state: RetryCallState) -> None:
    """Log a wait that would look like a hang, as the hub's client does. Listings and headers have no Progress."""
    if state.upcoming_sleep > _LONGEST_SILENT_WAIT_S:
        logging.getLogger(__name__).warning("The hub asks for a pause of %s.", format_seconds(state.upcoming_sleep))


def _is_transient(error: BaseException) -> bool:
    """Return True if a request that failed in this way is worth another try."""
    status = _status_of(error)
    if status is None:
        was_dropped = any(kind.__name__ in _DROPPED_CONNECTIONS for kind in type(error).__mro__)
        return was_dropped or isinstance(error, httpx.TransportError)
    if _is_refused_by_storage(error):
        return True
    return status in _TRANSIENT_STATUSES and _pause_asked_s(error) <= _LONGEST_WAIT_S


def _is_refused_by_storage(error: BaseException) -> bool:
    """Return True if a 403 came from where the hub sent us, and not from the hub, which always gives its reason.

    The address there is signed and can lapse. Each new try gets a fresh one.
    """
    if _status_of(error) != httpx.codes.FORBIDDEN:
        return False
    response = _response_of(error)
    gives_a_reason = "X-Error-Code" in response.headers or "X-Error-Message" in response.headers
    return bool(response.history) and not gives_a_reason


def _wait_before_retry_s(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_BACK_OFF(state), _pause_asked_s(error))


def _pause_asked_s(error: BaseException | None) -> float:
    """Return how long the server asked us to wait when it gave this error, or 0 if it did not ask."""
    response = _response_of(error)
    if response is None:
        return 0
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:  # every reply has this header, so it counts only once nothing is left
        return limit.reset_in_seconds + 1  # the hub rounds it to whole seconds
    return retry_after_s(response) or 0


def _status_of(error: BaseException) -> int | None:
    return getattr(_response_of(error), "status_code", None)


def _response_of(error: BaseException | None) -> Any:
    """Return the HTTP response behind an error, or None. The hub's client may have an HTTP library of its own."""
    return getattr(error, "response", None)
