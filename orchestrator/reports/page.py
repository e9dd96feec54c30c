"""Write a document as one HTML page, with no script and no outside resource.

The page is the document's Markdown, rendered. Only the charts differ: they are drawn as inline SVG, where both axes
start at zero and a whisker spans the lowest figure to the highest.
"""

import math
from collections.abc import Callable
from functools import cache
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.files import printable, write_atomically
from orchestrator.measure.statistics import Spread
from orchestrator.reports.document import (
    Block,
    Chart,
    Charts,
    Document,
    Facts,
    Table,
    as_markdown,
    block_as_markdown,
    format_spread,
    publishable,
)

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # told apart by colour-blind readers

# A chart is narrow, so that its text is still readable on a phone.
_WIDTH = 360
_HEIGHT = 230
# These are the edges of the plot within the chart.
_LEFT = 50
_RIGHT = 338
_TOP = 12
_BOTTOM = 188
_NUDGE = 5  # between series, so that equal figures do not hide each other

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem; line-height: 1.25 }
h2 { font-size: 1.2rem; margin-top: 2rem }
ul { padding-left: 1.2rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: 1.5rem 2.5rem }
figure { margin: 0; min-width: 0 }
figure > span { display: inline-block; margin-right: 1em; font-size: 13px; overflow-wrap: anywhere }
figcaption, strong { font-weight: 600 }
summary { font-size: 13px; cursor: pointer }
svg text { fill: currentColor; font-size: 12px }
svg .grid { stroke: #8884 }
.wide, pre { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .5rem; border-bottom: 1px solid #8884; text-align: right }
th { vertical-align: bottom }
td { vertical-align: top; white-space: nowrap }
tr > :first-child { text-align: left; padding-left: 0; min-width: 9.5rem; white-space: normal; overflow-wrap: anywhere }
.facts ul { display: grid; grid-template-columns: max-content 1fr; gap: .3rem 1rem; padding: 0 }
.facts li { display: contents; overflow-wrap: anywhere }
.facts strong { grid-column: 1 }
@media (max-width: 30rem) {
  .facts ul { display: block }
  .facts li { display: block; margin-bottom: .5rem }
  .facts strong { display: block }
  table { font-size: 13px }
}
"""

_Scale = Callable[[float], float]  # turns a figure into a coordinate


def publish(document: Document, markdown_path: Path, page_path: Path) -> None:
    """Write a document both as Markdown and as a page."""
    write_atomically(markdown_path, as_markdown(document).encode())
    write_atomically(page_path, as_page(document).encode())


def as_page(document: Document) -> str:
    title = _html_text(document.title)
    body = "\n".join(_block_as_html(block) for block in document.blocks)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
{body}
</html>
"""


@cache
def _renderer() -> "MarkdownIt":
    """Return a renderer that knows only the markup that documents are written in.

    Raw HTML, links and images are off, so no name or model output can run a script or load a resource.
    """
    from markdown_it import MarkdownIt  # slow to load, and most commands write no page

    rules = ["heading", "list", "table", "fence", "emphasis", "escape", "entity"]
    return MarkdownIt("zero", {"html": False}).enable(rules)


def _block_as_html(block: Block) -> str:
    if isinstance(block, Charts):
        return _charts_as_html(block)
    html: str = _renderer().render(block_as_markdown(block))
    if isinstance(block, Table):
        return f'<div class="wide">{html}</div>'
    if isinstance(block, Facts):
        return f'<div class="facts">{html}</div>'
    return html


def _html_text(text: str) -> str:
    return escape(printable(publishable(text)))


def _charts_as_html(charts: Charts) -> str:
    colours: dict[str, str] = {}
    for chart in charts.with_points:
        for name in chart.series:
            if name not in colours:
                colours[name] = COLOURS[len(colours) % len(COLOURS)]
    figures = "".join(_figure(chart, colours) for chart in charts.with_points)
    return f'<div class="charts">{figures}</div>'


def _figure(chart: Chart, colours: dict[str, str]) -> str:
    """Return a chart with its caption, its legend, and a folded table of its figures."""
    parts = [f"<figcaption>{_html_text(chart.title)}</figcaption>", _chart_as_svg(chart, colours)]
    for name in chart.series:
        parts.append(f'<span><b style="color:{colours[name]}">●</b> {_html_text(name)}</span>')
    parts.append(f"<details><summary>Figures</summary>{_block_as_html(chart.as_table())}</details>")
    return f"<figure>{''.join(parts)}</figure>"


def _chart_as_svg(chart: Chart, colours: dict[str, str]) -> str:
    x_of, x_labels = _horizontal_axis(chart)
    y_of, y_ticks = _vertical_axis(chart)

    shapes = [_svg_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "middle", chart.across)]
    for place, label in x_labels.items():
        shapes.append(_svg_text(x_of(place), _BOTTOM + 16, "middle", label))
    for tick in y_ticks:
        shapes.append(f'<path class="grid" d="M{_LEFT} {y_of(tick):.1f}H{_RIGHT}"/>')
        shapes.append(_svg_text(_LEFT - 6, y_of(tick) + 4, "end", f"{tick:,.10g}"))

    middle_series = (len(chart.series) - 1) / 2
    for number, (name, points) in enumerate(chart.series.items()):
        nudge = _NUDGE * (number - middle_series) if chart.stops else 0
        points_by_x = {}
        for place in sorted(points):
            points_by_x[x_of(place) + nudge] = points[place]
        shapes.append(_series_as_svg(points_by_x, y_of, colours[name]))
    attributes = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(chart.title)}"'
    return f"<svg {attributes}>{''.join(shapes)}</svg>"


