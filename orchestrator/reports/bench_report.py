"""Speeds by depth, with several series laid over each other.

A benchmark as a table, notes and charts, which the terminal and the report share.
"""

from collections import defaultdict
from statistics import median

from orchestrator.measure.bench import BenchResult
from orchestrator.measure.bench_rows import BenchRow, CellSpeeds
from orchestrator.measure.statistics import Spread
from orchestrator.reports.document import Bullets, Chart, Charts, Document, Heading, Table, setup_facts
from orchestrator.units import counted, figure, format_count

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


HEADINGS = ("Cell", "First token ms", "Prefill tok/s", "Decode tok/s", "All streams tok/s", "Errors")


def cells(row: BenchRow) -> list[str]:
    speeds = figure(row.prefill_toks_per_s, ",.0f"), figure(row.output_toks_per_s), figure(row.aggregate_toks_per_s)
    return [row.prompt_shape, figure(row.ttft_ms, ",.0f"), *speeds, f"{row.errors}/{row.requests}"]


def notes(result: BenchResult) -> list[str]:
    first = result.rows[0]
    speculation = first.speculative
    if speculation != "off":
        speculation += f", acceptance {first.accepted_token_ratio}"
    lines = [
        f"Medians of {result.grid.repeats} repeat(s). Decode speed drifted {figure(result.drift, '+.1%')} by the end.",
        f"Quality parity: {first.parity}. Speculation: {speculation}.",
    ]
    if not result.sized_by_tokenizer:
        lines.append("The server has no tokenizer, so prompt lengths are estimates; the rows hold the real counts.")
    if result.errors:
        lines.append(f"{result.errors} request(s) failed and are left out. The first: {result.first_error}")
    if leaks := sum(row.think_tag_leaks for row in result.rows):
        lines.append(f"{leaks} replies had a think tag in their content.")
    lines += [f"In {shape} {dispute}." for shape, dispute in result.disputes.items()]
    return lines + [f"Skipped {shape}: {why}" for shape, why in result.skipped.items()]


def document(result: BenchResult) -> Document:
    by_streams = defaultdict(list)
    for speeds in result.speeds:
        by_streams[counted(speeds.cell.streams, "stream")].append(speeds)
    return Document(
        f"Speed of {result.rows[0].model_id}",
        [
            Table(HEADINGS, list(map(cells, result.rows))),
            Bullets(notes(result)),
            Heading("Speed by depth"),
            "A point is the median over the kinds of content, and its range spans all requests.",
            Charts([by_depth(measure, by_streams) for measure in TITLES]),
            Heading("The set-up"),
            setup_facts(result.date, result.setup),
        ],
    )
