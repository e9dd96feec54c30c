"""Carry out `filings`: fetch, import or list the real 10-Ks that the corpora `edgar` and `imported` hold."""

from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.suites.filings import Filing, fetch_filings, import_files, stored_filings
from orchestrator.progress import Progress


def filings_by_corpus(action: str, arguments: list[str], progress: Progress) -> dict[str, list[Filing]]:
    """Fetch tickers, import files or list what is stored, and return the filings concerned, by corpus."""
    if action == "fetch":
        return {"edgar": fetch_filings(arguments, progress)}
    if action == "list":
        return {"edgar": stored_filings("edgar"), "imported": stored_filings("imported")}
    if not arguments:
        raise BadInput(Cause.USAGE, "Which file?", "Give the .htm file of a 10-K.")
    return {"imported": import_files(map(Path, arguments))}
