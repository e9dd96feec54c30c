"""What every check works with.

A check reads the Evidence, which holds the launch's Claims and all that the server has said, and returns a Finding.
A check that has questions of its own sends them through the Asker.
"""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts, render_prompt
from orchestrator.endpoint.reply import Exchange, Message, Reply
from orchestrator.measure.clients.result import Examination
from orchestrator.measure.fidelity import Fidelity
from orchestrator.measure.gate.result import WHOLE_GATE, Scope, Status
from orchestrator.measure.suites.recall import DEPTHS
from orchestrator.measure.suites.suite import Miss, Row, Scorer, request_fields, short_reply_tokens, speeds_of_rows
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings, Kind, Switch
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import append_row
from orchestrator.units import format_figure

_FEWEST_TOKENS_TO_TIME_WHOLE = 100


class Claims(Struct, frozen=True, kw_only=True):
    """Claims are what the launch declared and what its log showed. A server at a bare URL claims almost nothing."""

    kind: Kind = "chat"
    reasoning: Switch = "auto"
    reasoning_budget: int | None = None
    ctx_per_slot: int | None = None
    slots: int | None = None
    hosted: bool = False
    model_path: str | None = None
    template_file: str | None = None
    template_text: str | None = None
    gpu_layers: int | None = None
    layers_offloaded: int | None = None
    layers_total: int | None = None
    uses_gpu: bool | None = None
    reread_tokens: int | None = None  # how much of a cached prompt this set-up reads again when it is healthy
    memory_floor_mib: int | None = None
    expects_gpu: bool = False  # even with no `gpu_layers`
    span_tokens: int | None = None  # the ubatch or the sliding window, whichever is longer
    configuration: dict[str, str] = {}  # the set-up in named parts
    # The fastest decoding that the memory's bandwidth allows, and what reading one cached token adds to each step.
    decode_ceiling_tps: float | None = None
    cached_token_s: float = 0
    # Advice is written from these.
    entry: str | None = None
    engine: str | None = None  # its name in the registry
    engine_lists_builds: bool = False  # whether `bisect` can find its builds without a list
    flags: list[str] = []  # each with its value
    kv_types: tuple[str, ...] = ()
    quant: str | None = None
    speculates: bool = False
    is_overridden: bool = False  # by --set

    @property
    def is_launched(self) -> bool:
        """Return True if we launched the server and so know its set-up, and False for a server at a URL."""
        return self.model_path is not None


class Trouble(Enum):
    """These are the faults whose fix depends on the set-up and on the other checks. `advice` works it out."""

    NO_CACHE_COUNTS = auto()
    NO_REUSE = auto()
    FALSE_COUNTS = auto()
    PROMPT_CUT = auto()
    LEAKED_MARKUP = auto()
    LOST_TURNS = auto()
    TOOLS_NOT_TAKEN = auto()
    CALL_NOT_PARSED = auto()
    CALL_DIFFERS = auto()  # it works streamed or plain, so the flags and the template are sound
    CROSSED_REQUESTS = auto()
    CHANGED_TEXT = auto()
    STREAM_DIFFERS = auto()
    RAW_TOKENS = auto()
    NOISE = auto()
    LOST_CODES = auto()
    SLOW = auto()
    BUDGET_IGNORED = auto()


class Finding(Struct, frozen=True):
    """A Finding is what one check concluded, before the settings waive or require that check."""

    status: Status
    detail: str
    fix: str | Trouble | None = None


NOT_REACHED = Finding("skipped", "not reached")
NOTHING_ANSWERED = Finding("skipped", "no item was answered")


class LongAnswer(Struct, frozen=True):
    """This holds the reply to a request to count."""

    goal: int  # the number to count to
    reply: Reply
    right_tokens: int | None  # how long the count is, up to its first mistake


