"""A trial of several entries: one after another, in one run, and one failure does not stop the rest.

The registry is written only when every entry has been tried, so that a run that is cut off can be resumed.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from dataclasses import replace as with_fields
from functools import partial
from textwrap import shorten
from typing import Literal, cast

from msgspec.structs import replace

from orchestrator.app.cards import update_after_a_run
from orchestrator.app.experiments import trial, upgrade
from orchestrator.app.experiments.contest import Variant
from orchestrator.app.experiments.loads import Exam, Loader, open_experiment
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Plan, Trial
from orchestrator.app.run.record import Outcome, Run
from orchestrator.app.run.resolving import loads_of
from orchestrator.app.run.runner import OpenRun, planned
from orchestrator.app.run.steps import GATE, TRIAL
from orchestrator.app.servers import serve
from orchestrator.app.verdicts import Verdicts
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError, Refused
from orchestrator.measure.gate.result import WHOLE_GATE
from orchestrator.measure.tuning import JudgedVariant, TrialResult, VariantVerdict
from orchestrator.progress import Progress
from orchestrator.registry.edit import followers_of_the_default
from orchestrator.registry.schema import NOTHINK, VECTOR_KINDS, Registry, entry_fingerprint
from orchestrator.reports.document import publishable
from orchestrator.reports.experiment_report import variant_evidence
from orchestrator.runs.records import read_if_sound, write_record
from orchestrator.secrets import safe_to_show
from orchestrator.serving.server import Server
from orchestrator.serving.start import StartOptions, stopped_meanwhile
from orchestrator.units import format_list

_BEST_FIRST = ("better", "level", "inconclusive", "worse", "broken", "no_fit")
_LONGEST_REASON_ON_A_CARD = 100
_EDITED = "it was edited while the trial ran"


@dataclass
class EntryTrial:
    """An EntryTrial is what became of one entry. `passed` is the verdict on one that was gated and not timed."""

    name: str
    verdict: VariantVerdict | Literal["passed", "error", "not_tried"]
    reason: str | None = None  # why it is not to change
    action: Literal["applied", "moved", "held"] | None = None
    loads: int = 0
    result: TrialResult | None = None
    variant: JudgedVariant | None = None  # the one that did best
    failure: Outcome | None = None
    proven: Variant | None = None  # it has passed the full gate

    @property
    def is_applied(self) -> bool:
        return self.action in ("applied", "moved")

    @property
    def exit_code(self) -> int:
        if self.failure:
            return self.failure.exit_code
        if self.reason and self.verdict != "not_tried":
            return Refused.exit_code
        return 0

    @property
    def remarks(self) -> list[str]:
        """Return what the table does not show: its reason, the fix for its error, and its warnings."""
        remarks = [self.reason] if self.reason else []
        if self.failure and self.failure.error and self.failure.error.hint:
            remarks = [f"{self.reason} {self.failure.error.hint}"]
        if self.result and self.variant and not self.reason:
            if self.verdict == "inconclusive":
                remarks.append("It measured no slower, but the noise could hide a loss.")
            remarks += self.variant.warnings + self.result.notes
        return remarks

    def refuse(self, reason: str) -> None:
        """Keep a proven variant out of the registry."""
        self.proven = None
        self.reason = reason


@dataclass
class Trials:
    """This holds what became of each entry, and the conclusion."""

    entries: list[EntryTrial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    headline: str = "The registry is unchanged."

    @property
    def exit_code(self) -> int:
        return max(entry.exit_code for entry in self.entries)

    @property
    def loads(self) -> int:
        return sum(entry.loads for entry in self.entries)

    def of(self, name: str) -> EntryTrial | None:
        return next((entry for entry in self.entries if entry.name == name), None)


def is_of_several(plan: Plan) -> bool:
    return len(plan.names) > 1 or plan.tries_every_entry


def for_every_entry(project: Project, plan: Plan, *, resume: bool) -> Plan:
    """Return a plan with the names that --all means, which when resuming are those of the newest such run."""
    if resume:
        for folder in reversed(project.state.runs()):
            run = read_if_sound(folder.record, Run)
            if run and run.plan.tries_every_entry:
                return replace(plan, names=run.names)
        raise BadInput(Cause.NO_RUN, "There is no trial of all entries to resume.", "Run it without --resume.")

    reasons = _reasons_not_to_try(project, plan)
    names = [name for name, reason in reasons.items() if reason is None]
    if not names:
        each = "".join(f" {name}: {str(reason).rstrip('.')}." for name, reason in reasons.items())
        raise BadInput(Cause.USAGE, f"--all finds no entry to try.{each}", "Name the entries that you mean.")
    return replace(plan, names=names)


def left_out(project: Project, plan: Plan) -> dict[str, str]:
    """Return why --all does not try an entry, by the entry's name."""
    if not plan.tries_every_entry:
        return {}
    reasons = _reasons_not_to_try(project, plan)
    others = [name for name in reasons if name not in plan.names]
    return {name: reasons[name] or "it could not be tried when this run began" for name in others}


