"""The loads of an experiment: what is asked of each, and what each showed.

Each load has its own folder and is stored as it ends, so that a resumed run repeats none.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Plan, Recording, Workload
from orchestrator.app.run.record import EntryResult, Outcome, read_entry, result_with
from orchestrator.app.run.resolving import Load
from orchestrator.app.run.runner import OpenRun, conduct, open_run, planned, require_same_as_before
from orchestrator.app.run.steps import Product, Result
from orchestrator.causes import Blame, Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure, OrchestratorError
from orchestrator.measure.bench import BenchResult, StoredBatch
from orchestrator.measure.fidelity import Fidelity
from orchestrator.measure.gate.result import WHOLE_GATE, Scope
from orchestrator.measure.grid import Grid
from orchestrator.measure.scores import SuiteScore
from orchestrator.measure.tuning import Goal, figure_of_round
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import read_if_sound, read_rows, write_record
from orchestrator.serving.prepare import admit, in_the_way, prepare
from orchestrator.serving.start import stopped_meanwhile
from orchestrator.serving.supervisor import ProcessRecord

_DEEPEST_TOKENS = 8192
_SHALLOWEST_TOKENS = 256
_FEWEST_STREAMS = 4
_MOST_STREAMS = 16
# How an engine ends on SIGKILL, SIGTERM or SIGINT, as a process and in a container. It may catch the last two, and
# exit with 0, which a server never does unasked.
_EXIT_CODES_OF_A_KILL = (-9, -15, -2, 137, 143, 130, 0)


class Exam(Struct, frozen=True, kw_only=True):
    """An Exam is what is asked of one load. With nothing, the server has only to come up."""

    settings: GateSettings
    scope: Scope | None = None  # how much of the gate it gets
    grid: Grid | None = None  # the requests that are timed
    records_baseline: bool = False  # for later loads to be held to


@dataclass(frozen=True)
class LoadResult:
    """A LoadResult is what one load showed, or why it was refused."""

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
        return self.result.gate is not None and "fidelity" in self.result.gate.blockers

    @property
    def kl(self) -> float | None:
        return self.fidelity.mean_kl if self.fidelity else None

    @property
    def score(self) -> SuiteScore | None:
        return SuiteScore.of_gate(self.result.gate)

    @property
    def lacks_room(self) -> bool:
        if error := self.result.outcome.error:
            return error.cause.blame is Blame.ROOM
        return bool(self.bench and self.bench.skipped)

    @property
    def problem(self) -> str | None:
        """Return what went wrong in a sentence, or None if nothing did."""
        if error := self.result.outcome.error:
            return f"{error.message} It said: {error.said}" if error.said else error.message
        gate = self.result.gate
        if gate and not gate.passed:
            for check in gate.checks:
                if check.name in gate.causes:
                    return f"{check.name}: {check.detail.splitlines()[0]}"
            return gate.stopped_early
        bench = self.bench
        if bench is None:
            return None
        if bench.errors:
            return f"{bench.errors} timed requests failed. The first: {bench.first_error}"
        if bench.skipped:
            return f"it cannot hold the timed requests: {next(iter(bench.skipped.values()))}"
        if not self.rounds(Goal.REQUEST):
            return "its replies could not be timed"
        return None

    def forget(self) -> None:
        """Remove its outcome, so that a resumed run makes this load again."""
        self.folder.outcome.unlink()

    @cached_property
    def measured(self) -> list[StoredBatch]:
        return read_rows(self.folder.bench_requests, StoredBatch)

    def rounds(self, goal: Goal) -> list[float]:
        """Return the goal's figure for each round of requests. If one round has none, the list is empty."""
        if not (self.bench and self.result.launch):
            return []
        if goal is Goal.MEMORY:
            return [self.result.launch.memory_mib]
        batches_by_round = defaultdict(list)
        for measured in self.measured:
            batches_by_round[measured.repeat].append(measured.batch)
        figures = []
        for batches in batches_by_round.values():
            figure = figure_of_round(goal, batches, self.bench.grid.output_tokens)
            if not figure:
                return []
            figures.append(figure)
        return figures


