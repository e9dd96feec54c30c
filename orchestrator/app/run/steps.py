"""The steps that a run performs on a live server.

Each step has a function here that runs it, and one in `descriptions` that describes its result. `STEPS`, at the end,
lists them in the order in which they run. Resume, --dry-run, `status` and the card all read that list.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.run import descriptions
from orchestrator.app.run.plan import Plan, Recording
from orchestrator.app.run.session import Session, description_of
from orchestrator.causes import Cause
from orchestrator.endpoint.facts import read_facts
from orchestrator.errors import BadInput, Failure, Refused
from orchestrator.measure import speculation
from orchestrator.measure.bench import BenchResult, run_grid
from orchestrator.measure.fidelity import baseline_output, measure_baseline, write_baseline
from orchestrator.measure.fidelity_script import default_depth, depth_past
from orchestrator.measure.gate.checks import CHECK_NAMES
from orchestrator.measure.gate.interview import run_gate, with_fidelity_again
from orchestrator.measure.gate.result import WHOLE_GATE, GateResult
from orchestrator.measure.grid import PRESETS
from orchestrator.measure.probe import GROUPS, NEED_A_CONTROL, ProbeResult, no_claim, probe_decoding, scorecard
from orchestrator.measure.speculation import ObservedLoad, observe_load
from orchestrator.measure.suites import suite_for
from orchestrator.measure.suites.own_cases import OwnCases
from orchestrator.measure.suites.suite import EvalResult, Suite, run_suite
from orchestrator.measure.tuning import BisectResult, TrialResult
from orchestrator.progress import Progress
from orchestrator.registry.schema import (
    VECTOR_KINDS,
    GateSettings,
    Speculative,
    baseline_fingerprint,
    suites_fingerprint,
)
from orchestrator.reports import bench_report
from orchestrator.reports.cards.material import Contribution
from orchestrator.reports.page import publish
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import fingerprint, read_if_sound, read_record, write_record, write_rows
from orchestrator.serving.launch import sampled_extremes
from orchestrator.serving.server import Server
from orchestrator.serving.setup import changed_files

Result = TypeVar("Result", bound=Struct)

_NOISY_FLOOR = 0.01  # with a baseline's floor above this, the loss of a q4_0 cache or a Q4_K_M quant passes


@dataclass(frozen=True, kw_only=True)
class Product(Generic[Result]):
    """A Product is a kind of result that a run stores as NAME.json in an entry's folder."""

    name: str
    result_type: type[Result]
    wanted: Callable[[Plan], bool]
    describe: Callable[[Result], Contribution]  # for the card, and for the terminal if it has no view of its own
    exit_code: Callable[[Result], int] = lambda _: 0

    def stored(self, folder: EntryFolder) -> Result | None:
        return read_record(folder.result(self.name), self.result_type)

    def finished(self, folder: EntryFolder) -> Result | None:
        """Return the stored result, unless it had errors and is worth another try."""
        result = self.stored(folder)
        if result is None or self.exit_code(result) == Failure.exit_code:
            return None
        return result


@dataclass(frozen=True, kw_only=True)
class Step(Product[Result]):
    """A Step is one thing that is done on a live server.

    Its `wanted` says which plans include it, and its `describe` gives its words for the card and the terminal. With
    those, resume, --dry-run, `status` and --json all work for it.
    """

    run: Callable[[Session], Result]
    before_load: Callable[[Plan, GateSettings, Progress], None] = lambda *_: None  # work that should fail early
    is_gate: bool = False  # gates run first, and one that fails keeps the other steps from running
    needs_text: bool = False  # it is left out for a model that generates no text
    needs_a_pass: bool = False  # it is left out after a failed gate, even with --ignore-gate

    def perform(self, session: Session) -> Result:
        """Run the step and store its result, unless this run has already done so."""
        result = self.finished(session.folder)
        if result is not None:
            session.progress.note(f"{session.remote.endpoint.model}: {self.name} is already done")
            return result
        with session.watched():
            result = self.run(session)
        write_record(session.folder.result(self.name), result)
        return result


