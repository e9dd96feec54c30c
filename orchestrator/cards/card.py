"""A card as it stands and as the recorded runs say it should."""

import difflib
from pathlib import Path

from msgspec import Struct

from orchestrator import markdown
from orchestrator.cards import changelog, regions, wording
from orchestrator.cards.history import Finished
from orchestrator.cards.sections import SECTIONS
from orchestrator.errors import BadInput
from orchestrator.textfile import TextFile, read_text_file
from orchestrator.units import MIB

MAX_CARD_BYTES = 16 * MIB


class Update(Struct, frozen=True):
    file: TextFile
    text: str

    @property
    def stale(self) -> bool:
        return self.text != self.file.text

    def diff(self) -> str:
        name = self.file.path.name
        return "\n".join(
            difflib.unified_diff(self.file.text.splitlines(), self.text.splitlines(), name, name, lineterm="")
        )

    def save(self) -> None:
        if self.stale:
            self.file.save(self.text)


def read_card(path: Path) -> TextFile:
    return read_text_file(path, "card", MAX_CARD_BYTES) if path.exists() else TextFile(path, "")


def blank_card(name: str) -> str:
    sections = (f"## {heading}\n\n{regions.marked(region, 'No run yet.')}" for region, (heading, _) in SECTIONS.items())
    return "\n\n".join([f"# {markdown.escape(name)}", *sections, "## Changelog\n"])


def regenerate(file: TextFile, runs: list[Finished]) -> Update:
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
        (run.date, markdown.escape(f"{'. '.join(map(wording.summary, run.entries))}. Run {run.citation}."))
        for run in runs
        if run.citation not in cited
    ]
    return Update(file, changelog.add_entries(text, entries, file.newline))
