"""A trial holds an entry's variants to the entry itself, reports on them, and may write the winner to the registry."""

import shutil
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from msgspec.structs import asdict, replace

from orchestrator.app.cards import update_after_a_run
from orchestrator.app.experiments.contest import Contest, Variant
from orchestrator.app.experiments.loads import (
    Loader,
    LoadResult,
    grid_for,
    open_experiment,
    require_own_engines,
    run_experiment,
)
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Plan, Trial
from orchestrator.app.run.record import read_run
from orchestrator.app.run.runner import OpenRun, planned
from orchestrator.app.run.steps import GATE, TRIAL
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.measure import tuning
from orchestrator.measure.bench_rows import CellSpeeds, speeds_of
from orchestrator.measure.fidelity import read_baseline
from orchestrator.measure.grid import Grid
from orchestrator.measure.scores import describe_difference
from orchestrator.measure.tuning import Goal, TrialResult, typical_figure
from orchestrator.progress import Progress
from orchestrator.registry import edit
from orchestrator.registry.overrides import as_written, flatten_overrides
from orchestrator.registry.schema import GateSettings, Registry, entry_fingerprint, portable_fingerprint
from orchestrator.reports import experiment_report
from orchestrator.reports.page import publish
from orchestrator.units import format_list

UNCHANGED = "it is the same as the unchanged entry"


@dataclass(frozen=True)
class Decision:
    """A Decision is a trial's result, before anything is written."""

    result: TrialResult
    proven: Variant | None  # the winner, if it is to be applied and its last load has passed the full gate


def open_trial(project: Project, plan: Plan, *, resume: bool) -> OpenRun:
    """Open a trial's run, after refusing every mistake that can be seen in its variants."""
    stored = planned(project, plan, resume=resume)
    variants_of(project, replace(stored, apply=plan.apply), project.target(stored.names[0], stored.overrides))
    return open_experiment(project, plan, resume=resume)


def run_trial(run: OpenRun, progress: Progress) -> TrialResult:
    """Carry out a trial, and update the entry's card if the winner was written to the registry."""
    result = run_experiment(run, TRIAL, _conduct, progress)
    if result.applied:
        update_after_a_run(run.project, [result.name], progress)
    return result


def variants_of(project: Project, plan: Plan, control: Target) -> list[Variant]:
    """Return the variants that the user named. With --apply, raise now for any that could not be written."""
    variants = []
    for place, changes in enumerate(cast(Trial, plan.trial).variants):
        variants.append(Variant.of(project, control.name, plan.overrides, changes, place))
    if any("engine" in variant.changes for variant in variants):
        require_own_engines()
    if not plan.apply:
        return variants

    require_own_settings(plan)
    for variant in [Variant({}, control), *variants]:
        if variant.target:
            write_variant(project, control, variant, save=False)
    return variants


def require_own_settings(plan: Plan) -> None:
    """Raise if --set changes a server, whose winner could then not be applied."""
    if any(not key.startswith("gate.") for key in flatten_overrides(plan.overrides)):
        message = "--apply would write a winner that was judged with other settings than the entry has."
        raise BadInput(Cause.USAGE, message, "Give those keys to --vary instead of --set, or drop --apply.")


def same_as_the_control(control: Variant, variants: list[Variant]) -> list[Variant]:
    """Return the variants that need no load of their own, since they change nothing.

    If no variant changes anything, the list is empty: the user wants the entry compared with itself.
    """
    unchanged = [variant for variant in variants if variant.is_same_as(control)]
    return unchanged if len(unchanged) < len(variants) else []


def grid_of(trial: Trial, control: Target, variants: list[Variant], settings: GateSettings) -> Grid:
    targets = [variant.target for variant in variants if variant.target]
    return grid_for(trial.workload, [control, *targets], settings)


def decide(loader: Loader, variants: list[Variant], *, is_an_upgrade: bool = False) -> Decision:
    """Make all of a trial's loads, with the winner's full gate if it is to be applied. Nothing is written yet."""
    plan = loader.run.plan
    wanted = cast(Trial, plan.trial)
    grid = grid_of(wanted, loader.target, variants, loader.settings)
    control = Variant({}, loader.target)
    contest = Contest(loader, wanted.workload.goal, grid, control, is_an_upgrade=is_an_upgrade)
    unchanged = same_as_the_control(control, variants)
    if wanted.budget:
        winner = contest.search(wanted.budget)
    else:
        winner = contest.try_each([variant for variant in variants if variant not in unchanged])

    proven = None
    not_applied = None
    if plan.apply and winner and not winner.is_same_as(control):
        not_applied = _gate_in_full(contest, winner)
        if not_applied is None:
            proven = winner
    if winner and (winner.problem or winner.scores_worse_than(control)):  # as the full gate showed
        winner = None
    result = _result(contest, variants or contest.variants, unchanged, winner)
    return Decision(replace(result, not_applied=not_applied), proven)


