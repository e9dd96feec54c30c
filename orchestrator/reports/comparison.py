"""Two sets of rows. A ratio is printed only when it is fair; otherwise the reason is."""

from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.errors import BadInput
from orchestrator.measure.bench.rows import LIVE, OBSERVED, SPECULATIVE_MODES, VERIFIED, BenchRow, read_bench_rows
from orchestrator.measure.configuration import Differences, differences
from orchestrator.measure.handover import GateSummary, parity_basis, parity_problem, rests_on_fidelity
from orchestrator.measure.statistics import NOISE_BAND, Ratio, not_comparable, ratio
from orchestrator.runs.folders import EntryFolder, RunFolder

_PROMPT_TOKEN_SLACK = 0.01


class Pair(Struct, frozen=True, kw_only=True):
    """One cell on both sides. A ratio above 1 means that B is the faster."""

    prompt_shape: str
    refusal: str | None = None
    decode: Ratio | None = None
    first_token: Ratio | None = None
    aggregate: Ratio | None = None
    speculation: str | None = None


class Comparison(Struct, frozen=True, kw_only=True):
    comparable: bool
    a: str
    b: str
    band: float
    pairs: list[Pair]
    differences: Differences
    warnings: list[str]
    parity: Literal["fidelity", "items"] | None = None  # what it rests on, if the two have it
    parity_basis: str | None = None  # the same, in words


def load(path: Path) -> list[BenchRow]:
    """The rows of a JSONL file, an entry's folder, or a run with one benchmarked entry."""
    if not path.is_dir():
        return read_bench_rows(path)
    folders = [EntryFolder(path), *RunFolder(path).entries()]
    files = [folder.bench_rows for folder in folders if folder.bench_rows.exists()]
    if len(files) != 1:
        choices = " or ".join(str(file.parent) for file in files)
        hint = f"Name one: {choices}" if files else "Give a run made by `bench`."
        raise BadInput("bad_record", f"{path} holds {len(files)} benchmarks.", hint)
    return read_bench_rows(files[0])


def compare(a_rows: list[BenchRow], b_rows: list[BenchRow], band: float = NOISE_BAND) -> Comparison:
    a_by_shape, b_by_shape = _by_shape(a_rows), _by_shape(b_rows)
    band = max(band, *(abs(row.drift or 0) for row in a_rows + b_rows))
    pairs = [_pair(shape, a_by_shape.get(shape), b_by_shape.get(shape), band) for shape in a_by_shape | b_by_shape]
    differing = differences(a_rows[0].configuration, b_rows[0].configuration)

    warnings = []
    if len(differing) > 1:
        warnings.append(f"{len(differing)} things differ, so no ratio can be put down to one of them")
    for side, gate in (("A", a_rows[0].gate), ("B", b_rows[0].gate)):
        if gate and gate.waived:
            warnings.append(f"{side} passed its gate at {gate}")
        elif gate and gate.fidelity and not gate.fidelity.passed:
            warnings.append(f"{side}'s fidelity check warned, at {gate.fidelity}")
    for shape in (pair.prompt_shape for pair in pairs if not pair.refusal):
        a, b = a_by_shape[shape], b_by_shape[shape]
        if a.prompt_tokens and b.prompt_tokens and abs(a.prompt_tokens / b.prompt_tokens - 1) > _PROMPT_TOKEN_SLACK:
            warnings.append(f"{shape}: prompt token counts differ, {a.prompt_tokens:,} against {b.prompt_tokens:,}")
        if a.errors or b.errors:
            warnings.append(f"{shape}: {a.errors + b.errors} failed requests are left out")
    found = Comparison(
        comparable=not any(pair.refusal for pair in pairs),
        a=a_rows[0].model_id,
        b=b_rows[0].model_id,
        band=band,
        pairs=pairs,
        differences=differing,
        warnings=warnings,
    )
    return _with_parity(found, a_rows[0].gate, b_rows[0].gate)


def _with_parity(found: Comparison, a: GateSummary | None, b: GateSummary | None) -> Comparison:
    if a is None or b is None or parity_problem(a, b):
        return found
    return replace(found, parity="fidelity" if rests_on_fidelity(a, b) else "items", parity_basis=parity_basis(a, b))


def _by_shape(rows: list[BenchRow]) -> dict[str, BenchRow]:
    by_shape: dict[str, BenchRow] = {}
    for row in rows:
        if by_shape.setdefault(row.prompt_shape, row) != row:
            message = f"One side has two different rows for {row.prompt_shape}."
            raise BadInput("bad_record", message, "Give each side the rows of one benchmark.")
    return by_shape


def refusal(a: BenchRow, b: BenchRow) -> str | None:
    if any((row.measurement, row.speed_provenance) != (LIVE, OBSERVED) for row in (a, b)):
        return "not a live measurement"
    if any(row.speculative not in SPECULATIVE_MODES for row in (a, b)):
        return "missing speculative label"
    # The label alone could have been typed in, so the gate results behind it decide.
    problem = parity_problem(a.gate, b.gate)
    if problem or any(row.quality_parity != VERIFIED for row in (a, b)):
        return f"quality parity not verified: {problem or 'a row is marked so'}"
    return None if a.ttft_ms and b.ttft_ms else "no request succeeded"


def _pair(shape: str, a: BenchRow | None, b: BenchRow | None, band: float) -> Pair:
    if a is None or b is None:
        return Pair(prompt_shape=shape, refusal=not_comparable(f"prompt shape missing from {'B' if a else 'A'}"))
    if reason := refusal(a, b):
        return Pair(prompt_shape=shape, refusal=not_comparable(reason))
    modes = [
        f"{side} {row.speculative}, acceptance {row.accepted_token_ratio}"
        for side, row in (("A", a), ("B", b))
        if row.speculative != "off"
    ]
    return Pair(
        prompt_shape=shape,
        decode=ratio(b.output_toks_per_s, a.output_toks_per_s, band),
        first_token=ratio(a.ttft_ms, b.ttft_ms, band),
        aggregate=ratio(b.aggregate_toks_per_s, a.aggregate_toks_per_s, band),
        speculation="; ".join(modes) or None,
    )
