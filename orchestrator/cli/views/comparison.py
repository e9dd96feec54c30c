"""Two runs, side by side."""

from orchestrator.cli.output import Styled, say, table, verdict
from orchestrator.measure.configuration import Differences
from orchestrator.reports.cards.material import NOTHING
from orchestrator.reports.comparison import Comparison, Pair

_SPEEDS = {
    "decode": "decode tok/s",
    "prefill": "prefill tok/s",
    "first_token": "first token ms",
    "aggregate": "all streams tok/s",
}


def show_comparison(found: Comparison) -> None:
    say((f"A {found.a}, B {found.b}.", "bold"), f" Above 1x, B is faster; within ±{found.band:.0%} is level.")
    for pair in found.pairs:
        _show_pair(pair, found.headings)
    _show_both("Figure", found.figures, found.headings)
    if found.turned:
        say()
        turns = [(turn.name, verdict(turn.a), verdict(turn.b), turn.detail) for turn in found.turned]
        table(("Turned", "A", "B", "Now"), turns)
    _show_both("Differs", found.differences, found.headings)
    if found.parity_basis:
        say(f"\nParity rests on {found.parity_basis}.")
    for warning in found.warnings:
        say(("warning: ", "bold yellow"), warning)
    for regression in found.regressions:
        say(("regression: ", "bold red"), regression)
    for other in found.others:
        say()
        show_comparison(other)


def _show_pair(pair: Pair, headings: tuple[str, str]) -> None:
    rows: list[list[Styled]] = []
    for name, label in _SPEEDS.items():
        values = [getattr(side, name, None) for side in (pair.a, pair.b)]
        change, mode = getattr(pair, name), pair.speculation if name == "decode" else None
        shown = f"{change or NOTHING} ({mode})" if mode else str(change or NOTHING)
        if any(values):
            cells = [f"{value:,.1f}" if value else NOTHING for value in values]
            rows.append([label, *cells, (shown, "bold red" if change and change.is_a_loss else "")])
    say()
    if rows:
        table((pair.prompt_shape, *headings, "Ratio"), rows)
    if pair.refusal:
        say(f"{pair.prompt_shape}  ", (pair.refusal, "red"))


def _show_both(title: str, both: Differences, headings: tuple[str, str]) -> None:
    if both:
        say()
        table((title, *headings), [(key, a or NOTHING, b or NOTHING) for key, (a, b) in both.items()])
