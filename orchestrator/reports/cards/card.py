"""A card as it stands and as the recorded runs say it should."""

import difflib
from pathlib import Path

from msgspec import Struct

from orchestrator.errors import BadInput
from orchestrator.reports import markdown
from orchestrator.reports.cards import changelog, regions
from orchestrator.reports.cards.material import CardRun
from orchestrator.reports.cards.sections import SECTIONS
from orchestrator.textfile import TextFile, read_text_file
from orchestrator.units import MIB

MAX_CARD_BYTES = 16 * MIB


class CardUpdate(Struct, frozen=True):
    """A file, and the text that it should have."""

    file: TextFile
    text: str

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def stale(self) -> bool:
        return self.text != self.file.text

    def diff(self) -> str:
        before, after = self.file.text.splitlines(), self.text.splitlines()
        return "\n".join(difflib.unified_diff(before, after, self.path.name, self.path.name, lineterm=""))

    def save(self) -> None:
        if self.stale:
            self.file.save(self.text)


def read_card(path: Path) -> TextFile:
    return read_text_file(path, "card", MAX_CARD_BYTES) if path.exists() else TextFile(path, "")


def blank_card(name: str) -> str:
    sections = (f"## {heading}\n\n{regions.marked(region, 'No run yet.')}" for region, (heading, _) in SECTIONS.items())
    return "\n\n".join([f"# {markdown.escape(name)}", *sections, "## Changelog\n"])


def regenerate(file: TextFile, runs: list[CardRun]) -> CardUpdate:
    text = file.text or blank_card(file.path.stem)
    for name, (_, render) in SECTIONS.items():
        try:
            old = regions.body_of(text, name)
        except BadInput as error:
            raise BadInput(error.cause, f"{file.path}: {error.message}", error.hint) from None
        if old is not None:
            text = regions.with_body(text, name, render(runs, old), file.newline)
    cited = changelog.cited_runs(text)
    entries = [
        (run.date, markdown.escape(f"{'. '.join(entry.summary for entry in run.entries)}. Run {run.citation}."))
        for run in runs
        if run.citation not in cited
    ]
    return CardUpdate(file, changelog.add_entries(text, entries, file.newline))