def require_no_mistake(project: Project, plan: Plan) -> None:
    """Raise now for each mistake in the variants, and if --apply could not write what it is to write."""
    registry = project.registry
    loads_of(project, plan)
    for name in plan.names:
        _variants_of(project, plan, name)
    engine = upgrade.new_default(registry, plan)
    if engine and plan.apply:
        trial.require_own_settings(plan)
        upgrade.move_default(registry, engine, dict.fromkeys(registry.entries, "not tried"), save=False)


def open_trials(project: Project, plan: Plan, *, resume: bool) -> OpenRun:
    require_no_mistake(project, replace(planned(project, plan, resume=resume), apply=plan.apply))
    return open_experiment(project, plan, resume=resume)


def run_trials(run: OpenRun, progress: Progress) -> Trials:
    """Try each entry, and then apply what was proven. A server that --replace stops is brought back however it ends."""
    project = run.project
    engine = upgrade.new_default(project.registry, run.plan)
    loaders = {load.name: Loader(with_fields(run, loads=[load]), progress) for load in run.loads}
    serve_anew = partial(_serve_anew, project, project.registry, progress)
    trials = Trials()
    run.update(finished=None)
    with run.released_if_cut_off(), ExitStack() as stopped:
        if engine:  # once, since it would fail alike for every entry, and before any server has to wait for it
            project.target(run.plan.names[0], {"engine": engine}).install(progress)
        for loader in loaders.values():
            stopped.enter_context(stopped_meanwhile(loader.target, project.state, run.plan.start, progress, serve_anew))
        for number, (name, loader) in enumerate(loaders.items(), 1):
            progress.note(f"Entry {number} of {len(loaders)}: {name}")
            trials.entries.append(_try(loader, trials))
            _store(loader, trials.entries[-1])
        trials.entries += [EntryTrial(name, "not_tried", why) for name, why in left_out(project, run.plan).items()]

        if run.plan.apply:
            _apply(run, loaders, trials, engine)
        run.finish()
        if changed := [entry.name for entry in trials.entries if entry.action and entry.name in loaders]:
            update_after_a_run(project, changed, progress)
    return trials


# Which entries --all means


def _reasons_not_to_try(project: Project, plan: Plan) -> dict[str, str | None]:
    """Return every entry's name, with None if --all tries it.

    An upgrade also moves the twins that have no table. Those that are in use, and so have a verdict, count as entries.
    """
    registry = project.registry
    engine = upgrade.new_default(registry, plan)
    verdicts = Verdicts(project)
    engines = [changes["engine"] for changes in cast(Trial, plan.trial).variants if changes.get("engine")]
    for name in list(registry.entries)[:1]:  # a misspelt engine is the command's mistake, and no entry's
        for varied in engines:
            Variant.of(project, name, {}, {"engine": varied}, place=0)
    followers = followers_of_the_default(registry) if engine else registry.entries

    reasons: dict[str, str | None] = {}
    for name, entry in registry.entries.items():
        if engines and all(registry.engines[varied].kind != entry.engine_spec.kind for varied in engines):
            reasons[name] = f"it runs on {entry.engine_spec.kind}"
        elif name not in followers or (engine and entry.image):
            reasons[name] = f"it has a pin of its own, {entry.image or entry.engine_spec.name}"
        elif engine and entry.engine == engine:
            reasons[name] = f"it is on {engine} already"
        elif entry.kind in VECTOR_KINDS and not engine:
            reasons[name] = "it generates no text to time"
        else:
            reasons[name] = _obstacle_to(project, plan, name)
        twin = name + NOTHINK
        if engine and reasons[name] is None and twin not in registry.entries and verdicts.newest_on(twin):
            reasons[twin] = _obstacle_to(project, plan, twin)
    return reasons


