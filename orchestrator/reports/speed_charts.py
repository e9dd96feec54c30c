"""Speeds by depth, with several series laid over each other."""

from collections import defaultdict
from statistics import median

from orchestrator.measure.bench.speeds import CellSpeeds
from orchestrator.measure.statistics import Spread
from orchestrator.reports.document import Chart
from orchestrator.units import format_count

TITLES = {
    "prefill_tps": "Prefill (tokens/s)",
    "decode_tps": "Decode (tokens/s for each stream)",
    "first_token_ms": "First token (ms)",
    "aggregate_tps": "All streams together (tokens/s)",
}


def by_depth(measure: str, series: dict[str, list[CellSpeeds]]) -> Chart:
    lengths = sorted({speeds.cell.length for cells in series.values() for speeds in cells})
    return Chart(
        title=TITLES[measure],
        across="Prompt tokens",
        series={name: _line(measure, cells) for name, cells in series.items()},
        stops={length: format_count(length) for length in lengths},
    )


def _line(measure: str, cells: list[CellSpeeds]) -> dict[float, Spread]:
    at_depth = defaultdict(list)
    for speeds in cells:
        if found := getattr(speeds, measure):
            at_depth[speeds.cell.length].append(found)
    return {length: _merged(spreads) for length, spreads in at_depth.items()}


def _merged(spreads: list[Spread]) -> Spread:
    low, high = min(one.low for one in spreads), max(one.high for one in spreads)
    return Spread(median(one.median for one in spreads), low, high)
