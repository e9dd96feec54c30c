"""One load among many. Each has its own folder and is stored as it ends, so that a resumed run repeats none.

Carry out a search as a run, which can be resumed, detached and listed like any other.

The requests that are timed, the same for every load.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.app.run import steps
from orchestrator.app.run.plan import Plan, Recording, Workload
from orchestrator.app.run.record import EntryResult, Outcome, read_entry
from orchestrator.app.run.runner import OpenRun, Subject, open_run, planned, require_same_as_before
from orchestrator.app.run.session import Session, remote_of
from orchestrator.app.run.steps import Product, Result
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure, OrchestratorError
from orchestrator.measure.bench import BenchResult, Measured
from orchestrator.measure.fidelity import Fidelity
from orchestrator.measure.gate.result import WHOLE, Scope
from orchestrator.measure.grid import Grid
from orchestrator.measure.tuning import Goal, figure_of
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import read_rows, write_record
from orchestrator.serving.prepare import admit, in_the_way, prepare
from orchestrator.serving.start import served

# These come from the machine, the network or the person. They end the run, and are no verdict on what was loaded.
_NOT_ITS_FAULT = (
    *("stopped", "owner_gone", "supervisor_died", "port_taken", "bind_failed", "disk_full", "os_error"),
    *("hub_unreachable", "gated_repo", "checksum_mismatch", "node_unreachable", "api_key_missing", "bad_setting"),
    *("bad_repo", "not_on_hub", "no_repo", "missing_file", "missing_quant", "ambiguous_quant"),
    *("tool_missing", "runtime_failed", "no_logprobs", "too_noisy", "bad_baseline", "bad_record", "newer_format"),
)
_NO_ROOM = ("does_not_fit", "fit_unknown", "out_of_memory", "oom_killed", "memory_guard", "not_enough_kv_memory")


class Exam(Struct, frozen=True, kw_only=True):
    """What is asked of a load. With nothing, it has only to come up."""

    settings: GateSettings
    scope: Scope | None = None
    grid: Grid | None = None
    records: bool = False  # a baseline, for later loads to be held to


@dataclass(frozen=True)
class Load:
    folder: EntryFolder
    result: EntryResult

    @property
    def bench(self) -> BenchResult | None:
        return self.result.steps.get("bench")

    @property
    def was_started(self) -> bool:
        return self.result.launch is not None

    @property
    def wall_s(self) -> float:
        return self.result.outcome.wall_s or 0

    @property
    def fidelity(self) -> Fidelity | None:
        return self.result.gate.fidelity if self.result.gate else None

    @property
    def fails_fidelity(self) -> bool:
        return bool(self.result.gate and "fidelity" in self.result.gate.blockers)

    @property
    def kl(self) -> float | None:
        return self.fidelity.mean_kl if self.fidelity else None

    @property
    def lacks_room(self) -> bool:
        error = self.result.outcome.error
        if error:
            return error.cause in (*_NO_ROOM, "context_too_small")
        return bool(self.bench and self.bench.skipped)

    @property
    def problem(self) -> str | None:
        """What went wrong, in a sentence."""
        if error := self.result.outcome.error:
            return f"{error.message} It said: {error.said}" if error.said else error.message
        if (found := self.result.gate) and not found.passed:
            details = (f"{one.name}: {one.detail.splitlines()[0]}" for one in found.checks if one.name in found.causes)
            return next(details, found.stopped_early)
        if self.bench and self.bench.errors:
            return f"{self.bench.errors} timed requests failed. The first: {self.bench.first_error}"
        if self.bench and self.bench.skipped:
            return f"it cannot hold the timed requests: {next(iter(self.bench.skipped.values()))}"
        return "its replies could not be timed" if self.bench and not self.rounds(Goal.REQUEST) else None

    def forget(self) -> None:
        """So that a resumed run makes it again."""
        self.folder.outcome.unlink()

    @cached_property
    def measured(self) -> list[Measured]:
        return read_rows(self.folder.bench_requests, Measured)

    def rounds(self, goal: Goal) -> list[float]:
        """A figure for each round of requests, or none at all."""
        if not (self.bench and self.result.launch):
            return []
        if goal is Goal.MEMORY:
            return [self.result.launch.memory_mib]
        batches = defaultdict(list)
        for one in self.measured:
            batches[one.repeat].append(one.batch)
        figures = [figure_of(goal, group, self.bench.grid.output_tokens) for group in batches.values()]
        return list(filter(None, figures)) if all(figures) else []


def for_the_trusted(settings: GateSettings, scope: Scope, grid: Grid | None = None) -> Exam:
    """The exam of the load that others are held to. It records a baseline if the entry has none."""
    if settings.baseline:
        return Exam(settings=settings, scope=scope, grid=grid)
    require = tuple(name for name in settings.require if name != "fidelity")
    return Exam(settings=replace(settings, require=require), scope=scope, grid=grid, records=True)


def held_to(trusted: Load, settings: GateSettings) -> GateSettings:
    """A waiver of fidelity that the trusted load did not need is none for the others."""
    gate, advisory = trusted.result.gate, settings.advisory
    if not (gate and "fidelity" in gate.waived):
        advisory = tuple(name for name in advisory if name != "fidelity")
    return replace(settings, baseline=settings.baseline or str(trusted.folder.reference), advisory=advisory)


@dataclass(frozen=True)
class Loader:
    state: StateFolder
    run: OpenRun
    folder: EntryFolder  # the entry's
    progress: Progress

    def earlier(self, label: str, target: Target) -> Load | None:
        """The load that an earlier attempt finished."""
        folder = self.folder.inner(label)
        result = read_entry(folder)
        if result and result.launch:
            require_same_as_before(target, result.launch)
        return Load(folder, result) if result else None

    def refusal(self, label: str, target: Target) -> Load | None:
        """The stored refusal, if the installed engine does not take its flags or it does not fit. Downloads nothing."""
        if found := self.earlier(label, target):
            return None if found.was_started else found
        try:
            admit(target, self.state, self.progress, force=False)
        except OrchestratorError as error:
            return self._store(label, _outcome_of(target, error))
        return None

    def load(self, label: str, target: Target, exam: Exam) -> Load:
        if found := self.earlier(label, target):
            return found
        folder, started = self.folder.inner(label), time.monotonic()
        folder.set_load_aside()
        for stale in (folder.bench_requests, folder.result("bench"), folder.result("baseline")):
            stale.unlink(missing_ok=True)  # of another process, whose figures must not mix with this one's
        try:
            prepare(target, self.state, self.progress, force=False)
            started = time.monotonic()  # a download is no part of a budget
            with self._session(folder, target, exam) as session:
                _examine(session, exam)
            outcome = Outcome(name=target.name, exit_code=0)
        except OrchestratorError as error:
            outcome = _outcome_of(target, error)
        return self._store(label, replace(outcome, wall_s=round(time.monotonic() - started, 1)))

    @contextmanager
    def _session(self, folder: EntryFolder, target: Target, exam: Exam) -> Iterator[Session]:
        state, recording = self.state, Recording(str(folder.reference), overwrite=True)
        plan = replace(self.run.plan, scope=exam.scope or WHOLE, grid=exam.grid, recording=recording)
        with served(target, state, folder, plan.start, self.progress) as server:
            yield Session(plan, exam.settings, state, folder, self.progress, remote_of(target, server), target, server)

    def _store(self, label: str, outcome: Outcome) -> Load:
        folder = self.folder.inner(label)
        write_record(folder.outcome, outcome)
        return Load(folder, read_entry(folder) or EntryResult(outcome, None, {}))


def _examine(session: Session, exam: Exam) -> None:
    if exam.scope and not steps.GATE.perform(session).passed:
        return
    session.hand_over()
    if exam.grid:
        steps.BENCH.perform(session)
    if exam.records:
        steps.BASELINE.perform(session)


def _outcome_of(target: Target, error: OrchestratorError) -> Outcome:
    if error.cause in _NOT_ITS_FAULT:
        raise error
    return Outcome.of_error(target.name, error)


def require_own_engines() -> None:
    if settings.llama_bin_dir():
        message = "LOCAL_LLM_LLAMA_BIN_DIR is set, so every llama.cpp engine would be that one build."
        raise BadInput(Cause.BAD_SETTING, message, "Unset it, and give that build an engine with bin_dir.")


def open_search(project: Project, plan: Plan, *, resume: bool) -> OpenRun:
    """A server on the entry's port would be borrowed for one load, and be in the way of the next."""
    stored = planned(project, plan, resume=resume)
    if stored.bisect:
        require_own_engines()
    target = project.target(stored.names[0], stored.overrides)
    for server in [] if plan.start.replace else in_the_way(target, project.state):
        message = f"{server.name} is {server.state} on port {server.port}, and every load of {target.name} needs that."
        raise Failure(Cause.PORT_TAKEN, message, f"Run `orchestrator stop {server.name}`, or add --replace.")
    return open_run(project, plan, resume=resume)


