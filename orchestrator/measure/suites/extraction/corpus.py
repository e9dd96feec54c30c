"""The real filings that this user has fetched or imported, kept in the cache as text with true values."""

from collections.abc import Iterable
from pathlib import Path

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.measure.suites.extraction.items import Filing
from orchestrator.progress import Progress
from orchestrator.runs.records import read_record, write_record
from orchestrator.textfile import unreadable

GATE_TICKERS = ("AAPL", "XOM")


def _folder(corpus: str) -> Path:
    return settings.cache_dir() / "filings" / corpus


def stored(corpus: str) -> list[Filing]:
    return list(filter(None, (read_record(path, Filing) for path in sorted(_folder(corpus).glob("*.json")))))


def import_files(paths: Iterable[Path]) -> list[Filing]:
    from orchestrator.measure.suites.extraction.xbrl import MAX_FILING_BYTES, read_filing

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
    from orchestrator.measure.suites.extraction.edgar import CIKS, PINNED_ACCESSIONS, Edgar
    from orchestrator.measure.suites.extraction.xbrl import read_filing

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
