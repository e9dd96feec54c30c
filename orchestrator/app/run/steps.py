"""What a step is.

A running server's last gate, which later commands take in place of a new one if it passed.

The gate: is this healthy server also right?

Record what a server that has passed its gate computes.

The speed grid.

Every case of the suite.

The decoding scorecard. To judge speculation it serves the entry a second time, with speculation off.

What a trial and a bisection store. They load servers of their own, and so are no steps.

The steps, in the order in which they run. Resume, --dry-run, status and the card all read this list.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.run.plan import Plan, Recording, Verb
from orchestrator.app.run.session import Session, setup_of
from orchestrator.causes import Cause
from orchestrator.endpoint.facts import read_facts
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure, Refused
from orchestrator.measure import speculation
from orchestrator.measure.bench import BenchResult, run_grid
from orchestrator.measure.bench_rows import LIVE
from orchestrator.measure.fidelity import baseline_output, record, write_baseline
from orchestrator.measure.fidelity_script import default_depth, depth_past
from orchestrator.measure.gate.checks import NAMES
from orchestrator.measure.gate.interview import run_gate
from orchestrator.measure.gate.result import WHOLE, GateResult
from orchestrator.measure.grid import PRESETS
from orchestrator.measure.probe import GROUPS, NEED_A_CONTROL, ProbeResult, no_claim, probe_decoding, scorecard
from orchestrator.measure.speculation import Arm, measure_arm
from orchestrator.measure.suites import suite_for
from orchestrator.measure.suites.own_cases import OwnCases
from orchestrator.measure.suites.suite import EvalResult, Suite, run_suite
from orchestrator.measure.tuning import BisectResult, TrialResult
from orchestrator.progress import Progress
from orchestrator.registry.schema import VECTOR_KINDS, GateSettings, Speculative, baseline_of, suites_of
from orchestrator.reports import bench_report, experiment_report
from orchestrator.reports.cards.material import NOTHING, Contribution, ResultRow
from orchestrator.reports.document import public
from orchestrator.reports.page import publish
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import fingerprint, read_if_sound, read_record, write_record, write_rows
from orchestrator.serving.launch import lowest_headroom
from orchestrator.serving.server import Server
from orchestrator.units import figure, format_seconds, listed

Result = TypeVar("Result", bound=Struct)


@dataclass(frozen=True, kw_only=True)
class Product(Generic[Result]):
    """A result that a run stores as NAME.json in an entry's folder."""

    name: str
    result_type: type[Result]
    wanted: Callable[[Plan], bool]
    describe: Callable[[Result], Contribution]  # for the card, and for the terminal if it has no view of its own
    exit_code: Callable[[Result], int] = lambda _: 0

    def stored(self, folder: EntryFolder) -> Result | None:
        return read_record(folder.result(self.name), self.result_type)

    def finished(self, folder: EntryFolder) -> Result | None:
        """Its stored result, unless that had errors and is worth another try."""
        result = self.stored(folder)
        return None if result is None or self.exit_code(result) == Failure.exit_code else result


@dataclass(frozen=True, kw_only=True)
class Step(Product[Result]):
    """One thing that is done on a live endpoint."""

    run: Callable[[Session], Result]
    # Work whose failure should cost no load.
    before_load: Callable[[Plan, GateSettings, Progress], None] = lambda *_: None
    is_gate: bool = False  # gates run first, and one that says no keeps the other steps from running
    needs_text: bool = False  # it is left out for a model that generates none

    def perform(self, session: Session) -> Result:
        """Run it and store the result, unless this run has already done so."""
        result = self.finished(session.folder)
        if result is not None:
            session.progress.note(f"{session.remote.endpoint.model}: {self.name} is already done")
            return result
        with session.watched():
            result = self.run(session)
        write_record(session.folder.result(self.name), result)
        return result


class LastGate(Struct, frozen=True):
    about: str  # see `_about`
    run: str
    result: GateResult


def passed(session: Session) -> GateResult | None:
    """Never for a server at a URL, whose process we cannot see."""
    server = session.server
    last = server and read_if_sound(server.folder.last_gate, LastGate)
    if server and last and last.result.passed and last.about == _about(session, server):
        return replace(last.result, reused_from=last.run)
    return None


def forget(session: Session) -> None:
    """So that a gate that breaks off does not leave an older one standing."""
    if session.server:
        session.server.folder.last_gate.unlink(missing_ok=True)


def remember(session: Session, result: GateResult) -> None:
    if server := session.server:
        run_id = session.folder.run.id
        write_record(server.folder.last_gate, LastGate(_about(session, server), run_id, result))


