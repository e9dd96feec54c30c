"""Read the requests that llama-server has had from its log, and ask its slots whether they are moving."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines.logs import clean_log_line, has_any, quotable
from orchestrator.engines.traffic import (
    COUNTERS_TIMEOUT_S,
    LONG_PROMPT_TOKENS,
    RECENT_REQUESTS,
    Reread,
    Running,
    Served,
    Traffic,
    scan_log,
)
from orchestrator.runs.folders import older_part

if TYPE_CHECKING:
    from orchestrator.endpoint.client import Client

_STARTED = "| processing task"
_ENDED = "stop processing: "
_REFUSED_UNREAD = "got exception: "  # before it had a slot
_WRONG_KEY = "nauthorized: Invalid API Key"  # builds differ in its first letter
_REFUSED_LAUNCH = "failed to launch slot"
_FAILED = "send_error: "
# Some malformed requests get no line but this one, which newer builds do not log.
_ANSWERED_WITH_AN_ERROR = r"request: POST /(?:v1/)?(?:chat/|completion|messages |responses|embed|rerank)\S* ?\S+ [45]"
_COUNTED = (_ENDED, _REFUSED_UNREAD, _WRONG_KEY, _REFUSED_LAUNCH, _FAILED, _ANSWERED_WITH_AN_ERROR)
_EVICTIONS = ("removing oldest entry", "exceeds cache size limit", "purging slot")
_READING = ("| prompt processing", "| prompt done", "memory_seq_rm [")
_WRITING = ("| n_decoded =", "| n_gen =")
_DEVICE_ERRORS = ("CUDA error: ", "ROCm error: ", "DeviceLost")
_SIGNS_OF_USE = ("| task ", "rror", "exception", "POST ", "API Key")
_SLEEPS = ("--sleep-idle-seconds", "LLAMA_ARG_SLEEP_IDLE_SECONDS")

_STAMP = re.compile(r"(\d{1,9})\.(\d\d)\.(\d{3})\.\d{3} ")  # minutes, seconds and milliseconds since the launch
_TASK = re.compile(r"id +(\d{1,9}) \| task (\d{1,18}) \|")
_TOO_LONG = re.compile(r"available context size|max context size|Context size has been exceeded")
_REMEDIES = {
    "Context size has been exceeded": "Its slots share one context, which they filled together. Raise ctx_size.",
    "increase the physical batch size": "Raise ubatch_size to the length of the longest input.",
}
_CANNOT_COMPUTE = re.compile(r"Compute error|decode\(\) failed")
# A client's text can be quoted in the log, so only a line that starts with the error counts.
_LOST_DEVICE = re.compile(r"(?:[\d.]+ )?(?:E )?(?:(?:CUDA|ROCm) error: |(?:ggml_vulkan|what|srv )[^{]*DeviceLost)")

# What tells a prompt that was read again from a new one. The log has only their lengths.
_TURN_TOKENS = 8  # a turn adds at least so many tokens
_TURN_GROWTH = 0.3  # and at most this part of the prompt,
_LONG_TURN_TOKENS = 2048  # or else so many,
_TURNS_APART = 16  # with no more than so many other long prompts in between


class _Task(Struct, kw_only=True):
    """This holds a request while the log is read, with what is needed to tell why its prompt was read again."""

    served: Served
    slot: int
    shared: float = 0  # the part of its prompt that the server found in a slot or in the host cache
    went_back: bool = False  # it needed a checkpoint
    evictions_before: int = 0
    was_continued: bool = False


class _Slots(Struct, frozen=True):
    """This holds the answer of /slots."""

    is_answering: bool | None = None  # None if it was not asked
    is_unknown: bool = False  # it has no such route, and so is no llama-server whose cache we know
    busy: int | None = None
    mark: str = ""


def read(running: Running) -> Traffic:
    """Return a server's traffic."""
    may_sleep = any(word.startswith(_SLEEPS) for word in running.words)  # then a question would load its weights
    slots = _Slots()
    if running.has_key and not may_sleep:
        slots = _ask_slots(running.client)

    reader = _RequestReader(has_host_cache=running.sizing.prompt_cache_mib > 0)
    scan = scan_log(running.log, reader.keywords, _SIGNS_OF_USE, _COUNTED if running.wants_counts else ())
    for line in scan.lines:
        reader.take(clean_log_line(line))
    is_logged = bool(reader.last_work or scan.counts[_ENDED])  # at a low level, not even our first request is

    marks = {"log": reader.last_work}
    if slots.mark:
        marks["slots"] = slots.mark
    in_flight = slots.busy
    if in_flight is None and is_logged:
        in_flight = len(reader.tasks)
    # The builds whose logs have no clock also log nothing during an answer.
    hides_answers = not slots.mark and slots.is_answering is not False and not _STAMP.match(reader.last_work)

    traffic = Traffic(
        has_lost_requests=older_part(running.log).exists(),
        in_flight=in_flight,
        is_answering=slots.is_answering,
        marks=marks,
        quiet_s=_quiet_s(running, reader.last_work, clean_log_line(scan.last_line)),
        may_work_unseen=hides_answers or not is_logged,
        is_writing=has_any(reader.last_work, _WRITING),
        recent=reader.ended[-RECENT_REQUESTS:],
        error=reader.error,
        has_lost_device=reader.has_lost_device,
    )
    if not is_logged:
        return replace(traffic, may_be_probed=slots.is_unknown)
    if not running.wants_counts:
        return traffic

    counts = scan.counts
    turned_away = counts[_REFUSED_UNREAD] + counts[_WRONG_KEY]
    unexplained = max(counts[_ANSWERED_WITH_AN_ERROR] - turned_away - counts[_FAILED], 0)
    explained = counts[_ENDED] + counts[_REFUSED_LAUNCH] + turned_away
    return replace(
        traffic,
        requests=explained + unexplained,
        refused=turned_away + counts[_FAILED] + unexplained,
        may_be_probed=not may_sleep and _has_room(running, reader, explained),
    )