def keep_as_its_verdict(loader: Loader, proven: Variant) -> None:
    """Make a variant's full gate the verdict on its entry, which the registry has just made that variant."""
    run = loader.run
    name = loader.target.name
    portable = read_run(run.folder).portable | {name: portable_fingerprint(run.project.target(name).entry)}
    run.update(changed_the_entry=True, portable=portable)
    if run.plan.overrides:
        return
    gated = proven.loads[-1]
    # Cards read the entry's own folder.
    for path in (gated.folder.launch, gated.folder.server_log, gated.folder.result(GATE.name)):
        shutil.copy(path, loader.folder.path)
    run.store_verdict(name, gated.result.gate, None, loader.progress)


def publish_report(loader: Loader, result: TrialResult) -> None:
    publish(experiment_report.trial_document(result), loader.folder.report_markdown, loader.folder.report_page)


def _conduct(loader: Loader) -> TrialResult:
    decision = decide(loader, variants_of(loader.run.project, loader.run.plan, loader.target))
    result = decision.result
    if decision.proven:
        result = _apply(loader, decision.proven, result)
    publish_report(loader, result)
    return result


def _gate_in_full(contest: Contest, winner: Variant) -> str | None:
    """Give the winner the entry's full gate. Return why it may not be written, or None if it may."""
    loader = contest.loader
    if winner.changes_beside_weights and contest.may_cost_any_kl(winner):
        return "Nothing was written: with no gate.max_kl, the cost of other weights could hide a fault in the flags."
    was_gated_again = len(winner.loads) > 1 and winner.loads[-1].result.gate is not None
    if not was_gated_again:
        loader.progress.note(f"Load {len(contest.loads) + 1}: {winner.label}, for the full gate")
        winner.loads.append(loader.load(f"{winner.name}-gate", cast(Target, winner.target), contest.full_gate))
    if winner.problem:
        return f"Nothing was written, since {winner.label} failed the full gate."
    if winner.scores_worse_than(contest.control):
        return f"Nothing was written, since {winner.label} scored worse than the control in the full gate."
    return None


def _apply(loader: Loader, proven: Variant, result: TrialResult) -> TrialResult:
    """Write a proven variant to the registry, and return the result with what came of that."""
    project = loader.run.project
    name = loader.target.name
    if was_edited_meanwhile(loader.run, name):
        why = f"Nothing was written: {name} or its suites were edited while the trial ran, so it gated other settings."
        return replace(result, not_applied=why)

    before = project.registry
    project.adopt(write_variant(project, loader.target, proven, save=True))
    keep_as_its_verdict(loader, proven)
    notes = list(result.notes)
    if others := other_changed_entries(before, project.registry, name):
        notes.append(f"This also changed {format_list(others)}, which the trial did not gate.")
    return replace(result, applied=True, notes=notes)


def was_edited_meanwhile(run: OpenRun, name: str) -> bool:
    """Return True if the entry on disk, with its gate and suites, is no longer what the run began with."""
    entry_now = Project(run.project.path).target(name, run.plan.overrides).entry
    return portable_fingerprint(entry_now) != read_run(run.folder).portable.get(name)


def other_changed_entries(before: Registry, after: Registry, name: str) -> list[str]:
    """Return the names of the entries that have changed along with this one, since they extend it."""
    others = [other for other in before.entries if other in after.entries and other != name]
    return [
        other for other in others if entry_fingerprint(before.entry(other)) != entry_fingerprint(after.entry(other))
    ]


def write_variant(project: Project, control: Target, variant: Variant, *, save: bool) -> Registry:
    """Return the registry with a variant's changes in the entry. Raise if the entry would not then be that variant."""
    tried = cast(Target, variant.target).entry
    values: dict[str, Any] = as_written(project.registry, tried, variant.changes)
    for key in ("file", "quant", "revision"):  # one way to name the weights displaces another
        if getattr(control.entry, key) and not getattr(tried, key):
            values[key] = None
    if "extra_args" in values or tried.extra_args != control.entry.extra_args:
        values["extra_args"] = list(tried.extra_args)  # less the flags that a varied key has overruled

    def require_what_was_tried(edited: Registry) -> None:
        if not Variant({}, Target(edited.entry(tried.name))).is_same_as(variant):
            message = f"Writing {variant.label} at {control.entry.where} would not give the set-up that is tried."
            hint = "The entry inherits that key, or has been edited meanwhile. Drop --apply, and write it by hand."
            raise BadInput(Cause.CANNOT_APPLY, message, hint)

    return edit.set_values(project.registry, tried.name, values, require_what_was_tried, save=save)


