"""A chart as inline SVG. Both axes start at zero, and a whisker spans the lowest figure to the highest."""

import math
from collections.abc import Callable, Iterator
from html import escape

from orchestrator.measure.statistics import Spread
from orchestrator.reports.document import Chart, ranged

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # told apart by colour-blind readers
_WIDTH, _HEIGHT = 360, 230  # narrow, so that its text is still readable on a phone
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 338, 12, 188
_NUDGE = 5  # between series, so that equal figures do not hide each other

Scale = Callable[[float], float]


def svg(chart: Chart, colours: dict[str, str]) -> str:
    y_ticks = _ticks(max(found.high for line in chart.series.values() for found in line.values()))
    y = _scale(y_ticks[-1], _BOTTOM, _TOP)
    x, x_labels = _across(chart)
    shapes = [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "middle", chart.across)]
    shapes += [_text(x(stop), _BOTTOM + 16, "middle", label) for stop, label in x_labels.items()]
    for tick in y_ticks:
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
        shapes.append(_text(_LEFT - 6, y(tick) + 4, "end", f"{tick:,.10g}"))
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


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