def _about(session: Session, server: Server) -> str:
    """All that a verdict rests on. Weights are mapped, so a file that is written to changes under its server."""
    files = [path.stat() for path in server.launch.weights.paths if path.exists()]
    weights = [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]
    settings = replace(session.settings, keep_going=False)
    held_to = settings, suites_of(settings), baseline_of(settings), NAMES
    return fingerprint(server.supervisor, server.process.engine, weights, held_to)


_REUSING = (Verb.BENCH, Verb.RUN, Verb.PROBE, Verb.BASELINE)


def _run(session: Session) -> GateResult:
    may_reuse = session.plan.verb in _REUSING and not session.plan.regate
    result = passed(session) if may_reuse else None
    if result:
        session.progress.note(f"{result.model}: passed its gate in {result.reused_from}; --regate repeats it")
        return result
    forget(session)
    watching_memory = lowest_headroom(session.server.launch) if session.server else nullcontext(lambda: None)
    with watching_memory as lowest_mib:
        result = run_gate(
            session.remote.endpoint,
            replace(session.remote.claims, hosted=session.remote.hosted),
            session.settings,
            folder=session.folder,
            lowest_headroom_mib=lowest_mib,
            progress=session.progress,
            scope=session.plan.scope,
        )
    # Failed requests may be the first sign of a server that is dying, which is an error and not a verdict.
    session.require_alive(patience_s=0 if result.passed else 1)
    if session.plan.scope != WHOLE:
        return result
    remember(session, result)
    note = f"{result.model}: {_verdict(result)}"
    if result.warm_cache_ratio is not None:
        note += f", warm cache ratio {result.warm_cache_ratio:.2f}"
    session.progress.note(note)
    return result


def _verdict(gate: GateResult) -> str:
    if not gate.passed:
        return f"gate FAILED ({', '.join(gate.blockers)})"
    return f"gate passed with {listed(gate.waived)} waived" if gate.waived else "gate passed"


def _score(gate: GateResult) -> str:
    if not gate.items:
        return "no item asked"
    score = f"{gate.correct}/{gate.items} right"
    if gate.items < gate.expected_items:
        score += f", stopped after {gate.items} of {gate.expected_items}"
    return score


def _findings(gate: GateResult) -> dict[str, str]:
    checks = {check.name: replace(check, detail=check.detail.partition("\n")[0]) for check in gate.checks}

    def named(names: list[str]) -> str:
        return "; ".join(f"{name} ({checks[name].detail})" for name in names)

    def said(name: str) -> str:
        check = checks.get(name)
        if check is None:
            return ""
        return check.detail if check.status == "pass" else f"{check.detail} ({check.status})"

    findings = {
        "Proven": ", ".join(gate.proven),
        "Failed": named(gate.blockers),
        "Waived": named(gate.waived),
        "Not shown": ", ".join(gate.untested),
        "Fidelity": said("fidelity") if gate.fidelity else "",
        "Served template": said("chat_template"),
        "Reasoning separation": said("reasoning"),
        "Leaked tags": said("think_tags"),
    }
    if gate.warm_cache_ratio is not None:
        findings["Prompt cache"] = (
            f"a later question on the same document reused {gate.warm_cache_ratio:.0%} of its prompt (the warm cache "
            f"ratio); with the first readings counted it is {figure(gate.overall_cache_ratio, '.1%')}"
        )
    return findings


def _describe(gate: GateResult) -> Contribution:
    if gate.reused_from:
        return Contribution(f"behind the gate of run {gate.reused_from}")
    summary = f"{_verdict(gate)}, {_score(gate)} on {gate.corpus}"
    if gate.warm_cache_ratio is not None:
        summary += f", warm cache ratio {gate.warm_cache_ratio:.2f}"
    if gate.fidelity:
        summary += f", KL {gate.fidelity.mean_kl:.4f} from the baseline {gate.fidelity.baseline}"
    row = ResultRow.of_speeds(
        f"gate ({gate.corpus})", f"{_verdict(gate).removeprefix('gate ')}, {_score(gate)}", gate, gate.wall_s
    )
    return Contribution(summary, row, _verdict(gate), _findings(gate))


GATE = Step(
    name="gate",
    result_type=GateResult,
    wanted=lambda plan: plan.gate,
    run=_run,
    describe=_describe,
    exit_code=lambda gate: 0 if gate.passed else Refused.exit_code,
    before_load=lambda _, settings, progress: suite_for(settings).fetch(progress, for_gate=True),
    is_gate=True,
)


_HIGH_FLOOR = 0.01  # above it, the loss of a q4_0 cache or a Q4_K_M quant passes


class BaselineResult(Struct, frozen=True, kw_only=True):
    file: Path
    id: str
    positions: int
    depths: list[int]
    deepest: int
    floor: float
    noise: dict[str, float]
    size_bytes: int