@dataclass(frozen=True)
class Loader:
    """A Loader asks the runner for an experiment's loads, and finds those that an earlier attempt has made."""

    run: OpenRun
    progress: Progress

    @property
    def target(self) -> Target:
        """Return the entry that the experiment is about, unchanged."""
        target = self.run.loads[0].target
        assert target is not None  # an experiment cannot be run against a URL
        return target

    @property
    def settings(self) -> GateSettings:
        return self.run.loads[0].settings

    @property
    def folder(self) -> EntryFolder:
        """Return the entry's own folder, in which each load has one."""
        return self.run.folder.entry(self.target.name)

    def earlier(self, label: str, target: Target) -> LoadResult | None:
        """Return the load with this label, if an earlier attempt has finished it."""
        folder = self.folder.inner(label)
        result = read_entry(folder)
        if result is None:
            return None
        if result.launch:
            require_same_as_before(target, result.launch)
        return LoadResult(folder, result)

    def refusal(self, label: str, target: Target) -> LoadResult | None:
        """Return a stored refusal if the engine does not take the target's flags, or if the target does not fit.

        Nothing is downloaded. A resumed run gets the refusal that an earlier attempt stored.
        """
        if earlier := self.earlier(label, target):
            return None if earlier.was_started else earlier
        try:
            admit(target, self.run.project.state, self.progress, force=False)
        except OrchestratorError as error:
            return self._store(label, Outcome.of_error(target.name, error))
        return None

    def load(self, label: str, target: Target, exam: Exam) -> LoadResult:
        """Load a target and examine it, unless an earlier attempt has."""
        if earlier := self.earlier(label, target):
            return earlier
        folder = self.folder.inner(label)
        outcome = self._attempt(folder, target, exam)
        if _was_killed(folder, outcome):
            self.progress.warn(
                "something outside killed the engine, which says nothing about it, so it is loaded again"
            )
            outcome = self._attempt(folder, target, exam)
        if _was_killed(folder, outcome) and outcome.exception:
            raise outcome.exception
        return self._store(label, outcome)

    def _attempt(self, folder: EntryFolder, target: Target, exam: Exam) -> Outcome:
        folder.set_load_aside()
        for stale in (folder.bench_requests, folder.result("bench"), folder.result("baseline")):
            stale.unlink(missing_ok=True)  # another process's figures must not mix with this one's
        try:
            prepare(target, self.run.project.state, self.progress, force=False)
        except OrchestratorError as error:
            return Outcome.of_error(target.name, error)
        plan = replace(
            self.run.plan,
            gate=exam.scope is not None,
            scope=exam.scope or WHOLE_GATE,
            grid=exam.grid,
            measure_drift=False,  # an experiment measures drift between its loads
            recording=Recording(str(folder.reference), overwrite=True) if exam.records_baseline else None,
        )
        load = Load(name=target.name, target=target, plan=plan, settings=exam.settings)
        started = time.monotonic()  # only now, since a download is no part of a budget
        outcome = self.run.load(load, folder, self.progress)
        return replace(outcome, wall_s=round(time.monotonic() - started, 1))

    def _store(self, label: str, outcome: Outcome) -> LoadResult:
        """Store how a load ended. An error that is not the set-up's fault is raised instead, and ends the run."""
        error = outcome.exception
        if error and error.cause.blame is Blame.OUTSIDE:
            raise error
        folder = self.folder.inner(label)
        write_record(folder.outcome, outcome)
        return LoadResult(folder, result_with(folder, outcome))


def open_experiment(project: Project, plan: Plan, *, resume: bool) -> OpenRun:
    """Open an experiment's run, unless a server is on an entry's port and may not be stopped."""
    stored = planned(project, plan, resume=resume)
    if stored.bisect:
        require_own_engines()
    for name in stored.names:
        # Such a server would be borrowed for one load, and be in the way of the next.
        servers = in_the_way(project.target(name, stored.overrides), project.state)
        if servers and not plan.start.replace:
            server = servers[0]
            message = f"{server.name} is {server.state} on port {server.port}, and every load of {name} needs that."
            raise Failure(Cause.PORT_TAKEN, message, f"Run `orchestrator stop {server.name}`, or add --replace.")
    return open_run(project, plan, resume=resume)


