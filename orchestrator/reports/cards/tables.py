"""What each run ran on, in a card's words, and what had changed since the run before it.

The tables of a card. Each row cites its run, and rows from other boxes or deleted runs stay.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from msgspec import Struct
from msgspec.structs import astuple

from orchestrator.engines.logs import LogFacts
from orchestrator.engines.target import KINDS
from orchestrator.reports import markdown
from orchestrator.reports.cards.material import NOTHING, CardRun, History, ResultRow
from orchestrator.runs.folders import RUN_ID, started_at
from orchestrator.serving.launch import Launch
from orchestrator.units import figure, format_count, format_mib


def short_pin(pin: str) -> str:
    """An address or a path keeps its last two parts, and a hash its first 12 characters."""
    words = ("/".join(word.split("/")[-2:]) for word in pin.split())
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{20,}", r"\1", " ".join(words))


def pin_of(launch: Launch | None) -> str:
    return short_pin(launch.pin) if launch else NOTHING


def flags_of(launch: Launch) -> str:
    return " ".join(launch.tuning.values())


class _Setup(Struct, frozen=True):
    """Each text is escaped, as it stands in the serving table. Two more are known only while the run is kept."""

    box: str
    pin: str
    weights: str
    flags: str
    files: dict[str, str] | None = None
    configuration: str | None = None

    def changes_since(self, before: "_Setup") -> str:
        pairs = {label: (getattr(before, label), getattr(self, label)) for label in ("box", "pin", "weights")}
        changes = [f"{label} {old} to {new}" for label, (old, new) in pairs.items() if old not in (new, NOTHING)]
        old_flags, new_flags = _by_flag(before.flags), _by_flag(self.flags)
        for flag in old_flags | new_flags:
            old, new = old_flags.get(flag), new_flags.get(flag)
            if old != new:
                changes.append(f"{old or f'no {flag}'} to {new or 'none'}")
        for name, stamp in (self.files or {}).items():
            if (before.files or {}).get(name, stamp) != stamp and before.pin == self.pin:
                changes.append(f"the file {name}")
        if not changes and before.configuration not in (None, self.configuration):
            changes.append("other settings")
        return ", ".join(changes) or "nothing"


def _by_flag(flags: str) -> dict[str, str]:
    return {words.partition(" ")[0]: words for words in re.split(r" (?=--?[a-zA-Z])", flags) if words}


def changes(history: History, serving_table: str) -> dict[tuple[str, str], str]:
    """By run and entry, escaped. The table stands in for runs that were deleted, or made on another box."""
    local = {run.id for run in history.runs}
    timeline = {}
    for row in markdown.rows_of(serving_table):
        box, pin, weights, flags = (row.get(heading, NOTHING) for heading in ("Box", "Engine", "Weights", "Flags"))
        if (run_id := row.get("Run", "").partition("+")[0]) not in local:
            timeline[run_id, row.get("Entry", "")] = _Setup(box, pin, weights, flags)
    for run, entry in history.entries():
        if launch := entry.launch:
            texts = launch.box.name, pin_of(launch), launch.identity.checkpoint, flags_of(launch)
            box, pin, weights, flags = map(markdown.escape, texts)
            files = {markdown.escape(PurePath(path).name): stamp for path, stamp in launch.files.items()}
            setup = _Setup(box, pin, weights, flags, files, launch.configuration)
            timeline[run.id, markdown.escape(entry.name)] = setup
    found, previous = {}, dict[str, _Setup]()
    for (run_id, name), setup in sorted(timeline.items(), key=lambda item: started_at(item[0][0])):
        if name in previous:
            found[run_id, name] = setup.changes_since(previous[name])
        previous[name] = setup
    return found


Row = dict[str, str]  # escaped cells, by heading

LOAD = "load"  # the task of a row for a server that failed
_IDENTITY = "From the model's own files"
_SERVING: tuple[str, ...] = ("Box", "Entry", "Engine", "Weights", "Context / slots", "Reasoning", "Sampling", "KV")
_SERVING += ("Headroom", "Flags", "Run")
_RESULTS: tuple[str, ...] = ("Run", "Entry", "Task", "Box", "Result", "95% CI", "Full / section", "Truncated")
_RESULTS += ("Decode tok/s", "Cold prefill tok/s", "First token ms", "Cache reuse", "Wall clock", "Pin", "Changed")
_DECODING = ("Entry", "Dimension", "Status", "Finding", "Samples", "Pin", "Run")
_LEGEND = (
    "Speeds and times are medians. Cache reuse is the share of all prompt tokens that came from the prompt cache, "
    "first readings included. Changed is against that entry's run before."
)


def _row(headings: Sequence[str], cells: Iterable[object]) -> Row:
    return dict(zip(headings, map(markdown.escape, cells), strict=False))


def _old_rows(old: str) -> list[Row]:
    return [row for row in markdown.rows_of(old) if re.fullmatch(rf"{RUN_ID}(?:\+\d+)?", row.get("Run", ""))]


def _table(headings: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [markdown.row_of(row.get(heading, NOTHING) for heading in headings) for row in rows]
    return markdown.table(headings, lines) if lines else ""


def _newest(headings: Sequence[str], old: str, new_rows: list[Row]) -> str:
    """One row for each pair of first cells."""
    rows: dict[tuple[str | None, ...], Row] = {}
    for row in (*_old_rows(old), *new_rows):
        key = tuple(row.get(heading) for heading in headings[:2])
        if key not in rows or started_at(rows[key]["Run"]) <= started_at(row["Run"]):
            rows[key] = row
    return _table(headings, rows.values())


def _launches(history: History) -> Iterator[tuple[CardRun, Launch, LogFacts]]:
    """Each load that became ready, with what its log showed."""
    for run, entry in history.entries():
        if entry.launch and entry.launch.observed:
            yield run, entry.launch, entry.launch.observed


def identity(history: History, old: str) -> str:
    launches = list(_launches(history))
    cited = re.search(rf"^\| {_IDENTITY} +\| Run ({RUN_ID}).*(?:\n\|.*)*", old, re.MULTILINE)
    if not launches or (cited and started_at(cited[1]) > started_at(launches[-1][0].id)):
        return cited[0] if cited else ""
    run, launch, _ = launches[-1]
    found = launch.identity
    facts = {
        "Checkpoint": found.checkpoint,
        "Size": f"{found.size_bytes / 1e9:,.2f} GB",
        "Quantisation": found.quant,
        "Architecture": found.architecture,
        "Parameters": found.parameters and f"{found.parameters / 1e9:,.2f} billion",
        "Layers": found.layers,
        "Experts": found.experts and f"{found.experts}, of which {found.experts_used} are active",
        "Native context": found.native_ctx and f"{found.native_ctx:,}",
        "Licence": found.licence,
    }
    rows = [markdown.table_row(fact) for fact in facts.items() if fact[1]]
    if not found.licence:  # a person may know it
        rows += re.findall(r"^\| Licence +\|.*", old, re.MULTILINE)[:1] or [markdown.table_row(("Licence", "unknown"))]
    return markdown.table((_IDENTITY, f"Run {run.citation}"), rows)


def _sampling(launch: Launch) -> str:
    keys = KINDS[launch.engine].keys
    patterns = [flags.partition(" ")[0] for key, flags in keys.items() if key.startswith("sampling.")]
    given = [words for flag, words in launch.tuning.items() if any(re.fullmatch(one, flag) for one in patterns)]
    return " ".join(given) or "the model's or the engine's defaults"


def serving(history: History, old: str) -> str:
    rows = []
    for run, launch, seen in _launches(history):
        context = format_count(seen.ctx_per_slot) if seen.ctx_per_slot else "unknown"
        slots = figure(seen.slots or launch.knobs.slots, "d")
        what = launch.box.name, launch.name, pin_of(launch), launch.identity.checkpoint
        how = f"{context} / {slots}", launch.knobs.thinking, _sampling(launch)
        memory = format_mib(seen.kv_mib), format_mib(launch.headroom_mib)
        rows.append(_row(_SERVING, (*what, *how, *memory, flags_of(launch), run.citation)))
    return _newest(_SERVING, old, rows)


def results(history: History, old: str, changes: dict[tuple[str, str], str]) -> str:
    old_rows, new_rows = _old_rows(old), []
    # What a row said had changed stays, since the run before it may have been deleted.
    changes = changes | {(row["Run"], row.get("Entry", "")): row["Changed"] for row in old_rows if "Changed" in row}
    for run, entry in history.entries():
        box = entry.launch.box.name if entry.launch else NOTHING
        found = [step.row for step in entry.contributions if step.row]
        if entry.failure and entry.launch:
            found.append(ResultRow(LOAD, entry.failure))
        for task, *cells in map(astuple, found):
            row = _row(_RESULTS, (run.id, entry.name, task, box, *cells, pin_of(entry.launch)))
            new_rows.append(row | {"Changed": changes.get((run.id, row["Entry"]), NOTHING)})
    # A run that was resumed may no longer have the failure that it had.
    written_again = {(row["Run"], row["Entry"]) for row in new_rows}
    rows = [row for row in old_rows if (row["Run"], row.get("Entry")) not in written_again] + new_rows
    table = _table(_RESULTS, sorted(rows, key=lambda row: started_at(row["Run"])))
    return table and f"{table}\n\n{_LEGEND}"


def decoding(history: History, old: str) -> str:
    rows = []
    for run, entry in history.entries():
        for found in (found for step in entry.contributions for found in step.dimensions):
            status = "PROBLEM" if found.problem else found.status
            finding = found.name, status, found.detail, found.samples or NOTHING
            rows.append(_row(_DECODING, (entry.name, *finding, pin_of(entry.launch), run.citation)))
    return _newest(_DECODING, old, rows)
