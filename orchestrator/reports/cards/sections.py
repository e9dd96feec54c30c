"""The generated sections of a card. Each cites the run that its figures come from."""

import re
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import astuple

from orchestrator.engines.logs import LogFacts
from orchestrator.reports import markdown
from orchestrator.reports.cards.material import NOTHING, CardRun
from orchestrator.serving.launch import Launch
from orchestrator.units import figure, format_count, format_mib

RESULT_HEADINGS: tuple[str, ...] = ("Run", "Entry", "Task", "Box", "Result", "95% CI", "Full / section", "Truncated")
RESULT_HEADINGS += ("Decode tok/s", "Cold prefill tok/s", "Cache reuse", "Wall clock")
_SERVING_HEADINGS = ("Box", "Entry", "Engine", "Context / slots", "Reasoning", "KV", "Headroom", "Flags", "Run")


def _merged(headings: Sequence[str], key_cells: int, old_text: str, new_rows: list[Sequence[object]]) -> str:
    """The old table with new rows laid over it, so that rows from other boxes or deleted runs stay."""
    old_rows = [line for line in old_text.splitlines() if line.startswith("|")][2:]
    rows = {tuple(markdown.cells_of(row)[:key_cells]): row for row in [*old_rows, *map(markdown.table_row, new_rows)]}
    return markdown.table(headings, rows.values()) if rows else old_text


def _launches(runs: list[CardRun]) -> Iterator[tuple[CardRun, Launch, LogFacts]]:
    """Each load that became ready, with what its log showed."""
    for run in runs:
        for entry in run.entries:
            if entry.launch and entry.launch.observed:
                yield run, entry.launch, entry.launch.observed


def status(runs: list[CardRun], old: str) -> str:
    lines = {line.partition(": ")[0]: line for line in old.splitlines() if line.startswith("- ")}
    for run in runs:
        for entry in run.entries:
            if entry.verdict:
                label = f"- {markdown.escape(entry.name)}"
                lines[label] = f"{label}: {markdown.escape(f'{entry.verdict}, {run.date} (run {run.citation})')}"
    return "\n".join(lines.values()) or old


def identity(runs: list[CardRun], old: str) -> str:
    launches = list(_launches(runs))
    if not launches:
        return old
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
    return markdown.table(("From the model's own files", f"Run {run.citation}"), rows)


def serving(runs: list[CardRun], old: str) -> str:
    rows: list[Sequence[object]] = []
    for run, launch, seen in _launches(runs):
        short_pin = re.sub(r"([0-9a-f]{12})[0-9a-f]{20,}", r"\1", launch.pin)
        context = format_count(seen.ctx_per_slot) if seen.ctx_per_slot else "unknown"
        slots = figure(seen.slots or launch.knobs.slots, "d")
        where = (launch.box.name, launch.name, short_pin, f"{context} / {slots}", launch.knobs.thinking)
        memory = (format_mib(seen.kv_mib), format_mib(launch.headroom_mib))
        rows.append((*where, *memory, " ".join(launch.tuning.values()), run.citation))
    return _merged(_SERVING_HEADINGS, 2, old, rows)


def results(runs: list[CardRun], old: str) -> str:
    rows: list[Sequence[object]] = []
    for run in runs:
        for entry in run.entries:
            box = entry.launch.box.name if entry.launch else NOTHING
            for task, *cells in (astuple(step.row) for step in entry.contributions if step.row):
                rows.append((run.id, entry.name, task, box, *cells))
    return _merged(RESULT_HEADINGS, 3, old, rows)


def decoding(runs: list[CardRun], old: str) -> str:
    rows: list[Sequence[object]] = [
        (entry.name, found.name, found.status, found.detail, found.samples or NOTHING, run.citation)
        for run in runs
        for entry in run.entries
        for step in entry.contributions
        for found in step.dimensions
    ]
    return _merged(("Entry", "Dimension", "Status", "Finding", "Samples", "Run"), 2, old, rows)


# Each region's heading, and what makes its new text from the runs and its old text.
SECTIONS: dict[str, tuple[str, Callable[[list[CardRun], str], str]]] = {
    "status": ("Status", status),
    "identity": ("Identity", identity),
    "serving": ("Serving configuration", serving),
    "results": ("Results", results),
    "decoding": ("Decoding scorecard", decoding),
}
