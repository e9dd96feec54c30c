"""A benchmark's result as a table, notes and charts. The terminal and the written report share them."""

from collections import defaultdict
from statistics import median

from orchestrator.measure.bench import BenchResult
from orchestrator.measure.bench_rows import BenchRow, CellSpeeds
from orchestrator.measure.statistics import Spread
from orchestrator.reports.document import Bullets, Chart, Charts, Document, Heading, Table, setup_facts
from orchestrator.units import counted, format_count, format_figure

HEADINGS = ("Cell", "First token ms", "Prefill tok/s", "Decode tok/s", "All streams tok/s", "Errors")
# The title of the chart of each speed, by the speed's field in `CellSpeeds`.
CHART_TITLES = {
    "prefill_tps": "Prefill (tokens/s)",
    "decode_tps": "Decode (tokens/s for each stream)",
    "first_token_ms": "First token (ms)",
    "aggregate_tps": "All streams together (tokens/s)",
}


def bench_document(result: BenchResult) -> Document:
    """Return the report of a benchmark. Its charts have a series for each number of streams."""
    series = defaultdict(list)
    for speeds in result.speeds:
        series[counted(speeds.cell.streams, "stream")].append(speeds)
    return Document(
        f"Speed of {result.rows[0].model_id}",
        [
            Table(HEADINGS, [bench_table_cells(row) for row in result.rows]),
            Bullets(bench_notes(result)),
            Heading("Speed by depth"),
            "A point is the median over the kinds of content, and its range spans all requests.",
            Charts([chart_by_depth(speed, series) for speed in CHART_TITLES]),
            Heading("The set-up"),
            setup_facts(result.date, result.setup),
        ],
    )


def bench_table_cells(row: BenchRow) -> list[str]:
    """Return a row's text under each of the table's headings."""
    return [
        row.prompt_shape,
        format_figure(row.ttft_ms, ",.0f"),
        format_figure(row.prefill_toks_per_s, ",.0f"),
        format_figure(row.output_toks_per_s),
        format_figure(row.aggregate_toks_per_s),
        f"{row.errors}/{row.requests}",
    ]


def bench_notes(result: BenchResult) -> list[str]:
    """Return what a reader must know in order to trust the table."""
    first_row = result.rows[0]
    speculation = first_row.speculative
    if speculation != "off":
        speculation += f", acceptance {first_row.accepted_token_ratio}"
    drift = format_figure(result.drift, "+.1%")
    lines = [
        f"Medians of {result.grid.repeats} repeat(s). Decode speed drifted {drift} by the end.",
        f"Quality parity: {first_row.parity}. Speculation: {speculation}.",
    ]
    if not result.sized_by_tokenizer:
        lines.append("The server has no tokenizer, so prompt lengths are estimates; the rows hold the real counts.")
    if result.errors:
        lines.append(f"{result.errors} request(s) failed and are left out. The first: {result.first_error}")
    if leaks := sum(row.think_tag_leaks for row in result.rows):
        lines.append(f"{leaks} replies had a think tag in their content.")
    for shape, dispute in result.disputes.items():
        lines.append(f"In {shape} {dispute}.")
    for shape, reason in result.skipped.items():
        lines.append(f"Skipped {shape}: {reason}")
    return lines


def chart_by_depth(speed: str, series: dict[str, list[CellSpeeds]]) -> Chart:
    """Return a chart of one speed against the prompt's length. `speed` is a key of `CHART_TITLES`."""
    lengths = set()
    points_by_name = {}
    for name, cell_speeds in series.items():
        points_by_name[name] = _points(speed, cell_speeds)
        for speeds in cell_speeds:
            lengths.add(speeds.cell.length)
    return Chart(
        title=CHART_TITLES[speed],
        across="Prompt tokens",
        series=points_by_name,
        stops={length: format_count(length) for length in sorted(lengths)},
    )


def _points(speed: str, cell_speeds: list[CellSpeeds]) -> dict[float, Spread]:
    """Return one point for each prompt length, over all the cells of that length."""
    spreads_by_length = defaultdict(list)
    for speeds in cell_speeds:
        if spread := getattr(speeds, speed):
            spreads_by_length[speeds.cell.length].append(spread)
    return {length: _merged(spreads) for length, spreads in spreads_by_length.items()}


def _merged(spreads: list[Spread]) -> Spread:
    return Spread(
        median=median(spread.median for spread in spreads),
        low=min(spread.low for spread in spreads),
        high=max(spread.high for spread in spreads),
    )