def require_free(recording: Recording) -> None:
    path = Path(recording.file)
    if path.suffix != ".json" or path.is_dir() or any(folder.is_file() for folder in path.parents):
        raise BadInput(
            Cause.USAGE, f"{path} cannot be a baseline's file.", "Give --out a file name that ends in .json."
        )
    if path.exists() and not recording.overwrite:
        raise BadInput(Cause.BASELINE_EXISTS, f"{path} exists.", "Add --replace to record it again, or give --out.")
    baseline_output(path)


def _baseline_run(session: Session) -> BaselineResult:
    recording, claims = cast(Recording, session.plan.recording), session.remote.claims
    with session.client() as client:
        facts = read_facts(client)
        depth = recording.depth or default_depth(claims.span_tokens, session.settings.prompt_tokens)
        if recording.depth and depth > facts.context_tokens:
            session.progress.warn(f"a slot holds {facts.context_tokens:,} tokens, so the baseline goes no deeper")
        if depth < depth_past(claims.span_tokens):
            session.progress.warn("this depth does not go past the ubatch or the sliding window, where faults begin")
        baseline = record(client, facts, depth, claims.configuration, session.progress)
    if baseline.floor > _HIGH_FLOOR:
        session.progress.warn("this server is noisy, so its baseline will catch only gross faults")
    session.require_alive()
    require_free(recording)  # again, since a load and a gate have gone by
    path = Path(recording.file)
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


def _baseline_describe(result: BaselineResult) -> Contribution:
    return Contribution(f"baseline recorded to a depth of {result.deepest:,}, with a floor of {result.floor:.4f}")


BASELINE = Step(
    name="baseline",
    result_type=BaselineResult,
    wanted=lambda plan: plan.recording is not None,
    run=_baseline_run,
    describe=_baseline_describe,
    needs_text=True,
)


def _bench_run(session: Session) -> BenchResult:
    folder, grid = session.folder, session.plan.grid or PRESETS["quick"]
    timeout_s = session.settings.request_timeout_s
    with_drift = not session.plan.is_a_search  # which measures drift between its loads
    result = run_grid(session.handover, grid, folder.bench_requests, session.progress, timeout_s, with_drift=with_drift)
    if session.server:
        result = replace(result, setup=setup_of(session.server.launch))
    session.require_alive()  # rows from a server that died must not be left for `compare`
    write_rows(folder.bench_rows, result.rows)
    publish(bench_report.document(result), folder.bench_markdown, folder.bench_page)
    return result


def _bench_describe(bench: BenchResult) -> Contribution:
    """A card shows one cell: the shortest prompt at the fewest streams."""
    measured = [row for row in bench.rows if row.measurement == LIVE and row.ttft_ms]
    if not measured:
        return Contribution()
    cell = min(measured, key=lambda row: (row.streams, row.length))
    result = f"parity {cell.parity}"
    if cell.speculative != "off":
        result += f", {cell.speculative} (acceptance {cell.accepted_token_ratio})"
    if cell.errors:
        result += f", {cell.errors} errors"
    decode, prefill = figure(cell.output_toks_per_s), figure(cell.prefill_toks_per_s, ",.0f")
    speeds = {"decode_tps": decode, "cold_prefill_tps": prefill, "first_token_ms": figure(cell.ttft_ms, ",.0f")}
    row = ResultRow(f"bench {cell.prompt_shape}", result, **speeds)
    return Contribution(f"{decode} tokens/s at {cell.prompt_shape}", row)


BENCH = Step(
    name="bench",
    result_type=BenchResult,
    wanted=lambda plan: plan.grid is not None,
    run=_bench_run,
    describe=_bench_describe,
    exit_code=lambda bench: Failure.exit_code if bench.errors else 0,
    needs_text=True,
)


def _suite(plan: Plan, settings: GateSettings) -> Suite:
    """`eval` asks the user's own cases if there are any. In `smoke --full` the gate has already asked them."""
    if settings.suites and plan.verb is Verb.EVAL and "corpus" not in plan.gate_overrides:
        return OwnCases(settings)
    return suite_for(settings)


def _evaluation_run(session: Session) -> EvalResult:
    with session.client() as client:
        return run_suite(client, _suite(session.plan, session.settings), session.folder.eval_rows, session.progress)


def _evaluation_describe(result: EvalResult) -> Contribution:
    score, wall_clock = f"{result.correct}/{result.items}", format_seconds(result.wall_s)
    by_mode = f"{result.full_correct}/{result.full} full, {result.section_correct}/{result.section} section"
    if result.errors:
        score += f", {result.errors} errors"
    task = f"{result.suite} ({result.corpus})"
    row = replace(
        ResultRow.of_speeds(task, f"{result.accuracy:.1%} ({score})", result, result.wall_s),
        interval="{:.2f}–{:.2f}".format(*result.interval) if result.interval else NOTHING,
        full_and_section=NOTHING if result.suite == OwnCases.name else by_mode,
        truncated=str(result.truncated),
    )
    return Contribution(f"{result.suite} {score} on {result.corpus} in {wall_clock}", row)


