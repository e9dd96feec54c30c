"""A filing's XHTML as a reader sees it: tables stay rows, and hidden facts are left out.

An inline-XBRL 10-K, read into text and true values.

10-Ks from the SEC's EDGAR, fetched as its fair-access rules ask.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

import httpx
import msgspec
from lxml import etree
from msgspec import Struct
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure
from orchestrator.measure.suites.filings import FIGURES, Filing, Item
from orchestrator.units import MIB

_UNSEEN = {"head", "script", "style", "header", "hidden"}
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none")
_TABLE_EDGE = "\ue001"
_BLOCKS = ("div", "p", "br", "hr", "li", "h1", "h2", "h3", "h4", "h5", "h6")
_EDGES = dict.fromkeys(_BLOCKS, "\n") | {"table": f"\n{_TABLE_EDGE}\n"}  # what stands before and after an element


def readable_text(root: Any) -> str:
    """One line for each paragraph or table row, and an empty line on each side of a table."""
    pieces: list[str] = []
    _collect(root, pieces)
    lines = (" ".join(line.split()) for line in "".join(pieces).split("\n"))
    return re.sub(f"(?:\n?{_TABLE_EDGE}\n?)+", "\n\n", "\n".join(filter(None, lines))).strip()


def _name(element: Any) -> str:
    return element.tag.rpartition("}")[2].lower() if isinstance(element.tag, str) else "script"


def _is_unseen(element: Any) -> bool:
    return _name(element) in _UNSEEN or _HIDDEN_STYLE.search(element.get("style", "")) is not None


def _collect(element: Any, pieces: list[str]) -> None:
    if _is_unseen(element):
        return
    name = _name(element)
    if name == "tr":
        pieces.append(f"\n{_row(element)}\n")
        return
    edge = _EDGES.get(name, "")
    pieces += [edge, (element.text or "").replace("\n", " ")]
    for child in element:
        _collect(child, pieces)
        pieces.append((child.tail or "").replace("\n", " "))
    pieces.append(edge)


def _row(row: Any) -> str:
    cells = []
    for cell in row:
        pieces: list[str] = []
        _collect(cell, pieces)
        cells.append(" ".join("".join(pieces).replace(_TABLE_EDGE, " ").split()))
    # Filers put currency signs, closing brackets and per cent signs in cells of their own.
    return re.sub(r"(?<=[$(]) \| | \| (?=[)%])", "", " | ".join(filter(None, cells)))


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


# By CIK, because a ticker can move to another company.
CIKS = {"AAPL": 320193, "MSFT": 789019, "GS": 886982, "XOM": 34088, "PLTR": 1321655, "WMT": 104169}
CIKS |= {"PG": 80424, "CAT": 18230, "NEE": 753308, "HD": 354950, "INTU": 896878, "STWD": 1465128}
# The gate's two are fixed. For the others the latest 10-K is taken once, and kept.
PINNED_ACCESSIONS = {"AAPL": "0000320193-25-000079", "XOM": "0000034088-26-000045"}

_SECONDS_BETWEEN_REQUESTS = 0.2  # half of the ten a second that EDGAR allows


class Submission(Struct, frozen=True):
    accession: str
    document: str


class _Transient(Exception):
    pass


class Edgar:
    def __init__(self) -> None:
        identity = settings.edgar_user_agent() or ""
        if not (re.fullmatch(r"\S.* \S+@\S+\.\S+", identity.strip()) and identity.isascii()):
            hint = 'Run: export LOCAL_LLM_EDGAR_USER_AGENT="Your Name you@example.com" (in ASCII)'
            raise BadInput(
                Cause.EDGAR_IDENTITY, "EDGAR serves only clients that give a name and an email address.", hint
            )
        self._headers = {"User-Agent": identity.strip()}
        mirror = os.environ.get("LOCAL_LLM_EDGAR_URL")
        self._data_url, self._archive_url = mirror or "https://data.sec.gov", mirror or "https://www.sec.gov"
        self._next_request = 0.0

    def find_10k(self, cik: int, accession: str | None = None) -> Submission:
        for page in self._pages(cik):
            columns = page["form"], page["accessionNumber"], page["primaryDocument"]
            for form, number, document in zip(*columns, strict=False):
                if form == "10-K" and accession in (None, number):
                    return Submission(number, document)
        message = f"EDGAR lists no 10-K {accession or ''} for CIK {cik}."
        raise Failure(Cause.EDGAR_NOT_FOUND, message, "Import a saved copy.")

    def document(self, cik: int, report: Submission) -> bytes:
        folder = report.accession.replace("-", "")
        return self._get(f"{self._archive_url}/Archives/edgar/data/{cik}/{folder}/{report.document}")

    def _pages(self, cik: int) -> Iterator[dict[str, Any]]:
        """A company's lists of filings, newest first. A busy filer's last 10-K is often beyond the first."""
        try:
            filings = msgspec.json.decode(self._get(f"{self._data_url}/submissions/CIK{cik:010}.json"))["filings"]
            yield filings["recent"]
            for older in filings.get("files", []):
                yield msgspec.json.decode(self._get(f"{self._data_url}/submissions/{older['name']}"))
        except (msgspec.DecodeError, KeyError, TypeError):
            message = f"EDGAR's list for CIK {cik} is not in its usual form."
            raise Failure(Cause.EDGAR_FAILED, message, "Try later.") from None

    def _get(self, url: str) -> bytes:
        retry = retry_if_exception_type((httpx.TransportError, _Transient))
        retrying = Retrying(retry=retry, stop=stop_after_attempt(3), wait=wait_exponential(0.5), reraise=True)
        try:
            return retrying(self._once, url)
        except (httpx.HTTPError, _Transient) as error:
            hint = "Check the network, or use saved copies: `orchestrator filings import FILE`."
            raise Failure(Cause.EDGAR_FAILED, f"Cannot fetch {url}.", hint, said=str(error)) from None

    def _once(self, url: str) -> bytes:
        time.sleep(max(self._next_request - time.monotonic(), 0))
        self._next_request = time.monotonic() + _SECONDS_BETWEEN_REQUESTS
        with httpx.stream("GET", url, headers=self._headers, timeout=60, follow_redirects=True) as response:
            if response.status_code in (403, 429):  # never retried: that would only lengthen the block
                hint = "Check LOCAL_LLM_EDGAR_USER_AGENT, then wait ten minutes. What has been fetched is kept."
                raise Failure(
                    Cause.EDGAR_REFUSED, f"EDGAR refused or throttled us (HTTP {response.status_code}).", hint
                )
            if response.status_code == httpx.codes.NOT_FOUND:
                raise Failure(Cause.EDGAR_NOT_FOUND, f"EDGAR has nothing at {url}.", "Import a saved copy.")
            if not response.is_success:
                raise _Transient(f"HTTP {response.status_code}")
            body = bytearray()
            for data in response.iter_bytes():
                body += data
                if len(body) > MAX_FILING_BYTES:
                    break  # whoever reads it refuses it
            return bytes(body)
