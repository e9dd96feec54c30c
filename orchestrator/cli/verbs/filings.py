"""filings."""

from typing import Annotated, Literal

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say, table
from orchestrator.cli.progress import reporting


def filings(
    action: Annotated[Literal["list", "fetch", "import"], typer.Argument(metavar="[list|fetch|import]")] = "list",
    targets: Annotated[list[str] | None, typer.Argument(metavar="[TICKER|FILE]...")] = None,
    as_json: o.Json = False,
) -> int:
    """Fetch, import or list the real 10-Ks that --corpus uses.

    \b
      export LOCAL_LLM_EDGAR_USER_AGENT="Your Name you@example.com"
      orchestrator filings fetch               all twelve companies
      orchestrator filings import aapl-10k.htm
    """
    from orchestrator.app import filings as corpora

    with reporting() as progress:
        found = corpora.filings(action, targets or [], progress)
    held = [(name, filing) for name, group in found.items() for filing in group]
    listed = [
        {"corpus": name, "ticker": f.ticker, "period_end": f.period_end, "accession": f.accession}
        | {"characters": len(f.text), "figures": {item.figure: item.value for item in f.suite_items}}
        for name, f in held
    ]
    rows = [(f.ticker, name, f.period_end, str(len(f.suite_items)), f"{len(f.text):,}") for name, f in held]
    headings = ("Company", "Corpus", "Year end", "Figures", "Characters")
    return respond(as_json, {"filings": listed}, lambda: table(headings, rows) if rows else say("None yet."))
