"""What a step is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct

from orchestrator.app.plan import Plan
from orchestrator.app.session import Session
from orchestrator.errors import Failure
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings
from orchestrator.reports.cards.material import Contribution
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import read_record, write_record

Result = TypeVar("Result", bound=Struct)


@dataclass(frozen=True, kw_only=True)
class Product(Generic[Result]):
    """A result that a run stores as NAME.json in an entry's folder."""

    name: str
    result_type: type[Result]
    wanted: Callable[[Plan], bool]
    describe: Callable[[Result], Contribution]  # for the card, and for the terminal if it has no view of its own
    exit_code: Callable[[Result], int] = lambda _: 0

    def stored(self, folder: EntryFolder) -> Result | None:
        return read_record(folder.result(self.name), self.result_type)

    def finished(self, folder: EntryFolder) -> Result | None:
        """Its stored result, unless that had errors and is worth another try."""
        result = self.stored(folder)
        return None if result is None or self.exit_code(result) == Failure.exit_code else result


@dataclass(frozen=True, kw_only=True)
class Step(Product[Result]):
    """One thing that is done on a live endpoint."""

    run: Callable[[Session], Result]
    # Work whose failure should cost no load.
    before_load: Callable[[Plan, GateSettings, Progress], None] = lambda *_: None
    is_gate: bool = False  # gates run first, and one that says no keeps the other steps from running
    needs_text: bool = False  # it is left out for a model that generates none

    def perform(self, session: Session) -> Result:
        """Run it and store the result, unless this run has already done so."""
        result = self.finished(session.folder)
        if result is not None:
            session.progress.note(f"{session.remote.endpoint.model}: {self.name} is already done")
            return result
        with session.watched():
            result = self.run(session)
        write_record(session.folder.result(self.name), result)
        return result