def _series_as_svg(points_by_x: dict[float, Spread], y_of: _Scale, colour: str) -> str:
    """Return a line through a series' medians, with a whisker and a dot at each point."""
    corners = []
    marks = []
    for x, spread in points_by_x.items():
        y = y_of(spread.median)
        corners.append(f"{x:.1f},{y:.1f}")
        tooltip = f"<title>{format_spread(spread)}</title>"
        marks.append(f'<path d="M{x:.1f} {y_of(spread.low):.1f}V{y_of(spread.high):.1f}" stroke-width="1.5"/>')
        marks.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3">{tooltip}</circle>')
    line = f'<polyline points="{" ".join(corners)}" fill="none" stroke-width="2"/>'
    return f'<g stroke="{colour}" fill="{colour}">{line}{"".join(marks)}</g>'


def _svg_text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _horizontal_axis(chart: Chart) -> tuple[_Scale, dict[float, str]]:
    """Return the scale of the horizontal axis, and its labels by their places."""
    if chart.stops:
        stops = list(chart.stops)
        evenly = _linear_scale(len(stops), _LEFT, _RIGHT)

        def x_of_stop(stop: float) -> float:
            return evenly(stops.index(stop) + 0.5)

        return x_of_stop, chart.stops

    places: list[float] = []
    for points in chart.series.values():
        places += points.keys()
    ticks = _ticks(max(places))
    labels = {tick: f"{tick:.10g}" for tick in ticks}
    return _linear_scale(ticks[-1], _LEFT + 8, _RIGHT), labels


def _vertical_axis(chart: Chart) -> tuple[_Scale, list[float]]:
    """Return the scale of the vertical axis, and its ticks."""
    highs = []
    for points in chart.series.values():
        highs += [spread.high for spread in points.values()]
    ticks = _ticks(max(highs))
    return _linear_scale(ticks[-1], _BOTTOM, _TOP), ticks


def _linear_scale(most: float, start: float, end: float) -> _Scale:
    """Return the scale that puts 0 at the coordinate `start`, and `most` at `end`."""
    return lambda value: start + (end - start) * value / most


def _ticks(most: float) -> list[float]:
    """Return round ticks that reach from 0 to at least `most`, in four steps or fewer."""
    least_step = (most or 0.001) / 4
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
    steps = max(math.ceil(most / step), 1)
    return [step * number for number in range(steps + 1)]
