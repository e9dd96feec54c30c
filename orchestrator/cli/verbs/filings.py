"""The verb `filings`: manage the annual reports that the gate and `eval` can ask about."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.cli.options import Json
from orchestrator.cli.output import print_json, say, show_progress, show_table
from orchestrator.cli.views import JsonObject

if TYPE_CHECKING:
    from orchestrator.measure.suites.filings import Filing


def filings(
    *,
    action: Annotated[
        Literal["list", "fetch", "import"],
        typer.Argument(metavar="[list|fetch|import]", help="What to do; list by default.", show_default=False),
    ] = "list",
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="[TICKER|FILE]...", help="Companies to fetch, or files to import.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Fetch, import or list the annual reports (10-Ks) for --corpus.

    \b
      export LOCAL_LLM_EDGAR_USER_AGENT="Your Name you@example.com"
      orchestrator filings fetch               all twelve companies
      orchestrator filings import aapl-10k.htm
    """
    from orchestrator.app.filings import filings_by_corpus

    with show_progress() as progress:
        corpora = filings_by_corpus(action, sources or [], progress)
    held: list[tuple[str, Filing]] = []
    for corpus, members in corpora.items():
        held += [(corpus, filing) for filing in members]

    if as_json:
        print_json({"filings": [_filing_json(corpus, filing) for corpus, filing in held]})
    elif held:
        headings = ("Company", "Corpus", "Year end", "Figures", "Characters")
        show_table(headings, [_filing_row(corpus, filing) for corpus, filing in held])
    else:
        say("There is no filing yet. Get some with `orchestrator filings fetch` or `filings import FILE`.")
    return 0


def _filing_row(corpus: str, filing: "Filing") -> list[str]:
    return [filing.ticker, corpus, filing.period_end, str(len(filing.suite_items)), f"{len(filing.text):,}"]


def _filing_json(corpus: str, filing: "Filing") -> JsonObject:
    return {
        "corpus": corpus,
        "ticker": filing.ticker,
        "period_end": filing.period_end,
        "accession": filing.accession,
        "characters": len(filing.text),
        "figures": {item.figure: item.value for item in filing.suite_items},
    }
