"""The tables of a card.

Each row cites its run. A table starts from its old rows, so that rows from other boxes and from deleted runs stay.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import astuple, replace

from orchestrator.engines.logs import LogFacts
from orchestrator.engines.target import KINDS
from orchestrator.reports import markdown
from orchestrator.reports.cards.material import NOTHING, CardRun, History, ResultRow
from orchestrator.reports.cards.verdict_log import verdict_in_words
from orchestrator.runs.folders import RUN_ID, started_at
from orchestrator.serving.launch import Launch
from orchestrator.serving.setup import Change, Setup
from orchestrator.units import format_count, format_figure, format_mib

Row = dict[str, str]  # escaped cells, by their heading
Changes = dict[tuple[str, str], str]  # what had changed, escaped, by a run's id and an entry's escaped name

LOAD = "load"  # the task in the row of a server that failed

_IDENTITY = "From the model's own files"
_SERVING = (
    *("Box", "Entry", "Engine", "Weights", "Context / slots", "Reasoning", "Sampling"),
    *("KV", "Headroom", "Flags", "Run"),
)
_RESULTS = (
    *("Run", "Entry", "Task", "Box", "Result", "95% CI", "Full / section", "Truncated"),
    *("Decode tok/s", "Cold prefill tok/s", "First token ms", "Cache reuse", "Wall clock", "Pin", "Changed"),
)
_DECODING = ("Entry", "Dimension", "Status", "Finding", "Samples", "Pin", "Run")
_LEGEND = (
    "Speeds and times are medians. Cache reuse is the share of all prompt tokens that came from the prompt cache, "
    "first readings included. Changed is against that entry's run before."
)


def short_pin(pin: str) -> str:
    """Return a pin in which each address or path keeps its last two parts, and each hash its first 12 characters."""
    words = ["/".join(word.split("/")[-2:]) for word in pin.split()]
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{20,}", r"\1", " ".join(words))


def pin_of(launch: Launch | None) -> str:
    return short_pin(launch.pin) if launch else NOTHING


def flags_of(launch: Launch) -> str:
    return " ".join(launch.tuning.values())


def identity(history: History, old_text: str) -> str:
    """Return the table of what the model is, from its newest load."""
    launches = list(_ready_launches(history))
    old_table = re.search(rf"^\| {_IDENTITY} +\| Run ({RUN_ID}).*(?:\n\|.*)*", old_text, re.MULTILINE)
    if not launches:
        return old_table[0] if old_table else ""
    run, launch, _ = launches[-1]
    if old_table and started_at(old_table[1]) > started_at(run.id):
        return old_table[0]

    model = launch.identity
    facts = {
        "Checkpoint": model.checkpoint,
        "Size": f"{model.size_bytes / 1e9:,.2f} GB",
        "Quantisation": model.quant,
        "Architecture": model.architecture,
        "Parameters": model.parameters and f"{model.parameters / 1e9:,.2f} billion",
        "Layers": model.layers,
        "Experts": model.experts and f"{model.experts}, of which {model.experts_used} are active",
        "Native context": model.native_ctx and f"{model.native_ctx:,}",
    }
    rows = [markdown.table_row((label, value)) for label, value in facts.items() if value]
    old_licence = re.search(r"^\| Licence +\|.*", old_text, re.MULTILINE)
    if old_licence and not model.licence:  # a person may know what the files do not say
        rows.append(old_licence[0])
    else:
        rows.append(markdown.table_row(("Licence", model.licence or "unknown")))
    return markdown.table((_IDENTITY, f"Run {run.citation}"), rows)


def serving(history: History, old_text: str) -> str:
    """Return the table of how each entry was last served on each box."""
    rows = []
    for run, launch, observed in _ready_launches(history):
        context = format_count(observed.ctx_per_slot) if observed.ctx_per_slot else "unknown"
        slots = format_figure(observed.slots or launch.knobs.slots, "d")
        cells = (
            launch.box.name,
            launch.name,
            pin_of(launch),
            launch.identity.checkpoint,
            f"{context} / {slots}",
            launch.knobs.thinking,
            _sampling(launch),
            format_mib(observed.kv_mib),
            format_mib(launch.headroom_mib),
            flags_of(launch),
            run.citation,
        )
        rows.append(_row(_SERVING, cells))
    return _table_of_newest(_SERVING, old_text, rows)


def results(history: History, old_text: str, changes: Changes) -> str:
    """Return the table with a row for each step's result and for each server that failed."""
    old_rows = _old_rows(old_text)
    changes = dict(changes)
    for row in old_rows:
        if "Changed" in row:  # it stays, since the run that it was compared with may have been deleted
            changes[row["Run"], row.get("Entry", "")] = row["Changed"]

    new_rows = []
    for run, entry in history.entries():
        box = entry.launch.box.name if entry.launch else NOTHING
        step_rows = [step.row for step in entry.contributions if step.row]
        if entry.failure:
            step_rows.append(ResultRow(LOAD, verdict_in_words(None, entry.failure)))
        for step_row in step_rows:
            task, *figures = astuple(step_row)
            row = _row(_RESULTS, (run.id, entry.name, task, box, *figures, pin_of(entry.launch)))
            row["Changed"] = changes.get((run.id, row["Entry"]), NOTHING)
            new_rows.append(row)

    # All of a run's old rows give way, since a run that was resumed may no longer have the failure that it had.
    rewritten = {(row["Run"], row["Entry"]) for row in new_rows}
    kept_rows = [row for row in old_rows if (row["Run"], row.get("Entry")) not in rewritten]
    rows = sorted(kept_rows + new_rows, key=lambda row: started_at(row["Run"]))
    if not rows:
        return ""
    return f"{_table(_RESULTS, rows)}\n\n{_LEGEND}"