def run_experiment(
    run: OpenRun, product: Product[Result], experiment: Callable[[Loader], Result], progress: Progress
) -> Result:
    """Carry out an experiment. A server that --replace stops for it is brought back however it ends."""
    loader = Loader(run, progress)

    def with_the_port_free() -> Result:
        with stopped_meanwhile(loader.target, run.project.state, run.plan.start, progress):
            return experiment(loader)

    return conduct(run, product, with_the_port_free, progress)


def require_own_engines() -> None:
    """Raise if a variable overrules the registry's engines, since no two builds could then be compared."""
    if settings.llama_bin_dir():
        message = "LOCAL_LLM_LLAMA_BIN_DIR is set, so every llama.cpp engine would be that one build."
        raise BadInput(Cause.BAD_SETTING, message, "Unset it, and give that build an engine with bin_dir.")


def exam_of_the_trusted(settings: GateSettings, scope: Scope, grid: Grid | None = None) -> Exam:
    """Return the exam of the load that the others are held to. It records a baseline if the entry has none."""
    if settings.baseline:
        return Exam(settings=settings, scope=scope, grid=grid)
    require = tuple(name for name in settings.require if name != "fidelity")
    return Exam(settings=replace(settings, require=require), scope=scope, grid=grid, records_baseline=True)


def held_to(trusted: LoadResult, settings: GateSettings) -> GateSettings:
    """Return the settings that hold another load to the trusted one.

    Fidelity stays advisory only if the trusted load itself needed that waiver.
    """
    gate = trusted.result.gate
    advisory = settings.advisory
    if gate is None or "fidelity" not in gate.waived:
        advisory = tuple(name for name in advisory if name != "fidelity")
    return replace(settings, baseline=settings.baseline or str(trusted.folder.reference), advisory=advisory)


def floor_met_by(score: SuiteScore) -> str:
    """Return the flag that lowers the suite's floor to this score."""
    percent = 100 * score.correct // score.items
    return f"--set gate.min_suite_score={percent / 100:g}"


def grid_for(workload: Workload, targets: list[Target], settings: GateSettings) -> Grid:
    """Return the requests that are timed, which are the same for every load.

    By default they have two depths that every target holds, and that are no longer than the gate's documents.
    """
    limits = [_DEEPEST_TOKENS, settings.prompt_tokens or _DEEPEST_TOKENS]
    limits += [target.knobs.ctx_per_slot // 2 for target in targets if target.knobs.ctx_per_slot]
    deep = max(min(limits), _SHALLOWEST_TOKENS)
    shallow = max(deep // 8, _SHALLOWEST_TOKENS)
    lengths = {shallow, deep}
    streams = 1
    if workload.goal is Goal.THROUGHPUT:  # every target gets as many requests, so that more slots show as a gain
        lengths = {shallow}
        most_slots = max(target.knobs.slots or 0 for target in targets)
        streams = min(max(most_slots, _FEWEST_STREAMS), _MOST_STREAMS)
    return Grid(
        lengths=tuple(sorted(set(workload.lengths or lengths))),
        contents=("prose",),
        streams=(workload.streams or streams,),
        repeats=workload.repeats,
        output_tokens=workload.output_tokens,
    )


def _was_killed(folder: EntryFolder, outcome: Outcome) -> bool:
    """Return True if the engine was ended by a signal from outside, with no cause in its log and no lack of memory."""
    if outcome.error is None or outcome.error.cause is not Cause.ENGINE_DIED:
        return False
    process = read_if_sound(folder.process, ProcessRecord)
    return bool(process and process.ending and process.ending.exit_code in _EXIT_CODES_OF_A_KILL)
