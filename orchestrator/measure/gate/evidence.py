"""What the gate is told about a server, and what it gathers from it.

Fixes that depend on whose server it is.

The gate's line to the server, which keeps a record of all that is said on it.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts, Software, render_prompt
from orchestrator.endpoint.reply import Exchange, Message, Reply
from orchestrator.measure.fidelity import Fidelity
from orchestrator.measure.gate.result import WHOLE, Scope, Status
from orchestrator.measure.suites.recall import DEPTHS
from orchestrator.measure.suites.suite import Miss, Row, Scorer, request_fields, short_reply_tokens
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings, Kind, Switch
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import append_row
from orchestrator.units import figure


class Claims(Struct, frozen=True, kw_only=True):
    """What the launch declared and its log showed. A server behind a bare URL claims almost nothing."""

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
    reread_tokens: int | None = None
    memory_floor_mib: int | None = None
    expects_gpu: bool = False  # even with no `gpu_layers`
    span_tokens: int | None = None  # the ubatch or the sliding window, whichever is longer
    configuration: dict[str, str] = {}  # the launch in named parts


class Finding(Struct, frozen=True):
    """What one check found."""

    status: Status
    detail: str
    fix: str | None = None


class Reading(Struct, kw_only=True):
    """One document, and all that was asked about it."""

    name: str
    sent_characters: int
    sent_tokens: int | None  # by the server's tokenizer, without the question and the template
    rows: list[Row] = []
    recall_rows: list[Row] = []
    question_lengths: dict[str, int] = {}  # in characters, by the row's id
    found_at: dict[str, bool] = {}  # for each depth that was asked about, whether its code came back

    @property
    def answered(self) -> list[Row]:
        return [row for row in self.rows + self.recall_rows if not row.reply.error]

    @property
    def prompt_tokens(self) -> int | None:
        return max((row.reply.prompt_tokens or 0 for row in self.answered), default=0) or None

    @property
    def lost_depths(self) -> list[str]:
        return [depth for depth, found in self.found_at.items() if not found]

    @property
    def was_recalled(self) -> bool:
        return self.found_at.keys() == DEPTHS.keys() and not self.lost_depths

    @property
    def label(self) -> str:
        return f"{self.name} ({figure(self.prompt_tokens, ',')} tokens)"


class Evidence(Struct, kw_only=True):
    model: str
    claims: Claims = Claims()
    settings: GateSettings = GateSettings()
    scope: Scope = WHOLE
    facts: ServerFacts = ServerFacts()
    expected_items: int = 22
    readings: list[Reading] = []
    exchanges: list[Exchange] = []
    findings: dict[str, Finding] = {}  # of the checks that ask their own questions
    suite_failures: list[Miss] = []
    fidelity: Fidelity | None = None
    stopped_early: str | None = None
    is_complete: bool = False  # every question has been asked
    # One short prompt as the server renders it by default, with thinking asked on, and asked off.
    rendered: str | None = None
    rendered_on: str | None = None
    rendered_off: str | None = None
    division_streamed: Reply | None = None
    division_plain: Reply | None = None
    is_one_token: dict[str, bool] = {}  # for each tag in a reply that the server's tokenizer was asked about
    longest_reasoning_tokens: int | None = None
    shared_opening_tokens: int = 0  # the system prompt, which even a cold row may find cached
    lowest_headroom_mib: float | None = None

    @property
    def rows(self) -> list[Row]:
        return [row for reading in self.readings for row in reading.rows]

    @property
    def answered(self) -> list[Row]:
        return [row for row in self.rows if not row.reply.error]

    @property
    def replies(self) -> list[Reply]:
        """The replies to 81 / 9 and to the items that arrived whole."""
        replies = (*(row.reply for row in self.rows), self.division_streamed, self.division_plain)
        return [reply for reply in replies if reply and not reply.error]

    def replies_for(self, *checks: str) -> list[Reply]:
        """Those that these checks asked for, or that any did."""
        wanted = [exchange for exchange in self.exchanges if exchange.check in checks or not checks]
        return [exchange.reply for exchange in wanted if not exchange.reply.error]

    @property
    def replies_about_codes(self) -> list[Reply]:
        return self.replies_for("recall", "multi_turn", "isolation")

    @property
    def longest_proven_tokens(self) -> int | None:
        return max((reading.prompt_tokens or 0 for reading in self.readings if reading.was_recalled), default=0) or None

    def waives(self, check: str) -> bool:
        """Whether the settings let a server fail this check. A floor of zero does so too."""
        settings = self.settings
        return check not in settings.require and check in (*settings.advisory, *settings.checks_with_no_floor)


NOT_REACHED = Finding("skipped", "not reached")
NOTHING_ANSWERED = Finding("skipped", "no item was answered")


def pass_if(holds: bool, detail: str, fix: str | None = None) -> Finding:
    return Finding("pass", detail) if holds else Finding("fail", detail, fix)


class Trouble(Enum):
    NO_CACHE_COUNTS = auto()
    NO_REUSE = auto()
    LEAKED_MARKUP = auto()
    PROMPT_CUT = auto()
    TOOLS = auto()
    CROSSED_REQUESTS = auto()


_HOSTED, _ANY = "hosted", "any"
_FIXES: dict[Trouble, dict[str, str]] = {
    Trouble.NO_CACHE_COUNTS: {
        Software.VLLM: "Start vLLM with --enable-prompt-tokens-details.",
        Software.SGLANG: "Start SGLang with --enable-cache-report.",
        Software.OLLAMA: "Ollama gives no counts. Raise --prompt-tokens, so that its cache can be timed.",
        Software.LM_STUDIO: "LM Studio gives no counts. Raise --prompt-tokens, so that its cache can be timed.",
        _HOSTED: "This API may not report its cache. If that does not matter to you, add --advisory prompt_cache.",
        _ANY: "Have it report cached tokens, or raise --prompt-tokens, so that its cache can be timed.",
    },
    Trouble.NO_REUSE: {
        Software.LLAMA_CPP: "Take out any --no-cache-prompt, then try a newer pin: some cannot reuse a model's prefix.",
        Software.VLLM: "Take out any --no-enable-prefix-caching, then try a newer pin.",
        Software.SGLANG: "Take out any --disable-radix-cache.",
        _HOSTED: "This API does not cache such prompts. If that does not matter to you, add --advisory prompt_cache.",
        _ANY: "Check that prompt caching is on and that nothing else uses the server, then try a newer version of it.",
    },
    Trouble.LEAKED_MARKUP: {
        Software.LLAMA_CPP: 'Set reasoning_format = "deepseek", and check that the template is this model\'s.',
        Software.VLLM: "Set this model's reasoning_parser, and check that the template is its own.",
        Software.SGLANG: "Start SGLang with this model's --reasoning-parser.",
        Software.OLLAMA: "Check the TEMPLATE and the stop words in the model's Modelfile.",
        Software.LM_STUDIO: "Have LM Studio separate reasoning_content from content, in its developer settings.",
        _ANY: "Check the server's reasoning parser and its template.",
    },
    Trouble.PROMPT_CUT: {
        Software.VLLM: "Look for truncate_prompt_tokens, or a proxy that shortens prompts.",
        Software.SGLANG: "Take out --allow-auto-truncate, and raise --context-length.",
        Software.OLLAMA: "Ollama cuts a prompt to its context: raise OLLAMA_CONTEXT_LENGTH, or the model's num_ctx.",
        Software.LM_STUDIO: "Raise the model's context length, and have it stop at the limit when it overflows.",
        _ANY: "Raise the server's context, and look for a proxy that shortens prompts.",
    },
    Trouble.TOOLS: {
        Software.LLAMA_CPP: "Use --jinja with a template that has this model's tool format, then try a newer pin.",
        Software.VLLM: "Start vLLM with --enable-auto-tool-choice and this model's --tool-call-parser.",
        Software.SGLANG: "Start SGLang with this model's --tool-call-parser.",
        Software.OLLAMA: "Check that the model's Modelfile has a TEMPLATE with tools.",
        _ANY: "Check the server's tool parser and its template.",
    },
    Trouble.CROSSED_REQUESTS: {
        Software.LLAMA_CPP: "Set n_parallel = 1, or try another pin or back end.",
        Software.VLLM: "Set n_parallel = 1, or try another pin or attention back end.",
        Software.SGLANG: "Start SGLang with --max-running-requests 1, or try another version.",
        Software.OLLAMA: "Set OLLAMA_NUM_PARALLEL=1, or try another version.",
        _ANY: "Set the server to take one request at a time, or try another version of it.",
    },
}


def fix_for(trouble: Trouble, evidence: Evidence) -> str:
    fixes = _FIXES[trouble]
    whose = _HOSTED if evidence.claims.hosted else evidence.facts.software
    return fixes.get(whose or _ANY, fixes[_ANY])


@dataclass(frozen=True)
class Asker:
    client: Client
    evidence: Evidence
    chance: random.Random
    progress: Progress
    folder: EntryFolder | None
    lowest_headroom_mib: Callable[[], float | None]

    def request(self, messages: list[Message], scorer: Scorer | None = None, **fields: Any) -> dict[str, Any]:
        """A short request, with the gate's settings and the entry's system prompt."""
        settings = self.evidence.settings
        usual = request_fields(settings, short_reply_tokens(settings, self.evidence.facts.ctx_per_slot), scorer)
        return usual | fields | {"messages": self.client.endpoint.with_system_prompt(messages)}

    def ask(self, check: str, messages: list[Message], scorer: Scorer | None = None, **fields: Any) -> Reply:
        request = self.request(messages, scorer, **fields)
        reply = self.client.complete(request)
        self.keep(Exchange(check, request, reply))
        return reply

    def rendered(self, messages: list[Message], **fields: Any) -> str | None:
        """The prompt that these messages make. None unless the server shows it, with the user's words in it."""
        prompt = render_prompt(self.client, messages, **fields) or ""
        question = next(message["content"] for message in messages if message["role"] == "user")
        return prompt if question in prompt else None

    def keep(self, exchange: Exchange) -> None:
        self.evidence.exchanges.append(exchange)
        if self.folder:
            append_row(self.folder.gate_replies, exchange)

    def keep_item(self, row: Row) -> None:
        if self.folder:
            append_row(self.folder.gate_rows, row)

    def label(self, doing: str) -> str:
        return f"{self.evidence.model}: gate, {doing}"

    def working(self, doing: str, done: int | None = None, total: int | None = None) -> None:
        self.progress.working(self.label(doing), done, total)


def user(content: str) -> Message:
    return {"role": "user", "content": content}
