"""What every check works with.

A check reads the Evidence, which holds the launch's Claims and all that the server has said, and returns a Finding.
A check that has questions of its own sends them through the Asker.
"""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts, Software, render_prompt
from orchestrator.endpoint.reply import Exchange, Message, Reply
from orchestrator.measure.fidelity import Fidelity
from orchestrator.measure.gate.result import WHOLE_GATE, Scope, Status
from orchestrator.measure.suites.recall import DEPTHS
from orchestrator.measure.suites.suite import Miss, Row, Scorer, request_fields, short_reply_tokens
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings, Kind, Switch
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import append_row
from orchestrator.units import format_figure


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

    @property
    def is_launched(self) -> bool:
        """Return True if we launched the server and so know its set-up, and False for a server at a URL."""
        return self.model_path is not None


class Finding(Struct, frozen=True):
    """A Finding is what one check concluded, before the settings waive or require that check."""

    status: Status
    detail: str
    fix: str | None = None


NOT_REACHED = Finding("skipped", "not reached")
NOTHING_ANSWERED = Finding("skipped", "no item was answered")


class Reading(Struct, kw_only=True):
    """A Reading is one document, and all that was asked about it."""

    name: str
    sent_characters: int
    sent_tokens: int | None  # by the server's tokenizer, without the question and the template
    rows: list[Row] = []  # the items, which are the questions about its figures
    recall_rows: list[Row] = []  # the questions about the codes that were planted in it
    question_lengths: dict[str, int] = {}  # in characters, by the row's id
    found_at: dict[str, bool] = {}  # for each depth that was asked about, whether its code came back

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
    fidelity: Fidelity | None = None
    stopped_early: str | None = None  # the reason
    is_complete: bool = False  # every question has been asked
    # One short prompt as the server renders it: by default, with thinking switched on, and with it switched off.
    rendered: str | None = None
    rendered_on: str | None = None
    rendered_off: str | None = None
    # The replies to 81 / 9.
    division_streamed: Reply | None = None
    division_plain: Reply | None = None
    is_one_token: dict[str, bool] = {}  # for each tag in a reply that the server's tokenizer was asked about
    longest_reasoning_tokens: int | None = None
    shared_opening_tokens: int = 0  # the system prompt, which even a cold prompt may find cached
    lowest_headroom_mib: float | None = None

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
        replies = [row.reply for row in self.answered]
        for reply in (self.division_streamed, self.division_plain):
            if reply and not reply.error:
                replies.append(reply)
        return replies

    @property
    def all_replies(self) -> list[Reply]:
        """Return every successful reply. The replies to 81 / 9 come twice."""
        return self.main_replies + [exchange.reply for exchange in self.exchanges if not exchange.reply.error]

    def replies_for(self, *checks: str) -> list[Reply]:
        """Return the successful replies to the requests that the named checks sent."""
        replies = [exchange.reply for exchange in self.exchanges if exchange.check in checks]
        return [reply for reply in replies if not reply.error]

    @property
    def longest_proven_tokens(self) -> int | None:
        """Return the length of the longest prompt in which the model found every code."""
        return _largest_count(reading.prompt_tokens for reading in self.readings if reading.was_recalled)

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


class Trouble(Enum):
    """These are the faults whose fix depends on the kind of server."""

    NO_CACHE_COUNTS = auto()
    NO_REUSE = auto()
    LEAKED_MARKUP = auto()
    PROMPT_CUT = auto()
    TOOLS = auto()
    CROSSED_REQUESTS = auto()


