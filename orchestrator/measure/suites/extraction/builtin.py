"""Two reports that need no network: the real fiscal 2025 figures of Apple and Exxon Mobil, among generated notes."""

import random

from msgspec import Struct

from orchestrator.measure.suites.extraction.items import PRETAX_INCOME, Filing, Item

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