EVAL = Step(
    name="eval",
    result_type=EvalResult,
    wanted=lambda plan: plan.eval,
    run=_evaluation_run,
    describe=_evaluation_describe,
    exit_code=lambda result: Failure.exit_code if result.errors else 0,
    before_load=lambda plan, settings, progress: _suite(plan, settings).fetch(progress, for_gate=False),
    needs_text=True,
)


def _probe_run(session: Session) -> ProbeResult:
    model, selected, target = session.remote.endpoint.model, session.plan.probe, session.target
    if session.remote.claims.kind in VECTOR_KINDS:
        return scorecard(model, [no_claim(name, "this model generates no text") for name in selected], selected)
    if not session.plan.gate and passed(session):  # it costs nothing, and the records then cite it
        GATE.perform(session)
        session.hand_over()
    obstacle = _obstacle_to_a_control(session)
    paired = obstacle is None and any(name in selected for name in NEED_A_CONTROL)
    found = [no_claim(name, obstacle) for name in GROUPS["speculation"] if obstacle]
    found.append(speculation.methods(_supported_methods(target), session.remote.speculative))
    if paired or ("spec_acceptance" in selected and session.remote.speculative != "off"):
        speculating = _arm(session, paired=paired)
        found.append(speculation.acceptance(speculating))
    with session.client() as client:
        replies_path = session.folder.probe_replies
        found += probe_decoding(client, session.handover, session.settings, selected, session.progress, replies_path)
    if paired and target:
        with session.relaunched(target.varied(speculative=Speculative()), session.folder.control) as control:
            found += speculation.paired(speculating, _arm(control, paired=True, control_of=speculating))
    return scorecard(model, found, selected)


def _obstacle_to_a_control(session: Session) -> str | None:
    if session.server is None:
        return "it takes a relaunch with speculation off, which --url cannot do"
    if session.remote.speculative == "off":
        return "this entry does not speculate"
    if session.server.shared:
        return "it takes a relaunch, and this server is in use: add --replace"
    return None


def _supported_methods(target: Target | None) -> list[str] | None:
    return target.engine.speculation_methods(target.installation) if target and target.installation else None


def _arm(session: Session, *, paired: bool, control_of: Arm | None = None) -> Arm:
    if paired:  # speeds are compared only between two servers whose gates agree
        GATE.perform(session)
        session.hand_over()
    under_load = any(name in session.plan.probe for name in ("spec_concurrency", "spec_break_even"))
    with session.watched(), session.client() as client:
        return measure_arm(
            client, session.handover, session.progress, paired=paired, control_of=control_of, concurrency=under_load
        )


def _probe_describe(probe: ProbeResult) -> Contribution:
    measured = sum(found.status == "measured" for found in probe.dimensions)
    summary = f"{measured} decoding dimensions measured"
    if problems := [found.name for found in probe.selected if found.problem]:
        summary += f", with a PROBLEM in {', '.join(problems)}"
    return Contribution(summary, dimensions=probe.selected)


PROBE = Step(
    name="probe",
    result_type=ProbeResult,
    wanted=lambda plan: bool(plan.probe),
    run=_probe_run,
    describe=_probe_describe,
    before_load=GATE.before_load,
)


def _describe_trial(trial: TrialResult) -> Contribution:
    if not (trial.applied and trial.best):
        return Contribution(experiment_report.trial_headline(trial).rstrip("."))
    best = trial.best
    evidence = "; ".join([experiment_report.evidence(trial, best), *best.warnings])
    return Contribution(f"{public(best.label)} applied after a trial found it {best.verdict} ({evidence})")


TRIAL = Product(
    name="trial",
    result_type=TrialResult,
    wanted=lambda plan: plan.trial is not None,
    describe=_describe_trial,
    exit_code=lambda trial: 0 if trial.passed else Refused.exit_code,
)
BISECT = Product(
    name="bisect",
    result_type=BisectResult,
    wanted=lambda plan: plan.bisect is not None,
    describe=lambda found: Contribution(experiment_report.bisect_headline(found).rstrip(".")),
)


STEPS: list[Step[Any]] = [
    GATE,
    BASELINE,
    EVAL,
    BENCH,
    PROBE,  # last, because it may stop the server
]


def steps_of(plan: Plan) -> list[Step[Any]]:
    return [step for step in STEPS if step.wanted(plan)]


def products() -> list[Product[Any]]:
    """All that an entry's folder may hold."""
    return [TRIAL, BISECT, *STEPS]