def _has_room(running: Running, reader: "_RequestReader", requests: int) -> bool:
    """Return True if no conversation is held, or if the host cache could take in all that the slots can hold."""
    if reader.tasks:
        return False
    if len(reader.ended) == requests and all(map(_leaves_nothing, reader.ended)):
        return True
    sizing = running.sizing
    if reader.cache_room_mib is None or running.observed.kv_mib is None:
        return False
    slots_mib = running.observed.kv_mib + (running.observed.state_mib or 0) + sizing.checkpoints_mib + sizing.draft_mib
    return reader.cache_room_mib >= 2 * slots_mib  # the slots may have been saved once since that figure was logged


def _leaves_nothing(served: Served) -> bool:
    """Return True for a probe, and for a request that was refused before it had a slot."""
    return served.is_probe or (served.refusal is not None and served.prompt_tokens is None)


def _ask_slots(client: "Client") -> _Slots:
    response = client.ask("/slots", timeout_s=COUNTERS_TIMEOUT_S)
    if response is None:
        return _Slots(is_answering=False)
    if response.is_success:
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            slots: list[dict[str, Any]] = response.json()
            busy = sum(slot["is_processing"] is True for slot in slots)
            positions = [[slot.get(key) for key in ("id_task", "n_prompt_tokens", "next_token")] for slot in slots]
            return _Slots(is_answering=True, busy=busy, mark=str(positions))
    return _Slots(is_answering=True, is_unknown=response.status_code == HTTPStatus.NOT_FOUND)


def _quiet_s(running: Running, last_work: str, last_line: str) -> float | None:
    """Return the age of the last line that showed work. The log's own clock is set by the file's last change."""
    worked_at = _STAMP.match(last_work)
    wrote_at = _STAMP.match(last_line)
    if not (worked_at and wrote_at):
        return None
    since_writing_s = time.time() - running.log.stat().st_mtime
    return max(since_writing_s + _seconds(wrote_at) - _seconds(worked_at), 0)


def _seconds(stamp: re.Match[str]) -> float:
    return int(stamp[1]) * 60 + int(stamp[2]) + int(stamp[3]) / 1000


