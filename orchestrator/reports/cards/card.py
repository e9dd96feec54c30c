"""A card as it stands and as the recorded runs say it should."""

import difflib
from functools import partial
from pathlib import Path

from msgspec import Struct

from orchestrator.errors import BadInput
from orchestrator.files import TextFile, read_text_file
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions, tables
from orchestrator.reports.cards.material import CardRun, History
from orchestrator.reports.cards.regions import PLACEHOLDER
from orchestrator.reports.cards.status import status
from orchestrator.units import MIB

MAX_CARD_BYTES = 16 * MIB
_HEADINGS = {
    "status": "Status",
    "identity": "Identity",
    "serving": "Serving configuration",
    "results": "Results",
    "decoding": "Decoding scorecard",
}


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


def regions_of(path: Path, text: str) -> dict[str, str]:
    try:
        return regions.bodies(text)
    except BadInput as error:
        raise BadInput(error.cause, f"{path}: {error.message}", error.hint) from None


def blank_card(name: str) -> str:
    sections = (f"## {heading}\n\n{regions.marked(region, PLACEHOLDER)}" for region, heading in _HEADINGS.items())
    return "\n\n".join([f"# {markdown.escape(name)}", *sections, "## Changelog\n"])


def regenerate(file: TextFile, history: History) -> CardUpdate:
    text = file.text or blank_card(file.path.stem)
    changes = tables.changes(history, regions_of(file.path, text).get("serving", ""))
    cited = regions.cited_runs(text)
    renderers = {
        "status": partial(status, history),
        "identity": partial(tables.identity, history),
        "serving": partial(tables.serving, history),
        "results": partial(tables.results, history, changes=changes),
        "decoding": partial(tables.decoding, history),
    }
    text = regions.without_our_secrets(regions.rewritten(text, renderers, file.newline))
    new_runs = [run for run in history.runs if run.is_whole and run.citation not in cited]
    entries = [(run.date, _changelog_entry(run, changes)) for run in new_runs]
    return CardUpdate(file, file.storable(regions.add_entries(text, entries, file.newline)))


def _changelog_entry(run: CardRun, changes: dict[tuple[str, str], str]) -> str:
    """A pin or a change that the twins share is said once."""
    launches = [entry.launch for entry in run.entries if entry.launch]
    pins = dict.fromkeys(markdown.escape(tables.pin_of(launch)) for launch in launches)
    keys = ((run.id, markdown.escape(entry.name)) for entry in run.entries)
    changed = {key[1]: changes[key] for key in keys if key in changes}
    sentences = [markdown.escape(entry.summary) for entry in run.entries]
    if pins:
        sentences.append(f"Pin: {' and '.join(pins)}")
    if len(set(changed.values())) == 1:
        sentences.append(f"Changed: {next(iter(changed.values()))}")
    else:
        sentences += [f"Changed for {name}: {change}" for name, change in changed.items()]
    return f"{'. '.join(sentences)}. Run {run.citation}."
