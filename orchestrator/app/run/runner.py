"""The one runner: it opens, resumes, detaches and finishes a run, and makes each of the run's loads.

`carry_out` performs a plan's steps on each of its entries. An experiment chooses its own loads, inside `conduct`.
Both go through `OpenRun.load`.
"""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.app.run.descriptions import verdict_on
from orchestrator.app.run.plan import Plan, Recording, Verb
from orchestrator.app.run.record import Outcome, Run, RunResult, read_entries, read_run, result_with
from orchestrator.app.run.resolving import (
    Load,
    fingerprints_of,
    gate_keys_changed_in,
    load_of,
    resolve_each,
    with_fingerprints,
)
from orchestrator.app.run.session import Session, remote_of
from orchestrator.app.run.steps import BASELINE, GATE, Product, Result, held_to_its_new_baseline, steps_of
from orchestrator.app.verdicts import NO_FINGERPRINT, configuration_in, store_verdict
from orchestrator.causes import Cause
from orchestrator.endpoint.reply import endpoint_from_url
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure, OrchestratorError, from_os_error
from orchestrator.host import processes
from orchestrator.host.system import logout_risk
from orchestrator.measure.gate.result import GateResult
from orchestrator.progress import Progress
from orchestrator.registry.schema import (
    VECTOR_KINDS,
    portable_fingerprint,
)
from orchestrator.runs.folders import EntryFolder, RunFolder, StateFolder, now
from orchestrator.runs.records import fingerprint, locked, read_if_sound, read_record, to_plain, write_record
from orchestrator.secrets import setting_holds_a_secret
from orchestrator.serving.health import being_measured
from orchestrator.serving.launch import Launch
from orchestrator.serving.prepare import in_the_way
from orchestrator.serving.server import Server
from orchestrator.serving.setup import changes_on_disk
from orchestrator.serving.start import served
from orchestrator.units import format_list

# The parts of a plan that a resumed run keeps, each in the user's words.
_KEPT_ON_RESUMING = {
    "grid": "its speed grid",
    "gate_overrides": "its gate",
    "overrides": "its --set keys",
    "trial": "its variants and workload",
    "bisect": "its builds and workload",
}


class Detached(Struct, frozen=True):
    """This is a run that another process has taken over."""

    run_dir: Path
    pid: int
    log: Path


