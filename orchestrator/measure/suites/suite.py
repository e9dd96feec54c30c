"""What a suite is made of: documents, the cases asked of each, and the scorers that judge the replies.

Ask one case, and score the reply.

What to show while a server reads a long prompt.

Speed and cache figures over a suite's rows. Each is None when the rows do not give it.

A whole suite, asked document by document so that each is read once.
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
from orchestrator.endpoint.facts import ServerFacts, Software, read_facts, require_access
from orchestrator.endpoint.reply import Reply
from orchestrator.endpoint.stream import Prefill
from orchestrator.errors import Failure, Refused
from orchestrator.files import quoted
from orchestrator.measure.statistics import median, wilson_interval
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings
from orchestrator.runs.records import append_row, read_rows, write_rows
from orchestrator.units import format_seconds

Score = Literal["correct", "scale_error", "wrong", "no_number"]  # the last means that no answer could be read
Mode = Literal["full", "section", "too_long"]  # how much of a document fits the server's context


class Scorer(Protocol):
    @property
    def schema(self) -> dict[str, Any] | None:
        """What `gate.json_schema` holds an answer to."""

    def read(self, reply: Reply) -> float | str | None:
        """The answer in a reply, if it has one."""

    def score(self, reply: Reply, expected: Any) -> Score:
        """Asked only of a reply that has an answer."""


class Case(Struct, frozen=True, kw_only=True):
    id: str  # the same in every run, so that a run can be resumed
    label: str  # shown while it is asked
    question: str
    expected: float | str
    scorer: Scorer
    request: dict[str, Any] = {}  # fields of its own, which win over the usual ones


def fresh_line(chance: random.Random | None = None) -> str:
    return f"{(chance or random.SystemRandom()).randrange(10**8):08}"


class Document(Struct, frozen=True, kw_only=True):
    """A text that several cases share. The first of them reads it cold, and the rest should find it cached."""

    name: str
    text: str
    cases: list[Case]
    max_tokens: int
    mode: Mode = "full"
    first_line: str = field(default_factory=fresh_line)  # new in each run, so that no earlier run has cached it

    def prompt(self, case: Case) -> str:
        return f"{self.first_line}\n{self.text}\n\n{case.question}"


class Suite(ABC):
    """A set of documents with cases. `for_gate` asks for the short selection that the gate uses, and not all."""

    name: ClassVar[str]  # what cards call a run of the whole suite

    def __init__(self, settings: GateSettings) -> None:
        self.settings = settings

    @property
    def corpus(self) -> str:
        """Where its documents come from, which every result names."""
        return self.settings.corpus

    def fetch(self, progress: Progress, *, for_gate: bool) -> None:  # noqa: B027 - most suites need nothing
        """Get whatever it needs from elsewhere. This runs before the load, so that a failure costs none."""

    @abstractmethod
    def documents(self, client: Client, context: int | None, progress: Progress, *, for_gate: bool) -> list[Document]:
        """Its documents, sized for a server that gives a request `context` tokens."""


SEED = 42
_SHOWN_CHARACTERS = 200


class Row(Struct, frozen=True, kw_only=True):
    """One case, asked and scored. `warm` marks a later question on the same document."""

    id: str
    corpus: str
    mode: Mode
    warm: bool
    expected: float | str
    value: float | str | None
    score: Score
    reply: Reply

    @property
    def truncated(self) -> bool:
        return self.reply.is_cut_off


class Miss(Struct, frozen=True):
    """A case that was not answered as expected, in words."""

    id: str
    asked: str
    expected: str
    came: str

    @classmethod
    def of(cls, case: Case, row: Row) -> "Miss":
        came = quoted(str(row.value), _SHOWN_CHARACTERS) if row.value is not None else "no answer"
        if row.reply.error:
            came = f"an error: {row.reply.error}"
        elif row.truncated:
            came += ", cut off by max_tokens"
        return cls(case.id, quoted(case.question), str(case.expected), came)

    def __str__(self) -> str:
        return f"{self.id}: {self.asked}\n  expected {self.expected}\n  got {self.came}"


def json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The request field that holds a reply to a schema."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def short_reply_tokens(settings: GateSettings, context: int | None) -> int:
    """The limit on the reply to a one-line prompt, which leaves half of a small context free."""
    return min(settings.max_tokens, context // 2) if context else settings.max_tokens


def request_fields(settings: GateSettings, max_tokens: int, scorer: Scorer | None = None) -> dict[str, Any]:
    fields = {"temperature": 0, "seed": SEED, "max_tokens": max_tokens}
    if settings.json_schema and scorer and scorer.schema:
        return fields | json_schema(scorer.schema)
    return fields


def ask(
    client: Client,
    document: Document,
    case: Case,
    settings: GateSettings,
    *,
    warm: bool,
    on_prefill: Callable[[Prefill], None] | None = None,
) -> Row:
    fields = request_fields(settings, document.max_tokens, case.scorer)
    fields["messages"] = client.endpoint.messages(document.prompt(case))
    reply = client.complete(fields | case.request, on_prefill)
    answer = None if reply.error else case.scorer.read(reply)
    return Row(
        id=case.id,
        corpus=settings.corpus,
        mode=document.mode,
        warm=warm,
        expected=case.expected,
        value=answer,
        score="no_number" if answer is None else case.scorer.score(reply, case.expected),
        reply=reply,
    )


_TOKENS_TO_TIME = 200  # a shorter prompt's time is mostly overhead


def show_reading(
    progress: Progress, label: str, facts: ServerFacts, tokens: int | None, earlier: Iterable[Reply]
) -> Callable[[Prefill], None] | None:
    """Announce a cold prompt. For a server that reports how far it has read, returns what shows its reports."""
    text = f"{label}: reading the document"
    timed = [reply for reply in earlier if reply.prefill_tps and reply.read_tokens >= _TOKENS_TO_TIME]
    if tokens and timed:
        speed = max(timed, key=lambda reply: reply.read_tokens).prefill_tps or 1
        text = f"{label}: reading {tokens:,} tokens, about {format_seconds(tokens / speed)} at the speed so far"
    progress.working(text)
    if facts.software is not Software.LLAMA_CPP:
        return None

    def show(prefill: Prefill) -> None:
        read, unread = prefill.processed - prefill.cache, prefill.total - prefill.processed
        if read > 0 and unread >= 0:
            left = format_seconds(unread * prefill.time_ms / read / 1000)
            done = f"{prefill.processed:,} of {prefill.total:,} tokens read, about {left} left"
            progress.working(f"{label}: {done}", prefill.processed, prefill.total)

    return show


class Speeds(Struct, frozen=True, kw_only=True):
    """Speed and cache figures. All are medians, except the overall ratio and the longest prompt."""

    decode_tps: float | None
    cold_prefill_tps: float | None
    cold_ttft_ms: float | None
    warm_ttft_ms: float | None
    warm_cache_ratio: float | None
    overall_cache_ratio: float | None
    cache_gap_tokens: float | None
    longest_prompt_tokens: int | None


def speeds(rows: Sequence[Row]) -> Speeds:
    answered = [row for row in rows if not row.reply.error]
    cold = [row.reply for row in answered if not row.warm]
    warm = [row.reply for row in answered if row.warm]
    counted = [
        (row.warm, row.reply.cached_tokens or 0, row.reply.prompt_tokens or 0)
        for row in answered
        if row.reply.cached_share is not None
    ]
    prompt_tokens = sum(prompt for _, _, prompt in counted)
    return Speeds(
        decode_tps=median((row.reply.decode_tps for row in answered), 1),
        cold_prefill_tps=median((reply.prefill_tps for reply in cold), 1),
        cold_ttft_ms=median((reply.ttft_ms for reply in cold), 1),
        warm_ttft_ms=median((reply.ttft_ms for reply in warm), 1),
        warm_cache_ratio=median((cached / prompt for is_warm, cached, prompt in counted if is_warm), 4),
        overall_cache_ratio=round(sum(cached for _, cached, _ in counted) / prompt_tokens, 4) if counted else None,
        cache_gap_tokens=median(prompt - cached for is_warm, cached, prompt in counted if is_warm),
        longest_prompt_tokens=max((row.reply.prompt_tokens or 0 for row in answered), default=0) or None,
    )


class EvalResult(Speeds, frozen=True, kw_only=True):
    """A whole suite's score. `wall_s` sums the requests, so resuming a run does not change it."""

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
    misses: list[str]
    failures: list[Miss] = []  # the misses, in words
    wall_s: float


