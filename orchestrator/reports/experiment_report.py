"""The results of trials and bisections in words, tables and charts.

The terminal, the card and the written report share them. A bisection's report is laid out as an issue for the
engine's own tracker.
"""

import shlex

from orchestrator.measure.configuration import Description
from orchestrator.measure.statistics import Spread
from orchestrator.measure.tuning import BisectResult, Goal, JudgedVariant, MeasuredSetup, TrialResult
from orchestrator.reports.bench_report import CHART_TITLES, chart_by_depth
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
    publishable,
    setup_facts,
)
from orchestrator.reports.page import COLOURS
from orchestrator.units import counted, format_count, format_figure, format_list, format_mib, format_seconds

_GOAL_HEADINGS = {Goal.REQUEST: "Request", Goal.THROUGHPUT: "Throughput"}  # the other goals have a column anyway
_MOST_CHARTED_VARIANTS = len(COLOURS) - 1  # the control takes one colour


def trial_document(trial: TrialResult) -> Document:
    """Return the report of a trial."""
    blocks: list[Block] = [trial_headline(trial), trial_table(trial), trial_legend(trial)]
    if scores := trial_score_table(trial):
        blocks.append(scores)
    blocks.append(Bullets(trial_findings(trial)))
    if trial.control:
        blocks += [
            Heading("Speed by depth, and against fidelity"),
            _trial_charts(trial, trial.control),
            Heading("The control"),
            setup_facts(trial.date, trial.control.setup),
            Heading("The variants"),
            Bullets(_changes_of_variants(trial.control, trial.variants)),
            Heading("Method"),
            _how_it_was_measured(trial),
            _how_it_was_judged(trial),
        ]
    return Document(f"A trial of {trial.name}, {trial.date}", blocks)


def trial_headline(trial: TrialResult) -> str:
    """Return a trial's conclusion in one line."""
    best = trial.best
    if trial.held:
        return trial.held
    if trial.is_inconclusive:
        return "Inconclusive: this box was too noisy to tell. Quiet it, or raise --output-tokens, and try again."
    if best is None and any(variant.is_acceptable for variant in trial.variants):
        return "Keep the entry as it is: no change was shown to be better."
    if best is None:
        return "Keep the entry as it is: no variant is at least level with it."
    if best.is_the_control:
        return f"Keep the entry as it is: {best.label} is what it has, and no other variant is level with it."
    return f"{best.label} is {best.verdict}: {variant_evidence(trial, best)}."


def variant_evidence(trial: TrialResult, variant: JudgedVariant) -> str:
    """Return the measurements behind a variant's verdict, in words."""
    goal = trial.goal
    contrast = variant.contrast
    clauses = []
    if contrast and trial.control:
        change = f"from {goal.show(trial.control.figure)} to {goal.show(variant.figure)}"
        gain = f"a gain of {contrast.gain:.2f}x with noise of {contrast.noise:.0%}"
        clauses.append(f"{goal.in_words} went {change}, {gain}")
    clauses.append(f"KL {format_figure(variant.kl, '.4f')}")
    if variant.recalled_tokens:
        clauses.append(f"recall at {variant.recalled_tokens:,} tokens")
    if variant.score and trial.control and trial.control.score:
        clauses.append(f"your cases went from {trial.control.score} to {variant.score}")
    return "; ".join(clauses)


def trial_table(trial: TrialResult) -> Table:
    """Return a table with a row for the control and for each variant."""
    headings = ["Set-up", "Verdict", "Gain", "Noise"]
    if trial.goal in _GOAL_HEADINGS:
        headings.append(_GOAL_HEADINGS[trial.goal])
    headings += ["Decode", "Prefill", "Memory", "KL"]

    rows = []
    if trial.control:
        rows.append([trial.control.label, NOTHING, NOTHING, NOTHING, *_measured_cells(trial.control, trial.goal)])
    for variant in trial.variants:
        gain = NOTHING
        noise = NOTHING
        if variant.contrast:
            gain = f"{variant.contrast.gain:.2f}x"
            noise = f"{variant.contrast.noise:.0%}"
        rows.append([variant.label, variant.verdict, gain, noise, *_measured_cells(variant, trial.goal)])
    return Table(tuple(headings), rows)