def _obstacle_to(project: Project, plan: Plan, name: str) -> str | None:
    """Return an entry's mistake, or that it would start a download that nobody has asked for."""
    try:
        (load,) = loads_of(project, replace(plan, names=[name]))
    except BadInput as error:
        return error.message
    weights = cast(Target, load.target).known_weights()
    if weights is None or any(part.missing for part in weights.parts):
        return "its weights are not on this machine"
    return None


# Trying one entry


def _variants_of(project: Project, plan: Plan, name: str) -> list[Variant]:
    if upgrade.new_default(project.registry, plan):  # which is written as a whole, and not entry by entry
        plan = replace(plan, apply=False)
    return trial.variants_of(project, plan, project.target(name, plan.overrides))


def _try(loader: Loader, so_far: Trials) -> EntryTrial:
    """Make one entry's loads. An error is not raised."""
    run = loader.run
    registry = run.project.registry
    name = loader.target.name
    is_an_upgrade = upgrade.new_default(registry, run.plan) is not None
    try:
        GATE.before_load(run.plan, loader.settings, loader.progress)
        variants = _variants_of(run.project, run.plan, name)
        if not is_an_upgrade or upgrade.is_timed(registry, run.plan, name):
            return _entry_of(trial.decide(loader, variants, is_an_upgrade=is_an_upgrade))
        twin = so_far.of(upgrade.timed_twin_of(registry, run.plan, name) or "")
        if twin and twin.reason:
            return EntryTrial(name, "not_tried", f"it stays with its twin, {twin.name}")
        return _gate_only(loader, variants[0])
    except OrchestratorError as error:
        loader.progress.warn(error.message)
        loads = len(list(loader.folder.path.glob(f"*/{loader.folder.launch.name}")))
        return EntryTrial(name, "error", error.message, loads=loads, failure=Outcome.of_error(name, error))


def _entry_of(decision: trial.Decision) -> EntryTrial:
    result = decision.result
    variant = result.best
    if variant is None and result.variants:
        variant = min(result.variants, key=lambda variant: _BEST_FIRST.index(variant.verdict))
    entry = EntryTrial(result.name, "level", loads=result.loads, result=result, variant=variant, proven=decision.proven)
    if variant:
        entry.verdict = variant.verdict
    has_a_winner = result.best and not result.best.is_the_control and not result.not_applied
    if result.passed or has_a_winner:
        return entry
    if variant is None:
        entry.reason = "there was no value to try"
    elif variant.reason or result.not_applied:
        entry.reason = variant.reason or result.not_applied
    else:
        entry.reason = f"{variant.verdict}: {variant_evidence(result, variant)}"
    return entry


def _gate_only(loader: Loader, variant: Variant) -> EntryTrial:
    name = loader.target.name
    if variant.target is None:
        return EntryTrial(name, "broken", variant.refusal)
    loader.progress.note(f"Load 1: {variant.label}, for the full gate")
    load = loader.load(f"{variant.name}-gate", variant.target, Exam(settings=loader.settings, scope=WHOLE_GATE))
    variant.loads.append(load)
    if load.problem:
        return EntryTrial(name, "no_fit" if load.lacks_room else "broken", load.problem, loads=int(load.was_started))
    return EntryTrial(name, "passed", loads=1, proven=variant)


def _store(loader: Loader, entry: EntryTrial) -> None:
    if entry.result:
        write_record(loader.folder.result(TRIAL.name), entry.result)
        trial.publish_report(loader, entry.result)
    write_record(loader.folder.outcome, entry.failure or Outcome(name=entry.name, exit_code=entry.exit_code))


# Applying


def _apply(run: OpenRun, loaders: dict[str, Loader], trials: Trials, engine: str | None) -> None:
    """Write the proven variants to the registry as it now is, and make their full gates the entries' verdicts."""
    project = run.project
    project.adopt(project.read_registry())
    for entry in trials.entries:
        is_gone = {entry.name, entry.name.removesuffix(NOTHINK)}.isdisjoint(project.registry.entries)
        if entry.proven and (is_gone or trial.was_edited_meanwhile(run, entry.name)):
            entry.refuse(_EDITED)
    if engine:
        _move_the_default(project, trials, engine)
    else:
        _write_each(project, loaders, trials)

    for name, loader in loaders.items():
        entry = cast(EntryTrial, trials.of(name))
        if entry.proven:
            trial.keep_as_its_verdict(loader, entry.proven)
        if entry.result and entry.action == "held":
            why = shorten(publishable(safe_to_show(str(entry.reason))), _LONGEST_REASON_ON_A_CARD, placeholder=" …")
            entry.result = replace(entry.result, held=f"Held back from {engine}: {why}")
        if entry.result and entry.reason and entry.result.passed:
            entry.result = replace(entry.result, not_applied=f"Nothing was written: {entry.reason}.")
        if entry.result:
            entry.result = replace(entry.result, applied=entry.is_applied)
        _store(loader, entry)
    if (run.plan.overrides or run.plan.gate_overrides) and any(entry.is_applied for entry in trials.entries):
        trials.notes.append(
            "A gate with other settings than the entry's is no verdict: run `orchestrator smoke --stale`."
        )


