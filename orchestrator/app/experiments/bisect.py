"""The cheapest test that shows what is wrong with the bad end of a bisection.

bisect: the two neighbouring builds between which an entry goes from good to bad.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.experiments.loads import Exam, Load, Loader, carry_out, for_the_trusted, grid_for, held_to
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Bisection
from orchestrator.app.run.runner import OpenRun, Subject
from orchestrator.app.run.session import setup_of
from orchestrator.app.run.steps import BISECT
from orchestrator.causes import Cause
from orchestrator.engines.logs import last_lines
from orchestrator.engines.pins.git import Series, series_of
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError, Refused
from orchestrator.measure.gate.checks import EXERCISE_NAMES
from orchestrator.measure.gate.result import WHOLE, GateResult, Scope
from orchestrator.measure.tuning import BisectResult, BisectStep, Contrast, contrast, typical
from orchestrator.progress import Progress
from orchestrator.reports import experiment_report
from orchestrator.reports.page import publish
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import fingerprint
from orchestrator.units import listed


class Test(Struct, frozen=True):
    in_words: str
    exam: Exam | None  # None if it takes no load


def cheapest_test(bad: Load, whole: Exam) -> Test:
    """`whole` is what the bad end was asked."""
    launch, gate = bad.result.launch, bad.result.gate
    if launch is None:
        return Test("whether it takes the entry's flags and fits, with no load", None)
    if launch.observed is None:
        return Test("whether it loads", Exam(settings=whole.settings))
    if gate is None:
        return Test("whether it lives through the gate", replace(whole, grid=None))
    if gate.passed:
        return Test("speed", replace(whole, scope=None))
    return Test(f"the gate's {listed(gate.causes)}", Exam(settings=whole.settings, scope=_scope_of(gate)))


def signs_of(bad: Load) -> set[str]:
    """Two builds that share one of these are taken to have one fault."""
    error, gate = bad.result.outcome.error, bad.result.gate
    if error:
        return {error.cause}
    return set(gate.causes) if gate and not gate.passed else {"speed"}


def _scope_of(gate: GateResult) -> Scope:
    if failed := [name for name in EXERCISE_NAMES if name in gate.blockers]:
        return Scope(tuple(failed[:1]), "none")
    if not gate.documents:  # a short check failed, perhaps on a reply to one of the exercises
        asked = [check.name for check in gate.checks if check.name in EXERCISE_NAMES and check.status != "skipped"]
        return Scope(tuple(asked), "none")
    longest = max(gate.documents, key=lambda document: document.prompt_tokens or 0)
    lost = sum(not found for found in longest.recalled.values())
    shows_on_one = "prompt_cache" in gate.blockers or (
        "recall" in gate.blockers and lost > gate.settings.max_lost_codes
    )
    return Scope((), "longest" if shows_on_one else "all")


_LOG_LINES = 15
_NO_BUILD_COULD = ("disk_full", "tool_missing", "runtime_failed")


def bisect(project: Project, run: OpenRun, progress: Progress) -> BisectResult:
    return carry_out(project.state, run, BISECT, partial(_conduct, project), progress)


def _conduct(project: Project, subject: Subject, loader: Loader) -> BisectResult:
    wanted, entry = cast(Bisection, loader.run.plan.bisect), cast(Target, subject.target)
    own, engines = entry.entry.engine_spec, project.registry.engines
    with series_of(own, engines, wanted.good, wanted.bad, wanted.among, loader.progress) as series:
        if len(series.specs) < 2:
            raise BadInput(Cause.BAD_RANGE, "--good and --bad are the same build.", "Give two that differ.")
        result = _Search(loader, subject, wanted, series).run()
    bad = result.step_of(result.first_bad)
    log = EntryFolder(bad.folder).server_log if bad.folder else None
    lines = last_lines(log, _LOG_LINES) if log and log.exists() else []
    publish(experiment_report.bisect_document(result, lines), loader.folder.report_markdown, loader.folder.report_page)
    return result


@dataclass
class _Search:
    loader: Loader
    subject: Subject
    wanted: Bisection
    series: Series
    steps: dict[str, BisectStep] = field(default_factory=dict)
    loads: dict[str, list[Load]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def run(self) -> BisectResult:
        builds = list(self.series.specs)
        test = self._check_the_ends(builds[0], builds[-1])
        good, bad = 0, len(builds) - 1
        while untried := [at for at in range(good + 1, bad) if builds[at] not in self.steps]:
            middle = min(untried, key=lambda at: abs(2 * at - good - bad))
            verdict = self._try(builds[middle], test.exam, may_skip=True).verdict
            if verdict == "good":
                good = middle
            elif verdict == "bad":
                bad = middle
        self._note_another_fault(builds[bad], builds[-1])
        launch = self.loads[builds[0]][0].result.launch
        return BisectResult(
            name=self.subject.name,
            date=datetime.now(UTC).date().isoformat(),
            last_good=builds[good],
            first_bad=builds[bad],
            untested=builds[good + 1 : bad],
            bad_is_newer=self.series.bad_is_newer,
            test=test.in_words,
            goal=self.wanted.workload.goal if self.wanted.slower else None,
            builds=len(builds),
            steps=list(self.steps.values()),
            setup=setup_of(launch) if launch else None,
            notes=self.notes,
        )

    def _check_the_ends(self, good: str, bad: str) -> Test:
        settings, entry = self.subject.settings, cast(Target, self.subject.target)
        grid = grid_for(self.wanted.workload, [entry], settings) if self.wanted.slower else None
        whole = for_the_trusted(settings, WHOLE, grid)
        # Where it takes no build, the bad end is asked first: if it refuses the entry, no baseline is needed.
        if not self.series.is_built_in_place and self._ask(bad, None).reason:
            whole = replace(whole, grid=None, records=False)
        if reason := self._try(good, whole).reason:
            self.loads[good][0].forget()
            raise Refused(
                Cause.BAD_ENDS, f"The good end, {good}, is bad: {reason}", "Choose another, or mend the entry."
            )
        whole = replace(whole, settings=held_to(self.loads[good][0], settings), records=False)
        step = self._try(bad, whole)
        if step.verdict == "good":
            raise _not_bad(step, self.steps[good], self.wanted)
        found = self._contrast(bad)
        if found and not self.loads[bad][0].problem and found.verdict != "worse":
            message = f"The ends cannot be told apart on this box: {step.reason}, and the noise is {found.noise:.0%}."
            raise Refused(Cause.BAD_ENDS, message, "Quiet the box, or raise --output-tokens.")
        return cheapest_test(self.loads[bad][0], whole)

    def _try(self, build: str, exam: Exam | None, *, may_skip: bool = False) -> BisectStep:
        self.loader.progress.note(f"Build {len(self.steps) + 1}: {build}")
        step = self.steps[build] = self._ask(build, exam, may_skip=may_skip)
        self.loader.progress.note(f"{build} is {step.verdict}{f': {step.reason}' if step.reason else ''}")
        return step

    def _ask(self, build: str, exam: Exam | None, *, may_skip: bool = False) -> BisectStep:
        entry, name = cast(Target, self.subject.target), f"build-{build[-40:]}-{fingerprint(build)[:4]}"
        target = Target(replace(entry.entry, engine_spec=self.series.specs[build]), entry.overrides)
        if not self.loader.earlier(name, target):
            try:
                self._install(build, target)
            except OrchestratorError as error:
                if not may_skip or error.cause in _NO_BUILD_COULD:
                    raise
                return BisectStep(build=build, verdict="skipped", reason=error.message)
        load = self.loader.refusal(name, target) or (exam and self.loader.load(name, target, exam))
        self.loads[build] = [load] if load else []
        if exam and self._is_close(build):
            self.loader.progress.note(f"{build} is close to the limit, so it is timed again")
            self._install(build, target)
            self.loads[build].append(self.loader.load(f"{name}-again", target, replace(exam, scope=None)))
        return self._step(build, target)

    def _install(self, build: str, target: Target) -> None:
        if self.series.is_built_in_place:
            target.installation = self.series.build(build)
        target.install(self.loader.progress)

    def _contrast(self, build: str) -> Contrast | None:
        """Its speed against the good end's, if both were timed."""
        goal, good = self.wanted.workload.goal, next(iter(self.series.specs))
        theirs, ours = ([load.rounds(goal) for load in self.loads.get(one, [])] for one in (good, build))
        return contrast(theirs, ours, goal) if build != good and theirs and ours and all(theirs + ours) else None

    def _is_close(self, build: str) -> bool:
        found = self._contrast(build)
        return bool(found and abs(1 - found.gain - (self.wanted.slower or 0)) < found.spread)

    def _step(self, build: str, target: Target) -> BisectStep:
        loads, found = self.loads[build], self._contrast(build)
        reason = next(filter(None, (load.problem for load in loads)), None)
        if not reason and found and 1 - found.gain > (self.wanted.slower or 0):
            reason = f"it is {1 - found.gain:.0%} slower than the good end, by {self.wanted.workload.goal.in_words}"
        launch = loads[0].result.launch if loads else None
        source = launch or target.installation
        figures = list(filter(None, (load.rounds(self.wanted.workload.goal) for load in loads)))
        return BisectStep(
            build=build,
            verdict="bad" if reason else "good",
            reason=reason,
            pin=source.pin if source else None,
            kl=loads[0].kl if loads else None,
            figure=round(typical(figures), 3) if figures else None,
            command=launch.argv if launch else target.command(target.known_weights()).without_secrets().argv,
            folder=loads[0].folder.path if loads else None,
        )

    def _note_another_fault(self, first_bad: str, bad_end: str) -> None:
        if not signs_of(self.loads[first_bad][0]) & signs_of(self.loads[bad_end][0]):
            reason = self.steps[bad_end].reason
            self.notes.append(f"{first_bad} fails in another way than {bad_end}, so there may be two faults: {reason}")


def _not_bad(bad: BisectStep, good: BisectStep, wanted: Bisection) -> Refused:
    message, hint = f"The bad end, {bad.build}, passes the gate", "For a loss of speed, add --slower PERCENT."
    if bad.kl is not None:
        message += f", at a KL of {bad.kl:.4f}"
    if wanted.slower:
        goal = wanted.workload.goal
        message += f", with {goal.in_words} at {goal.show(bad.figure)} against {goal.show(good.figure)}"
        hint = "Lower --slower, or choose another --goal."
    return Refused(Cause.BAD_ENDS, f"{message}.", f"{hint} For a wrong answer, add it with --suite.")
