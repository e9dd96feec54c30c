"""The verb `compare`: set two runs side by side."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import CommonOptions, option
from orchestrator.cli.output import Styled, coloured, print_json, say, show_table, show_warning
from orchestrator.cli.views import JsonObject

if TYPE_CHECKING:
    from orchestrator.measure.configuration import Differences
    from orchestrator.reports.comparison import ChangedCheck, Comparison, ScorePair, SpeedPair

_SPEED_LABELS = {
    "decode": "decode tok/s",
    "prefill": "prefill tok/s",
    "first_token": "first token ms",
    "aggregate": "all streams tok/s",
}


def compare(
    *,
    a: Annotated[Path, typer.Argument(metavar="A", help="The run to compare with.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The run to judge.")],
    band: Annotated[
        float,
        typer.Option("--band", metavar="PERCENT", min=0, max=100, help="Speeds this close together count as level."),
    ] = 8,
    check: Annotated[bool, option("--check", "Exit 1 if B is slower, or fails a check that A passed.")] = False,
    common: CommonOptions,
) -> int:
    """Set two gates, evals or benchmarks side by side.

    Each of A and B is a run's id or folder, an entry's folder within a run, or a file from `bench --out`.
    """
    from orchestrator.app import past_runs

    comparison = past_runs.compare(common.find_project(), a, b, band / 100)
    if common.as_json:
        print_json(_comparison_json(comparison))
    else:
        _show_comparison(comparison)
    return comparison.exit_code(check=check)


def _show_comparison(comparison: "Comparison") -> None:
    legend = ""
    if any(pair.decode or pair.prefill or pair.first_token for pair in comparison.pairs):
        legend = f" A ratio above 1x means that B is faster; within ±{comparison.band:.0%} counts as level."
    say((f"A is {comparison.a}, B is {comparison.b}.", "bold"), legend)
    for pair in comparison.pairs:
        _show_speeds(pair, comparison.headings)
    _show_both_sides("Figure", comparison.figures, comparison.headings)
    if comparison.turned:
        say()
        rows = [(check.name, coloured(check.a), coloured(check.b), check.detail) for check in comparison.turned]
        show_table(("Changed", "A", "B", "What B showed"), rows)
    _show_both_sides("Set-up", comparison.differences, comparison.headings)
    for score in comparison.scores:
        say("\n", (f"{score}.", "bold"))
    if comparison.parity_basis:
        say(f"\nParity rests on {comparison.parity_basis}.")
    for warning in comparison.warnings:
        show_warning(warning)
    for regression in comparison.regressions:
        say(("regression: ", "bold red"), regression)
    for other in comparison.others:
        say()
        _show_comparison(other)


def _show_speeds(pair: "SpeedPair", headings: tuple[str, str]) -> None:
    """Print both sides' speeds for one shape of prompt, and their ratios or why there are none."""
    from orchestrator.reports.cards.material import NOTHING

    rows: list[list[Styled]] = []
    for name, label in _SPEED_LABELS.items():
        speeds = [getattr(side, name, None) for side in (pair.a, pair.b)]
        if not any(speeds):
            continue
        ratio = getattr(pair, name)
        ratio_text = str(ratio or NOTHING)
        if name == "decode" and pair.speculation:
            ratio_text += f" ({pair.speculation})"
        style = "bold red" if ratio and ratio.is_a_loss else ""
        cells = [f"{speed:,.1f}" if speed else NOTHING for speed in speeds]
        rows.append([label, *cells, (ratio_text, style)])
    say()
    if rows:
        show_table((pair.prompt_shape, *headings, "Ratio"), rows)
    if pair.refusal:
        say(f"{pair.prompt_shape}  ", (pair.refusal, "red"))


def _show_both_sides(title: str, values: "Differences", headings: tuple[str, str]) -> None:
    from orchestrator.reports.cards.material import NOTHING

    if values:
        say()
        show_table((title, *headings), [(key, a or NOTHING, b or NOTHING) for key, (a, b) in values.items()])


def _comparison_json(comparison: "Comparison") -> JsonObject:
    return {
        "comparable": comparison.comparable,
        "a": comparison.a,
        "b": comparison.b,
        "headings": comparison.headings,
        "band": comparison.band,
        "pairs": [_pair_json(pair) for pair in comparison.pairs],
        "scores": [_score_json(score) for score in comparison.scores],
        "figures": comparison.figures,
        "memory_mib": comparison.memory_mib,
        "kl": comparison.kl,
        "turned": [_changed_check_json(check) for check in comparison.turned],
        "regressions": comparison.regressions,
        "differences": comparison.differences,
        "warnings": comparison.warnings,
        "parity": comparison.parity,
        "parity_basis": comparison.parity_basis,
        "others": [_comparison_json(other) for other in comparison.others],
    }


def _pair_json(pair: "SpeedPair") -> JsonObject:
    return {
        "prompt_shape": pair.prompt_shape,
        "refusal": pair.refusal,
        "a": pair.a,
        "b": pair.b,
        "decode": pair.decode,
        "prefill": pair.prefill,
        "first_token": pair.first_token,
        "aggregate": pair.aggregate,
        "speculation": pair.speculation,
    }


def _score_json(score: "ScorePair") -> JsonObject:
    return {
        "source": score.source,
        "a": {"correct": score.a.correct, "items": score.a.items, "errors": score.a.errors},
        "b": {"correct": score.b.correct, "items": score.b.items, "errors": score.b.errors},
        "difference": score.difference,
    }


def _changed_check_json(check: "ChangedCheck") -> JsonObject:
    return {
        "name": check.name,
        "a": check.a,
        "b": check.b,
        "detail": check.detail,
        "is_regression": check.is_regression,
    }
