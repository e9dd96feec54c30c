"""cards/README.md: the models side by side. It is made from the cards, so it is the same on every box."""

from pathlib import Path
from urllib.parse import quote

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure
from orchestrator.host import processes
from orchestrator.progress import Progress
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions, status
from orchestrator.reports.cards.card import CardUpdate, read_card, regions_of
from orchestrator.reports.cards.material import NOTHING
from orchestrator.reports.cards.regions import PLACEHOLDER
from orchestrator.reports.cards.tables import LOAD, Row

_REGION = "index"
_SHOWN = ("Entry", "Task", "Box", "Result", "Decode tok/s", "Pin", "Run")


def require_card_name(name: str) -> None:
    if name.lower() == "readme":  # in any case, since some file systems do not tell them apart
        raise BadInput(Cause.BAD_NAME, f"The card of {name} would be the cards' index, README.md.", "Use another name.")


def regenerate_index(folder: Path, pending: list[CardUpdate], progress: Progress) -> CardUpdate:
    """The index, as it will be once the `pending` cards are saved. One with no marked region is left alone."""
    texts = {update.path: update.text for update in pending}
    paths = {path for path in folder.glob("*.md") if path.name != "README.md"} | texts.keys()
    lines = []
    for path in _kept_in_git(folder, sorted(paths)):
        try:
            rows = _latest(regions_of(path, texts.get(path) or read_card(path).text)) or [{"Task": "no run yet"}]
        except BadInput as error:
            progress.warn(f"{error.message} {error.hint}")
            rows = [{"Task": "its card cannot be read"}]
        link = f"[{markdown.escape(path.stem)}]({quote(path.name)})"
        lines += [markdown.row_of([link, *(row.get(heading, NOTHING) for heading in _SHOWN)]) for row in rows]
    table = markdown.table(("Model", *_SHOWN), lines)
    file = read_card(folder / "README.md")
    text = file.text
    if lines and not text:
        text = f"# Model cards\n\nThe latest result of each task.\n\n{regions.marked(_REGION, PLACEHOLDER)}\n"
    try:
        return CardUpdate(file, file.storable(regions.rewritten(text, {_REGION: lambda _: table}, file.newline)))
    except BadInput as error:
        progress.warn(f"{file.path} is left as it is: {error.message} {error.hint}")
        return CardUpdate(file, file.text)


def _kept_in_git(folder: Path, paths: list[Path]) -> list[Path]:
    names = [path.name for path in paths]
    try:
        listed = processes.capture(["git", "-C", folder, "-c", "core.quotePath=off", "check-ignore", "--", *names])
    except Failure:
        return paths  # no git, so nothing is ignored
    return [path for path in paths if path.name not in listed.stdout.splitlines()]


def _latest(bodies: dict[str, str]) -> list[Row]:
    """The last row of each entry, task and box. Gates and failed loads are one task, which the status decides."""
    standings = status.on_the_card(bodies.get("status", ""))
    latest: dict[tuple[str, str, str], Row] = {}
    for row in markdown.rows_of(bodies.get("results", "")):
        task = row.get("Task", "")
        is_verdict = task == LOAD or task.startswith("gate (")
        latest[row.get("Entry", ""), "gate" if is_verdict else task, row.get("Box", "")] = row
    for name, standing in standings.items():
        run_id = standing.citation.partition("+")[0]
        gates = [key for key in latest if key[:2] == (name, "gate")]
        key = next((key for key in gates if latest[key].get("Run") == run_id), None)
        if key is None:  # the newest verdict has no row, so no row of a gate may stand in for it
            latest = {key: row for key, row in latest.items() if key not in gates}
            key = name, "gate", NOTHING
            latest[key] = {"Entry": name, "Task": "gate", "Result": standing.verdict, "Run": run_id}
        if standing.is_outdated:
            latest[key]["Result"] = f"{latest[key].get('Result')}; {status.OUTDATED}"
    return list(latest.values())
