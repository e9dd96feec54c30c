"""Save a document in both of its forms."""

from pathlib import Path

from orchestrator.reports.document import Document, as_markdown
from orchestrator.reports.page import as_page
from orchestrator.textfile import write_atomically


def publish(document: Document, markdown_path: Path, page_path: Path) -> None:
    write_atomically(markdown_path, as_markdown(document).encode())
    write_atomically(page_path, as_page(document).encode())
