"""One side of a comparison, read from whatever was given: rows in a file, an entry's folder, or a run.

What two runs show besides speed: the checks that turned, and their figures side by side.

Two runs' speeds, cell by cell, and the rules for when a ratio between them is fair.

Two runs. A ratio is printed only when it is fair; otherwise the reason is.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.bench_rows import LIVE, OBSERVED, SPECULATIVE_MODES, VERIFIED, BenchRow, read_bench_rows
from orchestrator.measure.configuration import Differences, differences
from orchestrator.measure.gate.evidence import NOT_REACHED
from orchestrator.measure.gate.result import Check, GateResult, Status
from orchestrator.measure.handover import GateSummary, Handover, parity_basis, parity_problem, rests_on_fidelity
from orchestrator.measure.statistics import NOISE_BAND, Ratio, not_comparable, ratio
from orchestrator.measure.suites.suite import EvalResult, Speeds
from orchestrator.reports.cards.tables import short_pin
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.records import read_record
from orchestrator.serving.launch import Launch
from orchestrator.units import figure, format_mib, format_seconds


class Side(Struct, frozen=True, kw_only=True):
    name: str
    source: str = ""  # the run's id, or the file's name
    configuration: dict[str, str] = {}
    rows: list[BenchRow] = []
    gate: GateResult | None = None
    evaluation: EvalResult | None = None
    launch: Launch | None = None

    @classmethod
    def of_rows(cls, rows: list[BenchRow], source: str = "") -> "Side":
        return cls(name=rows[0].model_id, source=source, configuration=rows[0].configuration, rows=rows)

    @property
    def gate_summary(self) -> GateSummary | None:
        if self.rows:
            return self.rows[0].gate
        return GateSummary.of(self.gate) if self.gate else None


def paired(a: Path, b: Path) -> list[tuple[Side, Side]]:
    """Runs with several entries are paired by name."""
    firsts, seconds = _sides_in(a), _sides_in(b)
    benchmarked = [side for side in firsts if side.rows], [side for side in seconds if side.rows]
    for ours, theirs in ((firsts, seconds), benchmarked):
        if len(ours) == len(theirs) == 1:
            return [(ours[0], theirs[0])]
    pairs = [(first, second) for first in firsts for second in seconds if first.name == second.name]
    if not pairs:
        path, several = (a, firsts) if len(firsts) > 1 else (b, seconds)
        choices = " or ".join(str(RunFolder(path).entry(side.name).path) for side in several)
        raise BadInput(Cause.BAD_RECORD, f"{path} holds {len(several)} entries.", f"Name one: {choices}")
    return pairs


def _sides_in(path: Path) -> list[Side]:
    if not path.is_dir():
        return [Side.of_rows(read_bench_rows(path), path.name)]
    own = _side_in(EntryFolder(path))
    sides = [own] if own else list(filter(None, map(_side_in, RunFolder(path).entries())))
    if not sides:
        hint = "Give a run that gated or measured a server, or the folder of one load in a trial."
        raise BadInput(Cause.BAD_RECORD, f"{path} holds no result.", hint)
    return sides


def _side_in(folder: EntryFolder) -> Side | None:
    rows = read_bench_rows(folder.bench_rows) if folder.bench_rows.exists() else []
    gate, handover = read_record(folder.result("gate"), GateResult), read_record(folder.endpoint, Handover)
    launch = read_record(folder.launch, Launch)
    if rows:
        name, configuration = rows[0].model_id, rows[0].configuration
    elif handover:
        name, configuration = handover.model, handover.configuration
    elif gate:
        name, configuration = gate.model, launch.parts if launch else {}
    else:
        return None
    is_inner = folder.path.parent != folder.run.path
    return Side(
        name=name,
        source=folder.path.name if is_inner else folder.run.id,
        configuration=configuration,
        rows=rows,
        gate=gate,
        evaluation=read_record(folder.result("eval"), EvalResult),
        launch=launch,
    )


class Turn(Struct, frozen=True, kw_only=True):
    name: str
    a: Status
    b: Status
    detail: str  # of B's
    is_regression: bool


def turned(a: GateResult | None, b: GateResult | None) -> list[Turn]:
    """A check that a gate never reached has not turned."""
    before, after = ({one.name: one for one in gate.checks if _was_asked(one)} if gate else {} for gate in (a, b))
    return [
        Turn(
            name=name, a=old.status, b=new.status, detail=new.detail.splitlines()[0], is_regression=_regressed(old, new)
        )
        for name, old in before.items()
        if (new := after.get(name)) and new.status != old.status
    ]


def _was_asked(check: Check) -> bool:
    return check.detail != NOT_REACHED.detail


def _regressed(old: Check, new: Check) -> bool:
    """It fails now, or it proved a use of the server and no longer does."""
    if new.blocks or old.status != "pass":
        return new.blocks and not old.blocks
    if new.name == "fidelity":  # which is skipped where there is no baseline
        return new.status == "warn"
    return new.name in ("tool_calls", "multi_turn") and not new.advisory


def _gate(side: Side) -> str | None:
    gate = side.gate_summary
    return f"{'passed' if gate.passed else 'FAILED'}, {gate.correct}/{gate.items} right" if gate else None


def _fidelity(side: Side) -> str | None:
    found = side.gate_summary.fidelity if side.gate_summary else None
    return f"KL {found.mean_kl:.4f} from {found.baseline_id}" if found else None


def _recall(side: Side) -> str | None:
    return f"{figure(side.gate.longest_prompt_tokens, ',')} tokens" if side.gate and side.gate.documents else None


def _evaluation(side: Side) -> str | None:
    found = side.evaluation
    return f"{found.correct}/{found.items} right on {found.corpus}" if found else None


_FIGURES: dict[str, Callable[[Side], str | None]] = {
    "gate": _gate,
    "fidelity": _fidelity,
    "recalled": _recall,
    "eval": _evaluation,
    "memory": lambda side: format_mib(side.launch.memory_mib) if side.launch else None,
    "KV cache": lambda side: format_mib(side.launch.kv_mib) if side.launch else None,
    "load time": lambda side: format_seconds(side.launch.load_s) if side.launch and side.launch.load_s else None,
}


def figures(a: Side, b: Side) -> dict[str, tuple[str | None, str | None]]:
    both = {label: (of(a), of(b)) for label, of in _FIGURES.items()}
    return {label: pair for label, pair in both.items() if any(pair)}


GATE_BAND = 0.2  # a gate's replies are short, and it reads each document once
_PROMPT_TOKEN_SLACK = 0.01
_DOCUMENT_SLACK = 0.05
_JITTER_MS = 20


class Figures(Struct, frozen=True, kw_only=True):
    """In tokens a second, and the first token in milliseconds."""

    decode: float | None
    prefill: float | None
    first_token: float | None
    aggregate: float | None = None


class Pair(Struct, frozen=True, kw_only=True):
    """One cell on both sides. A ratio above 1 means that B is the faster."""

    prompt_shape: str
    refusal: str | None = None
    a: Figures | None = None
    b: Figures | None = None
    decode: Ratio | None = None
    prefill: Ratio | None = None
    first_token: Ratio | None = None
    aggregate: Ratio | None = None
    speculation: str | None = None
    more_errors: int = 0  # requests that failed on B, beyond those on A

    @property
    def losses(self) -> list[str]:
        ratios = {name.replace("_", " "): getattr(self, name) for name in Figures.__struct_fields__}
        if self.a and self.b and (self.b.first_token or 0) - (self.a.first_token or 0) < _JITTER_MS:
            del ratios["first token"]
        losses = [f"{name} at {found}" for name, found in ratios.items() if found and found.is_a_loss]
        if self.more_errors:
            losses.append(f"{self.more_errors} more failed requests")
        return [f"{self.prompt_shape}: {loss}" for loss in losses]

    def judged(self, refusal: str | None, band: float) -> "Pair":
        a, b = self.a, self.b
        if refusal or a is None or b is None:
            return replace(self, refusal=not_comparable(refusal or "nothing was timed"))
        return replace(
            self,
            decode=ratio(b.decode, a.decode, band),
            prefill=ratio(b.prefill, a.prefill, band),
            first_token=ratio(a.first_token, b.first_token, band),
            aggregate=ratio(b.aggregate, a.aggregate, band),
        )


def gate_pair(a: Side, b: Side, band: float) -> Pair:
    """For runs of which one or both have no benchmark."""
    ours, theirs = (_of_a_suite(side.gate or side.evaluation) for side in (a, b))
    refusal = None
    if problem := parity_problem(a.gate_summary, b.gate_summary):
        refusal = f"quality parity not verified: {problem}"
    elif not (a.gate and b.gate):
        refusal = "one side has only a benchmark, and the other none"
    elif not _read_the_same(a.gate, b.gate):
        refusal = "the gates read documents of different lengths"
    return Pair(prompt_shape="gate" if a.gate or b.gate else "eval", a=ours, b=theirs).judged(refusal, band)


def _of_a_suite(speeds: Speeds | None) -> Figures | None:
    if speeds is None or speeds.cold_ttft_ms is None:
        return None
    return Figures(decode=speeds.decode_tps, prefill=speeds.cold_prefill_tps, first_token=speeds.cold_ttft_ms)


def _read_the_same(a: GateResult, b: GateResult) -> bool:
    ours, theirs = (sum(document.prompt_tokens or 0 for document in gate.documents) for gate in (a, b))
    return not (ours and theirs) or abs(ours / theirs - 1) <= _DOCUMENT_SLACK


def cell_pairs(a_rows: list[BenchRow], b_rows: list[BenchRow], band: float) -> list[Pair]:
    a, b = _by_shape(a_rows), _by_shape(b_rows)
    return [_cell_pair(shape, a.get(shape), b.get(shape), band) for shape in a | b]


def cell_warnings(pairs: list[Pair], a_rows: list[BenchRow], b_rows: list[BenchRow]) -> Iterator[str]:
    for shape in (pair.prompt_shape for pair in pairs if not pair.refusal):
        a, b = _by_shape(a_rows)[shape], _by_shape(b_rows)[shape]
        if a.prompt_tokens and b.prompt_tokens and abs(a.prompt_tokens / b.prompt_tokens - 1) > _PROMPT_TOKEN_SLACK:
            yield f"{shape}: prompt token counts differ, {a.prompt_tokens:,} against {b.prompt_tokens:,}"
        if a.errors or b.errors:
            yield f"{shape}: {a.errors + b.errors} failed requests are left out"


def _by_shape(rows: list[BenchRow]) -> dict[str, BenchRow]:
    by_shape: dict[str, BenchRow] = {}
    for row in rows:
        if by_shape.setdefault(row.prompt_shape, row) != row:
            message = f"One side has two different rows for {row.prompt_shape}."
            raise BadInput(Cause.BAD_RECORD, message, "Give each side the rows of one benchmark.")
    return by_shape


def _is_live(row: BenchRow) -> bool:
    return (row.measurement, row.speed_provenance) == (LIVE, OBSERVED)


def _refusal(a: BenchRow, b: BenchRow) -> str | None:
    if not (_is_live(a) and _is_live(b)):
        return "not a live measurement"
    if any(row.speculative not in SPECULATIVE_MODES for row in (a, b)):
        return "missing speculative label"
    # The label alone could have been typed in, so the gate results behind it decide.
    problem = parity_problem(a.gate, b.gate)
    if problem or any(row.quality_parity != VERIFIED for row in (a, b)):
        return f"quality parity not verified: {problem or 'a row is marked so'}"
    return None if a.ttft_ms and b.ttft_ms else "no request succeeded"


def _of_a_row(row: BenchRow | None) -> Figures | None:
    if row is None or not _is_live(row):
        return None
    speeds = {"decode": row.output_toks_per_s, "prefill": row.prefill_toks_per_s, "aggregate": row.aggregate_toks_per_s}
    return Figures(first_token=row.ttft_ms, **speeds)


def _cell_pair(shape: str, a: BenchRow | None, b: BenchRow | None, band: float) -> Pair:
    pair = Pair(prompt_shape=shape, a=_of_a_row(a), b=_of_a_row(b))
    if a is None or b is None:
        return pair.judged(f"prompt shape missing from {'B' if a else 'A'}", band)
    if refusal := _refusal(a, b):
        return pair.judged(refusal, band)
    modes = [
        f"{side} {row.speculative}, acceptance {row.accepted_token_ratio}"
        for side, row in (("A", a), ("B", b))
        if row.speculative != "off"
    ]
    pair = replace(pair, speculation="; ".join(modes) or None, more_errors=max(b.errors - a.errors, 0))
    return pair.judged(None, band)


_LONGEST_HEADING = 26


class Comparison(Struct, frozen=True, kw_only=True):
    comparable: bool
    a: str
    b: str
    headings: tuple[str, str]  # what tells the two apart
    band: float
    pairs: list[Pair]
    figures: Differences
    memory_mib: tuple[float | None, float | None]
    kl: tuple[float | None, float | None]
    turned: list[Turn]
    regressions: list[str]
    is_a_repair: bool  # A failed its gate, and B passed
    differences: Differences
    warnings: list[str]
    parity: Literal["fidelity", "items"] | None = None  # what it rests on, if the two have it
    parity_basis: str | None = None  # the same, in words
    others: list["Comparison"] = []  # of the runs' other entries

    def exit_code(self, *, check: bool) -> int:
        fails = not self.comparable
        if check:
            fails = bool(self.regressions) or (fails and not self.is_a_repair)
        return max([int(fails), *(other.exit_code(check=check) for other in self.others)])


def compare(a: Side, b: Side, band: float = NOISE_BAND) -> Comparison:
    differing, gates = differences(a.configuration, b.configuration), (a.gate_summary, b.gate_summary)
    warnings = list(_gate_warnings(*gates))
    if len(differing) > 1:
        warnings.insert(0, f"{len(differing)} things differ, so no ratio can be put down to one of them")
    if a.rows and b.rows:
        band = max(band, *(abs(row.drift or 0) for row in a.rows + b.rows))
        pairs = cell_pairs(a.rows, b.rows, band)
        warnings += cell_warnings(pairs, a.rows, b.rows)
    else:
        band = max(band, GATE_BAND)
        pairs = [gate_pair(a, b, band)]
    turns = turned(a.gate, b.gate)
    verdicts = tuple(gate.passed if gate else None for gate in gates)
    regressions = [f"{turn.name} went from {turn.a} to {turn.b}" for turn in turns if turn.is_regression]
    if verdicts == (True, False) and not regressions:
        regressions.append("the gate failed")
    found = Comparison(
        comparable=not any(pair.refusal for pair in pairs),
        a=a.name,
        b=b.name,
        headings=_headings(a, b, differing),
        band=band,
        pairs=pairs,
        figures=figures(a, b),
        memory_mib=(_memory_mib(a), _memory_mib(b)),
        kl=(_kl(gates[0]), _kl(gates[1])),
        turned=turns,
        regressions=regressions + [loss for pair in pairs for loss in pair.losses],
        is_a_repair=verdicts == (False, True),
        differences=differing,
        warnings=warnings,
    )
    return _with_parity(found, *gates)


def _memory_mib(side: Side) -> float | None:
    return side.launch.memory_mib if side.launch else None


def _kl(gate: GateSummary | None) -> float | None:
    return gate.fidelity.mean_kl if gate and gate.fidelity else None


def _headings(a: Side, b: Side, differing: Differences) -> tuple[str, str]:
    """The first of their names, their differing parts and their sources that is short and not the same."""
    parts = [(old or f"no {part}", new or f"no {part}") for part, (old, new) in differing.items()]
    if "engine" in differing:
        parts.insert(0, _words_apart(*(short_pin(pin or "") for pin in differing["engine"])))
    for first, second in [(a.name, b.name), *parts, (a.source, b.source)]:
        if first != second and max(len(first), len(second)) <= _LONGEST_HEADING:
            return f"A: {first}", f"B: {second}"
    return "A", "B"


def _words_apart(first: str, second: str) -> tuple[str, str]:
    """The first word in which two pins differ, such as a version."""
    pairs = zip(first.split(), second.split(), strict=False)
    return next(((ours, theirs) for ours, theirs in pairs if ours != theirs), (first, second))


def _gate_warnings(a: GateSummary | None, b: GateSummary | None) -> Iterator[str]:
    for side, gate in (("A", a), ("B", b)):
        if gate and gate.passed and gate.waived:
            yield f"{side} passed its gate at {gate}"
        elif gate and gate.passed and gate.fidelity and not gate.fidelity.passed:
            yield f"{side}'s fidelity check warned, at {gate.fidelity}"


def _with_parity(found: Comparison, a: GateSummary | None, b: GateSummary | None) -> Comparison:
    if a is None or b is None or parity_problem(a, b):
        return found
    return replace(found, parity="fidelity" if rests_on_fidelity(a, b) else "items", parity_basis=parity_basis(a, b))
