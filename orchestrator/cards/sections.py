"""The generated sections of a card. Each cites the run that its figures come from."""

import re
from collections.abc import Callable, Iterator, Sequence

from orchestrator import markdown
from orchestrator.cards import wording
from orchestrator.cards.history import Entry, Finished
from orchestrator.serving.launch import Launch
from orchestrator.units import figure, format_count, format_mib, format_seconds

RESULT_HEADINGS: tuple[str, ...] = ("Run", "Entry", "Task", "Box", "Result", "95% CI", "Full / section", "Truncated")
RESULT_HEADINGS += ("Decode tok/s", "Cold prefill tok/s", "Cache reuse", "Wall clock")
_SERVING_HEADINGS = ("Box", "Entry", "Engine", "Context / slots", "Reasoning", "KV", "Headroom", "Flags", "Run")
_NONE = "–"


def _merged(headings: Sequence[str], key_cells: int, old_text: str, new_rows: list[Sequence[object]]) -> str:
    """Rows from other boxes, or from runs that are no longer on this disk, stay."""
    old_rows = [line for line in old_text.splitlines() if line.startswith("|")][2:]
    rows = {tuple(markdown.cells_of(row)[:key_cells]): row for row in [*old_rows, *map(markdown.table_row, new_rows)]}
    return markdown.table(headings, rows.values()) if rows else old_text


def _launches(runs: list[Finished]) -> Iterator[tuple[Finished, Launch]]:
    return ((run, entry.launch) for run in runs for entry in run.entries if entry.launch and entry.launch.observed)


def status(runs: list[Finished], old: str) -> str:
    lines = {line.partition(": ")[0]: line for line in old.splitlines() if line.startswith("- ")}
    for run in runs:
        for entry in run.entries:
            error = entry.outcome.error
            if verdict := wording.gate_verdict(entry) or (error and f"FAILED ({error['cause']})"):
                label = f"- {markdown.escape(entry.name)}"
                lines[label] = f"{label}: {markdown.escape(f'{verdict}, {run.date} (run {run.citation})')}"
    return "\n".join(lines.values()) or old


def identity(runs: list[Finished], old: str) -> str:
    launches = list(_launches(runs))
    if not launches:
        return old
    run, found = launches[-1][0], launches[-1][1].identity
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


def serving(runs: list[Finished], old: str) -> str:
    rows: list[Sequence[object]] = []
    for run, launch in _launches(runs):
        knobs, seen = launch.knobs, launch.observed
        context, slots = (seen.ctx_per_slot, seen.slots or knobs.slots) if seen else (None, None)
        rows.append(
            (
                launch.box.name,
                launch.name,
                re.sub(r"([0-9a-f]{12})[0-9a-f]{20,}", r"\1", launch.pin),
                f"{format_count(context) if context else 'unknown'} / {figure(slots, 'd')}",
                knobs.thinking,
                format_mib(seen.kv_mib if seen else None),
                format_mib(launch.headroom_mib),
                " ".join(launch.tuning.values()),
                run.citation,
            )
        )
    return _merged(_SERVING_HEADINGS, 2, old, rows)


def results(runs: list[Finished], old: str) -> str:
    rows: list[Sequence[object]] = [
        (run.id, entry.name, task, entry.launch.box.name if entry.launch else _NONE, *cells)
        for run in runs
        for entry in run.entries
        for task, *cells in _result_cells(entry)
    ]
    return _merged(RESULT_HEADINGS, 3, old, rows)


def _result_cells(entry: Entry) -> Iterator[tuple[object, ...]]:
    if gate := entry.gate:
        verdict = f"{'passed' if gate.passed else 'FAILED'}, {gate.correct}/{gate.expected_items} right"
        speeds = figure(gate.decode_tps), figure(gate.cold_prefill_tps, ",.0f"), figure(gate.overall_cache_ratio, ".1%")
        yield f"gate ({gate.corpus})", verdict, _NONE, _NONE, _NONE, *speeds, format_seconds(gate.wall_s)
    if suite := entry.eval:
        yield (
            f"extract-full ({suite.corpus})",
            f"{suite.accuracy:.1%} ({suite.correct}/{suite.items})",
            "{:.2f}–{:.2f}".format(*suite.interval) if suite.interval else _NONE,
            f"{suite.full_correct}/{suite.full} full, {suite.section_correct}/{suite.section} section",
            suite.truncated,
            figure(suite.decode_tps),
            figure(suite.cold_prefill_tps, ",.0f"),
            figure(suite.overall_cache_ratio, ".1%"),
            format_seconds(suite.wall_s),
        )
    if row := wording.headline_row(entry):
        result = f"first token {figure(row.ttft_ms, ',.0f')} ms, parity {row.quality_parity}"
        result += "" if row.speculative == "off" else f", {row.speculative} (acceptance {row.accepted_token_ratio})"
        result += f", {row.errors} errors" if row.errors else ""
        pace = figure(row.output_toks_per_s), figure(row.prefill_toks_per_s, ",.0f")
        yield f"bench {row.prompt_shape}", result, _NONE, _NONE, _NONE, *pace, _NONE, _NONE


def decoding(runs: list[Finished], old: str) -> str:
    rows: list[Sequence[object]] = [
        (entry.name, found.name, found.status, found.detail, found.samples or _NONE, run.citation)
        for run in runs
        for entry in run.entries
        for found in (entry.probe.dimensions if entry.probe else [])
        if found.detail != "not selected"
    ]
    return _merged(("Entry", "Dimension", "Status", "Finding", "Samples", "Run"), 2, old, rows)


# Each region's heading, and what makes its new text from the runs and its old text.
SECTIONS: dict[str, tuple[str, Callable[[list[Finished], str], str]]] = {
    "status": ("Status", status),
    "identity": ("Identity", identity),
    "serving": ("Serving configuration", serving),
    "results": ("Results", results),
    "decoding": ("Decoding scorecard", decoding),
}
