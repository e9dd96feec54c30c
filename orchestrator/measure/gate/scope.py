"""How much of the gate is asked. Anything less than the whole screens a server, and vouches for none."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.measure.suites.suite import Document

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
