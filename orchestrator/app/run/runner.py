"""A run's life: checked, created or resumed, held by one command at a time, detached, finished.

Carry out a plan. Each target is loaded once for all of its steps, and one's failure does not stop the next.
"""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from orchestrator import settings
from orchestrator.app.baselines import with_its_baseline
from orchestrator.app.project import Project, vocabulary
from orchestrator.app.run.plan import Plan, Verb
from orchestrator.app.run.record import Outcome, Run, RunResult, read_entries, read_run
from orchestrator.app.run.session import Session, remote_of
from orchestrator.app.run.steps import steps_of
from orchestrator.causes import Cause
from orchestrator.endpoint.reply import endpoint_at
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure, OrchestratorError, from_os_error
from orchestrator.host import processes
from orchestrator.host.system import logout_risk
from orchestrator.measure.gate import checks
from orchestrator.measure.suites.own_cases import read_cases
from orchestrator.progress import Progress
from orchestrator.registry.overrides import gate_of_a_url
from orchestrator.registry.schema import (
    VECTOR_KINDS,
    GateSettings,
    baseline_of,
    configuration_of,
    portable_configuration_of,
    suites_of,
)
from orchestrator.runs.folders import EntryFolder, RunFolder, StateFolder
from orchestrator.runs.records import fingerprint, locked, read_if_sound, read_record, to_plain, write_record
from orchestrator.secrets import setting_holds_a_secret
from orchestrator.serving.health import being_measured
from orchestrator.serving.launch import Launch
from orchestrator.serving.server import Server
from orchestrator.serving.setup import other_files_or_pin
from orchestrator.serving.start import served
from orchestrator.units import listed

_KEPT_ON_RESUMING = {
    "grid": "its speed grid",
    "gate_overrides": "its gate",
    "overrides": "its --set keys",
    "trial": "its variants and workload",
    "bisect": "its builds and workload",
}


class Subject(Struct, frozen=True):
    """One thing that a run's steps are performed on."""

    name: str
    target: Target | None  # None for a server at a URL
    settings: GateSettings


class OpenRun(Struct, frozen=True):
    """A run that this process holds."""

    folder: RunFolder
    plan: Plan
    subjects: list[Subject]

    def update(self, **changes: Any) -> None:
        write_record(self.folder.record, replace(read_run(self.folder), **changes))

    def finish(self, did_work: bool) -> None:
        run = read_run(self.folder)
        if did_work or not run.finished:
            self.update(finished=_now(), times_finished=run.times_finished + 1)


def subjects_of(project: Project, plan: Plan) -> list[Subject]:
    """Resolve each entry, and refuse the mistakes that would otherwise show only after a load."""
    subjects = []
    for name in plan.entry_names:
        if plan.remote:
            settings.api_key(plan.remote.endpoint.api_key_env)
            target, gate = None, gate_of_a_url(plan.overrides, vocabulary())
        else:
            target = project.target(name, plan.overrides)
            gate = target.entry.gate
        gate = _with_flags(gate, plan.gate_overrides)
        checks.validate(gate)
        if any(step.is_gate for step in steps_of(plan)) or plan.probe or plan.is_a_search:
            gate = with_its_baseline(project, plan, name if target else None, gate)
        read_cases(gate.suites)
        verb_needs_text = plan.is_a_search or any(one.needs_text and one.name == plan.verb for one in steps_of(plan))
        if target and target.entry.kind in VECTOR_KINDS and verb_needs_text:
            raise BadInput(Cause.WRONG_KIND, f"{name} generates no text.", f"Use `orchestrator gate {name}`.")
        subjects.append(Subject(name, target, gate))
    return subjects


def _with_flags(gate: GateSettings, flags: dict[str, Any]) -> GateSettings:
    """A flag replaces its key, but --require only adds: it must never let go of what the entry requires."""
    still_required = [name for name in gate.require if name not in flags.get("advisory", ())]
    require = tuple(dict.fromkeys([*still_required, *flags.get("require", ())]))
    suites = tuple(map(Path, flags.get("suites", gate.suites)))
    return replace(gate, **flags | {"require": require, "suites": suites})


