"""Two runs' speeds, cell by cell, and the rules for when a ratio between them is fair."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.bench.rows import LIVE, OBSERVED, SPECULATIVE_MODES, VERIFIED, BenchRow
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.handover import parity_problem
from orchestrator.measure.statistics import Ratio, not_comparable, ratio
from orchestrator.measure.suites.speeds import Speeds
from orchestrator.reports.comparison.sides import Side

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
