"""An inline-XBRL 10-K, read into text and true values."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

from lxml import etree
from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.suites.extraction.filing_text import readable_text
from orchestrator.measure.suites.extraction.items import FIGURES, Filing, Item
from orchestrator.units import MIB

MAX_FILING_BYTES = 64 * MIB  # the longest 10-Ks are about 25
_YEAR_DAYS = range(350, 380)  # 52- and 53-week years too
_STATEMENTS_MARK = "\ue000"  # a private-use character, which no filing holds
_TITLE_CHARACTERS = 600  # before a table, to keep its title and units
_GAP_CHARACTERS = 6000  # a statement that holds none of our figures is kept when it lies between two that do


class _Period(Struct, frozen=True):
    start: str | None
    end: str


def read_filing(data: bytes, name: str, accession: str | None = None) -> Filing:
    if len(data) > MAX_FILING_BYTES:
        message = f"{name} is over the limit of 64 MiB for a filing."
        raise BadInput(Cause.TOO_LARGE, message, "Give the 10-K's main document.")
    root = _parse(data)
    cover: dict[str, Any] = {}
    for fact in root.iter("{*}nonNumeric"):
        cover.setdefault(str(fact.get("name")), fact)
    periods = dict(_periods(root))
    form = cover.get("dei:DocumentType")
    if form is None or form.get("contextRef") not in periods:
        hint = "Download the 10-K's main .htm document itself; a page saved from a browser loses its tags."
        raise BadInput(Cause.BAD_FILING, f"{name} is not an inline-XBRL filing.", hint)
    if _text(form) != "10-K":
        raise BadInput(Cause.BAD_FILING, f"{name} is a {_text(form)}, not a 10-K.", "Give an annual report.")

    period_end = periods[form.get("contextRef")].end
    facts = _facts_of_the_year(root, periods, period_end)
    best_tags = {figure: next(filter(facts.get, spec.tags), None) for figure, spec in FIGURES.items()}
    items = [Item(figure, _value(max(facts[tag], key=_precision)), tag) for figure, tag in best_tags.items() if tag]
    if not items:
        raise BadInput(Cause.BAD_FILING, f"{name} tags none of the figures.", "Give the 10-K's main document, whole.")
    company = _text(cover.get("dei:EntityRegistrantName")) or name
    ticker = _text(cover.get("dei:TradingSymbol")) or _text(cover.get("dei:EntityCentralIndexKey"))
    _mark_statements([facts[item.tag] for item in items if item.tag])
    text = readable_text(root)
    return Filing(
        ticker=re.sub(r"[^\w.-]", "", ticker).strip(".").upper() or "UNKNOWN",
        company=company,
        period_end=period_end,
        text=text.replace(f"{_STATEMENTS_MARK}\n\n", "").replace(_STATEMENTS_MARK, ""),
        statements=_statements(text),
        items=items,
        accession=accession,
    )


def _parse(data: bytes) -> Any:
    """As much of the document as can be read, which may be nothing."""
    parser = etree.XMLParser(recover=True, resolve_entities=False, remove_comments=True)
    with suppress(etree.XMLSyntaxError):
        root = etree.fromstring(data.lstrip(), parser)
        if root is not None:
            return root
    return etree.Element("html")


def _text(element: Any) -> str:
    return "" if element is None else " ".join("".join(element.itertext()).split())


def _periods(root: Any) -> Iterator[tuple[str, _Period]]:
    """Contexts with no dimension: those of the whole company, not of a segment or a class of shares."""
    for context in root.iter("{*}context"):
        end = _text(next(context.iter("{*}endDate", "{*}instant"), None))
        if context.find(".//{*}segment") is None and re.fullmatch(r"\d{4}-\d\d-\d\d", end):
            yield context.get("id"), _Period(_text(context.find(".//{*}startDate")) or None, end)


def _facts_of_the_year(root: Any, periods: dict[str, _Period], period_end: str) -> dict[str, list[Any]]:
    def is_the_year(period: _Period) -> bool:
        try:
            days = (date.fromisoformat(period.end) - date.fromisoformat(period.start)).days if period.start else 365
        except ValueError:
            return False
        return period.end == period_end and days in _YEAR_DAYS

    contexts = {name for name, period in periods.items() if is_the_year(period)}
    facts: dict[str, list[Any]] = {}
    for fact in root.iter("{*}nonFraction"):
        taxonomy, _, tag = fact.get("name", "").partition(":")
        is_wanted = taxonomy == "us-gaap" and fact.get("contextRef") in contexts
        if is_wanted and re.fullmatch(r"\d[\d,]*\.?\d*", _text(fact)):
            facts.setdefault(tag, []).append(fact)
    return facts


def _precision(fact: Any) -> int:
    """How exact a fact is. One figure may be tagged as 9,037 million in a table and as 9.0 billion in prose."""
    decimals = fact.get("decimals", "")
    return int(decimals) if re.fullmatch(r"-?\d+", decimals) else 99


def _value(fact: Any) -> float:
    scale = fact.get("scale", "0")
    exponent = scale if re.fullmatch(r"-?[0-9]{1,2}", scale) else 0
    magnitude = float(f"{_text(fact).replace(',', '')}e{exponent}")
    return -magnitude if fact.get("sign") == "-" else magnitude


def _mark_statements(facts_by_item: list[list[Any]]) -> None:
    """Put a mark before each table that holds a figure.

    The statements are found by their tags, because titles vary and some filers put the statements far from Item 8.
    """
    for facts in facts_by_item:
        tables = (table for fact in facts for table in fact.iterancestors("{*}table"))
        first = next(tables, None)
        if first is not None and first.get("marked") is None:
            first.set("marked", "")
            mark = etree.Element("div")
            mark.text = _STATEMENTS_MARK
            first.addprevious(mark)


def _statements(text: str) -> str | None:
    spans: list[list[int]] = []
    for mark in re.finditer(_STATEMENTS_MARK, text):
        start = text.rfind("\n", 0, max(mark.start() - _TITLE_CHARACTERS, 0)) + 1
        table_end = text.find("\n\n", mark.end() + 2)
        end = len(text) if table_end < 0 else table_end
        if spans and start <= spans[-1][1] + _GAP_CHARACTERS:
            spans[-1][1] = end
        else:
            spans.append([start, end])
    return "\n\n".join(text[start:end] for start, end in spans).replace(_STATEMENTS_MARK, "") or None