def steps_of(plan: Plan) -> list[Step[Any]]:
    return [step for step in STEPS if step.wanted(plan)]


def products() -> list[Product[Any]]:
    """Return every kind of result that an entry's folder may hold."""
    return [TRIAL, BISECT, *STEPS]


# The gate: is this healthy server also right?


class LastGate(Struct, frozen=True):
    """A LastGate is a running server's last gate. If it passed, later commands take it in place of a new one."""

    about: str  # the fingerprint of the process, and of all that it was held to
    run: str
    result: GateResult


def _run_gate(session: Session) -> GateResult:
    if session.plan.reuse_gate and (passed := _last_passed_gate(session)):
        session.progress.note(f"{passed.model}: passed its gate in {passed.reused_from}; --regate repeats it")
        return passed
    server = session.server
    if server:  # a gate that breaks off must not leave an older one standing
        server.folder.last_gate.unlink(missing_ok=True)

    with sampled_extremes(server.launch) if server else nullcontext() as extremes:
        gate = run_gate(
            session.remote.endpoint,
            replace(session.remote.claims, hosted=session.remote.hosted),
            session.settings,
            folder=session.folder,
            lowest_headroom_mib=extremes.lowest_headroom_mib if extremes else lambda: None,
            progress=session.progress,
            scope=session.plan.scope,
        )
    if extremes:
        gate = replace(gate, gpu_clock_mhz=extremes.highest_clock_mhz)
    # Failed requests may be the first sign of a server that is dying, which is an error and not a failed gate.
    session.require_alive(patience_s=0 if gate.passed else 1)
    if session.plan.scope == WHOLE_GATE:  # anything less screens a server, and vouches for nothing
        _announce_gate(session, gate)
    return gate


def _announce_gate(session: Session, gate: GateResult) -> None:
    """Store a whole gate as the entry's verdict and as its server's last gate, and tell the user."""
    if session.store_gate:
        session.store_gate(gate)
    _store_last_gate(session, gate)
    note = f"{gate.model}: gate {descriptions.gate_verdict_of(gate).in_words}"
    if gate.warm_cache_ratio is not None:
        note += f", warm cache ratio {gate.warm_cache_ratio:.2f}"
    session.progress.note(note)


def _store_last_gate(session: Session, gate: GateResult) -> None:
    if server := session.server:
        write_record(server.folder.last_gate, LastGate(_held_to(session, server), session.folder.run.id, gate))


def _last_passed_gate(session: Session) -> GateResult | None:
    """Return the gate that this very process has passed with these settings. One at a URL has no process to see."""
    server = session.server
    if server is None:
        return None
    last = read_if_sound(server.folder.last_gate, LastGate)
    if last is None or not last.result.passed or last.about != _held_to(session, server):
        return None
    if changed_files(server.launch):  # weights are mapped, so a file that is written to changes under its server
        return None
    return replace(last.result, reused_from=last.run)


def _held_to(session: Session, server: Server) -> str:
    settings = replace(session.settings, keep_going=False)
    process = (server.supervisor, server.process.engine)
    return fingerprint(process, settings, suites_fingerprint(settings), baseline_fingerprint(settings), CHECK_NAMES)


GATE = Step(
    name="gate",
    result_type=GateResult,
    wanted=lambda plan: plan.gate,
    run=_run_gate,
    describe=descriptions.describe_gate,
    exit_code=lambda gate: 0 if gate.passed else Refused.exit_code,
    before_load=lambda _, settings, progress: suite_for(settings).fetch(progress, for_gate=True),
    is_gate=True,
)


# The evaluation: every case of a suite.


def suite_to_evaluate(plan: Plan, settings: GateSettings) -> Suite:
    """Return the user's own cases, unless a corpus was asked for or this plan's gate has already asked them."""
    if settings.suites and not plan.gate and "corpus" not in plan.gate_overrides:
        return OwnCases(settings)
    return suite_for(settings)