@dataclass(frozen=True)
class OpenRun:
    """An OpenRun is a run that this process holds. `loads` has the load that the plan asks of each entry.

    An entry with a mistake has no load, and `mistakes` has its error.
    """

    project: Project
    folder: RunFolder
    plan: Plan
    loads: list[Load]
    mistakes: dict[str, OrchestratorError] = field(default_factory=dict)

    def update(self, **changes: Any) -> None:
        write_record(self.folder.record, replace(read_run(self.folder), **changes))

    def load(
        self,
        load: Load,
        folder: EntryFolder,
        progress: Progress,
        store_gate: Callable[[GateResult], None] | None = None,
    ) -> Outcome:
        """Start or reach a server, perform its steps, and return how that ended. An error is not raised."""
        try:
            for earlier in [*folder.earlier_loads(), folder]:
                if load.target and (launch := read_record(earlier.launch, Launch)):
                    require_same_as_before(load.target, launch)
            folder.set_load_aside()
            for step in steps_of(load.plan):
                if step.finished(folder) is None:
                    step.before_load(load.plan, load.settings, progress)
            with _session(load, self.project.state, folder, progress) as session:
                session.store_gate = store_gate
                exit_code = _perform_steps(session, load.afterwards)
                if load.plan.recording and load.target and not self.plan.is_an_experiment:
                    exit_code = max(exit_code, _keep_the_gate_standing(self, load.name, session))
                return Outcome(name=load.name, exit_code=exit_code)
        except OrchestratorError as error:
            return Outcome.of_error(load.name, error)
        except OSError as error:
            return Outcome.of_error(load.name, from_os_error(error))

    def store_verdict(self, name: str, gate: GateResult | None, failure: Cause | None, progress: Progress) -> None:
        """Store what this run has found as an entry's newest verdict, if the entry's own settings were used."""
        run = read_run(self.folder)
        if name not in run.portable or self.plan.overrides:
            return
        if gate and (changed_keys := run.changed_gate_keys_of(name)):
            if failure is None:
                keys = format_list([f"gate.{key}" for key in changed_keys])
                progress.note(f"{name}: this gate's {keys} is not the entry's own, so the entry's verdict stays")
                return
            gate = None  # the server's failure counts, since the gate's flags do not change the server
        folder = self.folder.entry(name)
        citation = self.folder.citation(earlier_endings=run.times_finished)
        verdict = verdict_on(name, citation, read_record(folder.launch, Launch), gate, failure)
        entry_fingerprint = portable_fingerprint(self.project.target(name).entry)
        if entry_fingerprint != run.portable[name]:  # a suite or a template was edited, so either may have been used
            entry_fingerprint = NO_FINGERPRINT
        verdict = replace(verdict, configuration=configuration_in(self.project, entry_fingerprint))
        store_verdict(self.project, folder, verdict, progress)

    def finish(self) -> None:
        run = read_run(self.folder)
        if not run.finished:
            self.update(finished=now(), times_finished=run.times_finished + 1)

    @contextmanager
    def released_if_cut_off(self) -> Iterator[None]:
        """Give up the run if this block raises. A program that calls us lives on, and its run must not look active."""
        try:
            yield
        except BaseException:
            with suppress(OSError):
                self.update(owner=None)
            raise


def open_run(project: Project, plan: Plan, *, resume: bool = False) -> OpenRun:
    """Create a run for a plan, or take over the newest run that is like it."""
    if resume:
        return _resume(project, _newest_like(project.state, plan), plan)
    loads, mistakes = resolve_each(project, plan)
    _require_storable(plan)
    run = Run(
        verb=plan.verb,
        started=now(),
        names=plan.names,
        plan=plan,
        unresolved=list(mistakes),
        stores_verdicts=True,
        owner=astuple(processes.this_process()),
    )
    run = with_fingerprints(project, run, loads)
    folder = project.state.new_run(plan.verb)
    write_record(folder.record, run)
    return OpenRun(project, folder, plan, loads, mistakes)


def carry_out(
    run: OpenRun,
    progress: Progress,
    *,
    server: Server | None = None,
    afterwards: Callable[[Session], None] | None = None,
) -> RunResult:
    """Do what the plan asks and the run's folder does not yet hold. One entry's failure does not stop the next."""
    with run.released_if_cut_off():
        loads = {load.name: replace(load, server=server, afterwards=afterwards) for load in run.loads}
        for name in run.plan.entry_names:
            _settle(run, name, loads.get(name), progress)
        run.finish()
    return RunResult(run.folder.path, run.plan, read_entries(run.folder, run.plan.entry_names))


def conduct(run: OpenRun, product: Product[Result], experiment: Callable[[], Result], progress: Progress) -> Result:
    """Carry out an experiment as a run of one entry, and store its result. Its error is stored, and raised.

    A resumed experiment starts again from its beginning, and finds the loads that it has already made.
    """
    (load,) = run.loads
    folder = run.folder.entry(load.name)
    run.update(finished=None)
    with run.released_if_cut_off():
        try:
            GATE.before_load(run.plan, load.settings, progress)
            result = experiment()
            write_record(folder.result(product.name), result)
        except OrchestratorError as error:
            write_record(folder.outcome, Outcome.of_error(load.name, error))
            run.finish()
            raise
    write_record(folder.outcome, Outcome(name=load.name, exit_code=product.exit_code(result)))
    run.finish()
    return result


