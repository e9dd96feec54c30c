"""The index of all cards, with a row for each entry."""

from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from orchestrator.errors import BadInput, Failure
from orchestrator.host import processes
from orchestrator.progress import Progress
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions, status, tables
from orchestrator.reports.cards.card import INDEX_FILE, CardUpdate
from orchestrator.reports.cards.material import NOTHING, History
from orchestrator.reports.cards.regions import Region, read_card, regions_of
from orchestrator.reports.cards.tables import Row
from orchestrator.reports.cards.verdict_log import Standing, written_lines

_REGION = "index"
_HEADINGS = ("Entry", "Machine", "Engine", "Verdict", "Score", "Decode", "Date")


def regenerate_index(
    folder: Path, pending: list[CardUpdate], history_of: Callable[[Path], History], progress: Progress
) -> CardUpdate:
    """Return the index as it will be once the `pending` cards are saved. One with no marked region is left alone."""
    texts = {update.path: update.text for update in pending}
    paths = {path for path in folder.glob("*.md") if path.name != INDEX_FILE} | texts.keys()
    lines = []
    for path in _not_ignored_by_git(folder, sorted(paths)):
        try:
            results = regions_of(path, texts.get(path) or read_card(path).text).get("results", "")
            history = history_of(path)
            rows = [_row_of(standing, history, results) for standing in history.standings]
        except BadInput as error:
            progress.warn(f"{error.message} {error.hint}")
            rows = [{"Verdict": "its card cannot be read"}]
        link = f"[{markdown.escape(path.stem)}]({quote(path.name)})"
        for row in rows or [{"Verdict": "none yet"}]:
            lines.append(markdown.row_of([link, *(row.get(heading, NOTHING) for heading in _HEADINGS)]))
    table = markdown.table(("Model", *_HEADINGS), lines)

    file = read_card(folder / INDEX_FILE)
    text = file.text
    if lines and not text:
        text = f"# Model cards\n\nEach entry's newest verdict.\n\n{regions.marked(_REGION, '')}\n"
    try:
        written = written_lines(file.path)
        text, hashes = regions.rewritten(text, {_REGION: Region(lambda _: table)}, file.newline, written)
    except BadInput as error:
        progress.warn(f"{file.path} is left as it is: {error.message} {error.hint}")
        return CardUpdate(file, file.text)
    return CardUpdate(file, file.storable(text), sorted(hashes - written))


def _not_ignored_by_git(folder: Path, paths: list[Path]) -> list[Path]:
    names = [path.name for path in paths]
    try:
        ignored = processes.capture(["git", "-C", folder, "-c", "core.quotePath=off", "check-ignore", "--", *names])
    except Failure:
        return paths  # there is no git, so nothing is ignored
    return [path for path in paths if path.name not in ignored.stdout.splitlines()]


def _row_of(standing: Standing, history: History, results_region: str) -> Row:
    """Return an entry's verdict, with the score and the speed of its newest set-up."""
    verdict = standing.verdict
    cells = {"Entry": verdict.entry, "Verdict": verdict.in_words, "Date": verdict.date}
    if standing.is_outdated:
        cells["Verdict"] += f"; {status.OUTDATED}"
    gated = history.entry_behind(standing)
    if gated and gated.serving:
        cells |= {"Machine": gated.serving.machine, "Engine": gated.serving.engine}
    for entry in history.on_newest_setups():
        for step in entry.contributions:
            if entry.name == verdict.entry and step.row and step.row.interval != NOTHING:
                cells["Score"] = f"{step.row.result} on {step.row.task}"
    if quoted := history.speed_to_quote(verdict.entry):
        cells["Decode"] = f"{quoted[1].decode_tps:,.1f} t/s ({quoted[1].source})"
    row = {heading: markdown.escape(cell) for heading, cell in cells.items()}
    if gated:
        return row

    for old_row in markdown.rows_of(tables.earlier_tables(results_region)):  # all that is left of its runs
        if old_row.get("Entry") == row["Entry"]:
            row |= {"Machine": old_row.get("Box", NOTHING), "Engine": old_row.get("Pin", NOTHING)}
            if old_row.get("95% CI", NOTHING) != NOTHING:
                row["Score"] = f"{old_row.get('Result')} on {old_row.get('Task')}"
    return row