def _run_eval(session: Session) -> EvalResult:
    suite = suite_to_evaluate(session.plan, session.settings)
    with session.client() as client:
        return run_suite(client, suite, session.folder.eval_rows, session.progress)


EVAL = Step(
    name="eval",
    result_type=EvalResult,
    wanted=lambda plan: plan.eval,
    run=_run_eval,
    describe=descriptions.describe_eval,
    exit_code=lambda result: Failure.exit_code if result.errors else 0,
    before_load=lambda plan, settings, progress: suite_to_evaluate(plan, settings).fetch(progress, for_gate=False),
    needs_text=True,
)


# The benchmark: a grid of speeds.


def _run_bench(session: Session) -> BenchResult:
    folder = session.folder
    result = run_grid(
        session.handover,
        session.plan.grid or PRESETS["quick"],
        folder.bench_requests,
        session.progress,
        session.settings.request_timeout_s,
        with_drift=session.plan.measure_drift,
    )
    if session.server:
        result = replace(result, setup=description_of(session.server.launch))
    session.require_alive()  # rows from a server that died must not be left for `compare`
    write_rows(folder.bench_rows, result.rows)
    publish(bench_report.bench_document(result), folder.bench_markdown, folder.bench_page)
    return result


BENCH = Step(
    name="bench",
    result_type=BenchResult,
    wanted=lambda plan: plan.grid is not None,
    run=_run_bench,
    describe=descriptions.describe_bench,
    exit_code=lambda bench: Failure.exit_code if bench.errors else 0,
    needs_text=True,
)


# The baseline: what a server that has passed its gate computes.


class BaselineResult(Struct, frozen=True, kw_only=True):
    """A BaselineResult sums up a baseline that was recorded."""

    file: Path
    id: str
    positions: int
    depths: list[int]
    deepest: int
    floor: float
    noise: dict[str, float]
    size_bytes: int


def require_recordable(recording: Recording) -> None:
    """Raise unless the baseline's file may be written."""
    path = recording.path
    if path.suffix != ".json" or path.is_dir() or any(folder.is_file() for folder in path.parents):
        message = f"{path} cannot be a baseline's file."
        raise BadInput(Cause.USAGE, message, "Give --out a file name that ends in .json.")
    if path.exists() and not recording.overwrite:
        raise BadInput(Cause.BASELINE_EXISTS, f"{path} exists.", "Add --replace to record it again.")
    baseline_output(path)


def _run_baseline(session: Session) -> BaselineResult:
    recording = cast(Recording, session.plan.recording)
    claims = session.remote.claims
    progress = session.progress
    with session.client() as client:
        facts = read_facts(client)
        depth = recording.depth or default_depth(claims.span_tokens, session.settings.prompt_tokens)
        if recording.depth and depth > facts.context_tokens:
            progress.warn(f"a slot holds {facts.context_tokens:,} tokens, so the baseline goes no deeper")
        if depth < depth_past(claims.span_tokens):
            progress.warn("this depth does not go past the ubatch or the sliding window, where faults begin")
        baseline = measure_baseline(client, facts, depth, claims.configuration, progress)
    if baseline.floor > _NOISY_FLOOR:
        progress.warn("this server is noisy, so its baseline will catch only gross faults")
    session.require_alive()
    require_recordable(recording)  # again, since a load and a gate have gone by
    path = recording.path
    write_baseline(path, baseline)
    return BaselineResult(
        file=path,
        id=baseline.id,
        positions=len(baseline.predictions),
        depths=sorted({passage.depth for passage in baseline.script.passages}),
        deepest=max(baseline.predictions),
        floor=baseline.floor,
        noise=baseline.noise,
        size_bytes=path.stat().st_size,
    )


def held_to_its_new_baseline(session: Session, gate: GateResult) -> GateResult:
    """Return a gate with its fidelity measured again, and store it as the server's last gate.

    The session's settings name the baseline that this server has just recorded. No other check depends on that.
    """
    with session.watched():
        gate = with_fidelity_again(
            gate, session.remote.endpoint, session.remote.claims, session.settings, session.progress
        )
    _store_last_gate(session, gate)
    return gate