def detach(run: OpenRun, progress: Progress, junit: Path | None = None) -> Detached:
    """Hand a run to a process that the terminal cannot reach. `stop` finds that process by its arguments."""
    project = run.project
    argv = processes.python_module("orchestrator", run.plan.verb, "--carry-on", run.folder.path)
    if not project.packaged:
        argv += ["--registry", str(project.path)]
    if junit:
        argv += ["--junit", str(junit)]
    with run.folder.console_log.open("ab") as log:
        child = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=log, stderr=log, **processes.detached_popen_options()
        )
    with child.stdin or log:  # the child waits for this pipe to close, and so never reads a record that is still ours
        new_owner = processes.identify(child.pid)
        if new_owner is None:
            raise Failure(Cause.DETACH_FAILED, "The detached run ended at once.", log=run.folder.console_log)
        run.update(owner=astuple(new_owner), finished=None)
    if risk := logout_risk():
        progress.warn(risk)
    return Detached(run.folder.path, child.pid, run.folder.console_log)


def handed_over(project: Project, run_dir: Path) -> OpenRun:
    """Return the run that `detach` has handed to this process."""
    folder = RunFolder(run_dir)
    plan = read_run(folder).plan
    return OpenRun(project, folder, plan, *resolve_each(project, plan))


def planned(project: Project, wanted: Plan, *, resume: bool) -> Plan:
    """Return the plan that would be carried out, which for a resumed run is the stored one."""
    if resume:
        return read_run(_newest_like(project.state, wanted)).plan
    return wanted


def require_same_as_before(target: Target, earlier: Launch) -> None:
    """Raise if the engine or a file has changed since an earlier load of a run that is being resumed."""
    if changes := changes_on_disk(earlier, target):
        message = f"{target.name} cannot be resumed: {'; '.join(changes)}."
        raise BadInput(Cause.CONFIGURATION_CHANGED, message, "Start a new run without --resume.")


def _settle(run: OpenRun, name: str, load: Load | None, progress: Progress) -> None:
    """Make one entry's load and record how it ended, unless an earlier attempt has given a clear answer."""
    folder = run.folder.entry(name)
    earlier = read_record(folder.outcome, Outcome)
    if earlier and earlier.is_final:
        progress.note(f"{name}: already done")
        return
    run.update(finished=None)
    if load is None:
        outcome = Outcome.of_error(name, run.mistakes[name])
    else:
        outcome = _load_for_a_verdict(run, load, folder, progress)
    if outcome.error and len(run.plan.entry_names) > 1:
        progress.warn(outcome.error.message)
    write_record(folder.outcome, outcome)


def _load_for_a_verdict(run: OpenRun, load: Load, folder: EntryFolder, progress: Progress) -> Outcome:
    if run.plan.recording:
        try:
            load = _with_todays_baseline(run, load)
        except OrchestratorError as error:
            return Outcome.of_error(load.name, error)
        if load.plan.recording is None:
            progress.note(f"{load.name} keeps the baseline that it has; `baseline --replace` records another")
    outcome = run.load(load, folder, progress, lambda gate: run.store_verdict(load.name, gate, None, progress))
    if outcome.error:
        outcome = _with_a_fix_that_applies(run, load, outcome)
        result = result_with(folder, outcome)
        if result.failure and not _was_hurried(load, result.failure):
            run.store_verdict(load.name, result.gate, result.failure, progress)
    return outcome


def _with_a_fix_that_applies(run: OpenRun, load: Load, outcome: Outcome) -> Outcome:
    """Take --replace out of the fix for a taken port, where that flag replaces a baseline and not a server."""
    error = outcome.error
    if run.plan.verb is not Verb.BASELINE or error is None or error.cause is not Cause.PORT_TAKEN:
        return outcome
    if load.target is None or not in_the_way(load.target, run.project.state):
        return outcome
    return replace(outcome, error=replace(error, hint="Stop that server first, with `orchestrator stop`."))