def trial_score_table(trial: TrialResult) -> Table | None:
    """Return a table of each set-up's score on the user's own cases, or None if the trial asked none."""
    control = trial.control
    if control is None or control.score is None:
        return None
    rows = [[control.label, str(control.score), NOTHING, NOTHING, NOTHING]]
    for variant in trial.variants:
        changes = [NOTHING] * 3
        if difference := variant.score_difference:
            changes = [str(len(difference.gained)), str(len(difference.lost)), str(difference)]
        rows.append([variant.label, str(variant.score or NOTHING), *changes])
    return Table(("Set-up", "Score", "Gained", "Lost", "Difference"), rows)


def trial_legend(trial: TrialResult) -> str:
    """Return the sentences that explain the columns of a trial's table."""
    reference = "Fidelity was not compared."
    if trial.reference:
        reference = f"KL is from {trial.reference}."
    return f"Gain is in {trial.goal.in_words}; above 1x is better. Decode and prefill are in tokens/s. {reference}"


def trial_findings(trial: TrialResult) -> list[str]:
    """Return what a trial's table does not show: the reasons for verdicts, then warnings, then notes."""
    lines = []
    for variant in trial.variants:
        if variant.reason:
            lines.append(f"{variant.label}: {variant.reason}")
    if trial.control:
        loaded_variants = [variant for variant in trial.variants if not variant.is_the_control]
        for measured in [trial.control, *loaded_variants]:
            for warning in measured.warnings:
                lines.append(f"{measured.label}: {warning}")
    return lines + trial.notes


def bisect_document(bisection: BisectResult, log_lines: list[str]) -> Document:
    """Return the report of a bisection. `log_lines` is the end of the first bad build's log."""
    good = bisection.step_of(bisection.last_good)
    bad = bisection.step_of(bisection.first_bad)
    command = shlex.join(map(publishable, bad.command or good.command))
    blocks: list[Block] = [
        bisect_headline(bisection),
        Facts({"Good": good.pin or good.build, "Bad": bad.pin or bad.build, "What goes wrong": bad.reason or ""}),
        Heading("To reproduce"),
        Code(command),
        f"Each build was tested for {bisection.test}.",
    ]
    if log_lines:
        blocks += [Heading("The end of the bad build's log"), Code("\n".join(log_lines))]
    blocks += [
        Heading("The set-up, at the good end"),
        setup_facts(bisection.date, bisection.setup),
        Heading("Builds"),
        f"{len(bisection.steps)} of {counted(bisection.builds, 'build')} were tried, in this order.",
        bisect_table(bisection),
        Bullets(bisection.notes),
    ]
    return Document(f"{bisection.name}: good on {bisection.last_good}, bad on {bisection.first_bad}", blocks)


def bisect_headline(bisection: BisectResult) -> str:
    """Return a bisection's conclusion in one line."""
    good = bisection.last_good
    bad = bisection.first_bad
    text = f"Last good: {good}. First bad: {bad}."
    if bisection.bad_is_newer is True:
        text += f" It broke between {good} and {bad}."
    elif bisection.bad_is_newer is False:
        text += f" It was fixed between {bad} and {good}."
    if bisection.untested:
        text += f" The change may be in {format_list(bisection.untested)}, which could not be installed."
    return text


def bisect_table(bisection: BisectResult) -> Table:
    """Return a table of the builds, in the order in which they were tried."""
    goal = bisection.goal
    has_kl = any(step.kl is not None for step in bisection.steps)
    headings = ["Build", "Verdict"]
    if has_kl:
        headings.append("KL")
    if goal:
        headings.append(goal.in_words.capitalize())

    rows = []
    for step in bisection.steps:
        row = [step.build, step.verdict]
        if has_kl:
            row.append(_number_cell(step.kl, ".4f"))
        if goal:
            row.append(goal.show(step.figure) if step.figure else NOTHING)
        rows.append(row)
    return Table(tuple(headings), rows)


