"""What a suite is made of: documents, the cases asked of each, and the scorers that judge the replies."""

import secrets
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
    schema: dict[str, Any]  # what `gate.json_schema` holds an answer to

    def read(self, reply: Reply) -> float | str | None:
        """The answer in a finished reply, if it has one."""

    def score(self, answer: Any, expected: Any) -> Score: ...


class Case(Struct, frozen=True, kw_only=True):
    id: str  # the same in every run, so that a run can be resumed
    label: str  # shown while it is asked
    question: str
    expected: float | str
    scorer: Scorer


def fresh_line() -> str:
    return f"{secrets.randbelow(10**8):08}"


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

    def fetch(self, progress: Progress, *, for_gate: bool) -> None:  # noqa: B027 - most suites need nothing
        """Get whatever it needs from elsewhere. This runs before the load, so that a failure costs none."""

    @abstractmethod
    def documents(self, client: Client, context: int | None, progress: Progress, *, for_gate: bool) -> list[Document]:
        """Its documents, sized for a server that gives a request `context` tokens."""