def open_run(project: Project, plan: Plan, *, resume: bool = False) -> OpenRun:
    if resume:
        return _resume(project, latest(project.state, plan), plan)
    subjects = subjects_of(project, plan)
    _require_storable(plan)
    configuration = _fingerprints(subjects)
    folder = project.state.new_run(plan.verb)
    run = Run(verb=plan.verb, started=_now(), names=plan.names, plan=plan, configuration=configuration, owner=_me())
    portable = {one.name: portable_configuration_of(one.target.entry) for one in subjects if one.target}
    write_record(folder.record, replace(run, portable=portable))
    return OpenRun(folder, plan, subjects)


def _require_storable(plan: Plan) -> None:
    """Refuse a plan that holds a secret, or that could not be read back and would so block `status` and `card`."""
    if plan.bisect and setting_holds_a_secret([plan.bisect.good, plan.bisect.bad, *plan.bisect.among]):
        message = "The address of a build holds a secret, and a run's builds are recorded."
        raise BadInput(Cause.USAGE, message, "Define that build under [engines], and give its name.")
    if plan.remote:
        endpoint_at(plan.remote.endpoint.base_url, plan.remote.endpoint.model)  # which refuses a login
    try:
        msgspec.convert(to_plain(plan), Plan)
    except (msgspec.ValidationError, TypeError) as error:
        raise BadInput(Cause.USAGE, f"An argument is not valid: {error}.", "Correct the value that is named.") from None


def latest(state: StateFolder, wanted: Plan) -> RunFolder:
    """The newest run of this verb on these names, or on any if none is given."""
    for folder in reversed(state.runs()):
        run = read_if_sound(folder.record, Run)
        if run is None and f"-{wanted.verb}" not in folder.id:  # a damaged run that cannot be the one that is meant
            continue
        plan = (run or read_run(folder)).plan
        same_remote = not wanted.remote or (plan.remote and plan.remote.endpoint == wanted.remote.endpoint)
        if plan.verb is wanted.verb and same_remote and wanted.names in ([], plan.names):
            return folder
    message = f"There is no such {wanted.verb} run to resume in {state.path}."
    raise BadInput(Cause.NO_RUN, message, "Run it without --resume.")


def planned(project: Project, wanted: Plan, *, resume: bool) -> Plan:
    """The plan that would be carried out."""
    return read_run(latest(project.state, wanted)).plan if resume else wanted


def require_same_as_before(target: Target, earlier: Launch) -> None:
    """An unpinned engine or a local file can change under a registry that has not."""
    if found := other_files_or_pin(earlier, target):
        message = f"{target.name} cannot be resumed: {'; '.join(found)}."
        raise BadInput(Cause.CONFIGURATION_CHANGED, message, "Start a new run without --resume.")


def _resume(project: Project, folder: RunFolder, wanted: Plan) -> OpenRun:
    """Take over a run, if no one else has it and nothing that its results depend on has changed."""
    with locked("runs", "resuming a run"):
        run = read_run(folder)
        if run.is_active:
            raise BadInput(
                Cause.RUN_ACTIVE, f"Run {folder.id} is still going.", "Follow it with `orchestrator status`."
            )
        plan = replace(run.plan, start=wanted.start, apply=run.plan.apply or wanted.apply)
        subjects = subjects_of(project, plan)
        changed = [name for name, current in _fingerprints(subjects).items() if current != run.configuration.get(name)]
        changed += [f"its {step.name} step" for step in steps_of(wanted) if not step.wanted(plan)]
        for part, in_words in _KEPT_ON_RESUMING.items():  # one that is not given again stays
            if getattr(wanted, part) and fingerprint(getattr(wanted, part)) != fingerprint(getattr(plan, part)):
                changed.append(in_words)
        if changed:
            message = f"Run {folder.id} cannot be resumed: the configuration of {listed(changed)} has changed."
            raise BadInput(Cause.CONFIGURATION_CHANGED, message, "Change it back, or start a new run without --resume.")
        write_record(folder.record, replace(run, owner=_me(), plan=plan))
    return OpenRun(folder, plan, subjects)


class Detached(Struct, frozen=True):
    run_dir: Path
    pid: int
    log: Path


def detach(project: Project, run: OpenRun, progress: Progress, junit: Path | None = None) -> Detached:
    """Hand the run to a process that the terminal cannot reach."""
    argv = processes.python_module("orchestrator", run.plan.verb, "--carry-on", run.folder.path)
    if not project.packaged:
        argv += ["--registry", str(project.path)]
    if junit:
        argv += ["--junit", str(junit)]
    with run.folder.console_log.open("ab") as log:
        child = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log, **processes.detached())
    with child.stdin or log:  # the child waits for this pipe to close, and so never reads a record that is still ours
        started = processes.identify(child.pid)
        if started is None:
            raise Failure(Cause.DETACH_FAILED, "The detached run ended at once.", log=run.folder.console_log)
        run.update(owner=astuple(started), finished=None)
    if risk := logout_risk():
        progress.warn(risk)
    return Detached(run.folder.path, child.pid, run.folder.console_log)


