"""A trial in words, a table and charts, which the terminal, the card and the report share.

A bisection, written as an issue for the engine's own tracker.
"""

import shlex

from orchestrator.measure.statistics import Spread
from orchestrator.measure.tuning import BisectResult, Goal, Side, TrialResult, Variant
from orchestrator.reports import bench_report
from orchestrator.reports.cards.material import NOTHING
from orchestrator.reports.document import (
    Block,
    Bullets,
    Chart,
    Charts,
    Code,
    Document,
    Facts,
    Heading,
    Table,
    public,
    setup_facts,
)
from orchestrator.reports.page import COLOURS
from orchestrator.units import counted, figure, format_count, format_mib, format_seconds, listed

_GOAL_HEADINGS = {Goal.REQUEST: "Request", Goal.THROUGHPUT: "Throughput"}  # the others have a column anyway


def trial_headline(trial: TrialResult) -> str:
    best = trial.best
    if trial.is_inconclusive:
        return "Inconclusive: this box was too noisy to tell. Quiet it, or raise --output-tokens, and try again."
    if best is None and any(variant.is_acceptable for variant in trial.variants):
        return "Keep the entry as it is: no change was shown to be better."
    if best is None:
        return "Keep the entry as it is: no variant is at least level with it."
    if best.is_the_control:
        return f"Keep the entry as it is: {best.label} is what it has, and no other variant is level with it."
    return f"{best.label} is {best.verdict}: {evidence(trial, best)}."


def evidence(trial: TrialResult, variant: Variant) -> str:
    goal, found, control = trial.goal, variant.contrast, trial.control
    clauses = []
    if found and control:
        change = f"from {goal.show(control.figure)} to {goal.show(variant.figure)}"
        clauses.append(f"{goal.in_words} went {change}, a gain of {found.gain:.2f}x with noise of {found.noise:.0%}")
    clauses.append(f"KL {figure(variant.kl, '.4f')}")
    if variant.recalled_tokens:
        clauses.append(f"recall at {variant.recalled_tokens:,} tokens")
    return "; ".join(clauses)


def trial_table(trial: TrialResult) -> Table:
    own = [_GOAL_HEADINGS[trial.goal]] if trial.goal in _GOAL_HEADINGS else []
    headings = ("Set-up", "Verdict", "Gain", "Noise", *own, "Decode", "Prefill", "Memory", "KL")

    def figures(side: Side) -> list[str]:
        speeds = figure(side.decode_tps), figure(side.prefill_tps, ",.0f")
        cells = [*(trial.goal.show(side.figure) for _ in own), *speeds, format_mib(side.memory_mib)]
        return [cell.replace("unknown", NOTHING) for cell in (*cells, figure(side.kl, ".4f"))]

    rows = [[trial.control.label, NOTHING, NOTHING, NOTHING, *figures(trial.control)]] if trial.control else []
    for variant in trial.variants:
        found = variant.contrast
        against = [f"{found.gain:.2f}x", f"{found.noise:.0%}"] if found else [NOTHING] * 2
        rows.append([variant.label, variant.verdict, *against, *figures(variant)])
    return Table(headings, rows)


def findings(trial: TrialResult) -> list[str]:
    """Why a variant has its verdict, where the table does not show it."""
    lines = [f"{variant.label}: {variant.reason}" for variant in trial.variants if variant.reason]
    lines += [f"{side.label}: {warning}" for side in _sides(trial) for warning in side.warnings]
    return lines + trial.notes


def legend(trial: TrialResult) -> str:
    reference = f"KL is from {trial.reference}." if trial.reference else "Fidelity was not compared."
    return f"Gain is in {trial.goal.in_words}; above 1x is better. Decode and prefill are in tokens/s. {reference}"


def trial_document(trial: TrialResult) -> Document:
    blocks: list[Block] = [trial_headline(trial), trial_table(trial), legend(trial), Bullets(findings(trial))]
    if trial.control:
        blocks += [Heading("Speed by depth, and against fidelity"), _charts(trial, trial.control)]
        blocks += [Heading("The control"), setup_facts(trial.date, trial.control.setup)]
        blocks += [Heading("The variants"), Bullets(_changes(trial.control, trial.variants))]
        blocks += [Heading("Method"), *_method(trial)]
    return Document(f"A trial of {trial.name}, {trial.date}", blocks)


def _sides(trial: TrialResult) -> list[Side]:
    changed = [variant for variant in trial.variants if not variant.is_the_control]
    return [trial.control, *changed] if trial.control else []