def _with_todays_baseline(run: OpenRun, load: Load) -> Load:
    """Return a load that is held to its baseline as it is now, since a twin may just have recorded one."""
    resolved = load_of(run.project, run.plan, load.name)
    write_record(run.folder.record, with_fingerprints(run.project, read_run(run.folder), [resolved]))
    return replace(resolved, server=load.server, afterwards=load.afterwards)


def _keep_the_gate_standing(run: OpenRun, name: str, session: Session) -> int:
    """Hold a server to the baseline that it has just recorded, where its gate would otherwise be repeated.

    Return the exit code that this adds to the load's.
    """
    recorded = BASELINE.stored(session.folder)
    gate = GATE.stored(session.folder)
    stays_up = session.server is not None and session.server.shared
    # An entry that requires a baseline was excused from it for this gate, which therefore gave no verdict.
    lacks_a_verdict = run.plan.verb is Verb.SMOKE and bool(read_run(run.folder).changed_gate_keys_of(name))
    if recorded is None or gate is None or not (stays_up or lacks_a_verdict):
        return 0
    try:
        load = load_of(run.project, replace(run.plan, recording=None), name)
    except BadInput:  # it still lacks the baseline that it asks for, which its next gate reports
        return 0
    if load.settings.baseline != str(recorded.file):
        return 0
    session.settings = load.settings
    gate = held_to_its_new_baseline(session, gate)
    if lacks_a_verdict and not gate_keys_changed_in(run.project, load):
        write_record(session.folder.result(GATE.name), gate)
        write_record(run.folder.record, with_fingerprints(run.project, read_run(run.folder), [load]))
        run.store_verdict(name, gate, None, session.progress)
        return GATE.exit_code(gate)
    return 0


def _was_hurried(load: Load, failure: Cause) -> bool:
    """Return True if a load timed out because a flag or a variable gave it less time than its entry does."""
    if failure is not Cause.HEALTH_TIMEOUT or load.target is None:
        return False
    given_s = load.plan.start.health_timeout_s or settings.health_timeout_s()
    return given_s is not None and given_s < load.target.entry.health_timeout_s


@contextmanager
def _session(load: Load, state: StateFolder, folder: EntryFolder, progress: Progress) -> Iterator[Session]:
    with ExitStack() as stack:
        server = load.server
        remote = load.plan.remote
        if load.target:
            server = server or stack.enter_context(served(load.target, state, folder, load.plan.start, progress))
            if server.path != folder.path:  # it is borrowed, and this run's records must stand on their own
                stack.enter_context(being_measured(server, progress))
                write_record(folder.launch, server.launch)
            remote = remote_of(load.target, server)
        assert remote is not None  # a load has a target, or else its plan has a URL
        yield Session(
            plan=load.plan,
            settings=load.settings,
            state=state,
            folder=folder,
            progress=progress,
            remote=remote,
            target=load.target,
            server=server,
        )


def _perform_steps(session: Session, afterwards: Callable[[Session], None] | None) -> int:
    """Perform the gates and then, if they allow it, the other steps. Return the worst of their exit codes."""
    plan = session.plan
    steps = steps_of(plan)
    if session.remote.claims.kind in VECTOR_KINDS:
        steps = [step for step in steps if not step.needs_text]

    gate_codes = [step.exit_code(step.perform(session)) for step in steps if step.is_gate]
    if any(gate_codes):
        if not plan.ignore_gate:
            return max(gate_codes)
        steps = [step for step in steps if not step.needs_a_pass]
    session.hand_over()
    codes = [step.exit_code(step.perform(session)) for step in steps if not step.is_gate]
    if afterwards:
        afterwards(session)
    if plan.gate_sets_exit_code:
        codes += gate_codes
    return max(codes, default=0)


