"""--apply: the winner gets the full gate, and only then takes the entry's place in the registry.

trial: an entry against its variants.
"""

import shutil
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, cast

from msgspec.structs import asdict, replace

from orchestrator.app.cards import update_after_a_run
from orchestrator.app.experiments import contest as auto
from orchestrator.app.experiments.contest import Contest, Entrant, side_of, variant_of
from orchestrator.app.experiments.loads import Exam, Load, Loader, carry_out, grid_for, open_search, require_own_engines
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Plan, Trial
from orchestrator.app.run.runner import OpenRun, Subject, planned
from orchestrator.app.run.steps import TRIAL
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.measure.fidelity import read_baseline
from orchestrator.measure.gate.result import WHOLE
from orchestrator.measure.tuning import TrialResult, Variant
from orchestrator.progress import Progress
from orchestrator.registry import edit
from orchestrator.registry.overrides import as_written, dotted
from orchestrator.registry.schema import Registry, configuration_of, portable_configuration_of
from orchestrator.reports import experiment_report
from orchestrator.reports.page import publish
from orchestrator.units import listed


def require_writable(project: Project, control: Target, variant: Entrant) -> None:
    """So that a trial does not find out at its end."""
    if variant.target:
        _write(project, control, variant, save=False)


def apply(project: Project, contest: Contest, winner: Entrant) -> str | None:
    """Returns why nothing was written, if that is so. The gate is the one that the entry would have."""
    target, loader = cast(Target, winner.target), contest.loader
    if winner.other_changes and contest.may_cost_any_kl(winner):
        return "Nothing was written: with no gate.max_kl, the cost of other weights could hide a fault in the flags."
    loader.progress.note(f"Load {len(contest.loads) + 1}: {winner.label}, for the full gate")
    gated = loader.load(f"{winner.name}-gate", target, Exam(settings=contest.settings, scope=WHOLE))
    winner.loads.append(gated)
    if gated.problem:
        return f"Nothing was written, since {winner.label} failed the full gate."
    before = project.registry
    project.adopt(_write(project, cast(Target, contest.control.target), winner, save=True))
    entry = project.target(target.name).entry
    loader.run.update(changed_the_entry=True, portable={entry.name: portable_configuration_of(entry)})
    if not loader.run.plan.overrides:
        _make_it_the_entrys(gated, contest)
    if others := _changed_entries(before, project.registry, entry.name):
        contest.notes.append(f"This also changed {listed(others)}, which the trial did not gate.")
    return None


def _make_it_the_entrys(gated: Load, contest: Contest) -> None:
    """Cards read the entry's own folder."""
    for path in (gated.folder.launch, gated.folder.server_log, gated.folder.result("gate")):
        shutil.copy(path, contest.loader.folder.path)


def _changed_entries(before: Registry, after: Registry, apart_from: str) -> list[str]:
    both = [name for name in before.entries if name in after.entries and name != apart_from]
    return [name for name in both if configuration_of(before.entries[name]) != configuration_of(after.entries[name])]


def _write(project: Project, control: Target, variant: Entrant, *, save: bool) -> Registry:
    tried = cast(Target, variant.target)
    values: dict[str, Any] = as_written(project.registry, tried.entry, variant.changes)
    for key in ("file", "quant", "revision"):  # one way to name the weights displaces another
        if getattr(control.entry, key) and not getattr(tried.entry, key):
            values[key] = None
    if "extra_args" in values or tried.entry.extra_args != control.entry.extra_args:
        values["extra_args"] = list(tried.entry.extra_args)  # less the flags that a varied key overruled

    def require_what_was_tried(edited: Registry) -> None:
        if not Entrant({}, Target(edited.entry(tried.name))).is_same_as(variant):
            message = f"Writing {variant.label} at {control.entry.where} would not give the set-up that is tried."
            hint = "The entry inherits that key, or has been edited meanwhile. Drop --apply, and write it by hand."
            raise BadInput(Cause.CANNOT_APPLY, message, hint)

    return edit.set_values(project.registry, tried.name, values, require_what_was_tried, save=save)


UNCHANGED = "it is the entry as it stands"


