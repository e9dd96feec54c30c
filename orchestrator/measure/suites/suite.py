"""What a suite is made of, and how it is asked and scored.

A suite has documents, each document has cases, and each case has a scorer that judges the reply. The cases of one
document are asked together, so that the server reads the document once: the first case is *cold*, and the later ones
are *warm*, since they should find the document in the server's cache.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from msgspec import Struct, field
from msgspec.structs import asdict

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.events import Prefill
from orchestrator.endpoint.facts import ServerFacts, Software, read_facts, require_access
from orchestrator.endpoint.reply import Reply
from orchestrator.errors import Failure, Refused
from orchestrator.files import quoted
from orchestrator.measure.statistics import median, wilson_interval
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings
from orchestrator.runs.records import append_row, fingerprint, read_rows, write_rows
from orchestrator.units import format_seconds

_SEED = 42
_SHOWN_CHARACTERS = 200
_LEAST_TOKENS_TO_TIME = 200  # a shorter prompt's time is mostly overhead

Score = Literal["correct", "scale_error", "wrong", "no_number"]  # "no_number" means that no answer could be read
Mode = Literal["full", "section", "too_long"]  # how much of a document fits the server's context


class Scorer(Protocol):
    """A Scorer reads the answer in a reply, and judges it."""

    @property
    def schema(self) -> dict[str, Any] | None:
        """Return the schema that a reply is held to when `gate.json_schema` is on."""

    def read(self, reply: Reply) -> float | str | None:
        """Return the answer in a reply, or None if it has none."""

    def score(self, reply: Reply, expected: Any) -> Score:
        """Return the score of a reply. This is called only if `read` found an answer."""


class Case(Struct, frozen=True, kw_only=True):
    """A Case is one question, with the answer that is expected."""

    id: str  # the same in every run, so that a run can be resumed
    label: str  # shown while it is asked
    question: str
    expected: float | str
    scorer: Scorer
    request: dict[str, Any] = {}  # its own request fields, which win over the usual ones


def fresh_line(chance: random.Random | None = None) -> str:
    """Return eight random digits. As a prompt's first line, they keep a server from finding the prompt in its cache."""
    chance = chance or random.SystemRandom()
    return f"{chance.randrange(10**8):08}"


class Document(Struct, frozen=True, kw_only=True):
    """A Document is a text that several cases share."""

    name: str
    text: str
    cases: list[Case]
    max_tokens: int
    mode: Mode = "full"
    first_line: str = field(default_factory=fresh_line)  # new in each run, so that no earlier run has cached it

    def prompt(self, case: Case) -> str:
        return f"{self.first_line}\n{self.text}\n\n{case.question}"


class Suite(ABC):
    """A Suite is a set of documents with cases.

    In its methods, `for_gate` asks for the short selection that the gate uses, and not for the whole suite.
    """

    name: ClassVar[str]  # what cards call a run of the whole suite

    def __init__(self, settings: GateSettings) -> None:
        self.settings = settings

    @property
    def corpus(self) -> str:
        """Return where the documents come from. Every result names it."""
        return self.settings.corpus

    def fetch(self, progress: Progress, *, for_gate: bool) -> None:  # noqa: B027 - most suites need nothing
        """Get whatever the suite needs from elsewhere. This runs before the load, so that a failure wastes no load."""

    @abstractmethod
    def documents(self, client: Client, context: int | None, progress: Progress, *, for_gate: bool) -> list[Document]:
        """Return the documents, sized for a server that gives each request `context` tokens."""


class Row(Struct, frozen=True, kw_only=True):
    """A Row is one case, asked and scored."""

    id: str
    corpus: str
    mode: Mode
    warm: bool  # an earlier question was about the same document
    question: str | None = None  # its fingerprint, since a case can be edited and keep its id
    expected: float | str
    value: float | str | None
    score: Score
    reply: Reply

    @property
    def truncated(self) -> bool:
        return self.reply.is_cut_off


class Miss(Struct, frozen=True):
    """A Miss describes, in words, a case that was not answered as expected."""

    id: str
    asked: str
    expected: str
    came: str
    request_failed: bool = False  # then it says nothing about the model

    @classmethod
    def of(cls, case: Case, row: Row) -> "Miss":
        return cls(case.id, quoted(case.question), str(case.expected), _describe_answer(row), bool(row.reply.error))

    def __str__(self) -> str:
        return f"{self.id}: {self.asked}\n  expected {self.expected}\n  got {self.came}"


