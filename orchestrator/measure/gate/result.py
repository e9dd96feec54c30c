"""The stored result of a gate, and the scope that says how much of the gate is run."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.measure.clients.result import ClientVerdict, Examination, ProblemKind
from orchestrator.measure.fidelity import Fidelity
from orchestrator.measure.suites.suite import Document, Miss, Speeds
from orchestrator.registry.schema import GateSettings
from orchestrator.units import format_figure

# A gate can pass without proving these.
_CHECKS_OF_USES = ("exact_text", "multi_turn", "isolation", "tool_calls", "fidelity", "long_answer")
_SCREENING_ITEMS = 4  # one cold and three warm, which the cache's checks need

Status = Literal["pass", "fail", "warn", "unknown", "skipped"]


class Check(Struct, frozen=True, kw_only=True):
    """A Check is the outcome of one named part of the gate."""

    name: str
    status: Status
    detail: str
    fix: str | None = None
    advisory: bool = False

    @property
    def blocks(self) -> bool:
        """Return True if this check keeps the gate from passing."""
        return self.status in ("fail", "unknown")


class DocumentResult(Struct, frozen=True, kw_only=True):
    """This holds how the server did on one long document."""

    name: str
    sent_tokens: int | None  # of its text, by the server's tokenizer
    prompt_tokens: int | None  # as the server reported them
    items: int
    correct: int
    recalled: dict[str, bool]  # whether the code at each depth came back
    decode_tps: float | None = None


class GateResult(Speeds, frozen=True, kw_only=True):
    """A GateResult is what one gate concluded about a server.

    Its `longest_prompt_tokens` counts only a document whose codes were all recalled.
    """

    passed: bool
    model: str
    corpus: str
    items: int
    expected_items: int
    correct: int
    longest_answer_tokens: int | None = None  # how much of the long answer was right
    checks: list[Check]
    documents: list[DocumentResult] = []
    suite_cases: dict[str, bool] = {}  # whether each of the user's own cases was met, by its id
    suite_failures: list[Miss] = []
    clients: list[Examination] = []
    fidelity: Fidelity | None = None
    gpu_clock_mhz: float | None = None  # the highest that was seen
    settings: GateSettings
    stopped_early: str | None  # the reason
    refused_fields: list[str] = []  # request fields that the server does not take, and that were left out or renamed
    reused_from: str | None = None  # the earlier run that this result was taken from
    wall_s: float

    @property
    def blockers(self) -> list[str]:
        """Return the names of the checks that kept the gate from passing."""
        return [check.name for check in self.checks if check.blocks]

    @property
    def causes(self) -> list[str]:
        """Return the blockers, but leave out `all_answered` if another check stopped the gate early."""
        others = [name for name in self.blockers if name != "all_answered"]
        return others or self.blockers

    @property
    def passed_checks(self) -> set[str]:
        return {check.name for check in self.checks if check.status == "pass"}

    @property
    def proven_answer_tokens(self) -> int | None:
        """Return the length of the longest answer proven. A model that tired has proven what it wrote until then."""
        if "long_answer" in self.blockers + self.waived:
            return None
        return self.longest_answer_tokens

    @property
    def proven(self) -> list[str]:
        """Return, in words, what the server was seen to do."""
        passed = self.passed_checks - set(self.waived)
        if not self.longest_prompt_tokens:  # recall may pass with a lost code, and then it proves no document
            passed.discard("recall")
        if self.proven_answer_tokens:
            passed.add("long_answer")
        proofs = {
            "recall": f"recall at {format_figure(self.longest_prompt_tokens, ',')} tokens",
            "long_answer": "a long answer",
            "exact_text": "exact text",
            "prompt_cache": "the prompt cache",
            "multi_turn": "conversations",
            "isolation": "parallel requests",
            "tool_calls": "tool calls",
            "fidelity": "fidelity",
            "suite": "your cases",
            "accuracy": "accuracy",
        }
        if self.proven_answer_tokens:
            proofs["long_answer"] = f"an answer of {self.proven_answer_tokens:,} tokens"
        if not all(self.suite_cases.values()):
            proofs["suite"] = f"{sum(self.suite_cases.values())} of your {len(self.suite_cases)} cases"
        if self.fidelity:
            proofs["fidelity"] = f"fidelity to {self.fidelity.deepest:,} tokens"
        return [proof for name, proof in proofs.items() if name in passed] + self._proven_clients()

    def _proven_clients(self) -> list[str]:
        proofs = []
        for client in self.clients:
            kinds = {problem.kind for problem in client.problems}
            if client.verdict is ClientVerdict.WORKS:
                proofs.append(f"the client {client.name}")
            elif client.verdict is ClientVerdict.DEGRADED and kinds == {ProblemKind.DROPPED_TOOL}:
                proofs.append(f"the client {client.name} without its optional tools")
        return proofs

    @property
    def waived(self) -> list[str]:
        """Return the checks that only warned because they are advisory, or that passed a floor of 0."""
        advisory = [check.name for check in self.checks if check.advisory and check.status == "warn"]
        without_floor = [name for name in self.settings.checks_with_no_floor if name in self.passed_checks]
        return advisory + without_floor

    @property
    def untested(self) -> list[str]:
        """Return the checks for uses of the server that this gate neither proved nor disproved."""
        undecided = [check.name for check in self.checks if check.status in ("skipped", "warn")]
        if self.proven_answer_tokens and "long_answer" in undecided:
            undecided.remove("long_answer")
        return [name for name in undecided if name in _CHECKS_OF_USES and name not in self.waived]

    @property
    def notable_checks(self) -> list[Check]:
        """Return the checks that blocked or warned."""
        return [check for check in self.checks if check.blocks or check.status == "warn"]


class Scope(Struct, frozen=True):
    """A Scope says which exercises and documents a gate asks. The short checks are always run.

    A gate of less than the whole scope only screens a server, and does not vouch for it.
    """

    exercises: tuple[str, ...] | None = None  # None means all of them
    documents: Literal["all", "longest", "none"] = "all"

    def has(self, exercise: str) -> bool:
        """Return True if the named exercise is to be run."""
        return self.exercises is None or exercise in self.exercises

    def select(self, documents: list[Document]) -> list[Document]:
        """Return the documents to ask about: all of them, or the longest that fits, with only its first few items."""
        longest = longest_of(documents)
        if self.documents == "all" or longest is None:
            return documents
        return [replace(longest, cases=longest.cases[:_SCREENING_ITEMS])]


def longest_of(documents: list[Document]) -> Document | None:
    """Return the longest of the documents that fit the context, or else the longest of all."""
    fitting = [document for document in documents if document.mode != "too_long"]
    return max(fitting or documents, key=lambda document: len(document.text), default=None)


WHOLE_GATE = Scope()
SCREENING_GATE = Scope(documents="longest")