def run_suite(client: Client, suite: Suite, rows_path: Path, progress: Progress) -> EvalResult:
    """Ask every case. Rows already in `rows_path` are kept, unless they ended in an error."""
    rows = {row.id: row for row in read_rows(rows_path, Row) if not row.reply.error}
    write_rows(rows_path, list(rows.values()))
    facts = read_facts(client)
    documents = suite.documents(client, facts.ctx_per_slot, progress, for_gate=False)
    too_long = [document.name for document in documents if document.mode == "too_long"]
    for name in too_long:
        progress.warn(f"not even the shortest form of {name} fits the context, so it is left out")
    documents = [document for document in documents if document.mode != "too_long"]
    cases = {case.id: case for document in documents for case in document.cases}
    for document in documents:
        unasked = [case for case in document.cases if case.id not in rows]
        for position, case in enumerate(unasked):
            label, on_prefill = f"{client.endpoint.model}: eval, {case.label}", None
            if position == 0 and document.text:
                on_prefill = show_reading(progress, label, facts, None, [])
            else:
                progress.working(label, len(rows), len(cases))
            row = rows[case.id] = ask(client, document, case, suite.settings, warm=position > 0, on_prefill=on_prefill)
            require_access(client.endpoint, row.reply.http_status)
            append_row(rows_path, row)
            if row.reply.server_is_gone:
                message = f"The server stopped answering at {row.id}."
                hint = "Run the same command with --resume; the answers so far are kept."
                raise Failure(Cause.REQUEST_FAILED, message, hint, said=row.reply.error)
    if not rows:
        raise Refused(Cause.CONTEXT_TOO_SMALL, "No document fits this server's context.", "Raise ctx_size.")
    return summarise(suite, cases, list(rows.values()), too_long)


def summarise(suite: Suite, cases: dict[str, Case], rows: Sequence[Row], too_long: list[str]) -> EvalResult:
    right = [row for row in rows if row.score == "correct"]
    return EvalResult(
        **asdict(speeds(rows)),
        suite=suite.name,
        corpus=suite.corpus,
        items=len(rows),
        correct=len(right),
        accuracy=round(len(right) / len(rows), 4),
        interval=wilson_interval(len(right), len(rows)),
        full=sum(row.mode == "full" for row in rows),
        full_correct=sum(row.mode == "full" for row in right),
        section=sum(row.mode == "section" for row in rows),
        section_correct=sum(row.mode == "section" for row in right),
        too_long=too_long,
        truncated=sum(row.truncated for row in rows),
        errors=sum(row.reply.error is not None for row in rows),
        scale_errors=sum(row.score == "scale_error" for row in rows),
        misses=[row.id for row in rows if row.score != "correct"],
        failures=[Miss.of(cases[row.id], row) for row in rows if row.score != "correct" and row.id in cases],
        wall_s=round(sum(row.reply.e2e_ms or 0 for row in rows) / 1000, 1),
    )