BASELINE = Step(
    name="baseline",
    result_type=BaselineResult,
    wanted=lambda plan: plan.recording is not None,
    run=_run_baseline,
    describe=descriptions.describe_baseline,
    before_load=lambda plan, *_: require_recordable(cast(Recording, plan.recording)),
    needs_text=True,
    needs_a_pass=True,
)


# The probe: the decoding scorecard. To judge speculation it serves the entry a second time, with speculation off.


def _run_probe(session: Session) -> ProbeResult:
    model = session.remote.endpoint.model
    selected = session.plan.probe
    target = session.target
    if session.remote.claims.kind in VECTOR_KINDS:
        return scorecard(model, [no_claim(name, "this model generates no text") for name in selected], selected)
    if not session.plan.gate and _last_passed_gate(session):  # it costs nothing, and the records then cite it
        GATE.perform(session)
        session.hand_over()

    dimensions = []
    obstacle = _obstacle_to_a_control(session)
    if obstacle:
        dimensions += [no_claim(name, obstacle) for name in GROUPS["speculation"]]
    dimensions.append(speculation.methods_dimension(_supported_methods(session), session.remote.speculative))
    is_paired = obstacle is None and any(name in selected for name in NEED_A_CONTROL)
    if is_paired or ("spec_acceptance" in selected and session.remote.speculative != "off"):
        speculating = _measure_speculation(session, is_paired=is_paired)
        dimensions.append(speculation.acceptance_dimension(speculating))
    with session.client() as client:
        replies = session.folder.probe_replies
        dimensions += probe_decoding(client, session.handover, session.settings, selected, session.progress, replies)
    if is_paired and target:
        with session.relaunched(target.varied(speculative=Speculative()), session.folder.control) as control:
            plain = _measure_speculation(control, is_paired=True, control_of=speculating)
            dimensions += speculation.paired_dimensions(speculating, plain)
    return scorecard(model, dimensions, selected)


def _obstacle_to_a_control(session: Session) -> str | None:
    """Return why the entry cannot be served again with speculation off, or None if it can."""
    if session.server is None:
        return "it takes a relaunch with speculation off, which --url cannot do"
    if session.remote.speculative == "off":
        return "this entry does not speculate"
    if session.server.shared:
        return "it takes a relaunch, and this server is in use: add --replace"
    return None


def _supported_methods(session: Session) -> list[str] | None:
    target = session.target
    if target is None or target.installation is None:
        return None
    return target.engine.speculation_methods(target.installation)


def _measure_speculation(session: Session, *, is_paired: bool, control_of: ObservedLoad | None = None) -> ObservedLoad:
    if is_paired:  # speeds are compared only between two servers whose gates agree
        GATE.perform(session)
        session.hand_over()
    under_load = any(name in session.plan.probe for name in ("spec_concurrency", "spec_break_even"))
    with session.watched(), session.client() as client:
        return observe_load(
            client, session.handover, session.progress, paired=is_paired, control_of=control_of, concurrency=under_load
        )


PROBE = Step(
    name="probe",
    result_type=ProbeResult,
    wanted=lambda plan: bool(plan.probe),
    run=_run_probe,
    describe=descriptions.describe_probe,
    before_load=GATE.before_load,
)


# What the experiments store. Each makes many loads of its own, so neither is a step.


TRIAL = Product(
    name="trial",
    result_type=TrialResult,
    wanted=lambda plan: plan.trial is not None,
    describe=descriptions.describe_trial,
    exit_code=lambda trial: 0 if trial.passed else Refused.exit_code,
)
BISECT = Product(
    name="bisect",
    result_type=BisectResult,
    wanted=lambda plan: plan.bisect is not None,
    describe=descriptions.describe_bisect,
)

STEPS: list[Step[Any]] = [
    GATE,
    EVAL,
    BENCH,
    BASELINE,  # after the benchmark, which must not find the cache full of its passages
    PROBE,  # last, because it may stop the server
]
