"""What the gate is told about a server, and what it gathers from it."""

from msgspec import Struct

from orchestrator.endpoint.facts import ServerFacts
from orchestrator.endpoint.reply import Reply
from orchestrator.measure.gate.result import Status
from orchestrator.measure.suites.asking import Row
from orchestrator.registry.schema import GateSettings, Kind, Switch


class Claims(Struct, frozen=True, kw_only=True):
    """What the launch declared and its log showed. A server behind a bare URL claims almost nothing."""

    kind: Kind = "chat"
    reasoning: Switch = "auto"
    reasoning_budget: int | None = None
    ctx_per_slot: int | None = None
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


class Evidence(Struct, kw_only=True):
    model: str
    claims: Claims = Claims()
    settings: GateSettings = GateSettings()
    facts: ServerFacts = ServerFacts()
    expected_items: int = 22
    rows: list[Row] = []
    stopped_early: str | None = None
    # One short prompt as the server renders it by default, with thinking asked on, and asked off.
    rendered: str | None = None
    rendered_on: str | None = None
    rendered_off: str | None = None
    division_streamed: Reply | None = None
    division_plain: Reply | None = None
    longest_reasoning_tokens: int | None = None
    shared_opening_tokens: int = 0  # the system prompt, which even a cold row may find cached
    lowest_headroom_mib: float | None = None

    @property
    def answered(self) -> list[Row]:
        return [row for row in self.rows if not row.reply.error]

    @property
    def replies(self) -> list[Reply]:
        """Every reply that arrived whole."""
        replies = (*(row.reply for row in self.rows), self.division_streamed, self.division_plain)
        return [reply for reply in replies if reply and not reply.error]


class Finding(Struct, frozen=True):
    """What one check found."""

    status: Status
    detail: str
    fix: str | None = None


NOTHING_ANSWERED = Finding("skipped", "no item was answered")


def pass_if(holds: bool, detail: str, fix: str | None = None) -> Finding:
    return Finding("pass", detail) if holds else Finding("fail", detail, fix)


def quoted(text: str, length: int = 60) -> str:
    return repr(text if len(text) <= length else f"{text[:length]}…")
