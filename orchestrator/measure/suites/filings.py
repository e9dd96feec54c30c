"""The figures that are asked for, and the documents that hold them.

Two reports that need no network: the real fiscal 2025 figures of Apple and Exxon Mobil, among generated notes.

The real filings that this user has fetched or imported, kept in the cache as text with true values.

Filings as a suite: each is fitted into the server's context, with a case for each of its figures.
"""

import random
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import TokenCounter
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.files import unreadable
from orchestrator.measure.suites.numbers import NumberScorer
from orchestrator.measure.suites.suite import Case, Document, Mode, Suite, fresh_line
from orchestrator.progress import Progress
from orchestrator.runs.records import read_record, write_record


class Figure(Struct, frozen=True):
    """A figure that can be asked for. `tags` are the XBRL concepts that may carry it, best first."""

    question: str
    unit: str
    tags: tuple[str, ...]
    at_an_instant: bool = False


_DOLLARS = "dollars"
PRETAX_INCOME = "IncomeBeforeIncomeTaxes"
FIGURES = {
    "Revenues": Figure(
        "total revenue",
        _DOLLARS,
        ("Revenues", "RevenuesNetOfInterestExpense", "RevenueFromContractWithCustomerExcludingAssessedTax"),
    ),
    "NetIncomeLoss": Figure("net income attributable to the company", _DOLLARS, ("NetIncomeLoss", "ProfitLoss")),
    "OperatingIncomeLoss": Figure("operating income", _DOLLARS, ("OperatingIncomeLoss",)),
    "EarningsPerShareDiluted": Figure("diluted earnings per share", _DOLLARS, ("EarningsPerShareDiluted",)),
    "NetCashProvidedByUsedInOperatingActivities": Figure(
        "net cash from operating activities", _DOLLARS, ("NetCashProvidedByUsedInOperatingActivities",)
    ),
    "Assets": Figure("total assets", _DOLLARS, ("Assets",), True),
    "Liabilities": Figure("total liabilities", _DOLLARS, ("Liabilities",), True),
    "StockholdersEquity": Figure(
        "the company's own shareholders' equity",
        _DOLLARS,
        ("StockholdersEquity", "StockholdersEquityIncludingPortionAttributableToNoncontrollingInterest"),
        True,
    ),
    "CashAndCashEquivalentsAtCarryingValue": Figure(
        "cash and cash equivalents", _DOLLARS, ("CashAndCashEquivalentsAtCarryingValue",), True
    ),
    "LongTermDebtNoncurrent": Figure(
        "non-current long-term debt",
        _DOLLARS,
        ("LongTermDebtNoncurrent", "LongTermDebtAndCapitalLeaseObligations"),
        True,
    ),
    "CommonStockSharesOutstanding": Figure(
        "common shares outstanding", "shares", ("CommonStockSharesOutstanding",), True
    ),
    # Asked only by the gate, of a company that reports no operating income.
    PRETAX_INCOME: Figure(
        "income before income taxes",
        _DOLLARS,
        (
            "IncomeLossFromContinuingOperationsBeforeIncomeTaxesExtraordinaryItemsNoncontrollingInterest",
            "IncomeLossFromContinuingOperationsBeforeIncomeTaxesMinorityInterestAndIncomeLossFromEquityMethodInvestments",
        ),
    ),
}
# A company that tags only the wider concept is asked for the wider concept.
_QUESTION_BY_TAG = {
    "StockholdersEquityIncludingPortionAttributableToNoncontrollingInterest": "equity with noncontrolling interests",
    "ProfitLoss": "net income with noncontrolling interests",
}


class Item(Struct, frozen=True):
    figure: str
    value: float
    tag: str | None = None


