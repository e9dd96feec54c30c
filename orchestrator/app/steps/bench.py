"""The speed grid."""

from msgspec.structs import replace

from orchestrator.app.claims import setup_of
from orchestrator.app.session import Session
from orchestrator.app.steps.step import Step
from orchestrator.errors import Failure
from orchestrator.measure.bench.grid import PRESETS
from orchestrator.measure.bench.rows import LIVE
from orchestrator.measure.bench.sweep import BenchResult, run_grid
from orchestrator.reports import bench_report
from orchestrator.reports.cards.material import Contribution, ResultRow
from orchestrator.reports.publishing import publish
from orchestrator.runs.records import write_rows
from orchestrator.units import figure


def _run(session: Session) -> BenchResult:
    folder, grid = session.folder, session.plan.grid or PRESETS["quick"]
    timeout_s = session.settings.request_timeout_s
    with_drift = not session.plan.is_a_search  # which measures drift between its loads
    result = run_grid(session.handover, grid, folder.bench_requests, session.progress, timeout_s, with_drift=with_drift)
    if session.server:
        result = replace(result, setup=setup_of(session.server.launch))
    session.require_alive()  # rows from a server that died must not be left for `compare`
    write_rows(folder.bench_rows, result.rows)
    publish(bench_report.document(result), folder.bench_markdown, folder.bench_page)
    return result


def _describe(bench: BenchResult) -> Contribution:
    """A card shows one cell: the shortest prompt at the fewest streams."""
    measured = [row for row in bench.rows if row.measurement == LIVE and row.ttft_ms]
    if not measured:
        return Contribution()
    cell = min(measured, key=lambda row: (row.streams, row.length))
    result = f"parity {cell.parity}"
    if cell.speculative != "off":
        result += f", {cell.speculative} (acceptance {cell.accepted_token_ratio})"
    if cell.errors:
        result += f", {cell.errors} errors"
    decode, prefill = figure(cell.output_toks_per_s), figure(cell.prefill_toks_per_s, ",.0f")
    speeds = {"decode_tps": decode, "cold_prefill_tps": prefill, "first_token_ms": figure(cell.ttft_ms, ",.0f")}
    row = ResultRow(f"bench {cell.prompt_shape}", result, **speeds)
    return Contribution(f"{decode} tokens/s at {cell.prompt_shape}", row)


STEP = Step(
    name="bench",
    result_type=BenchResult,
    wanted=lambda plan: plan.grid is not None,
    run=_run,
    describe=_describe,
    exit_code=lambda bench: Failure.exit_code if bench.errors else 0,
    needs_text=True,
)
