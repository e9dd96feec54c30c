"""Regenerate a model's card from its history, and the index of all cards from the cards."""

import difflib
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure
from orchestrator.files import TextFile
from orchestrator.host import processes
from orchestrator.progress import Progress
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions, status, tables
from orchestrator.reports.cards.material import NOTHING, CardRun, History
from orchestrator.reports.cards.regions import PLACEHOLDER, read_card, regions_of
from orchestrator.reports.cards.tables import Changes, Row
from orchestrator.reports.cards.verdict_log import Standing

_HEADINGS = {
    "status": "Status",
    "identity": "Identity",
    "serving": "Serving configuration",
    "results": "Results",
    "decoding": "Decoding scorecard",
}
_INDEX_FILE = "README.md"
_INDEX_REGION = "index"
_INDEX_HEADINGS = ("Entry", "Task", "Box", "Result", "Decode tok/s", "Pin", "Run")


class CardUpdate(Struct, frozen=True):
    """A CardUpdate is a card or the index as it is on disk, and the text that it should have."""

    file: TextFile
    text: str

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
        if self.stale:
            self.file.save(self.text)


def require_card_name(name: str) -> None:
    """Raise if a card of this name would overwrite the index. Some file systems do not tell the cases apart."""
    if f"{name}.md".lower() == _INDEX_FILE.lower():
        message = f"The card of {name} would be the cards' index, {_INDEX_FILE}."
        raise BadInput(Cause.BAD_NAME, message, "Use another name.")


def blank_card(name: str) -> str:
    parts = [f"# {markdown.escape(name)}"]
    for region, heading in _HEADINGS.items():
        parts += [f"## {heading}", regions.marked(region, PLACEHOLDER)]
    parts.append("## Changelog\n")
    return "\n\n".join(parts)


def regenerate(file: TextFile, history: History) -> CardUpdate:
    """Return the card with its regions drawn afresh, and with a changelog line for each run that it does not cite."""
    text = file.text or blank_card(file.path.stem)
    changes = tables.changes_between_runs(history, regions_of(file.path, text).get("serving", ""))
    cited = regions.cited_runs(text)
    renderers: dict[str, Callable[[str], str]] = {
        "status": lambda _: status.draw(history.standings),
        "identity": lambda old_text: tables.identity(history, old_text),
        "serving": lambda old_text: tables.serving(history, old_text),
        "results": lambda old_text: tables.results(history, old_text, changes),
        "decoding": lambda old_text: tables.decoding(history, old_text),
    }
    text = regions.rewritten(text, renderers, file.newline)
    text = regions.without_our_secrets(text)
    new_runs = [run for run in history.runs if run.is_finished and run.citation not in cited]
    new_lines = [(run.date, _changelog_line(run, changes)) for run in new_runs]
    text = regions.add_to_changelog(text, new_lines, file.newline)
    return CardUpdate(file, file.storable(text))


def _changelog_line(run: CardRun, changes: Changes) -> str:
    """Return a run's line in the changelog. A pin or a change that the twins share is said once."""
    sentences = []
    pins = []
    changed = {}
    for entry in run.entries:
        sentences.append(markdown.escape(entry.summary))
        pin = markdown.escape(tables.pin_of(entry.launch))
        if entry.launch and pin not in pins:
            pins.append(pin)
        name = markdown.escape(entry.name)
        if (run.id, name) in changes:
            changed[name] = changes[run.id, name]

    if pins:
        sentences.append(f"Pin: {' and '.join(pins)}")
    distinct_changes = set(changed.values())
    if len(distinct_changes) == 1:
        sentences.append(f"Changed: {distinct_changes.pop()}")
    else:
        sentences += [f"Changed for {name}: {change}" for name, change in changed.items()]
    return f"{'. '.join(sentences)}. Run {run.citation}."


def regenerate_index(
    folder: Path, pending: list[CardUpdate], standings_on: Callable[[Path], list[Standing]], progress: Progress
) -> CardUpdate:
    """Return the index as it will be once the `pending` cards are saved.

    It is made from the cards and not from the runs, so it is the same on every box. An index with no marked region is
    left alone.
    """
    texts = {update.path: update.text for update in pending}
    paths = {path for path in folder.glob("*.md") if path.name != _INDEX_FILE} | texts.keys()
    lines = []
    for path in _not_ignored_by_git(folder, sorted(paths)):
        try:
            results = regions_of(path, texts.get(path) or read_card(path).text).get("results", "")
            rows = _latest_rows(results, standings_on(path)) or [{"Task": "no run yet"}]
        except BadInput as error:
            progress.warn(f"{error.message} {error.hint}")
            rows = [{"Task": "its card cannot be read"}]
        link = f"[{markdown.escape(path.stem)}]({quote(path.name)})"
        for row in rows:
            cells = [row.get(heading, NOTHING) for heading in _INDEX_HEADINGS]
            lines.append(markdown.row_of([link, *cells]))
    table = markdown.table(("Model", *_INDEX_HEADINGS), lines)

    file = read_card(folder / _INDEX_FILE)
    text = file.text
    if lines and not text:
        text = f"# Model cards\n\nThe latest result of each task.\n\n{regions.marked(_INDEX_REGION, PLACEHOLDER)}\n"
    try:
        text = regions.rewritten(text, {_INDEX_REGION: lambda _: table}, file.newline)
    except BadInput as error:
        progress.warn(f"{file.path} is left as it is: {error.message} {error.hint}")
        return CardUpdate(file, file.text)
    return CardUpdate(file, file.storable(text))


def _not_ignored_by_git(folder: Path, paths: list[Path]) -> list[Path]:
    names = [path.name for path in paths]
    try:
        ignored = processes.capture(["git", "-C", folder, "-c", "core.quotePath=off", "check-ignore", "--", *names])
    except Failure:
        return paths  # there is no git, so nothing is ignored
    return [path for path in paths if path.name not in ignored.stdout.splitlines()]


def _latest_rows(results_table: str, standings: list[Standing]) -> list[Row]:
    """Return the last row of each entry, task and box. Gates and failed loads are one task, which verdicts decide."""
    rows = markdown.rows_of(results_table)
    latest = {_key_of(row): row for row in rows}
    for standing in standings:
        verdict = standing.verdict
        name = markdown.escape(verdict.entry)
        gate_rows = [row for row in rows if _key_of(row)[:2] == (name, "gate")]
        own_rows = [row for row in gate_rows if row.get("Run") == verdict.run_id]
        row = {"Entry": name, "Task": "gate", "Result": markdown.escape(verdict.in_words), "Run": verdict.run_id}
        if own_rows:
            row = dict(own_rows[-1])
        # Another gate's row may stay beside the newest verdict only if it is known to be from another box.
        for other_row in gate_rows:
            if NOTHING in (row.get("Box", NOTHING), other_row.get("Box", NOTHING)):
                latest.pop(_key_of(other_row), None)
        if standing.is_outdated:
            row["Result"] = f"{row.get('Result')}; {status.OUTDATED}"
        latest[_key_of(row)] = row
    return list(latest.values())


def _key_of(row: Row) -> tuple[str, str, str]:
    task = row.get("Task", "")
    if task == tables.LOAD or task.startswith("gate ("):
        task = "gate"
    return row.get("Entry", ""), task, row.get("Box", "")