_HOSTED_API = "hosted"
_ANY_SERVER = "any"
_FIXES: dict[Trouble, dict[str, str]] = {
    Trouble.NO_CACHE_COUNTS: {
        Software.VLLM: "Start vLLM with --enable-prompt-tokens-details.",
        Software.SGLANG: "Start SGLang with --enable-cache-report.",
        Software.OLLAMA: "Ollama gives no counts. Raise --prompt-tokens, so that its cache can be timed.",
        Software.LM_STUDIO: "LM Studio gives no counts. Raise --prompt-tokens, so that its cache can be timed.",
        _HOSTED_API: "This API may not report its cache. If that does not matter to you, add --advisory prompt_cache.",
        _ANY_SERVER: "Have the server report cached tokens, or raise --prompt-tokens, so that its cache can be timed.",
    },
    Trouble.NO_REUSE: {
        Software.LLAMA_CPP: "Remove any --no-cache-prompt, then try a newer pin: some builds cannot cache some models.",
        Software.VLLM: "Remove any --no-enable-prefix-caching, then try a newer pin.",
        Software.SGLANG: "Remove any --disable-radix-cache.",
        _HOSTED_API: "This API does not cache such prompts. If you can accept that, add --advisory prompt_cache.",
        _ANY_SERVER: "Check that prompt caching is on and that nothing else uses the server, then try a newer version.",
    },
    Trouble.LEAKED_MARKUP: {
        Software.LLAMA_CPP: 'Set reasoning_format = "deepseek", and check that the template is this model\'s.',
        Software.VLLM: "Set this model's reasoning_parser, and check that the template is its own.",
        Software.SGLANG: "Start SGLang with this model's --reasoning-parser.",
        Software.OLLAMA: "Check the TEMPLATE and the stop words in the model's Modelfile.",
        Software.LM_STUDIO: "Have LM Studio separate reasoning_content from content, in its developer settings.",
        _ANY_SERVER: "Check the server's reasoning parser and its template.",
    },
    Trouble.PROMPT_CUT: {
        Software.VLLM: "Look for truncate_prompt_tokens, or a proxy that shortens prompts.",
        Software.SGLANG: "Remove --allow-auto-truncate, and raise --context-length.",
        Software.OLLAMA: "Ollama cuts a prompt to its context: raise OLLAMA_CONTEXT_LENGTH, or the model's num_ctx.",
        Software.LM_STUDIO: "Raise the model's context length, and have it stop at the limit when it overflows.",
        _ANY_SERVER: "Raise the server's context, and look for a proxy that shortens prompts.",
    },
    Trouble.TOOLS: {
        Software.LLAMA_CPP: "Use --jinja with a template that has this model's tool format, then try a newer pin.",
        Software.VLLM: "Start vLLM with --enable-auto-tool-choice and this model's --tool-call-parser.",
        Software.SGLANG: "Start SGLang with this model's --tool-call-parser.",
        Software.OLLAMA: "Check that the model's Modelfile has a TEMPLATE with tools.",
        _ANY_SERVER: "Check the server's tool parser and its template.",
    },
    Trouble.CROSSED_REQUESTS: {
        Software.LLAMA_CPP: "Set n_parallel = 1, or try another pin or back end.",
        Software.VLLM: "Set n_parallel = 1, or try another pin or attention back end.",
        Software.SGLANG: "Start SGLang with --max-running-requests 1, or try another version.",
        Software.OLLAMA: "Set OLLAMA_NUM_PARALLEL=1, or try another version.",
        _ANY_SERVER: "Set the server to take one request at a time, or try another version of it.",
    },
}


def fix_for(trouble: Trouble, evidence: Evidence) -> str:
    """Return the advice for a fault, in the terms of the kind of server that is being gated."""
    server = evidence.facts.software or _ANY_SERVER
    if evidence.claims.hosted:
        server = _HOSTED_API
    fixes = _FIXES[trouble]
    return fixes.get(server, fixes[_ANY_SERVER])


def pass_if(condition: bool, detail: str, fix: str | None = None) -> Finding:
    """Return a pass if the condition holds, and otherwise a failure that carries the fix."""
    if condition:
        return Finding("pass", detail)
    return Finding("fail", detail, fix)


def user_message(content: str) -> Message:
    return {"role": "user", "content": content}


def _largest_count(counts: Iterable[int | None]) -> int | None:
    """Return the largest of some token counts, or None if the server reported none."""
    return max((count for count in counts if count), default=None)
