"""--apply: the winner gets the full gate, and only then takes the entry's place in the registry."""

import shutil
from typing import Any, cast

from orchestrator.app.project import Project
from orchestrator.app.searching.contest import Contest
from orchestrator.app.searching.entrants import Entrant
from orchestrator.app.searching.loads import Exam, Load
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.measure.gate.scope import WHOLE
from orchestrator.registry import edit
from orchestrator.registry.fingerprint import configuration_of, portable_configuration_of
from orchestrator.registry.overrides import as_written
from orchestrator.registry.schema import Registry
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
    entry = project.target(target.name).model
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
    both = [name for name in before.models if name in after.models and name != apart_from]
    return [name for name in both if configuration_of(before.models[name]) != configuration_of(after.models[name])]


def _write(project: Project, control: Target, variant: Entrant, *, save: bool) -> Registry:
    tried = cast(Target, variant.target)
    values: dict[str, Any] = as_written(project.registry, tried.model, variant.changes)
    for key in ("file", "quant", "revision"):  # one way to name the weights displaces another
        if getattr(control.model, key) and not getattr(tried.model, key):
            values[key] = None
    if "extra_args" in values or tried.model.extra_args != control.model.extra_args:
        values["extra_args"] = list(tried.model.extra_args)  # less the flags that a varied key overruled

    def require_what_was_tried(edited: Registry) -> None:
        if not Entrant({}, Target(edited.model(tried.name))).is_same_as(variant):
            message = f"Writing {variant.label} at {control.model.where} would not give the set-up that is tried."
            hint = "The entry inherits that key, or has been edited meanwhile. Drop --apply, and write it by hand."
            raise BadInput(Cause.CANNOT_APPLY, message, hint)

    return edit.set_values(project.registry, tried.name, values, require_what_was_tried, save=save)
