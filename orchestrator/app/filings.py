"""filings: the real 10-Ks that the corpora `edgar` and `imported` hold."""

from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.suites import filings as corpus
from orchestrator.measure.suites.filings import Filing
from orchestrator.progress import Progress


def filings(action: str, arguments: list[str], progress: Progress) -> dict[str, list[Filing]]:
    """Fetch tickers, import files, or list. Returns the filings concerned, by corpus."""
    if action == "fetch":
        return {"edgar": corpus.fetch(arguments, progress)}
    if action == "list":
        return {name: corpus.stored(name) for name in ("edgar", "imported")}
    if not arguments:
        raise BadInput(Cause.USAGE, "Which file?", "Give the .htm file of a 10-K.")
    return {"imported": corpus.import_files(map(Path, arguments))}