def _result(contest: Contest, variants: list[Variant], unchanged: list[Variant], winner: Variant | None) -> TrialResult:
    control = contest.control
    control_figures = _figures_of(control, contest.goal, [])
    results = {}
    for variant in variants:
        if variant in unchanged:
            figures = replace(control_figures, set=variant.changes, loads=0, warnings=[])
            result = tuning.JudgedVariant(**asdict(figures), verdict="level", reason=UNCHANGED, is_the_control=True)
        else:
            result = _result_of(variant, control, contest.goal)
            if variant.is_same_as(control):
                result = replace(result, reason=result.reason or UNCHANGED)
        results[variant] = result

    best = winner
    if best is None and unchanged:
        best = unchanged[0]
    return TrialResult(
        name=contest.loader.target.name,
        date=datetime.now(UTC).date().isoformat(),
        goal=contest.goal,
        grid=contest.grid,
        control=control_figures if control.loads else None,
        variants=list(results.values()),
        best=results[best] if best else None,
        reference=_reference_of(contest),
        loads=len(contest.loads),
        wall_s=round(sum(load.wall_s for load in contest.loads), 1),
        notes=contest.notes,
    )


def _reference_of(contest: Contest) -> str | None:
    """Return, in words, what the variants' fidelity was measured against."""
    if not contest.control.loads:
        return None
    if baseline := contest.loader.settings.baseline:
        return f"the baseline {read_baseline(Path(baseline)).label}"
    return "the control"


def _result_of(variant: Variant, control: Variant, goal: Goal) -> tuning.JudgedVariant:
    against_control = variant.against(control, goal)
    difference = variant.score_against(control)
    if against_control is None:
        figures = _figures_of(variant, goal, [])
        lacks_room = variant.failed_load and variant.failed_load.lacks_room
        return tuning.JudgedVariant(
            **asdict(figures),
            verdict="no_fit" if lacks_room else "broken",
            reason=variant.problem,
            score_difference=difference,
        )
    if difference and variant.scores_worse_than(control):
        return tuning.JudgedVariant(
            **asdict(_figures_of(variant, goal, [])),
            verdict="worse",
            reason=f"it {describe_difference(difference)}",
            contrast=against_control,
            score_difference=difference,
        )

    warnings = []
    if difference and difference.lost:
        warnings.append(f"it {describe_difference(difference)}")
    if against_control.verdict == "inconclusive":
        warnings.append(f"this box was too noisy to show a difference under {against_control.noise:.0%}")
    if against_control.verdict != "worse":
        warnings += _costs_of(variant, control)
    figures = _figures_of(variant, goal, warnings)
    return tuning.JudgedVariant(
        **asdict(figures), verdict=against_control.verdict, contrast=against_control, score_difference=difference
    )


def _costs_of(variant: Variant, control: Variant) -> list[str]:
    """Return a warning for each of decoding, prefill and memory in which a variant is worse than the control."""
    warnings = []
    for goal in (Goal.DECODE, Goal.PREFILL, Goal.MEMORY):
        against_control = variant.against(control, goal)
        if against_control and against_control.verdict == "worse":
            times = 1 / against_control.gain if goal.is_a_cost else against_control.gain
            warnings.append(f"its {goal.in_words} is {times:.2f} times the control's")
    return warnings


def _figures_of(variant: Variant, goal: Goal, warnings: list[str]) -> tuning.MeasuredSetup:
    if not variant.loads:
        return tuning.MeasuredSetup(set=variant.changes)
    first = variant.loads[0]
    launch = first.result.launch
    gate = first.result.gate
    score = variant.score
    is_the_reference = "baseline" in first.result.steps
    return tuning.MeasuredSetup(
        set=variant.changes,
        loads=len([load for load in variant.loads if load.was_started]),
        figure=_typical_figure(variant, goal),
        decode_tps=_typical_figure(variant, Goal.DECODE),
        prefill_tps=_typical_figure(variant, Goal.PREFILL),
        memory_mib=launch.memory_mib if launch and launch.observed else None,
        kl=0 if is_the_reference else first.kl,
        recalled_tokens=gate.longest_prompt_tokens if gate else None,
        score=tuning.CasesMet(score.correct, score.items) if score else None,
        cells=_cells_of(variant.loads),
        setup=first.bench.setup if first.bench else None,
        warnings=warnings + _caveats_of(first),
        folder=first.folder.path,
    )


def _typical_figure(variant: Variant, goal: Goal) -> float | None:
    figures = variant.figures(goal)
    return round(typical_figure(figures), 3) if figures else None


def _caveats_of(load: LoadResult) -> list[str]:
    caveats = []
    if load.result.gate:
        for check in load.result.gate.checks:
            if check.name == "fidelity" and check.status == "warn":
                caveats.append(f"fidelity warned: {check.detail.splitlines()[0]}")
    if load.bench:
        row = load.bench.rows[0]
        if row.speculative != "off":
            caveats.append(f"it speculates, with acceptance {row.accepted_token_ratio} on this text; yours will differ")
        caveats += list(load.bench.disputes.values())[:1]
    return caveats


def _cells_of(loads: list[LoadResult]) -> list[CellSpeeds]:
    """Return the speeds in each cell of the grid, over all of a variant's loads."""
    bench = loads[0].bench
    if bench is None:
        return []
    batches = defaultdict(list)
    for load in loads:
        for measured in load.measured:
            batches[measured.prompt_shape].append(measured.batch)
    return [speeds_of(cell, batches[cell.shape]) for cell in bench.grid.cells]