class Reading(Struct, kw_only=True):
    """A Reading is one document, and all that was asked about it."""

    name: str
    text: str
    sent_tokens: int | None  # by the server's tokenizer, without the question and the template
    rows: list[Row] = []  # the items, which are the questions about its figures
    recall_rows: list[Row] = []  # the questions about the codes that were planted in it
    question_lengths: dict[str, int] = {}  # in characters, by the row's id
    found_at: dict[str, bool] = {}  # for each depth that was asked about, whether its code came back
    long_answer: LongAnswer | None = None  # only the longest document gets one

    @property
    def all_rows(self) -> list[Row]:
        return self.rows + self.recall_rows

    @property
    def answered(self) -> list[Row]:
        """Return the rows of either kind whose requests succeeded."""
        return [row for row in self.all_rows if not row.reply.error]

    @property
    def prompt_tokens(self) -> int | None:
        """Return the length of the longest prompt about this document, as the server reported it."""
        return _largest_count(row.reply.prompt_tokens for row in self.answered)

    @property
    def decode_tps(self) -> float | None:
        """Return the median speed at which its questions were answered, or that of the long answer if it was slower.

        The long answer is timed whole, less the usual wait for a first token, so a buffered stream cannot flatter it.
        """
        speeds = speeds_of_rows(self.all_rows)
        reply = self.long_answer.reply if self.long_answer else Reply()
        tokens = reply.completion_tokens or 0
        writing_ms = (reply.e2e_ms or 0) - (speeds.warm_ttft_ms or math.inf)
        if reply.error or tokens < _FEWEST_TOKENS_TO_TIME_WHOLE or writing_ms <= 0:
            return speeds.decode_tps
        return min(round(1000 * tokens / writing_ms, 1), speeds.decode_tps or math.inf)

    @property
    def lost_depths(self) -> list[str]:
        """Return the depths whose codes did not come back."""
        return [depth for depth, was_found in self.found_at.items() if not was_found]

    @property
    def was_recalled(self) -> bool:
        """Return True if the code at every depth was asked for, and came back."""
        return self.found_at.keys() == DEPTHS.keys() and not self.lost_depths

    @property
    def label(self) -> str:
        """Return the document's name with its length, as findings show it."""
        return f"{self.name} ({format_figure(self.prompt_tokens, ',')} tokens)"


class Evidence(Struct, kw_only=True):
    """The Evidence is all that one gate knows about a server. It grows as the gate asks its questions."""

    model: str
    claims: Claims = Claims()
    settings: GateSettings = GateSettings()
    scope: Scope = WHOLE_GATE
    facts: ServerFacts = ServerFacts()
    expected_items: int = 22
    readings: list[Reading] = []
    exchanges: list[Exchange] = []  # every request but the items
    findings: dict[str, Finding] = {}  # of the exercises that have run
    suite_cases: dict[str, bool] = {}  # whether each of the user's own cases was met, by its id
    suite_failures: list[Miss] = []
    clients: list[Examination] = []
    fidelity: Fidelity | None = None
    stopped_early: str | None = None  # the reason
    is_complete: bool = False  # every question has been asked
    # One short prompt as the server renders it: by default, with thinking switched on, and with it switched off.
    rendered: str | None = None
    rendered_on: str | None = None
    rendered_off: str | None = None
    template_shows_tools: bool | None = None
    # The replies to 81 / 9, in the order in which they came.
    streamed_divisions: list[Reply] = []
    plain_divisions: list[Reply] = []
    is_one_token: dict[str, bool] = {}  # for each tag in a reply that the server's tokenizer was asked about
    longest_reasoning_tokens: int | None = None
    shared_opening_tokens: int = 0  # the system prompt, which even a cold prompt may find cached
    lowest_headroom_mib: float | None = None

    @property
    def division(self) -> Reply:
        """Return the last streamed reply to 81 / 9, or an empty one if it has not been asked."""
        return self.streamed_divisions[-1] if self.streamed_divisions else Reply()

    @property
    def has_thinking_switch(self) -> bool:
        """Return True if switching thinking on or off is seen to change the prompt."""
        return self.rendered_on != self.rendered_off

    @property
    def rows(self) -> list[Row]:
        """Return the items of every document."""
        rows = []
        for reading in self.readings:
            rows += reading.rows
        return rows

    @property
    def answered(self) -> list[Row]:
        """Return the items whose requests succeeded."""
        return [row for row in self.rows if not row.reply.error]

    @property
    def main_replies(self) -> list[Reply]:
        """Return the successful replies to the items and to 81 / 9."""
        return [row.reply for row in self.answered] + self.replies_for("dividend_echo")

    @property
    def all_replies(self) -> list[Reply]:
        """Return every successful reply."""
        replies = [row.reply for row in self.answered]
        return replies + [exchange.reply for exchange in self.exchanges if not exchange.reply.error]

    def replies_for(self, *checks: str) -> list[Reply]:
        """Return the successful replies to the requests that the named checks sent."""
        replies = [exchange.reply for exchange in self.exchanges if exchange.check in checks]
        return [reply for reply in replies if not reply.error]

    @property
    def longest_proven_tokens(self) -> int | None:
        """Return the length of the longest prompt in which the model found every code."""
        return _largest_count(reading.prompt_tokens for reading in self.readings if reading.was_recalled)

    @property
    def longest_answer_tokens(self) -> int | None:
        """Return the length of the long answer, up to its first mistake."""
        return _largest_count(reading.long_answer.right_tokens for reading in self.readings if reading.long_answer)

    def waives(self, check: str) -> bool:
        """Return True if the settings let a server fail this check: it is advisory, or its floor is zero."""
        if check in self.settings.require:
            return False
        return check in self.settings.advisory or check in self.settings.checks_with_no_floor


