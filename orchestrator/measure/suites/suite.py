"""What a suite is made of: documents, the cases asked of each, and the scorers that judge the replies."""

import random
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, Protocol

from msgspec import Struct, field

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Reply
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings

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
