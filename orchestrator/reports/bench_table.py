"""A benchmark as a table and notes, which the terminal, Markdown and the page all show."""

from orchestrator.measure.bench.rows import BenchRow
from orchestrator.measure.bench.sweep import BenchResult
from orchestrator.reports import markdown
from orchestrator.units import figure

HEADINGS = ("Cell", "First token ms", "Prefill tok/s", "Decode tok/s", "All streams tok/s", "Errors")


def cells(row: BenchRow) -> list[str]:
    speeds = figure(row.prefill_toks_per_s, ",.0f"), figure(row.output_toks_per_s), figure(row.aggregate_toks_per_s)
    return [row.prompt_shape, figure(row.ttft_ms, ",.0f"), *speeds, f"{row.errors}/{row.requests}"]


def notes(result: BenchResult) -> list[str]:
    first = result.rows[0]
    speculation = first.speculative
    if speculation != "off":
        speculation += f", acceptance {first.accepted_token_ratio}"
    lines = [
        f"Medians of {result.grid.repeats} repeat(s). Decode speed drifted {figure(result.drift, '+.1%')} by the end.",
        f"Quality parity: {first.parity}. Speculation: {speculation}.",
    ]
    if not result.sized_by_tokenizer:
        lines.append("The server has no tokenizer, so prompt lengths are estimates; the rows hold the real counts.")
    if result.errors:
        lines.append(f"{result.errors} request(s) failed and are left out. The first: {result.first_error}")
    if leaks := sum(row.think_tag_leaks for row in result.rows):
        lines.append(f"{leaks} replies had a think tag in their content.")
    return lines + [f"Skipped {shape}: {why}" for shape, why in result.skipped.items()]


def as_markdown(result: BenchResult) -> str:
    title = f"# Speed of {markdown.escape(result.rows[0].model_id)}"
    table = markdown.table(HEADINGS, (markdown.table_row(cells(row)) for row in result.rows))
    return "\n\n".join([title, table, "\n".join(f"- {markdown.escape(note)}" for note in notes(result))]) + "\n"
