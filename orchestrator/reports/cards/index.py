"""cards/README.md: the models side by side. It is made from the cards, so it is the same on every box."""

from pathlib import Path
from urllib.parse import quote

from orchestrator.errors import Failure
from orchestrator.host import tools
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions
from orchestrator.reports.cards.card import CardUpdate, read_card
from orchestrator.reports.cards.sections import RESULT_HEADINGS

_REGION = "index"
_SHOWN = ("Entry", "Task", "Box", "Result", "Decode tok/s", "Run")


def regenerate_index(folder: Path, pending: list[CardUpdate]) -> CardUpdate:
    """The index, as it will be once the `pending` cards are saved. One with no marked region is left alone."""
    texts = {path: read_card(path).text for path in folder.glob("*.md") if path.name != "README.md"}
    texts |= {update.path: update.text for update in pending}
    rows = [row for path in _kept_in_git(folder, sorted(texts)) for row in _rows(path, texts[path])]
    table = markdown.table(("Model", *_SHOWN), rows)
    file = read_card(folder / "README.md")
    if not file.text and rows:
        introduction = "# Model cards\n\nThe latest result of each task."
        return CardUpdate(file, f"{introduction}\n\n{regions.marked(_REGION, table)}\n")
    return CardUpdate(file, regions.with_body(file.text, _REGION, table, file.newline))


def _kept_in_git(folder: Path, paths: list[Path]) -> list[Path]:
    names = [path.name for path in paths]
    try:
        listed = tools.capture(["git", "-C", folder, "-c", "core.quotePath=off", "check-ignore", "--", *names])
    except Failure:
        return paths  # no git, so nothing is ignored
    return [path for path in paths if path.name not in listed.stdout.splitlines()]


def _rows(path: Path, text: str) -> list[str]:
    link = f"[{markdown.escape(path.stem)}]({quote(path.name)})"
    lines = [line for line in (regions.body_of(text, "results") or "").splitlines() if line.startswith("|")][2:]
    results = [dict(zip(RESULT_HEADINGS, markdown.cells_of(line), strict=False)) for line in sorted(lines)]
    latest = {(result.get("Entry"), result.get("Task"), result.get("Box")): result for result in results}
    shown = [[result.get(heading, "") for heading in _SHOWN] for result in latest.values()]
    return [f"| {' | '.join([link, *cells])} |" for cells in shown or [["–", "no run yet", "–", "–", "–", "–"]]]
