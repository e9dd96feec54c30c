"""A server's score on a suite, case by case, and how the scores of several servers are held against each other."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.statistics import PairedDifference, paired_difference
from orchestrator.measure.suites.suite import Row
from orchestrator.units import counted

_IDS_SHOWN = 8


class CaseOutcome(Struct, frozen=True):
    """A CaseOutcome says whether one case was met, and has what tells that case from another with its id."""

    met: bool | None  # None if its request failed or was never sent, which says nothing about the model
    expected: float | str
    question: str | None = None  # a fingerprint, if it is known

    def is_of_the_same_case(self, other: "CaseOutcome") -> bool:
        if self.question and other.question and self.question != other.question:
            return False
        return self.expected == other.expected


class SuiteScore(Struct, frozen=True):
    """A SuiteScore holds the outcome of each case that one server was asked, by the case's id."""

    cases: dict[str, CaseOutcome]

    @classmethod
    def of_rows(cls, rows: Iterable[Row]) -> "SuiteScore":
        cases = {}
        for row in rows:
            met = None if row.reply.error else row.score == "correct"
            cases[row.id] = CaseOutcome(met, row.expected, row.question)
        return cls(cases)

    @classmethod
    def of_gate(cls, gate: GateResult | None, suites_fingerprint: str = "") -> "SuiteScore | None":
        """Return a gate's score on the user's own cases, or None if it asked none.

        A gate does not keep what each case expects, so the fingerprint of its suite files stands for that. The gates
        of one run need none.
        """
        if gate is None or not gate.suite_cases:
            return None
        answered_wrongly = {miss.id for miss in gate.suite_failures if not miss.request_failed}
        cases = {}
        for case_id, met in gate.suite_cases.items():
            was_answered = met or case_id in answered_wrongly
            cases[case_id] = CaseOutcome(met if was_answered else None, suites_fingerprint)
        return cls(cases)

    @property
    def items(self) -> int:
        return len(self.cases)

    @property
    def correct(self) -> int:
        return sum(outcome.met is True for outcome in self.cases.values())

    @property
    def errors(self) -> int:
        return sum(outcome.met is None for outcome in self.cases.values())

    def against(self, other: "SuiteScore") -> PairedDifference:
        """Return what this score gained and lost from another, on the same cases that both answered."""
        pairs = {}
        for case_id, own in self.cases.items():
            theirs = other.cases.get(case_id)
            if theirs is None or theirs.met is None or own.met is None:
                continue
            if own.is_of_the_same_case(theirs):
                pairs[case_id] = (theirs.met, own.met)
        return paired_difference(pairs)


class Ranking(Struct, frozen=True, kw_only=True):
    """A Ranking is what the scores of several entries show, each by the entry's name."""

    leader: str | None  # the best, or else the first with the most cases met. None if no entry was scored
    best: str | None  # better than every other entry, beyond chance
    against_leader: dict[str, PairedDifference]  # for each other entry that was scored
    differences: dict[str, dict[str, bool | None]]  # for each case on which they differ, whether each entry met it


def rank(scores: Mapping[str, SuiteScore | None]) -> Ranking:
    """Hold several entries' scores against each other. An entry with no score could be the best, so then none is."""
    known = {name: score for name, score in scores.items() if score}
    best = None
    for name, score in known.items():
        beaten = [other for other in known.values() if score.against(other).judgement == "better"]
        if beaten and len(beaten) == len(scores) - 1:
            best = name
    leader = best or max(known, key=lambda name: known[name].correct, default=None)

    against_leader = {}
    for name, score in known.items():
        if leader and name != leader:
            against_leader[name] = score.against(known[leader])
    differences = {}
    for case_id in _cases_that_differ(list(known.values())):
        differences[case_id] = {name: _met_by(score, case_id) for name, score in known.items()}
    return Ranking(leader=leader, best=best, against_leader=against_leader, differences=differences)


def failed_by_score_alone(gate: GateResult) -> bool:
    """Return True if a gate failed only because too many of the user's own cases were answered wrongly."""
    score = SuiteScore.of_gate(gate)
    return score is not None and not score.errors and gate.causes == ["suite"]


def describe_difference(difference: PairedDifference) -> str:
    """Return the cases that were lost and gained in words, and whether chance could explain that."""
    if not difference.cases:
        return "no case was the same and answered on both sides"
    clauses = []
    if difference.lost:
        clauses.append(f"lost {_list_cases(difference.lost)}")
    if difference.gained:
        clauses.append(f"gained {_list_cases(difference.gained)}")
    if not clauses:
        return f"no change on {counted(difference.cases, 'case')}"
    return f"{' and '.join(clauses)}, which is {difference}"


def _list_cases(ids: list[str]) -> str:
    shown = ", ".join(ids[:_IDS_SHOWN])
    if len(ids) > _IDS_SHOWN:
        shown += f" and {len(ids) - _IDS_SHOWN} more"
    return f"{counted(len(ids), 'case')} ({shown})"


def _cases_that_differ(scores: list[SuiteScore]) -> list[str]:
    """Return the ids of the cases that one entry met and another missed, in the order in which they were asked."""
    differing = set()
    asked: dict[str, CaseOutcome] = {}
    for score in scores:
        asked |= score.cases
        for other in scores:
            differing.update(score.against(other).lost)
    return [case_id for case_id in asked if case_id in differing]


def _met_by(score: SuiteScore, case_id: str) -> bool | None:
    outcome = score.cases.get(case_id)
    return outcome.met if outcome else None