def handed_over(project: Project, run_dir: Path) -> OpenRun:
    """The run, for the process that `detach` starts."""
    folder = RunFolder(run_dir)
    plan = read_run(folder).plan
    return OpenRun(folder, plan, subjects_of(project, plan))


def _fingerprints(subjects: list[Subject]) -> dict[str, str]:
    entries = {one.name: configuration_of(one.target.entry, with_gate=True) for one in subjects if one.target}
    entries |= {f"{one.name}'s suites": suites_of(one.settings) for one in subjects if one.settings.suites}
    return entries | {f"{one.name}'s baseline": baseline_of(one.settings) for one in subjects if one.settings.baseline}


def _me() -> tuple[int, str]:
    return astuple(processes.this_process())


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Execution:
    state: StateFolder
    run: OpenRun
    progress: Progress
    server: Server | None = None  # one that the caller holds, to be used in place of a launch
    use: Callable[[Session], None] | None = None  # called after the steps, while the server still runs

    def carry_out(self) -> RunResult:
        """Do what the plan asks and the run's folder does not yet hold."""
        try:
            worked_on = [subject for subject in self.run.subjects if self._settle(subject)]
            self.run.finish(did_work=bool(worked_on))
        except BaseException:
            with suppress(OSError):
                self.run.update(owner=None)  # a program that calls us lives on, and its run must not look active
            raise
        entries = read_entries(self.run.folder, self.run.plan.entry_names)
        return RunResult(self.run.folder.path, self.run.plan, entries)

    def _settle(self, subject: Subject) -> bool:
        """Record how the subject fares. False if an earlier attempt already has."""
        folder = self.run.folder.entry(subject.name)
        earlier = read_record(folder.outcome, Outcome)
        if earlier and earlier.is_final:
            self.progress.note(f"{subject.name}: already done")
            return False
        self.run.update(finished=None)
        folder.set_load_aside()
        try:
            for load in folder.earlier_loads():
                if subject.target and (launch := read_record(load.launch, Launch)):
                    require_same_as_before(subject.target, launch)
            for step in steps_of(self.run.plan):
                step.before_load(self.run.plan, subject.settings, self.progress)
            with self._session(subject, folder) as session:
                outcome = Outcome(name=subject.name, exit_code=self._perform_steps(session))
        except OrchestratorError as error:
            outcome = Outcome.of_error(subject.name, error)
        except OSError as error:
            outcome = Outcome.of_error(subject.name, from_os_error(error))
        if outcome.error and len(self.run.subjects) > 1:
            self.progress.warn(outcome.error.message)
        write_record(folder.outcome, outcome)
        return True

    @contextmanager
    def _session(self, subject: Subject, folder: EntryFolder) -> Iterator[Session]:
        plan, target, progress = self.run.plan, subject.target, self.progress
        session = partial(Session, plan, subject.settings, self.state, folder, progress)
        if plan.remote:
            yield session(plan.remote)
        elif target:
            with ExitStack() as stack:
                server = self.server or stack.enter_context(served(target, self.state, folder, plan.start, progress))
                if server.path != folder.path:  # a borrowed server: this run must stand on its own
                    stack.enter_context(being_measured(server))
                    write_record(folder.launch, server.launch)
                yield session(remote_of(target, server), target, server)

    def _perform_steps(self, session: Session) -> int:
        """Returns the entry's exit code."""
        plan, has_text = session.plan, session.remote.claims.kind not in VECTOR_KINDS
        steps = [step for step in steps_of(plan) if has_text or not step.needs_text]
        gate_code = max((step.exit_code(step.perform(session)) for step in steps if step.is_gate), default=0)
        if gate_code and not plan.ignore_gate:
            return gate_code
        session.hand_over()
        codes = [step.exit_code(step.perform(session)) for step in steps if not step.is_gate]
        if self.use:
            self.use(session)
        if plan.verb is Verb.SMOKE:  # other verbs may be told to overlook the gate, but it is this one's answer
            codes.append(gate_code)
        return max(codes, default=0)
