"""What a run is to do: its targets, and its steps with the options of each.

The plan is stored with the run, so that a resumed run does the same.
"""

from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from orchestrator.endpoint.reply import Endpoint
from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.gate.result import WHOLE_GATE, Scope
from orchestrator.measure.grid import Grid
from orchestrator.measure.handover import is_hosted
from orchestrator.measure.tuning import Goal
from orchestrator.registry.overrides import Overrides
from orchestrator.serving.start import StartOptions


class Verb(StrEnum):
    """These are the commands that make a run."""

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
    """A Remote is a server as it is seen over HTTP, with what we were told about it."""

    endpoint: Endpoint
    claims: Claims = Claims()
    hosted: bool = False
    speculative: str | None = None

    def for_measuring(self, *, spend: bool, self_hosted: bool, speculative: str | None = None) -> "Remote":
        """Return this server, marked as hosted or not. A hosted API is refused unless the user accepts its cost."""
        hosted = is_hosted(self.endpoint, spend=spend, self_hosted=self_hosted)
        return replace(self, hosted=hosted, speculative=speculative)


class Recording(Struct, frozen=True):
    """A Recording holds the options of the step that records a baseline."""

    file: str | None = None  # None is each entry's own file, which `loads_of` fills in
    depth: int | None = None
    overwrite: bool = False

    @property
    def path(self) -> Path:
        assert self.file is not None  # the plan of one load always names it
        return Path(self.file)


class Budget(Struct, frozen=True):
    """A Budget limits `trial --auto` to a number of loads, or to a time."""

    loads: int | None = None
    seconds: float | None = None


class Workload(Struct, frozen=True, kw_only=True):
    """A Workload is the requests that an experiment times. A field that is None is chosen to suit the entry."""

    goal: Goal = Goal.REQUEST
    lengths: tuple[int, ...] | None = None
    streams: int | None = None
    repeats: int = 3
    output_tokens: int = 128


class Trial(Struct, frozen=True, kw_only=True):
    """A Trial holds the options of `trial`. With a budget, the variants are chosen as the trial goes."""

    variants: list[Overrides] = []
    budget: Budget | None = None
    workload: Workload = Workload()
    every_entry: bool = False  # --all has chosen the plan's names


class Bisection(Struct, frozen=True, kw_only=True):
    """A Bisection holds the options of `bisect`."""

    good: str
    bad: str
    among: list[str] = []
    slower: float | None = None  # a build that loses more than this share of the good end's speed is bad
    workload: Workload = Workload()


class Request(Struct, frozen=True, kw_only=True):
    """A Request says what to work on, and how: entries by their names, or a server that someone else started."""

    names: list[str] = []
    remote: Remote | None = None
    overrides: Overrides = {}  # from --set. With any, the results are not the entry's own
    gate_overrides: dict[str, Any] = {}  # from the gate's own flags, such as --corpus
    ignore_gate: bool = False  # go on to the other steps though the gate has failed
    regate: bool = False  # gate a server again that has already passed
    start: StartOptions = StartOptions()

    def plan(self, verb: Verb, **steps: Any) -> "Plan":
        """Return the plan that carries out these steps on what was requested."""
        ignore_gate = self.ignore_gate or self.start.force
        if verb in (Verb.GATE, Verb.BASELINE):  # neither has any use without a gate that passed
            ignore_gate = False
        return Plan(**asdict(replace(self, ignore_gate=ignore_gate)), verb=verb, **steps)


class Plan(Request, frozen=True, kw_only=True):
    """A Plan is a request with its steps. Each step reads from its own fields whether it is wanted, and how."""

    verb: Verb

    gate: bool = False
    scope: Scope = WHOLE_GATE
    reuse_gate: bool = False  # a gate that this same process has passed may stand in for a new one

    eval: bool = False

    grid: Grid | None = None
    measure_drift: bool = True

    recording: Recording | None = None

    probe: list[str] = []

    trial: Trial | None = None
    apply: bool = False  # write the trial's winner to the registry
    bisect: Bisection | None = None

    @property
    def is_an_experiment(self) -> bool:
        return self.verb in (Verb.TRIAL, Verb.BISECT)

    @property
    def tries_every_entry(self) -> bool:
        return self.trial is not None and self.trial.every_entry

    @property
    def gate_sets_exit_code(self) -> bool:
        """Return True if a failed gate fails the run. It does for `smoke` even where the other steps go on."""
        return self.verb is Verb.SMOKE or not self.ignore_gate

    @property
    def entry_names(self) -> list[str]:
        """Return the names under which results are stored. A server at a URL goes by its model's id."""
        if self.remote:
            return [self.remote.endpoint.model]
        return self.names
