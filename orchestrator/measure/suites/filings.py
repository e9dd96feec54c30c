"""The extraction suite, which asks for figures from companies' annual reports (10-Ks).

It has three corpora. `builtin` needs no network: it sets the real fiscal 2025 figures of Apple and Exxon Mobil among
generated notes. `edgar` and `imported` are real filings that the user has fetched or imported, and are kept in the
cache as text with true values.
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

_GATE_TICKERS = ("AAPL", "XOM")
_PRETAX_INCOME = "IncomeBeforeIncomeTaxes"
_DOLLARS = "dollars"
_INSTRUCTIONS = (
    "Read this report, then answer the question after it. Give one number, in full: not in thousands or millions."
)
_TEMPLATE_AND_QUESTION_TOKENS = 96
_UNLIMITED_CONTEXT = 2**31

# The generated notes of the built-in reports are made of these.
_TOPICS = (
    "leases",
    "supplier contracts",
    "warranties",
    "insurance",
    "site closures",
    "licences",
    "freight",
    "training",
)
_REGIONS = ("the Americas", "Europe", "Asia", "Africa", "the Pacific")
_SENTENCES = (
    "Management reviewed {topic} in {region} and changed {small} of {large} agreements.",
    "Estimates for {topic} assume a term of {small} years, and are revisited each quarter.",
    "About {small} percent of the exposure to {topic} arises in {region}.",
    "An internal review of {topic} sampled {large} records and found no material weakness.",
    "The policy on {topic} was applied in {region} in the same way as a year earlier.",
    "Changes in law or demand in {region} could alter the timing of payments for {topic}.",
)


class Figure(Struct, frozen=True):
    """A Figure is something that can be asked of a report, such as its total revenue."""

    question: str
    unit: str
    tags: tuple[str, ...]  # the XBRL concepts that may carry it, best first
    at_an_instant: bool = False  # it is a balance at the year's end, and not a sum over the year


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
    "Assets": Figure("total assets", _DOLLARS, ("Assets",), at_an_instant=True),
    "Liabilities": Figure("total liabilities", _DOLLARS, ("Liabilities",), at_an_instant=True),
    "StockholdersEquity": Figure(
        "the company's own shareholders' equity",
        _DOLLARS,
        ("StockholdersEquity", "StockholdersEquityIncludingPortionAttributableToNoncontrollingInterest"),
        at_an_instant=True,
    ),
    "CashAndCashEquivalentsAtCarryingValue": Figure(
        "cash and cash equivalents", _DOLLARS, ("CashAndCashEquivalentsAtCarryingValue",), at_an_instant=True
    ),
    "LongTermDebtNoncurrent": Figure(
        "non-current long-term debt",
        _DOLLARS,
        ("LongTermDebtNoncurrent", "LongTermDebtAndCapitalLeaseObligations"),
        at_an_instant=True,
    ),
    "CommonStockSharesOutstanding": Figure(
        "common shares outstanding", "shares", ("CommonStockSharesOutstanding",), at_an_instant=True
    ),
    # Only the gate asks for this, and only of a company that reports no operating income.
    _PRETAX_INCOME: Figure(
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
    """An Item is the true value of one figure in one report."""

    figure: str
    value: float
    tag: str | None = None  # the XBRL concept that it was read from


class Filing(Struct, frozen=True, kw_only=True):
    """A Filing is an annual report as text, with the true values of its figures."""

    ticker: str
    company: str
    period_end: str
    text: str
    statements: str | None = None  # the part of the text to fall back on when the whole does not fit
    items: list[Item]
    accession: str | None = None

    @property
    def suite_items(self) -> list[Item]:
        """Return the items that the whole suite asks for."""
        return [item for item in self.items if item.figure != _PRETAX_INCOME]

    @property
    def gate_items(self) -> list[Item]:
        """Return the items that the gate asks for. Pretax income stands in where there is no operating income."""
        if any(item.figure == "OperatingIncomeLoss" for item in self.items):
            return self.suite_items
        return self.items

    def question(self, item: Item) -> str:
        figure = FIGURES[item.figure]
        subject = _QUESTION_BY_TAG.get(item.tag or "", figure.question)
        when = "at" if figure.at_an_instant else "for the year ended"
        return f"What was {subject} {when} {self.period_end}, in {figure.unit}?"

    def case(self, item: Item) -> Case:
        """Return the case that asks for this item."""
        return Case(
            id=f"{self.ticker}:10-K:{self.period_end}:{item.figure}",
            label=f"{self.ticker} {item.figure}",
            question=f"{self.question(item)} Reply with the number only.",
            expected=item.value,
            scorer=NumberScorer(),
        )


class _Line(Struct, frozen=True):
    """A _Line is one line of a built-in report's statements."""

    label: str
    this_year: float
    last_year: float
    figure: str | None = None  # its key in FIGURES, if it is asked for
    scale: int = 10**6

    def __str__(self) -> str:
        return f"{self.label} | {_format_amount(self.this_year)} | {_format_amount(self.last_year)}"


