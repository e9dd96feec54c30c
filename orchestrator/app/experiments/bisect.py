"""A bisection finds the two neighbouring builds of an engine between which an entry goes from good to bad."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.experiments.loads import (
    Exam,
    Loader,
    LoadResult,
    exam_of_the_trusted,
    floor_met_by,
    grid_for,
    held_to,
    run_experiment,
)
from orchestrator.app.run.plan import Bisection
from orchestrator.app.run.runner import OpenRun
from orchestrator.app.run.session import description_of
from orchestrator.app.run.steps import BISECT
from orchestrator.causes import Blame, Cause
from orchestrator.engines.logs import last_lines
from orchestrator.engines.pins.git import Series, series_of
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError, Refused
from orchestrator.measure.gate.checks import EXERCISE_NAMES
from orchestrator.measure.gate.result import WHOLE_GATE, GateResult, Scope
from orchestrator.measure.scores import failed_by_score_alone
from orchestrator.measure.tuning import BisectResult, BisectStep, Contrast, contrast, typical_figure
from orchestrator.progress import Progress
from orchestrator.reports import experiment_report
from orchestrator.reports.page import publish
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import fingerprint
from orchestrator.units import format_list

_LOG_LINES = 15


class _Test(Struct, frozen=True):
    """This is what each build between the ends is asked."""

    in_words: str
    exam: Exam | None  # None if it takes no load


def run_bisection(run: OpenRun, progress: Progress) -> BisectResult:
    return run_experiment(run, BISECT, _conduct, progress)


def _conduct(loader: Loader) -> BisectResult:
    wanted = cast(Bisection, loader.run.plan.bisect)
    own_engine = loader.target.entry.engine_spec
    engines = loader.run.project.registry.engines
    with series_of(own_engine, engines, wanted.good, wanted.bad, wanted.among, loader.progress) as series:
        if len(series.specs) < 2:
            raise BadInput(Cause.BAD_RANGE, "--good and --bad are the same build.", "Give two that differ.")
        result = _Search(loader, wanted, series).run()

    log_lines = []
    if folder := result.step_of(result.first_bad).folder:
        log = EntryFolder(folder).server_log
        if log.exists():
            log_lines = last_lines(log, _LOG_LINES)
    document = experiment_report.bisect_document(result, log_lines)
    publish(document, loader.folder.report_markdown, loader.folder.report_page)
    return result


@dataclass
class _Search:
    """This is a bisection under way. Its steps and its loads are kept by the name of their build."""

    loader: Loader
    wanted: Bisection
    series: Series
    steps: dict[str, BisectStep] = field(default_factory=dict)
    loads: dict[str, list[LoadResult]] = field(default_factory=dict)

    def run(self) -> BisectResult:
        builds = list(self.series.specs)
        test = self._check_the_ends(builds[0], builds[-1])
        last_good = 0
        first_bad = len(builds) - 1
        while untried := [at for at in range(last_good + 1, first_bad) if builds[at] not in self.steps]:
            halfway = (last_good + first_bad) / 2
            middle = min(untried, key=lambda at: abs(at - halfway))
            verdict = self._try(builds[middle], test.exam, may_skip=True).verdict
            if verdict == "good":
                last_good = middle
            elif verdict == "bad":
                first_bad = middle

        launch = self.loads[builds[0]][0].result.launch
        return BisectResult(
            name=self.loader.target.name,
            date=datetime.now(UTC).date().isoformat(),
            last_good=builds[last_good],
            first_bad=builds[first_bad],
            untested=builds[last_good + 1 : first_bad],
            bad_is_newer=self.series.bad_is_newer,
            test=test.in_words,
            goal=self.wanted.workload.goal if self.wanted.slower else None,
            builds=len(builds),
            steps=list(self.steps.values()),
            setup=description_of(launch) if launch else None,
            notes=self._notes_on_a_second_fault(builds[first_bad], builds[-1]),
        )

    def _check_the_ends(self, good: str, bad: str) -> _Test:
        """Raise unless the good end is good and the bad end is bad. Return the cheapest test that tells them apart."""
        settings = self.loader.settings
        grid = grid_for(self.wanted.workload, [self.loader.target], settings) if self.wanted.slower else None
        exam = exam_of_the_trusted(settings, WHOLE_GATE, grid)
        # Where nothing must be built, the bad end is asked first: if it refuses the entry, no baseline is needed.
        if not self.series.is_built_in_place and self._ask(bad, None).reason:
            exam = replace(exam, grid=None, records_baseline=False)
        if reason := self._try(good, exam).reason:
            raise _good_end_fails(good, reason, self.loads[good][0])

        exam = replace(exam, settings=held_to(self.loads[good][0], settings), records_baseline=False)
        step = self._try(bad, exam)
        if step.verdict == "good":
            raise _bad_end_passes(step, self.steps[good], self.wanted)
        speed = self._speed_against_the_good_end(bad)
        if speed and not self.loads[bad][0].problem and speed.verdict != "worse":
            message = f"The ends cannot be told apart on this box: {step.reason}, and the noise is {speed.noise:.0%}."
            raise Refused(Cause.BAD_ENDS, message, "Quiet the box, or raise --output-tokens.")
        return _cheapest_test(self.loads[bad][0], exam)

    def _try(self, build: str, exam: Exam | None, *, may_skip: bool = False) -> BisectStep:
        """Ask a build, and make its answer a step of the bisection."""
        self.loader.progress.note(f"Build {len(self.steps) + 1}: {build}")
        step = self._ask(build, exam, may_skip=may_skip)
        self.steps[build] = step
        note = f"{build} is {step.verdict}"
        if step.reason:
            note += f": {step.reason}"
        self.loader.progress.note(note)
        return step

    def _ask(self, build: str, exam: Exam | None, *, may_skip: bool = False) -> BisectStep:
        """Install a build and examine it. With `may_skip`, one that cannot be built or fetched is skipped."""
        unchanged = self.loader.target
        target = Target(replace(unchanged.entry, engine_spec=self.series.specs[build]), unchanged.overrides)
        label = f"build-{build[-40:]}-{fingerprint(build)[:4]}"
        if not self.loader.earlier(label, target):
            try:
                self._install(build, target)
            except OrchestratorError as error:
                if not may_skip or error.cause.blame is Blame.OUTSIDE:  # then no other build would fare better
                    raise
                return BisectStep(build=build, verdict="skipped", reason=error.message)

        self.loads[build] = []
        if refusal := self.loader.refusal(label, target):
            self.loads[build].append(refusal)
        elif exam:
            self.loads[build].append(self.loader.load(label, target, exam))
        if exam and self._is_close_to_the_limit(build):
            self.loader.progress.note(f"{build} is close to the limit, so it is timed again")
            self._install(build, target)
            self.loads[build].append(self.loader.load(f"{label}-again", target, replace(exam, scope=None)))
        return self._step_of(build, target)

    def _install(self, build: str, target: Target) -> None:
        if self.series.is_built_in_place:
            target.installation = self.series.build(build)
        target.install(self.loader.progress)

    def _speed_against_the_good_end(self, build: str) -> Contrast | None:
        """Return how a build's speed compares with the good end's, or None unless both were timed."""
        goal = self.wanted.workload.goal
        good = next(iter(self.series.specs))
        good_figures = [load.rounds(goal) for load in self.loads.get(good, [])]
        figures = [load.rounds(goal) for load in self.loads.get(build, [])]
        if build == good or not good_figures or not figures or not all(good_figures + figures):
            return None
        return contrast(good_figures, figures, goal)

    def _is_close_to_the_limit(self, build: str) -> bool:
        speed = self._speed_against_the_good_end(build)
        if speed is None:
            return False
        loss = 1 - speed.gain
        return abs(loss - (self.wanted.slower or 0)) < speed.spread

    def _why_bad(self, build: str) -> str | None:
        for load in self.loads[build]:
            if load.problem:
                return load.problem
        speed = self._speed_against_the_good_end(build)
        if speed and 1 - speed.gain > (self.wanted.slower or 0):
            return f"it is {1 - speed.gain:.0%} slower than the good end, by {self.wanted.workload.goal.in_words}"
        return None

    def _step_of(self, build: str, target: Target) -> BisectStep:
        loads = self.loads[build]
        reason = self._why_bad(build)
        launch = loads[0].result.launch if loads else None
        if launch:
            pin: str | None = launch.pin
            command = launch.argv
        else:
            pin = target.installation.pin if target.installation else None
            command = target.command(target.known_weights()).without_secrets().argv
        rounds = [load.rounds(self.wanted.workload.goal) for load in loads]
        timed = [figures for figures in rounds if figures]
        return BisectStep(
            build=build,
            verdict="bad" if reason else "good",
            reason=reason,
            pin=pin,
            kl=loads[0].kl if loads else None,
            figure=round(typical_figure(timed), 3) if timed else None,
            command=command,
            folder=loads[0].folder.path if loads else None,
        )

    def _notes_on_a_second_fault(self, first_bad: str, bad_end: str) -> list[str]:
        if _symptoms_of(self.loads[first_bad][0]) & _symptoms_of(self.loads[bad_end][0]):
            return []
        reason = self.steps[bad_end].reason
        return [f"{first_bad} fails in another way than {bad_end}, so there may be two faults: {reason}"]


def _good_end_fails(build: str, reason: str, load: LoadResult) -> Refused:
    load.forget()
    hint = "Choose another, or mend the entry."
    if load.score and load.result.gate and failed_by_score_alone(load.result.gate):
        hint = f"If that score is a good one, add `{floor_met_by(load.score)}`. If not, choose another build."
    return Refused(Cause.BAD_ENDS, f"The good end, {build}, is bad: {reason}", hint)


def _bad_end_passes(bad: BisectStep, good: BisectStep, wanted: Bisection) -> Refused:
    message = f"The bad end, {bad.build}, passes the gate"
    hint = "For a loss of speed, add --slower PERCENT."
    if bad.kl is not None:
        message += f", at a KL of {bad.kl:.4f}"
    if wanted.slower:
        goal = wanted.workload.goal
        message += f", with {goal.in_words} at {goal.show(bad.figure)} against {goal.show(good.figure)}"
        hint = "Lower --slower, or choose another --goal."
    return Refused(Cause.BAD_ENDS, f"{message}.", f"{hint} For a wrong answer, add it with --suite.")


def _cheapest_test(bad_end: LoadResult, whole_exam: Exam) -> _Test:
    """Return the cheapest test that shows what is wrong with the bad end, which was given the whole exam."""
    launch = bad_end.result.launch
    gate = bad_end.result.gate
    if launch is None:
        return _Test("whether it takes the entry's flags and fits, with no load", None)
    if launch.observed is None:
        return _Test("whether it loads", Exam(settings=whole_exam.settings))
    if gate is None:
        return _Test("whether it lives through the gate", replace(whole_exam, grid=None))
    if gate.passed:
        return _Test("speed", replace(whole_exam, scope=None))
    return _Test(
        f"the gate's {format_list(gate.causes)}", Exam(settings=whole_exam.settings, scope=_scope_that_shows(gate))
    )


def _symptoms_of(bad: LoadResult) -> set[str]:
    """Return the names of what is wrong with a load. Two builds that share one are taken to have one fault."""
    if error := bad.result.outcome.error:
        return {error.cause}
    gate = bad.result.gate
    if gate and not gate.passed:
        return set(gate.causes)
    return {"speed"}


def _scope_that_shows(gate: GateResult) -> Scope:
    """Return the least of the gate that would show its failure again."""
    for name in EXERCISE_NAMES:
        if name in gate.blockers:
            return Scope((name,), "none")
    if not gate.documents:  # a short check failed, perhaps on a reply to one of the exercises
        asked = [check.name for check in gate.checks if check.name in EXERCISE_NAMES and check.status != "skipped"]
        return Scope(tuple(asked), "none")
    longest = max(gate.documents, key=lambda document: document.prompt_tokens or 0)
    lost_codes = list(longest.recalled.values()).count(False)
    loses_too_many = "recall" in gate.blockers and lost_codes > gate.settings.max_lost_codes
    if loses_too_many or "prompt_cache" in gate.blockers:
        return Scope((), "longest")
    return Scope((), "all")
