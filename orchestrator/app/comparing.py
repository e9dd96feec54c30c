"""compare, and the placeholder rows of `bench --dry-run`: benchmarks that need no server."""

from pathlib import Path

from orchestrator.measure.bench.grid import PRESETS, Grid
from orchestrator.measure.bench.rows import BenchRow, fixture_rows
from orchestrator.reports import comparison
from orchestrator.runs.records import write_rows


def compare(a: Path, b: Path, band: float) -> comparison.Comparison:
    return comparison.compare(comparison.load(a), comparison.load(b), band)


def placeholder_rows(grid: Grid | None, model_id: str, out: Path | None) -> list[BenchRow]:
    rows = fixture_rows(grid or PRESETS["quick"], model_id)
    if out:
        write_rows(out, rows)
    return rows
