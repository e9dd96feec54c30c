"""A chart as inline SVG. Both axes start at zero, and a whisker spans the lowest figure to the highest.

A document as one HTML file, with no script and no outside resource.

Save a document in both of its forms.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from html import escape
from pathlib import Path

from orchestrator.files import printable, write_atomically
from orchestrator.measure.statistics import Spread
from orchestrator.reports.document import (
    Block,
    Bullets,
    Chart,
    Charts,
    Code,
    Document,
    Facts,
    Heading,
    Table,
    as_markdown,
    public,
    ranged,
)

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # told apart by colour-blind readers
_WIDTH, _HEIGHT = 360, 230  # narrow, so that its text is still readable on a phone
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 338, 12, 188
_NUDGE = 5  # between series, so that equal figures do not hide each other

Scale = Callable[[float], float]


def chart_svg(chart: Chart, colours: dict[str, str]) -> str:
    y_ticks = _ticks(max(found.high for line in chart.series.values() for found in line.values()))
    y = _scale(y_ticks[-1], _BOTTOM, _TOP)
    x, x_labels = _across(chart)
    shapes = [_charts_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "middle", chart.across)]
    shapes += [_charts_text(x(stop), _BOTTOM + 16, "middle", label) for stop, label in x_labels.items()]
    for tick in y_ticks:
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
        shapes.append(_charts_text(_LEFT - 6, y(tick) + 4, "end", f"{tick:,.10g}"))
    for place, (name, line) in enumerate(chart.series.items()):
        nudge = _NUDGE * (place - (len(chart.series) - 1) / 2) if chart.stops else 0
        marks = _marks({x(stop) + nudge: found for stop, found in sorted(line.items())}, y)
        shapes.append(f'<g stroke="{colours[name]}" fill="{colours[name]}">{"".join(marks)}</g>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(chart.title)}">{"".join(shapes)}</svg>'
    )


def _across(chart: Chart) -> tuple[Scale, dict[float, str]]:
    if stops := chart.stops:
        evenly = _scale(len(stops), _LEFT, _RIGHT)
        return lambda stop: evenly(list(stops).index(stop) + 0.5), stops
    ticks = _ticks(max(at for line in chart.series.values() for at in line))
    return _scale(ticks[-1], _LEFT + 8, _RIGHT), {tick: f"{tick:.10g}" for tick in ticks}


def _scale(most: float, start: float, end: float) -> Scale:
    return lambda value: start + (end - start) * value / most


def _ticks(most: float) -> list[float]:
    least_step = (most or 0.001) / 4
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
    return [step * tick for tick in range(max(math.ceil(most / step), 1) + 1)]


def _marks(points: dict[float, Spread], y: Scale) -> Iterator[str]:
    path = " ".join(f"{x:.1f},{y(found.median):.1f}" for x, found in points.items())
    yield f'<polyline points="{path}" fill="none" stroke-width="2"/>'
    for x, found in points.items():
        yield f'<path d="M{x:.1f} {y(found.low):.1f}V{y(found.high):.1f}" stroke-width="1.5"/>'
        yield f'<circle cx="{x:.1f}" cy="{y(found.median):.1f}" r="3"><title>{ranged(found)}</title></circle>'


def _charts_text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem; line-height: 1.25 } h2 { font-size: 1.2rem; margin-top: 2rem } ul { padding-left: 1.2rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: 1.5rem 2.5rem }
figure { margin: 0; min-width: 0 } figcaption, dt { font-weight: 600 } summary { font-size: 13px; cursor: pointer }
figure > span { display: inline-block; margin-right: 1em; font-size: 13px; overflow-wrap: anywhere }
svg text { fill: currentColor; font-size: 12px } svg .grid { stroke: #8884 }
.wide, pre { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .5rem; border-bottom: 1px solid #8884; text-align: right; vertical-align: top }
td { white-space: nowrap } th { vertical-align: bottom }
tr > :first-child { text-align: left; padding-left: 0; min-width: 9.5rem; white-space: normal; overflow-wrap: anywhere }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .3rem 1rem } dd { margin: 0; overflow-wrap: anywhere }
@media (max-width: 30rem) { dl { display: block } dd { margin-bottom: .5rem } table { font-size: 13px } }
"""


def as_page(document: Document) -> str:
    body = "\n".join(map(_html_of, document.blocks))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
{_tag("title", document.title)}<style>{_STYLE}</style>
{_tag("h1", document.title)}
{body}
</html>
"""


def _text(text: str) -> str:
    return escape(printable(public(text)))


def _tag(tag: str, text: str) -> str:
    return f"<{tag}>{_text(text)}</{tag}>"


def _tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(_tag(tag, text) for text in texts)


def _html_of(block: Block) -> str:
    match block:
        case str():
            return _tag("p", block)
        case Heading(text):
            return _tag("h2", text)
        case Bullets(items):
            return f"<ul>{_tags('li', items)}</ul>"
        case Facts(by_label):
            return f"<dl>{''.join(_tag('dt', label) + _tag('dd', text) for label, text in by_label.items())}</dl>"
        case Table(headings, rows):
            lines = [_tags("th", headings), *(_tags("td", row) for row in rows)]
            return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'
        case Code(text):
            return _tag("pre", text)
        case Charts():
            names = dict.fromkeys(name for chart in block.with_points for name in chart.series)
            colours = {name: COLOURS[place % len(COLOURS)] for place, name in enumerate(names)}
            return f'<div class="charts">{"".join(_figure(chart, colours) for chart in block.with_points)}</div>'


def _figure(chart: Chart, colours: dict[str, str]) -> str:
    legend = "".join(f'<span><b style="color:{colours[name]}">●</b> {_text(name)}</span>' for name in chart.series)
    figures = f"<details><summary>Figures</summary>{_html_of(chart.as_table())}</details>"
    return f"<figure>{_tag('figcaption', chart.title)}{chart_svg(chart, colours)}{legend}{figures}</figure>"


def publish(document: Document, markdown_path: Path, page_path: Path) -> None:
    write_atomically(markdown_path, as_markdown(document).encode())
    write_atomically(page_path, as_page(document).encode())
