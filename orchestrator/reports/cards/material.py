"""What a card is drawn from: what each entry did in each run, as plain text and figures.

These records are kept in the card's log, so a card stays the same in a clone and after its runs are pruned.
"""

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.registry.schema import NOTHINK
from orchestrator.reports.cards.verdict_log import GateVerdict, Record, Standing
from orchestrator.runs.records import fingerprint
from orchestrator.serving.setup import Setup
from orchestrator.weights.read import Identity

NOTHING = "–"


class ResultRow(Struct, frozen=True, omit_defaults=True):
    """A ResultRow is one step's row in a card's results table, with what is said of it below the table."""

    task: str
    result: str
    interval: str = NOTHING
    truncated: str = NOTHING
    decode: str = NOTHING
    cold_prefill: str = NOTHING
    wall_clock: str = NOTHING
    correct: int | None = None
    notes: list[str] = []
    misses: list[str] = []


class Depth(Struct, frozen=True):
    """This holds the speeds at one length of prompt."""

    prompt_tokens: int
    first_token_ms: float | None
    prefill_tps: float | None
    decode_tps: float | None


class Speed(Struct, frozen=True, omit_defaults=True):
    """A Speed is a decode speed that can be quoted, with how it was measured."""

    decode_tps: float
    source: str  # the task that it is from
    method: str
    rank: int  # a card quotes the highest, which is the most careful measurement
    drift: float | None = None
    remarks: list[str] = []  # whole sentences
    depths: list[Depth] = []
    report: str | None = None  # the hash of its report


class Contribution(Struct, frozen=True, omit_defaults=True):
    """A Contribution is what one step's result adds to a card."""

    summary: str | None = None  # for the terminal, and for the changelog if there is no `event`
    row: ResultRow | None = None
    event: str | None = None  # what happened, in a few words that are the same whenever it is repeated
    figures: list[str] = []  # they follow the event, and a long line keeps only the first
    speed: Speed | None = None
    gate: GateVerdict | None = None
    dimensions: list[tuple[str, str, str, str]] = []  # each one's name, status, finding and samples

    @property
    def kind(self) -> str:
        """Return what this has in common with a repeat of it."""
        event = self.event or self.summary or ""
        if self.row:
            return f"{self.row.task}: {event}"
        return event


class Serving(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This holds how an entry was served, or how it would be."""

    machine: str
    engine: str  # its name and version, for a reader
    setup: Setup
    identity: Identity | None = None
    settings: dict[str, str] = {}  # by label

    @property
    def key(self) -> str:
        """Return what two loads of one set-up have in common. The fit may choose other flags for the same entry."""
        setup = self.setup
        return fingerprint(self.machine, setup.pin, setup.contents, setup.files, setup.settings or setup.flags)


class CardEntry(Record, frozen=True, kw_only=True, tag="entry"):
    """A CardEntry is what one entry did in one run."""

    name: str
    run: str = ""  # the run's id, with a suffix if the run was resumed and ended again
    ended: str = ""  # as ISO 8601, in UTC
    is_finished: bool = True  # only a finished run gets its line in the changelog
    serving: Serving | None = None
    was_ready: bool = False
    contributions: list[Contribution] = []
    failure: Cause | None = None  # why the server did not load, or died
    remark: str | None = None  # an ending that is no verdict

    @property
    def run_id(self) -> str:
        return self.run.partition("+")[0]

    @property
    def date(self) -> str:
        return self.ended[:10]

    @property
    def setup_key(self) -> str | None:
        return self.serving.key if self.serving else None


class PlannedEntry(Record, frozen=True, kw_only=True, tag="plan"):
    """A PlannedEntry is what is known and predicted of an entry that has not been run."""

    name: str
    configuration: str  # as a verdict holds it
    serving: Serving
    prediction: str | None = None  # a clause that follows "it", or None if it has not been sized


class History(Struct, frozen=True):
    """A History is all that one card is drawn from."""

    entries: list[CardEntry]  # oldest first
    standings: list[Standing]
    plans: list[PlannedEntry] = []
    reports: dict[str, str] = {}  # the link to each report that lies beside the card, by the report's hash

    @property
    def identity(self) -> Identity | None:
        """Return what the model is, from its newest load or else from its plan."""
        servings = [*(plan.serving for plan in self.plans), *(entry.serving for entry in self.entries)]
        for serving in reversed(servings):
            if serving and serving.identity:
                return serving.identity
        return None

    def standing_of(self, name: str) -> Standing | None:
        for standing in self.standings:
            if standing.verdict.entry == name:
                return standing
        return None

    def has_passed(self, name: str) -> bool:
        standing = self.standing_of(name)
        return standing is not None and standing.verdict.passed

    def entry_behind(self, standing: Standing) -> CardEntry | None:
        """Return the record of the load that a verdict is about."""
        for entry in reversed(self.entries):
            if (entry.name, entry.run_id) == (standing.verdict.entry, standing.verdict.run_id):
                return entry
        return None

    def on_newest_setups(self) -> list[CardEntry]:
        """Return what each entry did with the set-up of its newest load, oldest first."""
        newest = {entry.name: entry.setup_key for entry in self.entries if entry.was_ready}
        return [entry for entry in self.entries if entry.was_ready and entry.setup_key == newest[entry.name]]

    def speed_to_quote(self, name: str | None = None) -> tuple[CardEntry, Speed] | None:
        """Return the most careful speed of one entry, or of either twin. One of an earlier set-up does not count."""
        candidates = []
        for entry in self.on_newest_setups():
            if name in (None, entry.name):
                candidates += [(entry, step.speed) for step in entry.contributions if step.speed]

        def merit(candidate: tuple[CardEntry, Speed]) -> tuple[bool, int, bool, str]:
            entry, speed = candidate
            return self.has_passed(entry.name), speed.rank, entry.name.endswith(NOTHINK), entry.ended

        return max(candidates, key=merit, default=None)