def _measured_cells(measured: MeasuredSetup, goal: Goal) -> list[str]:
    """Return the cells of a trial's table that hold one set-up's own figures."""
    cells = []
    if goal in _GOAL_HEADINGS:
        cells.append(NOTHING if measured.figure is None else goal.show(measured.figure))
    cells.append(_number_cell(measured.decode_tps, ",.1f"))
    cells.append(_number_cell(measured.prefill_tps, ",.0f"))
    cells.append(NOTHING if measured.memory_mib is None else format_mib(measured.memory_mib))
    cells.append(_number_cell(measured.kl, ".4f"))
    return cells


def _number_cell(value: float | None, spec: str) -> str:
    if value is None:
        return NOTHING
    return format(value, spec)


def _trial_charts(trial: TrialResult, control: MeasuredSetup) -> Charts:
    """Return the charts of the control and of the variants that did best, as many as there are colours."""
    compared = [variant for variant in trial.variants if variant.contrast and not variant.is_the_control]
    compared.sort(key=_gain, reverse=True)
    shown = [control, *compared[:_MOST_CHARTED_VARIANTS]]
    series = {measured.label: measured.cells for measured in shown}

    charts = [chart_by_depth("prefill_tps", series), chart_by_depth("decode_tps", series)]
    if trial.goal is Goal.THROUGHPUT:
        charts.append(chart_by_depth("aggregate_tps", series))
    charts.append(_chart_against_kl("prefill_tps", shown))
    charts.append(_chart_against_kl("decode_tps", shown))
    return Charts(charts)


def _gain(variant: JudgedVariant) -> float:
    if variant.contrast is None:
        return 0
    return variant.contrast.gain


def _chart_against_kl(speed: str, shown: list[MeasuredSetup]) -> Chart:
    """Return a chart with one point for each set-up: its speed against its distance from the reference."""
    series = {}
    for measured in shown:
        tps = getattr(measured, speed)
        if tps and measured.kl is not None:
            series[measured.label] = {measured.kl: Spread(tps, tps, tps)}
    return Chart(title=f"{CHART_TITLES[speed]} against KL", across="Mean KL (nats)", series=series)


def _changes_of_variants(control: MeasuredSetup, variants: list[JudgedVariant]) -> list[str]:
    lines = []
    for variant in variants:
        if variant.setup and control.setup:
            lines.append(f"{variant.label}: {_describe_change(control.setup, variant.setup)}")
    return lines


def _describe_change(control: Description, variant: Description) -> str:
    """Return what a variant's set-up has that the control's lacks, and which of the control's settings it drops."""
    control_parts = [control.pin, control.weights, *control.settings]
    variant_parts = [variant.pin, variant.weights, *variant.settings]
    added = [part for part in variant_parts if part not in control_parts]
    dropped = [setting for setting in control.settings if setting not in variant_parts]
    clauses = []
    if added:
        clauses.append(f"with {format_list(added)}")
    if dropped:
        clauses.append(f"without {format_list(dropped)}")
    return "; ".join(clauses) or "the same pin, weights and flags"


def _how_it_was_measured(trial: TrialResult) -> str:
    grid = trial.grid
    lengths = format_list([format_count(length) for length in grid.lengths])
    return (
        f"Each load was asked {counted(grid.repeats, 'round')} of generated prose, at {lengths} prompt tokens, for "
        f"{grid.output_tokens} tokens on {counted(grid.streams[0], 'stream')}. A point is a median, and its whisker "
        f"spans all requests. The charts show at most {_MOST_CHARTED_VARIANTS} variants. "
        f"The trial took {counted(trial.loads, 'load')} and {format_seconds(trial.wall_s)}."
    )


def _how_it_was_judged(trial: TrialResult) -> str:
    text = (
        "Each variant first had to pass the short checks, recall and fidelity. It is better or worse only beyond the "
        "noise: the spread between rounds, plus the drift between loads of one set-up."
    )
    if trial.control and trial.control.score:
        text += " It is also worse if it lost more of your own cases than chance explains, by McNemar's exact test."
    if trial.best and trial.best.contrast:
        contrast = trial.best.contrast
        text += f" For the best variant the spread was {contrast.spread:.1%}, and the drift {contrast.drift:.1%}."
    return text