class _RequestReader:
    """A _RequestReader follows a server's requests through its log, line by line."""

    def __init__(self, has_host_cache: bool) -> None:
        self.tasks: dict[int, _Task] = {}  # those in flight, by their ids
        self.ended: list[Served] = []
        self.last_work = ""
        self.error: str | None = None
        self.has_lost_device = False
        self.cache_room_mib: float | None = None
        self._has_host_cache = has_host_cache
        self._long_tasks: list[_Task] = []
        self._evictions = 0
        self._shared = 0.0  # of the prompt that is about to start
        self._task: _Task | None = None  # the one last named, since some builds put its figures on lines of their own
        # For each keyword, a pattern for the rest of its line and the method that takes the pattern's groups.
        self._figures: dict[str, tuple[str, Callable[..., None]]] = {
            "selected slot by": (r"(?:sim_best = ([\d.]{1,8}))|$", self._take_similarity),
            "found better prompt": (r"sim = ([\d.]{1,8})", self._take_similarity),
            "cache state: ": (r"([\d.]{1,16}) MiB \(limits: ([\d.]{1,16}) MiB", self._take_cache),
            "| new prompt": (r"(?:task\.n_tokens|n_prompt_tokens) = (\d{1,12})", self._take_prompt),
            "eval time =": (r"(prompt )?eval time = *([\d.]{1,16}) ms / *(\d{1,12})", self._take_timing),
            " accepted / ": (r"(\d{1,12}) accepted / *(\d{1,12}) generated", self._take_drafts),
            "forcing full prompt": ("", self._take_going_back),
            "restored context checkpoint": ("", self._take_going_back),
            _REFUSED_UNREAD: (r'"message":"(.*)","type"|got exception: (.*)', self._take_refusal),
            _WRONG_KEY: ("(Invalid API Key)()", self._take_refusal),
            _FAILED: (r"task id = (\d{1,18}), error: (.*)", self._take_failure),
        }
        self.keywords = [_STARTED, _ENDED, *self._figures, *_READING, *_WRITING, *_EVICTIONS, *_DEVICE_ERRORS]

    def take(self, line: str) -> None:
        """Read the next line of the log."""
        if named := _TASK.search(line):
            self._follow(line, slot=int(named[1]), task_id=int(named[2]))
        elif _LOST_DEVICE.match(line):
            self.error = quotable(line)
            self.has_lost_device = True
        elif has_any(line, _EVICTIONS):
            self._evictions += 1
        for keyword, (pattern, method) in self._figures.items():
            if keyword in line and (match := re.search(pattern, line)):
                with suppress(ValueError):  # two threads wrote into one line
                    method(*match.groups())
                return

    def _follow(self, line: str, slot: int, task_id: int) -> None:
        """Follow a task from its start to its end. Every line that names one shows that the server is at work."""
        self.last_work = line
        if _STARTED in line:
            self._start(slot, task_id)
        elif _ENDED in line:
            self._end(task_id)
        elif task_id not in self.tasks and has_any(line, _WRITING):  # it began before these lines
            self.tasks[task_id] = _Task(served=Served(was_alone=False), slot=slot)
        self._task = self.tasks.get(task_id)

    def _start(self, slot: int, task_id: int) -> None:
        self.tasks = {other_id: task for other_id, task in self.tasks.items() if task.slot != slot}  # its end was lost
        self.tasks[task_id] = _Task(served=Served(), slot=slot, shared=self._shared, evictions_before=self._evictions)
        if len(self.tasks) > 1:
            for task in self.tasks.values():
                task.served.was_alone = False

    def _end(self, task_id: int) -> None:
        task = self.tasks.pop(task_id, None)
        if task is None:
            return
        served = task.served
        self.ended.append(served)
        if served.cached_tokens is not None and (served.prompt_tokens or 0) >= LONG_PROMPT_TOKENS:
            served.reread = self._why_read_again(task)
            self._long_tasks.append(task)

    def _why_read_again(self, task: _Task) -> Reread | None:
        """Return why most of a long prompt was read although the server had seen it, or None if that is not so."""
        prompt_tokens = task.served.prompt_tokens or 0
        earlier = self._turn_before(prompt_tokens)
        if earlier:
            earlier.was_continued = True
        if 2 * (task.served.cached_tokens or 0) >= prompt_tokens:
            return None
        if task.shared >= 0.5:
            return Reread.NO_CHECKPOINT if task.went_back else Reread.CACHE_OFF
        if earlier is None:
            return None
        if earlier is self._long_tasks[-1] and earlier.served is self.ended[-2]:  # nothing came between the two
            return Reread.CHANGED_START
        if not self._has_host_cache or task.evictions_before > earlier.evictions_before:
            return Reread.EVICTED
        return Reread.CHANGED_START

    def _turn_before(self, prompt_tokens: int) -> _Task | None:
        """Return the oldest recent request that a prompt of this length could be the next turn of."""
        for task in self._long_tasks[-_TURNS_APART:]:
            before = task.served.prompt_tokens or 0
            most_added = max(_TURN_GROWTH * before, _LONG_TURN_TOKENS)
            if not task.was_continued and _TURN_TOKENS <= prompt_tokens - before <= most_added:
                return task
        return None

    def _take_similarity(self, similarity: str | None) -> None:
        self._shared = float(similarity or 0)

    def _take_cache(self, held_mib: str, limit_mib: str) -> None:
        self.cache_room_mib = float(limit_mib) - float(held_mib)

    def _take_prompt(self, tokens: str) -> None:
        if self._task:
            self._task.served.prompt_tokens = self._task.served.depth_tokens = int(tokens)

    def _take_timing(self, of_prompt: str | None, milliseconds: str, tokens: str) -> None:
        self.error = None
        self.has_lost_device = False
        if self._task is None:
            return
        served = self._task.served
        if not of_prompt:
            served.written_tokens = int(tokens)
            served.writing_s = float(milliseconds) / 1000
        elif served.prompt_tokens is not None:
            served.cached_tokens = max(served.prompt_tokens - int(tokens), 0)

    def _take_drafts(self, accepted: str, drafted: str) -> None:
        if self._task:
            self._task.served.accepted_tokens = int(accepted)
            self._task.served.drafted_tokens = int(drafted)

    def _take_going_back(self) -> None:
        if self._task:
            self._task.went_back = True

    def _take_refusal(self, message: str | None, bare_message: str | None) -> None:
        self.ended.append(Served(refusal=quotable(message or bare_message or "")))

    def _take_failure(self, task_id: str, message: str) -> None:
        if int(task_id) in self.tasks:
            served = self.tasks[int(task_id)].served
        else:
            served = Served()
            self.ended.append(served)
        served.refusal = quotable(message)
        served.was_too_long = _TOO_LONG.search(message) is not None
        served.remedy = next((remedy for words, remedy in _REMEDIES.items() if words in message), None)
        if _CANNOT_COMPUTE.match(message) and not self.has_lost_device:
            self.error = served.refusal
