"""Carry out a plan. Each target is loaded once for all of its steps, and one's failure does not stop the next."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from orchestrator.app.plan import Verb
from orchestrator.app.results import RunResult, read_entries
from orchestrator.app.run_record import Outcome
from orchestrator.app.runs import OpenRun, Subject, require_same_as_before
from orchestrator.app.session import Session, remote_of
from orchestrator.app.steps import steps_of
from orchestrator.errors import OrchestratorError, from_os_error
from orchestrator.progress import Progress
from orchestrator.registry.schema import VECTOR_KINDS
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import read_record, write_record
from orchestrator.serving.health import being_measured
from orchestrator.serving.launch import Launch
from orchestrator.serving.server import Server
from orchestrator.serving.start import served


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