def decoding(history: History, old_text: str) -> str:
    """Return the table of each entry's newest finding in each dimension of the scorecard."""
    rows = []
    for run, entry in history.entries():
        for step in entry.contributions:
            for dimension in step.dimensions:
                status = "PROBLEM" if dimension.problem else dimension.status
                finding = (dimension.name, status, dimension.detail, dimension.samples or NOTHING)
                rows.append(_row(_DECODING, (entry.name, *finding, pin_of(entry.launch), run.citation)))
    return _table_of_newest(_DECODING, old_text, rows)


def changes_between_runs(history: History, serving_table: str) -> Changes:
    """Return what had changed in each run since the same entry's run before it.

    The serving table stands in for runs that were deleted, or made on another box.
    """
    setups: dict[tuple[str, str], Setup] = {}
    local_runs = {run.id for run in history.runs}
    for row in markdown.rows_of(serving_table):
        run_id = row.get("Run", "").partition("+")[0]
        if run_id not in local_runs:
            setups[run_id, row.get("Entry", "")] = _setup_in_row(row)
    for run, entry in history.entries():
        if entry.launch:
            setups[run.id, markdown.escape(entry.name)] = _setup_as_in_a_row(entry.launch)

    changes: Changes = {}
    previous: dict[str, Setup] = {}
    for run_id, name in sorted(setups, key=lambda key: started_at(key[0])):
        setup = setups[run_id, name]
        if name in previous:
            clauses = [_change_in_words(change) for change in previous[name].diff(setup)]
            changes[run_id, name] = ", ".join(clauses) or "nothing"
        previous[name] = setup
    return changes


def _setup_in_row(row: Row) -> Setup:
    known = {heading: cell for heading, cell in row.items() if cell != NOTHING}
    flags = _by_flag(known.get("Flags", ""))
    return Setup(box=known.get("Box"), pin=known.get("Engine"), weights=known.get("Weights"), flags=flags)


def _setup_as_in_a_row(launch: Launch) -> Setup:
    """Return a load's set-up in the serving table's escaped words, so that it can be compared with a row."""
    return replace(
        Setup.of_launch(launch),
        box=markdown.escape(launch.box.name),
        pin=markdown.escape(pin_of(launch)),
        weights=markdown.escape(launch.identity.checkpoint),
        contents=None,
        flags=_by_flag(markdown.escape(flags_of(launch))),
    )


def _by_flag(flags: str) -> dict[str, str]:
    each_with_its_value = re.split(r" (?=--?[a-zA-Z])", flags)
    return {words.partition(" ")[0]: words for words in each_with_its_value if words}


def _change_in_words(change: Change) -> str:
    match change.part:
        case "box" | "pin" | "weights":
            return f"{change.part} {change.before} to {change.after}"
        case "flag":
            before = change.before or f"no {change.name}"
            return f"{before} to {change.after or 'none'}"
        case "file":
            return f"the file {markdown.escape(change.name)}"
        case "settings":
            return "other settings"


def _ready_launches(history: History) -> Iterator[tuple[CardRun, Launch, LogFacts]]:
    """Yield each load that became ready, with what its log showed."""
    for run, entry in history.entries():
        if entry.launch and entry.launch.observed:
            yield run, entry.launch, entry.launch.observed


def _sampling(launch: Launch) -> str:
    patterns = []
    for key, spelling in KINDS[launch.engine].keys.items():
        if key.startswith("sampling."):
            patterns.append(spelling.partition(" ")[0])
    given = [words for flag, words in launch.tuning.items() if re.fullmatch("|".join(patterns), flag)]
    return " ".join(given) or "the model's or the engine's defaults"


def _row(headings: Sequence[str], cells: Iterable[object]) -> Row:
    return dict(zip(headings, map(markdown.escape, cells), strict=False))


def _old_rows(old_text: str) -> list[Row]:
    """Return the rows that cite a run. Any other row is a person's."""
    return [row for row in markdown.rows_of(old_text) if re.fullmatch(rf"{RUN_ID}(?:\+\d+)?", row.get("Run", ""))]


def _table(headings: Sequence[str], rows: Iterable[Row]) -> str:
    lines = []
    for row in rows:
        lines.append(markdown.row_of(row.get(heading, NOTHING) for heading in headings))
    return markdown.table(headings, lines) if lines else ""


def _table_of_newest(headings: Sequence[str], old_text: str, new_rows: list[Row]) -> str:
    """Return a table that keeps only the newest of the rows that agree in their first two cells."""
    newest: dict[tuple[str | None, str | None], Row] = {}
    for row in _old_rows(old_text) + new_rows:
        key = (row.get(headings[0]), row.get(headings[1]))
        if key not in newest or started_at(newest[key]["Run"]) <= started_at(row["Run"]):
            newest[key] = row
    return _table(headings, newest.values())
