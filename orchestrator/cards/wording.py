"""Recorded figures in words. Plain text: whoever places it escapes it."""

from collections.abc import Iterator

from orchestrator.bench.rows import LIVE, BenchRow
from orchestrator.cards.history import Entry
from orchestrator.units import figure, format_mib, format_seconds


def headline_row(entry: Entry) -> BenchRow | None:
    """The shortest prompt at the fewest streams. A fixture never counts."""
    rows = [row for row in entry.bench.rows if row.measurement == LIVE and row.ttft_ms] if entry.bench else []
    return min(rows, key=lambda row: (row.streams, row.length), default=None)


def gate_verdict(entry: Entry) -> str | None:
    if entry.gate is None:
        return None
    return "gate passed" if entry.gate.passed else f"gate FAILED ({', '.join(entry.gate.blockers)})"


def summary(entry: Entry) -> str:
    return f"{entry.name}: {'; '.join(_facts(entry)) or 'served'}"


def _facts(entry: Entry) -> Iterator[str]:
    if gate := entry.gate:
        score = f"{gate.correct}/{gate.expected_items} right on {gate.corpus}"
        ratio = f", warm cache ratio {gate.warm_cache_ratio:.2f}" if gate.warm_cache_ratio is not None else ""
        yield f"{gate_verdict(entry)}, {score}{ratio}"
    if suite := entry.eval:
        yield f"extract-full {suite.correct}/{suite.items} on {suite.corpus} in {format_seconds(suite.wall_s)}"
    if row := headline_row(entry):
        yield f"{figure(row.output_toks_per_s)} tokens/s at {row.prompt_shape}"
    if entry.probe:
        yield f"{sum(found.status == 'measured' for found in entry.probe.dimensions)} decoding dimensions measured"
    if entry.launch and entry.launch.observed:
        yield f"KV {format_mib(entry.launch.observed.kv_mib)}, headroom {format_mib(entry.launch.headroom_mib)}"
    if entry.outcome.error:
        yield f"FAILED ({entry.outcome.error['cause']})"
