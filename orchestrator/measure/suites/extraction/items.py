"""The figures that are asked for, and the documents that hold them."""

from msgspec import Struct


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
