"""Regenerate a model's card from its history."""

import difflib
from functools import partial
from pathlib import Path

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.files import TextFile
from orchestrator.reports import markdown
from orchestrator.reports.cards import changelog, regions, results, status, tables
from orchestrator.reports.cards.material import History
from orchestrator.reports.cards.regions import Region, regions_of
from orchestrator.reports.cards.verdict_log import WrittenLines, append_records
from orchestrator.runs.folders import now

INDEX_FILE = "README.md"

_REGIONS = ("status", "identity", "serving", "results", "decoding")
_OWNERS_HEADINGS = ("Strengths", "Weaknesses", "When to use / when not to", "Open questions", "Changelog")


class CardUpdate(Struct, frozen=True):
    """A CardUpdate is a card or the index as it is on disk, and the text that it should have."""

    file: TextFile
    text: str
    new_hashes: list[str] = []  # of our lines in it that its log does not know yet

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def stale(self) -> bool:
        return self.text != self.file.text

    def diff(self) -> str:
        before = self.file.text.splitlines()
        after = self.text.splitlines()
        return "\n".join(difflib.unified_diff(before, after, self.path.name, self.path.name, lineterm=""))

    def save(self) -> None:
        """Write the log first, so that a card never has a line of ours that its log lacks."""
        if self.new_hashes:
            append_records(self.path, [WrittenLines(self.new_hashes)])
        if self.stale:
            self.file.save(self.text)


def require_card_name(name: str) -> None:
    """Raise if a card of this name would overwrite the index. Some file systems do not tell the cases apart."""
    if f"{name}.md".lower() == INDEX_FILE.lower():
        message = f"The card of {name} would be the cards' index, {INDEX_FILE}."
        raise BadInput(Cause.BAD_NAME, message, "Use another name.")


def blank_card(name: str) -> str:
    parts = [f"# {markdown.escape(name)}"]
    parts += [regions.marked(region, "") for region in _REGIONS]
    parts += [f"## {heading}" for heading in _OWNERS_HEADINGS]
    return "\n\n".join(parts) + "\n"


def regenerate(file: TextFile, history: History, written: set[str]) -> CardUpdate:
    """Return the card with its regions drawn afresh and its changelog up to date.

    `written` has the hashes of the lines that we wrote in it before.
    """
    name = file.path.stem
    text = file.text or blank_card(name)
    if not file.text and not history.entries:
        text = regions.add_to_changelog(text, [(now()[:10], "card created.")], file.newline)
    regions_of(file.path, text)  # which names the card if its markers are wrong
    drawings = {
        "status": Region(partial(status.draw, name, history)),
        "identity": Region(partial(tables.identity, history), "Identity"),
        "serving": Region(partial(tables.serving, history), "Serving configuration"),
        "results": Region(partial(results.draw, history), "Results"),
        "decoding": Region(partial(tables.decoding, history), "Decoding scorecard"),
    }
    text, hashes = regions.rewritten(text, drawings, file.newline, written)
    text = regions.without_our_secrets(text)
    text = changelog.brought_up_to_date(text, history.entries, file.newline)
    return CardUpdate(file, file.storable(text), sorted(hashes - written))