class Filing(Struct, frozen=True, kw_only=True):
    """An annual report. `statements` is the part of `text` to fall back on when the whole does not fit."""

    ticker: str
    company: str
    period_end: str
    text: str
    statements: str | None = None
    items: list[Item]
    accession: str | None = None

    def id_of(self, item: Item) -> str:
        return f"{self.ticker}:10-K:{self.period_end}:{item.figure}"

    def question(self, item: Item) -> str:
        figure = FIGURES[item.figure]
        when = f"at {self.period_end}" if figure.at_an_instant else f"for the year ended {self.period_end}"
        return f"What was {_QUESTION_BY_TAG.get(item.tag or '', figure.question)} {when}, in {figure.unit}?"

    @property
    def suite_items(self) -> list[Item]:
        return [item for item in self.items if item.figure != PRETAX_INCOME]

    @property
    def gate_items(self) -> list[Item]:
        has_operating_income = any(item.figure == "OperatingIncomeLoss" for item in self.items)
        return self.suite_items if has_operating_income else self.items


_MILLION = 10**6


class _Line(Struct, frozen=True):
    label: str
    this_year: float
    last_year: float
    figure: str | None = None
    scale: int = _MILLION


class Company(Struct, frozen=True):
    ticker: str
    name: str
    period_end: str
    real_filing_tokens: int
    lines: tuple[_Line, ...]

    def filing(self, filler_characters: int = 0) -> Filing:
        """The company's report. Its statements stand three fifths of the way in, as in a real 10-K."""
        rows = [f"{line.label} | {_shown(line.this_year)} | {_shown(line.last_year)}" for line in self.lines]
        headings = ["Financial statements (millions of dollars unless marked)", "Line | 2025 | 2024"]
        statements = "\n".join(headings + rows)
        notes = _notes(self.ticker, filler_characters)
        cut = notes.rfind("\n", 0, len(notes) * 3 // 5) + 1
        title = f"{self.name}: annual report for the year ended {self.period_end}"
        return Filing(
            ticker=self.ticker,
            company=self.name,
            period_end=self.period_end,
            text="\n\n".join(filter(None, [title, notes[:cut].strip(), statements, notes[cut:].strip()])),
            statements=f"{title}\n\n{statements}",
            items=[Item(line.figure, line.this_year * line.scale) for line in self.lines if line.figure],
        )


def _shown(value: float) -> str:
    return f"{value:.2f}" if isinstance(value, float) else f"{value:,}"


# From the 10-Ks with accessions 0000320193-25-000079 and 0000034088-26-000045.
COMPANIES = (
    Company(
        "AAPL",
        "Apple Inc.",
        "2025-09-27",
        48_000,
        (
            _Line("Product sales", 307_003, 294_866),
            _Line("Service sales", 109_158, 96_169),
            _Line("Total net sales", 416_161, 391_035, "Revenues"),
            _Line("Cost of sales", 220_960, 210_352),
            _Line("Operating expenses", 62_151, 57_467),
            _Line("Operating income", 133_050, 123_216, "OperatingIncomeLoss"),
            _Line("Income before taxes", 132_729, 123_485),
            _Line("Net income", 112_010, 93_736, "NetIncomeLoss"),
            _Line("Basic earnings per share (dollars)", 7.49, 6.11),
            _Line("Diluted earnings per share (dollars)", 7.46, 6.08, "EarningsPerShareDiluted", 1),
            _Line("Cash and cash equivalents", 35_934, 29_943, "CashAndCashEquivalentsAtCarryingValue"),
            _Line("Total assets", 359_241, 364_980, "Assets"),
            _Line("Term debt, current", 12_350, 10_912),
            _Line("Term debt, non-current", 78_328, 85_750, "LongTermDebtNoncurrent"),
            _Line("Total liabilities", 285_508, 308_030, "Liabilities"),
            _Line("Shareholders' equity", 73_733, 56_950, "StockholdersEquity"),
            _Line("Shares outstanding (thousands)", 14_773_260, 15_116_786, "CommonStockSharesOutstanding", 1000),
            _Line("Cash from operating activities", 111_482, 118_254, "NetCashProvidedByUsedInOperatingActivities"),
        ),
    ),
    Company(
        "XOM",
        "Exxon Mobil Corporation",
        "2025-12-31",
        110_000,
        (
            _Line("Sales", 323_905, 339_247),
            _Line("Total revenues and other income", 332_238, 349_585, "Revenues"),
            _Line("Total costs", 290_970, 300_712),
            _Line("Income before income taxes", 41_268, 48_873, PRETAX_INCOME),
            _Line("Net income with noncontrolling interests", 29_764, 35_063),
            _Line("Net income attributable to the company", 28_844, 33_680, "NetIncomeLoss"),
            _Line("Diluted earnings per share (dollars)", 6.70, 7.84, "EarningsPerShareDiluted", 1),
            _Line("Cash and cash equivalents", 10_681, 23_029, "CashAndCashEquivalentsAtCarryingValue"),
            _Line("Total assets", 448_980, 453_475, "Assets"),
            _Line("Short-term notes and loans", 9_296, 4_955),
            _Line("Long-term debt", 34_241, 36_755, "LongTermDebtNoncurrent"),
            _Line("Total liabilities", 182_354, 182_869, "Liabilities"),
            _Line("The company's share of equity", 259_386, 263_705, "StockholdersEquity"),
            _Line("Equity with noncontrolling interests", 266_626, 270_606),
            _Line("Shares issued (millions)", 8_019, 8_019),
            _Line("Shares outstanding (millions)", 4_179, 4_353, "CommonStockSharesOutstanding"),
            _Line("Cash from operating activities", 51_970, 55_022, "NetCashProvidedByUsedInOperatingActivities"),
        ),
    ),
)

_TOPICS: tuple[str, ...] = ("leases", "supplier contracts", "warranties", "insurance", "site closures", "licences")
_TOPICS += ("freight", "training")
_REGIONS = ("the Americas", "Europe", "Asia", "Africa", "the Pacific")
_SENTENCES = (
    "Management reviewed {topic} in {region} and changed {small} of {large} agreements.",
    "Estimates for {topic} assume a term of {small} years, and are revisited each quarter.",
    "About {small} percent of the exposure to {topic} arises in {region}.",
    "An internal review of {topic} sampled {large} records and found no material weakness.",
    "The policy on {topic} was applied in {region} in the same way as a year earlier.",
    "Changes in law or demand in {region} could alter the timing of payments for {topic}.",
)


def _notes(seed: str, characters: int) -> str:
    """Invented filler. It names no amount of money, so nothing in it competes with the true figures."""
    chance, notes, length = random.Random(seed), list[str](), 0
    while length < characters:
        topic = chance.choice(_TOPICS)
        sentences = []
        for text in chance.sample(_SENTENCES, 4):
            region, small, large = chance.choice(_REGIONS), chance.randint(2, 40), chance.randint(50, 900)
            sentences.append(text.format(topic=topic, region=region, small=small, large=large))
        notes.append(f"Note {len(notes) + 1} (generated filler): {topic}. {' '.join(sentences)}")
        length += len(notes[-1]) + 1
    return "\n".join(notes)[:characters].rpartition(" ")[0]


GATE_TICKERS = ("AAPL", "XOM")


def _folder(corpus: str) -> Path:
    return settings.cache_dir() / "filings" / corpus


def stored(corpus: str) -> list[Filing]:
    return list(filter(None, (read_record(path, Filing) for path in sorted(_folder(corpus).glob("*.json")))))


def import_files(paths: Iterable[Path]) -> list[Filing]:
    from orchestrator.measure.suites.edgar import MAX_FILING_BYTES, read_filing

    filings = []
    for path in paths:
        try:
            with path.expanduser().open("rb") as file:
                filings.append(read_filing(file.read(MAX_FILING_BYTES + 1), path.name))
        except OSError as error:
            raise unreadable(path, error) from None
    for filing in filings:
        write_record(_folder("imported") / f"{filing.ticker}-{filing.period_end}.json", filing)
    return filings


def fetch(tickers: Iterable[str], progress: Progress) -> list[Filing]:
    """These companies' 10-Ks, or all twelve if none is named. EDGAR is asked only for what the cache lacks."""
    from orchestrator.measure.suites.edgar import CIKS, PINNED_ACCESSIONS, Edgar, read_filing

    filings, edgar = [], None
    for ticker in [ticker.upper() for ticker in tickers] or CIKS:
        if ticker not in CIKS:
            raise BadInput(Cause.UNKNOWN_COMPANY, f"{ticker} is not in the suite.", did_you_mean(ticker, CIKS))
        path = _folder("edgar") / f"{ticker}.json"
        filing = read_record(path, Filing)
        if filing is None:
            progress.working(f"fetching the 10-K of {ticker} from EDGAR")
            edgar = edgar or Edgar()
            report = edgar.find_10k(CIKS[ticker], PINNED_ACCESSIONS.get(ticker))
            filing = read_filing(edgar.document(CIKS[ticker], report), report.document, report.accession)
            write_record(path, filing)
        filings.append(filing)
    return filings


def real_filings(corpus: str, for_gate: bool, progress: Progress) -> list[Filing]:
    if corpus == "edgar":
        return fetch(GATE_TICKERS if for_gate else (), progress)
    filings = stored(corpus)
    if not filings:
        raise BadInput(Cause.NO_FILINGS, "No filing has been imported.", "Run `orchestrator filings import FILE.htm`.")
    return filings[: len(GATE_TICKERS)] if for_gate else filings


_INSTRUCTIONS = (
    "Read this report, then answer the question after it. Give one number, in full: not in thousands or millions."
)
_TEMPLATE_AND_QUESTION_TOKENS = 96


class Extraction(Suite):
    name = "extract-full"

    def fetch(self, progress: Progress, *, for_gate: bool) -> None:
        if self.settings.corpus != "builtin":
            real_filings(self.settings.corpus, for_gate, progress)

    def documents(self, client: Client, context: int | None, progress: Progress, *, for_gate: bool) -> list[Document]:
        settings, counter = self.settings, TokenCounter(client)
        opening = f"{client.endpoint.system_prompt or ''} {fresh_line()}\n{_INSTRUCTIONS}"
        overhead = _TEMPLATE_AND_QUESTION_TOKENS + counter.count(opening)
        context = context or 2**31
        room = context - min(settings.max_tokens, context // 4) - overhead  # the answer gets at most a quarter

        def padded(company: Company) -> Filing:
            prompt_tokens = settings.prompt_tokens or company.real_filing_tokens
            wanted = prompt_tokens - overhead + _TEMPLATE_AND_QUESTION_TOKENS // 2
            return company.filing(counter.longest_within(lambda size: company.filing(size).text, min(wanted, room)))

        def fitted(filing: Filing) -> Document:
            mode: Mode = "full"
            text, tokens = filing.text, counter.count(filing.text)
            if tokens > room:
                text = filing.statements or filing.text
                tokens = counter.count(text)
                mode = "section" if tokens <= room else "too_long"
            items = filing.gate_items if for_gate else filing.suite_items
            return Document(
                name=filing.ticker,
                text=f"{_INSTRUCTIONS}\n\n{text}",
                cases=[_case(filing, item) for item in items],
                max_tokens=min(settings.max_tokens, max(context - tokens - overhead, 1)),
                mode=mode,
            )

        if settings.corpus == "builtin":
            return [fitted(padded(company)) for company in COMPANIES]
        return [fitted(filing) for filing in real_filings(settings.corpus, for_gate, progress)]


def _case(filing: Filing, item: Item) -> Case:
    question = f"{filing.question(item)} Reply with the number only."
    label = f"{filing.ticker} {item.figure}"
    return Case(id=filing.id_of(item), label=label, question=question, expected=item.value, scorer=NumberScorer())
