"""Two runs. A ratio is printed only when it is fair; otherwise the reason is."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.measure.configuration import Differences, differences
from orchestrator.measure.handover import GateSummary, parity_basis, parity_problem, rests_on_fidelity
from orchestrator.measure.statistics import NOISE_BAND
from orchestrator.reports.cards.setups import short_pin
from orchestrator.reports.comparison.checks import Turn, figures, turned
from orchestrator.reports.comparison.sides import Side
from orchestrator.reports.comparison.speeds import GATE_BAND, Pair, cell_pairs, cell_warnings, gate_pair

_LONGEST_HEADING = 26


class Comparison(Struct, frozen=True, kw_only=True):
    comparable: bool
    a: str
    b: str
    headings: tuple[str, str]  # what tells the two apart
    band: float
    pairs: list[Pair]
    figures: Differences
    memory_mib: tuple[float | None, float | None]
    kl: tuple[float | None, float | None]
    turned: list[Turn]
    regressions: list[str]
    is_a_repair: bool  # A failed its gate, and B passed
    differences: Differences
    warnings: list[str]
    parity: Literal["fidelity", "items"] | None = None  # what it rests on, if the two have it
    parity_basis: str | None = None  # the same, in words
    others: list["Comparison"] = []  # of the runs' other entries

    def exit_code(self, *, check: bool) -> int:
        fails = not self.comparable
        if check:
            fails = bool(self.regressions) or (fails and not self.is_a_repair)
        return max([int(fails), *(other.exit_code(check=check) for other in self.others)])


def compare(a: Side, b: Side, band: float = NOISE_BAND) -> Comparison:
    differing, gates = differences(a.configuration, b.configuration), (a.gate_summary, b.gate_summary)
    warnings = list(_gate_warnings(*gates))
    if len(differing) > 1:
        warnings.insert(0, f"{len(differing)} things differ, so no ratio can be put down to one of them")
    if a.rows and b.rows:
        band = max(band, *(abs(row.drift or 0) for row in a.rows + b.rows))
        pairs = cell_pairs(a.rows, b.rows, band)
        warnings += cell_warnings(pairs, a.rows, b.rows)
    else:
        band = max(band, GATE_BAND)
        pairs = [gate_pair(a, b, band)]
    turns = turned(a.gate, b.gate)
    verdicts = tuple(gate.passed if gate else None for gate in gates)
    regressions = [f"{turn.name} went from {turn.a} to {turn.b}" for turn in turns if turn.is_regression]
    if verdicts == (True, False) and not regressions:
        regressions.append("the gate failed")
    found = Comparison(
        comparable=not any(pair.refusal for pair in pairs),
        a=a.name,
        b=b.name,
        headings=_headings(a, b, differing),
        band=band,
        pairs=pairs,
        figures=figures(a, b),
        memory_mib=(_memory_mib(a), _memory_mib(b)),
        kl=(_kl(gates[0]), _kl(gates[1])),
        turned=turns,
        regressions=regressions + [loss for pair in pairs for loss in pair.losses],
        is_a_repair=verdicts == (False, True),
        differences=differing,
        warnings=warnings,
    )
    return _with_parity(found, *gates)


def _memory_mib(side: Side) -> float | None:
    return side.launch.memory_mib if side.launch else None


def _kl(gate: GateSummary | None) -> float | None:
    return gate.fidelity.mean_kl if gate and gate.fidelity else None


def _headings(a: Side, b: Side, differing: Differences) -> tuple[str, str]:
    """The first of their names, their differing parts and their sources that is short and not the same."""
    parts = [(old or f"no {part}", new or f"no {part}") for part, (old, new) in differing.items()]
    if "engine" in differing:
        parts.insert(0, _words_apart(*(short_pin(pin or "") for pin in differing["engine"])))
    for first, second in [(a.name, b.name), *parts, (a.source, b.source)]:
        if first != second and max(len(first), len(second)) <= _LONGEST_HEADING:
            return f"A: {first}", f"B: {second}"
    return "A", "B"


def _words_apart(first: str, second: str) -> tuple[str, str]:
    """The first word in which two pins differ, such as a version."""
    pairs = zip(first.split(), second.split(), strict=False)
    return next(((ours, theirs) for ours, theirs in pairs if ours != theirs), (first, second))


def _gate_warnings(a: GateSummary | None, b: GateSummary | None) -> Iterator[str]:
    for side, gate in (("A", a), ("B", b)):
        if gate and gate.passed and gate.waived:
            yield f"{side} passed its gate at {gate}"
        elif gate and gate.passed and gate.fidelity and not gate.fidelity.passed:
            yield f"{side}'s fidelity check warned, at {gate.fidelity}"


def _with_parity(found: Comparison, a: GateSummary | None, b: GateSummary | None) -> Comparison:
    if a is None or b is None or parity_problem(a, b):
        return found
    return replace(found, parity="fidelity" if rests_on_fidelity(a, b) else "items", parity_basis=parity_basis(a, b))
