"""What the gate is told about a server, and what it gathers from it."""

from msgspec import Struct

from orchestrator.endpoint.facts import ServerFacts
from orchestrator.endpoint.reply import Exchange, Reply
from orchestrator.measure.fidelity.result import Fidelity
from orchestrator.measure.gate.result import Status
from orchestrator.measure.gate.scope import WHOLE, Scope
from orchestrator.measure.suites.asking import Miss, Row
from orchestrator.measure.suites.recall import DEPTHS
from orchestrator.registry.schema import GateSettings, Kind, Switch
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
