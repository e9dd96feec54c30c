"""A document as one HTML file, with no script and no outside resource."""

from collections.abc import Iterable
from html import escape

from orchestrator.reports import charts
from orchestrator.reports.document import Block, Bullets, Chart, Charts, Code, Document, Facts, Heading, Table
from orchestrator.reports.privacy import public
from orchestrator.textfile import printable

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
            colours = {name: charts.COLOURS[place % len(charts.COLOURS)] for place, name in enumerate(names)}
            return f'<div class="charts">{"".join(_figure(chart, colours) for chart in block.with_points)}</div>'


def _figure(chart: Chart, colours: dict[str, str]) -> str:
    legend = "".join(f'<span><b style="color:{colours[name]}">●</b> {_text(name)}</span>' for name in chart.series)
    figures = f"<details><summary>Figures</summary>{_html_of(chart.as_table())}</details>"
    return f"<figure>{_tag('figcaption', chart.title)}{charts.svg(chart, colours)}{legend}{figures}</figure>"