def _charts(trial: TrialResult, control: Side) -> Charts:
    """As many as there are colours: the control, and the variants that did best."""
    measured = [variant for variant in trial.variants if variant.contrast and not variant.is_the_control]
    measured.sort(key=lambda variant: -variant.contrast.gain if variant.contrast else 0)
    shown = [control, *measured][: len(COLOURS)]
    series = {side.label: side.cells for side in shown}
    measures = ["prefill_tps", "decode_tps", *["aggregate_tps"] * (trial.goal is Goal.THROUGHPUT)]
    against_kl = [_against_kl(measure, shown) for measure in ("prefill_tps", "decode_tps")]
    return Charts([*(bench_report.by_depth(measure, series) for measure in measures), *against_kl])


def _against_kl(measure: str, sides: list[Side]) -> Chart:
    series = {}
    for side in sides:
        speed = getattr(side, measure)
        if speed and side.kl is not None:
            series[side.label] = {side.kl: Spread(speed, speed, speed)}
    return Chart(title=f"{bench_report.TITLES[measure]} against KL", across="Mean KL (nats)", series=series)


def _changes(control: Side, variants: list[Variant]) -> list[str]:
    lines = []
    for variant in variants:
        if not (variant.setup and control.setup):
            continue
        ours, theirs = ([one.pin, one.weights, *one.settings] for one in (variant.setup, control.setup))
        gained = [one for one in ours if one not in theirs]
        lost = [one for one in control.setup.settings if one not in ours]
        clauses = [f"{word} {listed(parts)}" for word, parts in (("with", gained), ("without", lost)) if parts]
        lines.append(f"{variant.label}: {'; '.join(clauses) or 'the same pin, weights and flags'}")
    return lines


def _method(trial: TrialResult) -> list[str]:
    grid = trial.grid
    lengths = listed([format_count(length) for length in grid.lengths])
    measured = (
        f"Each load was asked {counted(grid.repeats, 'round')} of generated prose, at {lengths} prompt tokens, for "
        f"{grid.output_tokens} tokens on {counted(grid.streams[0], 'stream')}. A point is a median, and its whisker "
        f"spans all requests. The charts show at most {len(COLOURS) - 1} variants. "
        f"The trial took {counted(trial.loads, 'load')} and {format_seconds(trial.wall_s)}."
    )
    judged = (
        "Each variant first had to pass the short checks, recall and fidelity. It is better or worse only beyond the "
        "noise: the spread between rounds, plus the drift between loads of one set-up."
    )
    if found := trial.best and trial.best.contrast:
        judged += f" For the best variant the spread was {found.spread:.1%}, and the drift {found.drift:.1%}."
    return [measured, judged]


def bisect_headline(found: BisectResult) -> str:
    good, bad = found.last_good, found.first_bad
    story = {True: f"It broke between {good} and {bad}.", False: f"It was fixed between {bad} and {good}."}
    text = f"Last good: {good}. First bad: {bad}."
    if found.bad_is_newer is not None:
        text += f" {story[found.bad_is_newer]}"
    if found.untested:
        text += f" The change may be in {listed(found.untested)}, which could not be installed."
    return text


def bisect_table(found: BisectResult) -> Table:
    """In the order in which they were tried."""
    columns = {"Build": [step.build for step in found.steps], "Verdict": [step.verdict for step in found.steps]}
    if any(step.kl is not None for step in found.steps):
        columns["KL"] = [NOTHING if step.kl is None else figure(step.kl, ".4f") for step in found.steps]
    if goal := found.goal:
        columns[goal.in_words.capitalize()] = [
            goal.show(step.figure) if step.figure else NOTHING for step in found.steps
        ]
    return Table(tuple(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def bisect_document(found: BisectResult, log_lines: list[str]) -> Document:
    good, bad = found.step_of(found.last_good), found.step_of(found.first_bad)
    neighbours = {"Good": good.pin or good.build, "Bad": bad.pin or bad.build, "What goes wrong": bad.reason or ""}
    blocks: list[Block] = [bisect_headline(found), Facts(neighbours), Heading("To reproduce")]
    blocks += [Code(shlex.join(map(public, bad.command or good.command))), f"Each build was tested for {found.test}."]
    if log_lines:
        blocks += [Heading("The end of the bad build's log"), Code("\n".join(log_lines))]
    blocks += [Heading("The set-up, at the good end"), setup_facts(found.date, found.setup)]
    tried = f"{len(found.steps)} of {counted(found.builds, 'build')} were tried, in this order."
    blocks += [Heading("Builds"), tried, bisect_table(found), Bullets(found.notes)]
    return Document(f"{found.name}: good on {found.last_good}, bad on {found.first_bad}", blocks)
