"""What examining a client finds."""

from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace


class ClientVerdict(StrEnum):
    """These are the verdicts on a client, from best to worst. What is unknown may yet be broken."""

    WORKS = auto()
    DEGRADED = auto()
    UNKNOWN = auto()
    BROKEN = auto()


class ProblemKind(StrEnum):
    """These are the stable names of what can be wrong."""

    MISSING_DIALECT = auto()
    REFUSED = auto()
    REFUSED_SIDE_REQUEST = auto()
    DROPPED_MESSAGE = auto()
    DROPPED_TOOL = auto()
    CONTEXT_TOO_SMALL = auto()
    UNSTABLE_PREFIX = auto()
    UNOBSERVED = auto()
    # Only a server with the model's weights can show these.
    UNPARSED_CALL = auto()
    TOOL_NOT_USED = auto()
    LOST_CACHE = auto()
    SLOW_READ = auto()


class Problem(Struct, frozen=True):
    """A Problem is one thing that is wrong or was not seen. `verdict` is the best that a client with it can get."""

    kind: ProblemKind
    detail: str
    fix: str
    verdict: ClientVerdict = ClientVerdict.BROKEN


class Examination(Struct, frozen=True):
    """An Examination is the verdict on one client, with its reasons."""

    name: str
    verdict: ClientVerdict = ClientVerdict.WORKS
    opening_tokens: int | None = None
    problems: list[Problem] = []
    version: str | None = None  # of the client, as its profile has it

    def with_problems(self, *problems: Problem) -> "Examination":
        """Return this examination with more problems, and with the verdict that follows from them."""
        verdicts = [self.verdict, *(problem.verdict for problem in problems)]
        worst = max(verdicts, key=list(ClientVerdict).index)
        return replace(self, verdict=worst, problems=[*self.problems, *problems])

    def for_entry(self, name: str | None) -> "Examination":
        """Return this examination with an entry's name, if there is one, in the commands of its fixes."""
        if name is None:
            return self
        problems = [replace(problem, fix=problem.fix.replace(" NAME ", f" {name} ")) for problem in self.problems]
        return replace(self, problems=problems)


def unobserved(detail: str, fix: str) -> Problem:
    """Return the problem that something could not be seen."""
    return Problem(ProblemKind.UNOBSERVED, detail, fix, ClientVerdict.UNKNOWN)
