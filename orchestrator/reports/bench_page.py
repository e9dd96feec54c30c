"""A benchmark as one HTML file, with inline SVG charts and no script or outside resource."""

import math
from collections import defaultdict
from collections.abc import Callable
from html import escape

from orchestrator.measure.bench.rows import BenchRow
from orchestrator.measure.bench.sweep import BenchResult
from orchestrator.measure.statistics import median
from orchestrator.reports import bench_table
from orchestrator.units import counted, format_count

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # told apart by colour-blind readers
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 460, 250, 58, 24, 12, 42
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(22rem, 100%), 1fr)); gap: 1.5rem }
figure { margin: 0 } figcaption, dt { font-weight: 600 } figure span { margin-right: .8em; font-size: 12px }
svg text { fill: currentColor; font-size: 12px } svg line { stroke: #8884 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #8884; text-align: right }
tr > :first-child { text-align: left }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem } dd { margin: 0 }
"""
_AXES: dict[str, tuple[str, Callable[[int], str]]] = {
    "length": ("prompt length", lambda tokens: f"{format_count(tokens)} prompt"),
    "streams": ("streams", lambda streams: counted(streams, "stream")),
}


def as_page(result: BenchResult) -> str:
    rows, title = result.rows, escape(f"Speed of {result.rows[0].model_id}")
    charts = [
        _chart(rows, label, measure, across, series)
        for label, measure in (("First token (ms)", "ttft_ms"), ("Decode (tokens/s per stream)", "output_toks_per_s"))
        for across, series in (("length", "streams"), ("streams", "length"))
    ]
    table = _tags("th", bench_table.HEADINGS), *(_tags("td", bench_table.cells(row)) for row in rows)
    setup = "".join(_tags("dt", [key]) + _tags("dd", [value]) for key, value in rows[0].configuration.items())
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
<p>Each point is the median over content types.</p>
<div class="charts">{"".join(charts)}</div>
<h2>Cells</h2><table>{"".join(f"<tr>{line}</tr>" for line in table)}</table>
<ul>{_tags("li", bench_table.notes(result))}</ul>
<h2>Configuration</h2><dl>{setup}</dl></html>
"""


def _tags(tag: str, texts: list[str] | tuple[str, ...]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _chart(rows: list[BenchRow], label: str, measure: str, across: str, series: str) -> str:
    """`measure` against the axis `across`, with one line for each value of the axis `series`."""
    figures = defaultdict(list)
    for row in rows:
        figures[getattr(row, series), getattr(row, across)].append(getattr(row, measure))
    names = sorted({name for name, _ in figures})
    stops = sorted({stop for _, stop in figures})
    points = {place: value for place, values in figures.items() if (value := median(values))}
    step = _round_step(max(points.values(), default=1) / 4)
    ticks = math.ceil(max(points.values(), default=1) / step)

    def x(stop: int) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * (stops.index(stop) + 0.5) / len(stops)

    def y(value: float) -> float:
        return _HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * value / (step * ticks)

    middle = (_WIDTH + _LEFT - _RIGHT) / 2
    shapes = [f'<text x="{middle}" y="{_HEIGHT - 6}" text-anchor="middle">{_AXES[across][0]}</text>']
    for value in (step * tick for tick in range(ticks + 1)):
        shapes.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(value):.1f}" y2="{y(value):.1f}"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4:.1f}" text-anchor="end">{value:,.10g}</text>')
    shapes += [f'<text x="{x(s):.1f}" y="{y(0) + 16}" text-anchor="middle">{format_count(s)}</text>' for s in stops]
    legend = []
    for index, name in enumerate(names):
        colour = _COLOURS[index % len(_COLOURS)]
        line = [(stop, points[name, stop]) for stop in stops if (name, stop) in points]
        path = " ".join(f"{x(stop):.1f},{y(value):.1f}" for stop, value in line)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes += [
            f'<circle cx="{x(s):.1f}" cy="{y(v):.1f}" r="4" fill="{colour}"><title>{v:,.1f}</title></circle>'
            for s, v in line
        ]
        legend.append(f'<span style="color:{colour}; display:inline-block">● {_AXES[series][1](name)}</span>')
    caption = f"{label} by {_AXES[across][0]}"
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{caption}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{''.join(legend)}{svg}</figure>"


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