def _move_the_default(project: Project, trials: Trials, engine: str) -> None:
    registry = project.registry
    followers = followers_of_the_default(registry)
    for twin in trials.entries:
        base = trials.of(twin.name.removesuffix(NOTHINK))
        if twin.name in registry.entries or base is None or base is twin:
            continue
        # One table is all that the two have, so they move together or not at all.
        if base.proven and not twin.proven:
            base.refuse(f"its twin, {twin.name}, did not pass: {twin.reason}")
        elif twin.proven and not base.proven:
            twin.refuse(f"it stays with its twin, {base.name}")
    if not any(entry.proven for entry in trials.entries):
        trials.headline = f"No entry passed on {engine}, so the registry is unchanged."
        return

    reasons_to_hold = {}
    for name in followers:
        entry = trials.of(name)
        if registry.entry(name).engine != engine and not (entry and entry.proven):
            reasons_to_hold[name] = entry.reason if entry and entry.reason else _EDITED
    project.adopt(upgrade.move_default(registry, engine, reasons_to_hold, save=True))

    for entry in trials.entries:
        table = entry.name if entry.name in registry.entries else entry.name.removesuffix(NOTHINK)
        if entry.proven:
            entry.action = "moved"
        elif table in reasons_to_hold:
            entry.action = "held"
    actions = [entry.action for entry in trials.entries]
    trials.headline = (
        f"The default engine is {engine}: {actions.count('moved')} moved, {actions.count('held')} held back."
    )


def _write_each(project: Project, loaders: dict[str, Loader], trials: Trials) -> None:
    """Write each winner to its own entry, unless another entry of the trial would inherit what it has not proven."""
    at_the_start = project.registry
    for entry in trials.entries:
        if entry.proven is None or _is_as_proven(project.registry, entry):  # it may have inherited its winner
            continue
        control = loaders[entry.name].target
        try:
            edited = trial.write_variant(project, control, entry.proven, save=False)
        except BadInput as error:
            entry.refuse(error.message)
            continue
        heirs = [trials.of(name) for name in trial.other_changed_entries(project.registry, edited, entry.name)]
        if unproven := [heir.name for heir in heirs if heir and not _is_as_proven(edited, heir)]:
            entry.refuse(f"that would also change {format_list(unproven)}, which did not pass with it")
            continue
        project.adopt(trial.write_variant(project, control, entry.proven, save=True))

    applied = [entry for entry in trials.entries if entry.proven]
    for entry in applied:
        entry.action = "applied"
    if applied:
        trials.headline = (
            f"The registry and the cards have the winners of {format_list([one.name for one in applied])}."
        )
    changed = trial.other_changed_entries(at_the_start, project.registry, "")
    if others := [name for name in changed if name not in loaders]:
        trials.notes.append(f"This also changed {format_list(others)}, which the trial did not gate.")


def _is_as_proven(registry: Registry, entry: EntryTrial) -> bool:
    return entry.proven is not None and Variant({}, Target(registry.entry(entry.name))).is_same_as(entry.proven)


def _serve_anew(project: Project, before: Registry, progress: Progress, stopped: Server) -> bool:
    """Serve a stopped server's entry as it now is, if the trial has changed it. Return True if it is then serving."""
    name = stopped.name
    launch = stopped.known_launch
    is_an_entry = name in before.entries or name.removesuffix(NOTHINK) in before.entries
    if launch is None or not is_an_entry or not project.owns(stopped.home):
        return False
    try:
        if entry_fingerprint(before.entry(name)) == entry_fingerprint(project.registry.entry(name)):
            return False
        with serve(project, project.target(name, launch.overrides), StartOptions(detach=True), progress):
            return True
    except OrchestratorError as error:
        progress.warn(f"{name} did not start on its new set-up, so it comes back as it was: {error.message}")
        return False