def variants_of(project: Project, plan: Plan, control: Target) -> list[Entrant]:
    """Those that were named. Every mistake that can be seen in them is refused here, before any load."""
    wanted = cast(Trial, plan.trial).variants
    variants = [Entrant.of(project, control.name, plan.overrides, one, place) for place, one in enumerate(wanted)]
    if any("engine" in one for one in wanted):
        require_own_engines()
    if plan.apply:
        if any(not key.startswith("gate.") for key in dotted(plan.overrides)):
            message = "--apply would write a winner that was judged with other settings than the entry has."
            raise BadInput(Cause.USAGE, message, "Give those keys to --vary instead of --set, or drop --apply.")
        for variant in [Entrant({}, control), *variants]:
            require_writable(project, control, variant)
    return variants


def the_same_as(control: Entrant, variants: list[Entrant]) -> list[Entrant]:
    """Those that need no load of their own. If that is all of them, the entry is being held to itself."""
    unchanged = [one for one in variants if one.is_same_as(control)]
    return unchanged if len(unchanged) < len(variants) else []


def open_trial(project: Project, plan: Plan, *, resume: bool) -> OpenRun:
    stored = planned(project, plan, resume=resume)
    variants_of(project, replace(stored, apply=plan.apply), project.target(stored.names[0], stored.overrides))
    return open_search(project, plan, resume=resume)


def trial(project: Project, run: OpenRun, progress: Progress) -> TrialResult:
    result = carry_out(project.state, run, TRIAL, partial(_conduct, project), progress)
    if result.applied:
        update_after_a_run(project, [result.name], progress)
    return result


def _conduct(project: Project, subject: Subject, loader: Loader) -> TrialResult:
    plan, target = loader.run.plan, cast(Target, subject.target)
    wanted, variants = cast(Trial, plan.trial), variants_of(project, plan, target)
    grid = grid_for(wanted.workload, [target, *(one.target for one in variants if one.target)], subject.settings)
    contest = Contest(loader, subject.settings, wanted.workload.goal, grid, Entrant({}, target))
    unchanged = the_same_as(contest.control, variants)
    if wanted.budget:
        winner = auto.search(contest, wanted.budget, partial(Entrant.of, project, target.name, plan.overrides, place=0))
    else:
        winner = _try_each(contest, [one for one in variants if one not in unchanged])

    applied, not_applied = False, None
    if plan.apply and winner and not winner.is_same_as(contest.control):
        not_applied = apply(project, contest, winner)
        applied = not_applied is None
    if winner and winner.problem:
        winner = None
    result = _result(contest, variants or contest.variants, unchanged, winner)
    result = replace(result, applied=applied, not_applied=not_applied)
    publish(experiment_report.trial_document(result), loader.folder.report_markdown, loader.folder.report_page)
    return result


def _try_each(contest: Contest, variants: list[Entrant]) -> Entrant | None:
    contest.admit_control()
    admitted = list(filter(contest.admit, variants))
    if admitted:
        contest.screen_control()
    for variant in admitted:
        contest.screen(variant)
    contest.hold_each_quant_to_itself()
    return contest.decide(admitted)


def _result(contest: Contest, entrants: list[Entrant], unchanged: list[Entrant], winner: Entrant | None) -> TrialResult:
    control, reference = contest.control, None
    side = side_of(control, contest.goal, [])
    variants = {}
    for entrant in entrants:
        if entrant in unchanged:
            figures = replace(side, set=entrant.changes, loads=0, warnings=[])
            variants[entrant] = Variant(**asdict(figures), verdict="level", reason=UNCHANGED, is_the_control=True)
        else:
            found = variant_of(entrant, control, contest.goal)
            variants[entrant] = (
                replace(found, reason=found.reason or UNCHANGED) if entrant.is_same_as(control) else found
            )
    if control.loads:
        own = contest.settings.baseline
        reference = f"the baseline {read_baseline(Path(own)).label}" if own else "the control"
    best = winner or next(iter(unchanged), None)
    return TrialResult(
        name=cast(Target, control.target).name,
        date=datetime.now(UTC).date().isoformat(),
        goal=contest.goal,
        grid=contest.grid,
        control=side if control.loads else None,
        variants=list(variants.values()),
        best=variants[best] if best else None,
        reference=reference,
        loads=len(contest.loads),
        wall_s=round(sum(load.wall_s for load in contest.loads), 1),
        notes=contest.notes,
    )