class Speeds(Struct, frozen=True, kw_only=True):
    """This holds the speed and cache figures of some rows. A figure that the rows do not give is None.

    All are medians, except the overall cache ratio and the longest prompt.
    """

    decode_tps: float | None
    cold_prefill_tps: float | None
    cold_ttft_ms: float | None
    warm_ttft_ms: float | None
    warm_cache_ratio: float | None
    overall_cache_ratio: float | None
    cache_gap_tokens: float | None  # what a warm request had to read again
    longest_prompt_tokens: int | None


class EvalResult(Speeds, frozen=True, kw_only=True):
    """This holds the score of a whole suite. Cases on whole documents and on sections are also counted apart."""

    suite: str = "extract-full"
    corpus: str
    items: int
    correct: int
    accuracy: float
    interval: tuple[float, float] | None
    full: int
    full_correct: int
    section: int
    section_correct: int
    too_long: list[str]
    truncated: int
    errors: int
    scale_errors: int
    misses: list[str]  # their ids, which is all that some stored results have
    failures: list[Miss] = []  # the misses, in words
    wall_s: float  # the sum over the requests, so that resuming a run does not change it


def run_suite(client: Client, suite: Suite, rows_path: Path, progress: Progress) -> EvalResult:
    """Ask every case of a suite, and return its score.

    Rows that are already in `rows_path` are kept, unless they ended in an error.
    """
    rows = {row.id: row for row in read_rows(rows_path, Row) if not row.reply.error}
    write_rows(rows_path, list(rows.values()))
    facts = read_facts(client)

    documents = []
    too_long = []
    cases = {}
    for document in suite.documents(client, facts.ctx_per_slot, progress, for_gate=False):
        if document.mode == "too_long":
            too_long.append(document.name)
            progress.warn(f"not even the shortest form of {document.name} fits the context, so it is left out")
            continue
        documents.append(document)
        for case in document.cases:
            cases[case.id] = case

    for document in documents:
        unasked = [case for case in document.cases if case.id not in rows]
        for position, case in enumerate(unasked):
            label = f"{client.endpoint.model}: eval, {case.label}"
            on_prefill = None
            if position == 0 and document.text:
                on_prefill = show_reading(progress, label, facts, tokens=None, earlier=[])
            else:
                progress.working(label, len(rows), len(cases))
            row = ask_case(client, document, case, suite.settings, warm=position > 0, on_prefill=on_prefill)
            require_access(client.endpoint, row.reply.http_status)
            rows[case.id] = row
            append_row(rows_path, row)
            if row.reply.server_is_gone:
                message = f"The server stopped answering at {row.id}."
                hint = "Run the same command with --resume; the answers so far are kept."
                raise Failure(Cause.REQUEST_FAILED, message, hint, said=row.reply.error)
    if not rows:
        raise Refused(Cause.CONTEXT_TOO_SMALL, "No document fits this server's context.", "Raise ctx_size.")
    return _eval_result(suite, cases, list(rows.values()), too_long)


def ask_case(
    client: Client,
    document: Document,
    case: Case,
    settings: GateSettings,
    *,
    warm: bool,
    on_prefill: Callable[[Prefill], None] | None = None,
) -> Row:
    """Ask one case about its document, and score the reply."""
    fields = request_fields(settings, document.max_tokens, case.scorer)
    fields["messages"] = client.endpoint.messages(document.prompt(case))
    reply = client.complete(fields | case.request, on_prefill)

    answer = None
    score: Score = "no_number"
    if not reply.error:
        answer = case.scorer.read(reply)
    if answer is not None:
        score = case.scorer.score(reply, case.expected)
    return Row(
        id=case.id,
        corpus=settings.corpus,
        mode=document.mode,
        warm=warm,
        question=fingerprint(case.question),
        expected=case.expected,
        value=answer,
        score=score,
        reply=reply,
    )


def request_fields(settings: GateSettings, max_tokens: int, scorer: Scorer | None = None) -> dict[str, Any]:
    """Return the fields of a greedy request, with the scorer's schema if `gate.json_schema` is on."""
    fields = {"temperature": 0, "seed": _SEED, "max_tokens": max_tokens}
    if settings.json_schema and scorer and scorer.schema:
        return fields | schema_fields(scorer.schema)
    return fields