@dataclass(frozen=True)
class Asker:
    """The Asker is the gate's line to the server. It keeps a record of all that is said on it."""

    client: Client
    evidence: Evidence
    chance: random.Random
    progress: Progress
    folder: EntryFolder | None
    lowest_headroom_mib: Callable[[], float | None]

    def request(self, messages: list[Message], scorer: Scorer | None = None, **fields: Any) -> dict[str, Any]:
        """Build a short request, with the gate's settings and the entry's system prompt."""
        settings = self.evidence.settings
        max_tokens = short_reply_tokens(settings, self.evidence.facts.ctx_per_slot)
        request = request_fields(settings, max_tokens, scorer) | fields
        request["messages"] = self.client.endpoint.with_system_prompt(messages)
        return request

    @property
    def without_thinking(self) -> dict[str, Any]:
        """Return the request fields that turn thinking off.

        There are none for a template that ignores the switch, where they would only mislead the reasoning parser.
        """
        if not self.evidence.has_thinking_switch:
            return {}
        return {"chat_template_kwargs": {"enable_thinking": False}}

    def ask(self, check: str, messages: list[Message], scorer: Scorer | None = None, **fields: Any) -> Reply:
        """Build a short request for the named check, send it, and record the exchange."""
        return self.send(check, self.request(messages, scorer, **fields))

    def send(self, check: str, request: dict[str, Any]) -> Reply:
        """Send a request for the named check, and record the exchange."""
        reply = self.client.complete(request)
        self.keep(Exchange(check, request, reply))
        return reply

    def rendered(self, messages: list[Message], **fields: Any) -> str | None:
        """Return the prompt that these messages make, or None unless the server shows one with the user's words."""
        prompt = render_prompt(self.client, messages, **fields) or ""
        question = next(message["content"] for message in messages if message["role"] == "user")
        if question not in prompt:
            return None
        return prompt

    def keep(self, exchange: Exchange) -> None:
        """Add an exchange to the evidence, and to the run's gate-replies.jsonl."""
        self.evidence.exchanges.append(exchange)
        if self.folder:
            append_row(self.folder.gate_replies, exchange)

    def keep_about(self, check: str, reading: Reading, asked: dict[str, Any], reply: Reply) -> None:
        """Keep a question about a document, with the document's name in place of its text."""
        self.keep(Exchange(check, {"document": reading.name, **asked}, reply))

    def keep_item(self, row: Row) -> None:
        """Add an item to the run's gate-rows.jsonl."""
        if self.folder:
            append_row(self.folder.gate_rows, row)

    def label(self, doing: str) -> str:
        """Return the line of progress for something that the gate is doing."""
        return f"{self.evidence.model}: gate, {doing}"

    def working(self, doing: str, done: int | None = None, total: int | None = None) -> None:
        """Show what the gate is doing."""
        self.progress.working(self.label(doing), done, total)


def pass_if(condition: bool, detail: str, fix: str | Trouble | None = None) -> Finding:
    """Return a pass if the condition holds, and otherwise a failure that carries the fix."""
    if condition:
        return Finding("pass", detail)
    return Finding("fail", detail, fix)


def user_message(content: str) -> Message:
    return {"role": "user", "content": content}


def _largest_count(counts: Iterable[int | None]) -> int | None:
    """Return the largest of some token counts, or None if the server reported none."""
    return max((count for count in counts if count), default=None)
