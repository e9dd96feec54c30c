"""compare, and the placeholder rows of `bench --dry-run`: what needs no server."""

import json
from pathlib import Path

from msgspec.structs import replace

from orchestrator.app.past_runs import find_run
from orchestrator.app.project import Project
from orchestrator.errors import BadInput
from orchestrator.measure.bench.grid import PRESETS, Grid
from orchestrator.measure.bench.rows import LIVE, BenchRow, fixture_rows
from orchestrator.outputs import Output
from orchestrator.reports.comparison import sides, verdict
from orchestrator.runs.records import decode, encode, encode_rows


def compare(project: Project, a: Path, b: Path, band: float) -> verdict.Comparison:
    """Each side is a path, or else a run's id."""
    pairs = sides.paired(_found(project, a), _found(project, b))
    first, *others = (verdict.compare(ours, theirs, band) for ours, theirs in pairs)
    return replace(first, others=others)


def _found(project: Project, given: Path) -> Path:
    run = None if given.exists() or not given.parts else find_run(project, given.parts[0])
    return run.path.joinpath(*given.parts[1:]) if run and not given.is_absolute() else given


def placeholder_rows(grid: Grid | None, model_id: str, out: Path | None) -> list[BenchRow]:
    rows = fixture_rows(grid or PRESETS["quick"], model_id)
    if out:
        Output(out, "file of placeholders", are_placeholders).write(encode_rows(rows))
    return rows


def are_placeholders(data: bytes) -> bool:
    """Return True if these bytes are rows from `bench --dry-run`, with nothing added."""
    try:
        return all(_is_a_placeholder(line) for line in data.splitlines())
    except BadInput:
        return False


def _is_a_placeholder(line: bytes) -> bool:
    row = decode(line, BenchRow, "a row")
    return row.measurement != LIVE and json.loads(encode(row)) == json.loads(line)