def _require_storable(plan: Plan) -> None:
    """Refuse a plan that holds a secret, or that could not be read back and would so block `status` and `card`."""
    if plan.bisect and setting_holds_a_secret([plan.bisect.good, plan.bisect.bad, *plan.bisect.among]):
        message = "The address of a build holds a secret, and a run's builds are recorded."
        raise BadInput(Cause.USAGE, message, "Define that build under [engines], and give its name.")
    if plan.remote:
        endpoint_from_url(plan.remote.endpoint.base_url, plan.remote.endpoint.model)  # which refuses a login
    try:
        msgspec.convert(to_plain(plan), Plan)
    except (msgspec.ValidationError, TypeError) as error:
        message = f"An argument is not valid: {error}."
        raise BadInput(Cause.USAGE, message, "Correct the value that is named.") from None


def _newest_like(state: StateFolder, wanted: Plan) -> RunFolder:
    """Return the newest run of this verb on these names, or on any names if none is given."""
    for folder in reversed(state.runs()):
        run = read_if_sound(folder.record, Run)
        if run is None and f"-{wanted.verb}" not in folder.id:  # it is damaged, but cannot be the one that is meant
            continue
        plan = (run or read_run(folder)).plan
        same_server = not wanted.remote or (plan.remote and plan.remote.endpoint == wanted.remote.endpoint)
        if plan.verb is wanted.verb and same_server and wanted.names in ([], plan.names):
            return folder
    message = f"There is no such {wanted.verb} run to resume in {state.path}."
    raise BadInput(Cause.NO_RUN, message, "Run it without --resume.")


def _resume(project: Project, folder: RunFolder, wanted: Plan) -> OpenRun:
    """Take over a run, if no one else has it and nothing that its results depend on has changed."""
    with locked("runs", "resuming a run"):
        run = read_run(folder)
        if run.is_active:
            hint = "Follow it with `orchestrator status`."
            raise BadInput(Cause.RUN_ACTIVE, f"Run {folder.id} is still going.", hint)
        plan = replace(run.plan, start=wanted.start, apply=run.plan.apply or wanted.apply)
        loads, mistakes = resolve_each(project, plan)
        for name, error in mistakes.items():
            if name not in run.unresolved:  # it was sound, so it has changed
                raise error
        mended = [load for load in loads if load.name in run.unresolved]
        if mended:
            run = with_fingerprints(project, replace(run, unresolved=list(mistakes)), mended)
        changed = _changed_since(run, folder, loads)
        if wanted.recording not in (None, Recording(), plan.recording):
            changed.append("its recording")
        changed += [f"its {step.name} step" for step in steps_of(wanted) if not step.wanted(plan)]
        for part, in_words in _KEPT_ON_RESUMING.items():
            given = getattr(wanted, part)
            if given and fingerprint(given) != fingerprint(getattr(plan, part)):
                changed.append(in_words)
        if changed:
            message = f"Run {folder.id} cannot be resumed: the configuration of {format_list(changed)} has changed."
            hint = "Change it back, or start a new run without --resume."
            raise BadInput(Cause.CONFIGURATION_CHANGED, message, hint)
        # The entries are unchanged, so their fingerprints can be given to a stored run that lacks them.
        portable = {load.name: portable_fingerprint(load.target.entry) for load in loads if load.target}
        write_record(folder.record, replace(run, owner=astuple(processes.this_process()), plan=plan, portable=portable))
    return OpenRun(project, folder, plan, loads, mistakes)


def _changed_since(run: Run, folder: RunFolder, loads: list[Load]) -> list[str]:
    """Return the names of the fingerprints that have changed. A baseline that the run recorded is no change."""
    recorded_files = []
    for entry_folder in folder.entries():
        if recorded := BASELINE.stored(entry_folder):
            recorded_files.append(str(recorded.file))
    changed = []
    for load in loads:
        compared = load
        if load.settings.baseline in recorded_files:
            compared = replace(load, settings=replace(load.settings, baseline=None))
        changed += [
            name for name, current in fingerprints_of([compared]).items() if current != run.configuration.get(name)
        ]
    return changed