def schema_fields(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the request fields that hold a reply to a JSON schema."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def short_reply_tokens(settings: GateSettings, context: int | None) -> int:
    """Return the limit on the reply to a short prompt. It leaves half of a small context free."""
    if not context:
        return settings.max_tokens
    return min(settings.max_tokens, context // 2)


def show_reading(
    progress: Progress, label: str, facts: ServerFacts, tokens: int | None, earlier: Iterable[Reply]
) -> Callable[[Prefill], None] | None:
    """Announce that a long prompt is being read, with a time estimated from the earlier replies.

    If the server reports how far it has read, return a function that shows each of those reports.
    """
    timed = [reply for reply in earlier if reply.prefill_tps and reply.read_tokens >= _LEAST_TOKENS_TO_TIME]
    if tokens and timed:
        longest = max(timed, key=lambda reply: reply.read_tokens)
        estimate = format_seconds(tokens / (longest.prefill_tps or 1))
        progress.working(f"{label}: reading {tokens:,} tokens, about {estimate} at the speed so far")
    else:
        progress.working(f"{label}: reading the document")
    if facts.software is not Software.LLAMA_CPP:
        return None

    def show(prefill: Prefill) -> None:
        read = prefill.processed - prefill.cache
        unread = prefill.total - prefill.processed
        if read > 0 and unread >= 0:
            time_left = format_seconds(unread * prefill.time_ms / read / 1000)
            text = f"{label}: {prefill.processed:,} of {prefill.total:,} tokens read, about {time_left} left"
            progress.working(text, prefill.processed, prefill.total)

    return show


def speeds_of_rows(rows: Sequence[Row]) -> Speeds:
    """Return the speed and cache figures of the rows that were answered."""
    answered = [row for row in rows if not row.reply.error]
    cold = [row.reply for row in answered if not row.warm]
    warm = [row.reply for row in answered if row.warm]

    total_cached = 0
    total_prompt = 0
    warm_ratios = []
    warm_gaps = []
    for row in answered:
        if row.reply.cached_share is None:  # the server did not count
            continue
        cached = row.reply.cached_tokens or 0
        prompt = row.reply.prompt_tokens or 0
        total_cached += cached
        total_prompt += prompt
        if row.warm:
            warm_ratios.append(cached / prompt)
            warm_gaps.append(prompt - cached)

    longest_prompt = max((row.reply.prompt_tokens or 0 for row in answered), default=0)
    return Speeds(
        decode_tps=median((row.reply.decode_tps for row in answered), digits=1),
        cold_prefill_tps=median((reply.prefill_tps for reply in cold), digits=1),
        cold_ttft_ms=median((reply.ttft_ms for reply in cold), digits=1),
        warm_ttft_ms=median((reply.ttft_ms for reply in warm), digits=1),
        warm_cache_ratio=median(warm_ratios, digits=4),
        overall_cache_ratio=round(total_cached / total_prompt, 4) if total_prompt else None,
        cache_gap_tokens=median(warm_gaps),
        longest_prompt_tokens=longest_prompt or None,
    )


def count_correct(rows: Iterable[Row]) -> int:
    return sum(row.score == "correct" for row in rows)


def _eval_result(suite: Suite, cases: dict[str, Case], rows: Sequence[Row], too_long: list[str]) -> EvalResult:
    correct = count_correct(rows)
    on_whole_documents = [row for row in rows if row.mode == "full"]
    on_sections = [row for row in rows if row.mode == "section"]
    missed = [row for row in rows if row.score != "correct"]
    return EvalResult(
        **asdict(speeds_of_rows(rows)),
        suite=suite.name,
        corpus=suite.corpus,
        items=len(rows),
        correct=correct,
        accuracy=round(correct / len(rows), 4),
        interval=wilson_interval(correct, len(rows)),
        full=len(on_whole_documents),
        full_correct=count_correct(on_whole_documents),
        section=len(on_sections),
        section_correct=count_correct(on_sections),
        too_long=too_long,
        truncated=sum(row.truncated for row in rows),
        errors=sum(row.reply.error is not None for row in rows),
        scale_errors=sum(row.score == "scale_error" for row in rows),
        misses=[row.id for row in missed],
        failures=[Miss.of(cases[row.id], row) for row in missed if row.id in cases],
        wall_s=round(sum(row.reply.e2e_ms or 0 for row in rows) / 1000, 1),
    )


def _describe_answer(row: Row) -> str:
    if row.reply.error:
        return f"an error: {row.reply.error}"
    answer = "no answer"
    if row.value is not None:
        answer = quoted(str(row.value), _SHOWN_CHARACTERS)
    if row.truncated:
        answer += ", cut off by max_tokens"
    return answer
