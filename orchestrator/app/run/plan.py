"""What a run is to do. It is stored with the run, so that a resumed one does the same."""

from enum import StrEnum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from orchestrator.endpoint.reply import Endpoint
from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.gate.result import WHOLE, Scope
from orchestrator.measure.grid import Grid
from orchestrator.measure.handover import is_hosted
from orchestrator.measure.tuning import Goal
from orchestrator.registry.overrides import Overrides
from orchestrator.serving.start import StartOptions


class Verb(StrEnum):
    """The use cases that make a run."""

    SMOKE = auto()
    GATE = auto()
    EVAL = auto()
    BENCH = auto()
    PROBE = auto()
    RUN = auto()
    BASELINE = auto()
    TRIAL = auto()
    BISECT = auto()


class Remote(Struct, frozen=True, kw_only=True):
    """A server as it is seen over HTTP, and what we were told of it."""

    endpoint: Endpoint
    claims: Claims = Claims()
    hosted: bool = False
    speculative: str | None = None

    def for_measuring(self, *, spend: bool, self_hosted: bool, speculative: str | None = None) -> "Remote":
        """Measuring a hosted API costs money, so that is refused unless the user accepts it."""
        hosted = is_hosted(self.endpoint, spend=spend, self_hosted=self_hosted)
        return replace(self, hosted=hosted, speculative=speculative)


class Recording(Struct, frozen=True):
    """A baseline that is to be made."""

    file: str
    depth: int | None = None
    overwrite: bool = False


class Budget(Struct, frozen=True):
    loads: int | None = None
    seconds: float | None = None


class Workload(Struct, frozen=True, kw_only=True):
    """What speeds are measured on. None is chosen to suit the entry."""

    goal: Goal = Goal.REQUEST
    lengths: tuple[int, ...] | None = None
    streams: int | None = None
    repeats: int = 3
    output_tokens: int = 128


class Trial(Struct, frozen=True, kw_only=True):
    """With a `budget`, the variants are chosen as the trial goes."""

    variants: list[Overrides] = []
    budget: Budget | None = None
    workload: Workload = Workload()


class Bisection(Struct, frozen=True, kw_only=True):
    good: str
    bad: str
    among: list[str] = []
    slower: float | None = None  # the share of its speed that a good build may not lose
    workload: Workload = Workload()


class Request(Struct, frozen=True, kw_only=True):
    """What to work on, and how: registry entries by name, or a server that someone else started."""

    names: list[str] = []
    remote: Remote | None = None
    overrides: Overrides = {}  # from --set. With any, the results are not the entry's own
    gate_overrides: dict[str, Any] = {}  # from the gate's own flags, such as --corpus
    ignore_gate: bool = False
    regate: bool = False  # gate a process again that has already passed
    start: StartOptions = StartOptions()

    def plan(self, verb: Verb, **steps: Any) -> "Plan":
        ignore_gate = verb not in (Verb.GATE, Verb.BASELINE) and (self.ignore_gate or self.start.force)
        return Plan(**asdict(replace(self, ignore_gate=ignore_gate)), verb=verb, **steps)


class Plan(Request, frozen=True, kw_only=True):
    """Targets × steps. Each step reads from the fields below whether it is wanted."""

    verb: Verb
    gate: bool = False
    eval: bool = False
    grid: Grid | None = None
    probe: list[str] = []
    recording: Recording | None = None
    scope: Scope = WHOLE
    trial: Trial | None = None
    apply: bool = False  # write the trial's winner to the registry
    bisect: Bisection | None = None

    @property
    def is_a_search(self) -> bool:
        return self.verb in (Verb.TRIAL, Verb.BISECT)

    @property
    def entry_names(self) -> list[str]:
        return [self.remote.endpoint.model] if self.remote else self.names
