"""What the gate concludes.

How much of the gate is asked. Anything less than the whole screens a server, and vouches for none.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.measure.fidelity import Fidelity
from orchestrator.measure.suites.suite import Document, Miss, Speeds
from orchestrator.registry.schema import GateSettings
from orchestrator.units import figure

Status = Literal["pass", "fail", "warn", "unknown", "skipped"]


class Check(Struct, frozen=True, kw_only=True):
    name: str
    status: Status
    detail: str
    fix: str | None = None
    advisory: bool = False

    @property
    def blocks(self) -> bool:
        return self.status in ("fail", "unknown")


class DocumentResult(Struct, frozen=True, kw_only=True):
    name: str
    sent_tokens: int | None  # of its text, by the server's tokenizer
    prompt_tokens: int | None  # as the server reported them
    items: int
    correct: int
    recalled: dict[str, bool]  # by depth


class GateResult(Speeds, frozen=True, kw_only=True):
    """`longest_prompt_tokens` counts only a document whose codes were all recalled."""

    passed: bool
    model: str
    corpus: str
    items: int
    expected_items: int
    correct: int
    checks: list[Check]
    documents: list[DocumentResult] = []
    suite_failures: list[Miss] = []
    fidelity: Fidelity | None = None
    settings: GateSettings
    template_sha256: str | None
    stopped_early: str | None
    refused_fields: list[str] = []  # request fields that the server does not take, and that were left out or renamed
    reused_from: str | None = None  # the run in which it was passed, if that is not this one
    wall_s: float

    @property
    def blockers(self) -> list[str]:
        return [check.name for check in self.checks if check.blocks]

    @property
    def causes(self) -> list[str]:
        """The blockers, less `all_answered` where another check stopped the gate early."""
        return [name for name in self.blockers if name != "all_answered"] or self.blockers

    @property
    def passed_checks(self) -> set[str]:
        return {check.name for check in self.checks if check.status == "pass"}

    @property
    def proven(self) -> list[str]:
        """What the server was seen to do."""
        passed = self.passed_checks - set(self.waived)
        if not self.longest_prompt_tokens:  # it may pass with a lost code, which proves no document
            passed.discard("recall")
        proofs = {
            "recall": f"recall at {figure(self.longest_prompt_tokens, ',')} tokens",
            "prompt_cache": "the prompt cache",
            "multi_turn": "turns",
            "isolation": "parallel requests",
            "tool_calls": "tool calls",
            "fidelity": f"fidelity to {self.fidelity.deepest:,} tokens" if self.fidelity else "fidelity",
            "suite": "your cases",
            "accuracy": "accuracy",
        }
        return [proof for name, proof in proofs.items() if name in passed]

    @property
    def waived(self) -> list[str]:
        """Return the checks that only warned because they are advisory, or that passed a floor of 0."""
        excused = [check.name for check in self.checks if check.advisory and check.status == "warn"]
        return excused + [name for name in self.settings.checks_with_no_floor if name in self.passed_checks]

    @property
    def untested(self) -> list[str]:
        """Uses of the server about which this gate says nothing."""
        uses = [check for check in self.checks if check.name in ("multi_turn", "isolation", "tool_calls", "fidelity")]
        return [check.name for check in uses if check.status in ("skipped", "warn") and check.name not in self.waived]

    @property
    def notable_checks(self) -> list[Check]:
        return [check for check in self.checks if check.blocks or check.status == "warn"]


_FEW_ITEMS = 4  # one cold and three warm, which the cache's checks need


class Scope(Struct, frozen=True):
    """The short checks are always asked. `exercises` names those that ask their own questions; None is all of them."""

    exercises: tuple[str, ...] | None = None
    documents: Literal["all", "longest", "none"] = "all"

    def has(self, exercise: str) -> bool:
        return self.exercises is None or exercise in self.exercises

    def cut(self, documents: list[Document]) -> list[Document]:
        if self.documents == "all":
            return documents
        longest = max(documents, key=lambda document: (document.mode != "too_long", len(document.text)))
        return [replace(longest, cases=longest.cases[:_FEW_ITEMS])]


WHOLE = Scope()
SCREENING = Scope(documents="longest")