class Company(Struct, frozen=True):
    """A Company holds the real figures from which a built-in report is made."""

    ticker: str
    name: str
    period_end: str
    real_filing_tokens: int
    lines: tuple[_Line, ...]

    def filing(self, filler_characters: int = 0) -> Filing:
        """Return the company's report, with about this many characters of generated notes.

        The statements stand three fifths of the way in, as they do in a real 10-K.
        """
        title = f"{self.name}: annual report for the year ended {self.period_end}"
        headings = ["Financial statements (millions of dollars unless marked)", "Line | 2025 | 2024"]
        statements = "\n".join([*headings, *map(str, self.lines)])
        notes = _generated_notes(self.ticker, filler_characters)
        cut = notes.rfind("\n", 0, len(notes) * 3 // 5) + 1
        parts = [title, notes[:cut].strip(), statements, notes[cut:].strip()]
        items = []
        for line in self.lines:
            if line.figure:
                items.append(Item(line.figure, line.this_year * line.scale))
        return Filing(
            ticker=self.ticker,
            company=self.name,
            period_end=self.period_end,
            text="\n\n".join(part for part in parts if part),
            statements=f"{title}\n\n{statements}",
            items=items,
        )


# These figures are from the 10-Ks with accessions 0000320193-25-000079 and 0000034088-26-000045.
COMPANIES = (
    Company(
        "AAPL",
        "Apple Inc.",
        "2025-09-27",
        real_filing_tokens=48_000,
        lines=(
            _Line("Product sales", 307_003, 294_866),
            _Line("Service sales", 109_158, 96_169),
            _Line("Total net sales", 416_161, 391_035, "Revenues"),
            _Line("Cost of sales", 220_960, 210_352),
            _Line("Operating expenses", 62_151, 57_467),
            _Line("Operating income", 133_050, 123_216, "OperatingIncomeLoss"),
            _Line("Income before taxes", 132_729, 123_485),
            _Line("Net income", 112_010, 93_736, "NetIncomeLoss"),
            _Line("Basic earnings per share (dollars)", 7.49, 6.11),
            _Line("Diluted earnings per share (dollars)", 7.46, 6.08, "EarningsPerShareDiluted", scale=1),
            _Line("Cash and cash equivalents", 35_934, 29_943, "CashAndCashEquivalentsAtCarryingValue"),
            _Line("Total assets", 359_241, 364_980, "Assets"),
            _Line("Term debt, current", 12_350, 10_912),
            _Line("Term debt, non-current", 78_328, 85_750, "LongTermDebtNoncurrent"),
            _Line("Total liabilities", 285_508, 308_030, "Liabilities"),
            _Line("Shareholders' equity", 73_733, 56_950, "StockholdersEquity"),
            _Line("Shares outstanding (thousands)", 14_773_260, 15_116_786, "CommonStockSharesOutstanding", scale=1000),
            _Line("Cash from operating activities", 111_482, 118_254, "NetCashProvidedByUsedInOperatingActivities"),
        ),
    ),
    Company(
        "XOM",
        "Exxon Mobil Corporation",
        "2025-12-31",
        real_filing_tokens=110_000,
        lines=(
            _Line("Sales", 323_905, 339_247),
            _Line("Total revenues and other income", 332_238, 349_585, "Revenues"),
            _Line("Total costs", 290_970, 300_712),
            _Line("Income before income taxes", 41_268, 48_873, _PRETAX_INCOME),
            _Line("Net income with noncontrolling interests", 29_764, 35_063),
            _Line("Net income attributable to the company", 28_844, 33_680, "NetIncomeLoss"),
            _Line("Diluted earnings per share (dollars)", 6.70, 7.84, "EarningsPerShareDiluted", scale=1),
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


class Extraction(Suite):
    """This is the suite of annual reports. Each is fitted into the server's context, with a case for each figure."""

    name = "extract-full"

    def fetch(self, progress: Progress, *, for_gate: bool) -> None:
        if self.settings.corpus != "builtin":
            _real_filings(self.settings.corpus, for_gate, progress)

    def documents(self, client: Client, context: int | None, progress: Progress, *, for_gate: bool) -> list[Document]:
        counter = TokenCounter(client)
        context = context or _UNLIMITED_CONTEXT
        max_tokens = self.settings.max_tokens
        opening = f"{client.endpoint.system_prompt or ''} {fresh_line()}\n{_INSTRUCTIONS}"
        overhead = _TEMPLATE_AND_QUESTION_TOKENS + counter.count(opening)
        answer_tokens = min(max_tokens, context // 4)
        room = context - answer_tokens - overhead

        def padded(company: Company) -> Filing:
            """Return the company's report, padded to the wanted length of prompt or to all the room there is."""
            prompt_tokens = self.settings.prompt_tokens or company.real_filing_tokens
            text_tokens = min(prompt_tokens - overhead + _TEMPLATE_AND_QUESTION_TOKENS // 2, room)
            characters = counter.longest_within(lambda size: company.filing(size).text, text_tokens)
            return company.filing(characters)

        def fitted(filing: Filing) -> Document:
            text, tokens, mode = _text_that_fits(filing, counter, room)
            items = filing.gate_items if for_gate else filing.suite_items
            tokens_left = max(context - tokens - overhead, 1)
            return Document(
                name=filing.ticker,
                text=f"{_INSTRUCTIONS}\n\n{text}",
                cases=[filing.case(item) for item in items],
                max_tokens=min(max_tokens, tokens_left),
                mode=mode,
            )

        if self.settings.corpus == "builtin":
            return [fitted(padded(company)) for company in COMPANIES]
        return [fitted(filing) for filing in _real_filings(self.settings.corpus, for_gate, progress)]


def stored_filings(corpus: str) -> list[Filing]:
    """Return the filings of a corpus that are in the cache."""
    filings = []
    for path in sorted(_folder(corpus).glob("*.json")):
        if filing := read_record(path, Filing):
            filings.append(filing)
    return filings


def import_files(paths: Iterable[Path]) -> list[Filing]:
    """Read saved 10-Ks into the corpus `imported`, and return them. If any file is bad, none is imported."""
    from orchestrator.measure.suites.edgar import MAX_FILING_BYTES, read_filing

    filings = []
    for path in paths:
        try:
            with path.expanduser().open("rb") as file:
                data = file.read(MAX_FILING_BYTES + 1)
        except OSError as error:
            raise unreadable(path, error) from None
        filings.append(read_filing(data, path.name))
    for filing in filings:
        write_record(_folder("imported") / f"{filing.ticker}-{filing.period_end}.json", filing)
    return filings


def fetch_filings(tickers: Iterable[str], progress: Progress) -> list[Filing]:
    """Return these companies' 10-Ks, or all twelve if none is named. EDGAR is asked only for what the cache lacks."""
    from orchestrator.measure.suites.edgar import CIKS, PINNED_ACCESSIONS, Edgar, read_filing

    wanted = [ticker.upper() for ticker in tickers] or list(CIKS)
    edgar = None  # made only when it is needed, since it requires the user's name and email address
    filings = []
    for ticker in wanted:
        if ticker not in CIKS:
            raise BadInput(Cause.UNKNOWN_COMPANY, f"{ticker} is not in the suite.", did_you_mean(ticker, CIKS))
        path = _folder("edgar") / f"{ticker}.json"
        filing = read_record(path, Filing)
        if filing is None:
            progress.working(f"fetching the 10-K of {ticker} from EDGAR")
            edgar = edgar or Edgar()
            submission = edgar.find_10k(CIKS[ticker], PINNED_ACCESSIONS.get(ticker))
            data = edgar.document(CIKS[ticker], submission)
            filing = read_filing(data, submission.document, submission.accession)
            write_record(path, filing)
        filings.append(filing)
    return filings


def _folder(corpus: str) -> Path:
    return settings.cache_dir() / "filings" / corpus


def _real_filings(corpus: str, for_gate: bool, progress: Progress) -> list[Filing]:
    """Return the filings of the corpus `edgar` or `imported`. The gate gets only two."""
    if corpus == "edgar":
        tickers = _GATE_TICKERS if for_gate else ()
        return fetch_filings(tickers, progress)
    filings = stored_filings(corpus)
    if not filings:
        raise BadInput(Cause.NO_FILINGS, "No filing has been imported.", "Run `orchestrator filings import FILE.htm`.")
    if for_gate:
        return filings[: len(_GATE_TICKERS)]
    return filings


def _text_that_fits(filing: Filing, counter: TokenCounter, room: int) -> tuple[str, int, Mode]:
    """Return the whole report if it fits in `room` tokens and otherwise its statements, with their length and mode."""
    tokens = counter.count(filing.text)
    if tokens <= room:
        return filing.text, tokens, "full"
    statements = filing.statements or filing.text
    tokens = counter.count(statements)
    if tokens <= room:
        return statements, tokens, "section"
    return statements, tokens, "too_long"


def _format_amount(amount: float) -> str:
    if isinstance(amount, float):
        return f"{amount:.2f}"
    return f"{amount:,}"


def _generated_notes(seed: str, characters: int) -> str:
    """Return invented notes to a report. They name no amount of money, so nothing competes with the true figures."""
    chance = random.Random(seed)
    notes: list[str] = []
    length = 0
    while length < characters:
        topic = chance.choice(_TOPICS)
        sentences = []
        for template in chance.sample(_SENTENCES, 4):
            region = chance.choice(_REGIONS)
            small = chance.randint(2, 40)
            large = chance.randint(50, 900)
            sentences.append(template.format(topic=topic, region=region, small=small, large=large))
        note = f"Note {len(notes) + 1} (generated filler): {topic}. {' '.join(sentences)}"
        notes.append(note)
        length += len(note) + 1
    whole_words, _, _ = "\n".join(notes)[:characters].rpartition(" ")
    return whole_words