def carry_out(
    state: StateFolder,
    run: OpenRun,
    product: Product[Result],
    conduct: Callable[[Subject, Loader], Result],
    progress: Progress,
) -> Result:
    """A resumed search is conducted from its start, and finds the loads that it has already made."""
    (subject,) = run.subjects
    loader = Loader(state, run, run.folder.entry(subject.name), progress)
    run.update(finished=None)
    try:
        steps.GATE.before_load(run.plan, subject.settings, progress)
        result = conduct(subject, loader)
        write_record(loader.folder.result(product.name), result)
    except OrchestratorError as error:
        _finish(loader, Outcome.of_error(subject.name, error))
        raise
    except BaseException:
        with suppress(OSError):
            run.update(owner=None)
        raise
    _finish(loader, Outcome(name=subject.name, exit_code=product.exit_code(result)))
    return result


def _finish(loader: Loader, outcome: Outcome) -> None:
    write_record(loader.folder.outcome, outcome)
    loader.run.finish(did_work=True)


_DEEPEST, _SHALLOWEST = 8192, 256
_FEWEST_STREAMS, _MOST_STREAMS = 4, 16


def grid_for(workload: Workload, targets: list[Target], settings: GateSettings) -> Grid:
    """Two depths that every target holds, and that are no longer than the documents of the entry's gate."""
    halves = [target.knobs.ctx_per_slot // 2 for target in targets if target.knobs.ctx_per_slot]
    deep = max(min([_DEEPEST, settings.prompt_tokens or _DEEPEST, *halves]), _SHALLOWEST)
    lengths, streams = {max(deep // 8, _SHALLOWEST), deep}, 1
    if workload.goal is Goal.THROUGHPUT:  # one load of requests for all, so that more slots show as a gain
        lengths = {min(lengths)}
        streams = min(max([_FEWEST_STREAMS, *(target.knobs.slots or 0 for target in targets)]), _MOST_STREAMS)
    return Grid(
        lengths=tuple(sorted(set(workload.lengths or lengths))),
        contents=("prose",),
        streams=(workload.streams or streams,),
        repeats=workload.repeats,
        output_tokens=workload.output_tokens,
    )
