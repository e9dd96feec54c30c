"""The benchmark, which measures each cell of a grid on an endpoint.

It warms the server up, measures every cell, and then measures the first cell again to see how far the box drifted.
Prompts are made offline from a seed. Each has a unique first line, so no request finds another's prompt in a cache.
"""

import random
import zlib
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import TokenCounter
from orchestrator.errors import Failure, Refused
from orchestrator.measure.bench_rows import (
    Batch,
    BenchRow,
    CellSpeeds,
    all_replies,
    answered_replies,
    clock_dispute,
    fixed_length,
    measured_row,
    run_batch,
    speeds_of,
)
from orchestrator.measure.configuration import Description
from orchestrator.measure.filler import filler
from orchestrator.measure.grid import Cell, Grid
from orchestrator.measure.handover import Handover
from orchestrator.measure.statistics import median
from orchestrator.progress import Progress
from orchestrator.runs.records import append_row, read_rows, write_rows

_WARM_UP = Cell(length=256, content="prose", streams=1, output_tokens=16)
_TEMPLATE_TOKENS = 48  # left for the chat template and the first line
_TASKS = {
    "prose": "Continue this story at great length.",
    "code": "Explain each function above and write tests for it.",
    "reasoning": "Work out, step by step, which of these statements conflict.",
    "json": "Rewrite these records as one JSON object grouped by site.",
}


class StoredBatch(Struct, frozen=True):
    """This holds one batch and its place in the grid. It is stored at once, so that a run can be resumed."""

    prompt_shape: str
    repeat: int
    is_drift_repeat: bool
    seeds: list[int]
    batch: Batch


class BenchResult(Struct, frozen=True, kw_only=True):
    """This holds the rows of a benchmark, and all that a reader should know about how they were measured."""

    grid: Grid
    rows: list[BenchRow]
    skipped: dict[str, str]  # why each cell that the server cannot hold was left out
    drift: float | None
    errors: int
    first_error: str | None
    sized_by_tokenizer: bool
    speeds: list[CellSpeeds] = []
    disputes: dict[str, str] = {}  # by cell; see `clock_dispute`
    date: str | None = None
    setup: Description | None = None  # None for a server at a URL


def run_grid(
    handover: Handover, grid: Grid, requests_path: Path, progress: Progress, timeout_s: float, *, with_drift: bool
) -> BenchResult:
    """Measure every cell that the server can hold.

    Batches that are already in `requests_path` are kept, unless one of their requests failed.
    """
    cells, skipped = _cells_that_fit(grid, handover)
    _warn_of_queueing(cells, handover.slots, progress)

    done = _keep_sound_batches(requests_path)
    kept = {(measured.prompt_shape, measured.repeat, measured.is_drift_repeat) for measured in done}
    schedule = _schedule(cells, grid.repeats, with_drift)
    with Client(handover, timeout_s, retries=0) as client:  # a second try would hide the wait before it
        counter = TokenCounter(client)
        progress.working(f"{handover.model}: bench, warming up")
        _measure_cell(client, counter, handover, _WARM_UP, [grid.seed])
        for cell, repeat, is_drift_repeat in schedule:
            if (cell.shape, repeat, is_drift_repeat) in kept:
                continue
            activity = "drift check" if is_drift_repeat else cell.shape
            progress.working(f"{handover.model}: bench, {activity}", len(done), len(schedule))
            seeds = [_seed_for(grid.seed, cell.shape, repeat, stream) for stream in range(cell.streams)]
            batch = _measure_cell(client, counter, handover, cell, seeds)
            measured = StoredBatch(cell.shape, repeat, is_drift_repeat, seeds, batch)
            done.append(measured)
            append_row(requests_path, measured)

    drift = _drift(_batches_of(cells[0], done), _batches_of(cells[0], done, is_drift_repeat=True))
    rows = []
    speeds = []
    disputes = {}
    for cell in cells:
        batches = _batches_of(cell, done)
        rows.append(measured_row(cell, batches, handover, drift))
        speeds.append(speeds_of(cell, batches))
        if dispute := clock_dispute(batches):
            disputes[cell.shape] = dispute

    replies = all_replies(measured.batch for measured in done)
    errors = [reply.error for reply in replies if reply.error]
    return BenchResult(
        grid=grid,
        rows=rows,
        skipped=skipped,
        drift=drift,
        errors=len(errors),
        first_error=errors[0] if errors else None,
        sized_by_tokenizer=counter.exact,
        speeds=speeds,
        disputes=disputes,
        date=datetime.now(UTC).date().isoformat(),
    )


def _cells_that_fit(grid: Grid, handover: Handover) -> tuple[list[Cell], dict[str, str]]:
    """Return the cells that the server can hold, and why each other cell is skipped. Raise if none fits."""
    cells = []
    skipped = {}
    for cell in grid.cells:
        reason = cell.too_large_for(handover.ctx_per_slot, handover.kv_pool_tokens)
        if reason:
            skipped[cell.shape] = reason
        else:
            cells.append(cell)
    if not cells:
        reasons = [f"{shape}: {reason}" for shape, reason in skipped.items()]
        message = f"No cell fits this server ({'; '.join(reasons[:3])})."
        raise Refused(Cause.CONTEXT_TOO_SMALL, message, "Lower --lengths or --output-tokens.")
    return cells, skipped


def _warn_of_queueing(cells: list[Cell], slots: int | None, progress: Progress) -> None:
    streams = max(cell.streams for cell in cells)
    if slots and streams > slots:
        progress.warn(
            f"{streams} streams on {slots} slot(s): the rest queue, and their wait counts as first-token time"
        )


def _keep_sound_batches(requests_path: Path) -> list[StoredBatch]:
    """Remove each stored batch in which a request failed, and return the others."""
    sound = []
    for measured in read_rows(requests_path, StoredBatch):
        if not any(reply.error for reply in measured.batch.replies):
            sound.append(measured)
    write_rows(requests_path, sound)
    return sound


def _schedule(cells: list[Cell], repeats: int, with_drift: bool) -> list[tuple[Cell, int, bool]]:
    """Return the batches to send, in order: each one's cell, its repeat, and whether it checks the drift."""
    schedule = []
    for cell in cells:
        for repeat in range(repeats):
            schedule.append((cell, repeat, False))
    if with_drift:
        for repeat in range(repeats):
            schedule.append((cells[0], repeat, True))
    return schedule


def _seed_for(*parts: object) -> int:
    """Return a 31-bit seed that is the same for the same parts in every run."""
    return zlib.crc32(repr(parts).encode()) & 0x7FFFFFFF


def _measure_cell(client: Client, counter: TokenCounter, handover: Handover, cell: Cell, seeds: list[int]) -> Batch:
    """Send one batch of this cell, with a request for each seed. Raise if the server is gone."""
    prompt_tokens = cell.length - counter.count(handover.system_prompt or "")
    fields = fixed_length(cell.output_tokens, handover.hosted)
    requests = []
    for seed in seeds:
        prompt = _prompt(counter, cell.content, prompt_tokens, seed)
        requests.append((prompt, fields | {"seed": seed}))
    batch = run_batch(client, requests, read_metrics=not handover.hosted)
    if all(reply.server_is_gone for reply in batch.replies) and client.ask("/v1/models") is None:
        message = f"The server stopped answering at {cell.shape}."
        hint = "Run the same command with --resume; the cells so far are kept."
        raise Failure(Cause.REQUEST_FAILED, message, hint, said=batch.replies[0].error)
    return batch


def _prompt(counter: TokenCounter, content: str, tokens: int, seed: int) -> str:
    """Return a prompt of about this many tokens.

    The seed decides all but the first line, which is random and so keeps the prompt out of caches.
    """

    def body(characters: int) -> str:
        return f"{filler(content, seed, characters)}\n\n{_TASKS[content]}"

    characters = counter.longest_within(body, tokens - _TEMPLATE_TOKENS)
    first_line = f"{random.SystemRandom().randrange(10**12):012}"
    return f"{first_line}\n{body(characters)}"


def _batches_of(cell: Cell, done: list[StoredBatch], is_drift_repeat: bool = False) -> list[Batch]:
    batches = []
    for measured in done:
        if measured.prompt_shape == cell.shape and measured.is_drift_repeat == is_drift_repeat:
            batches.append(measured.batch)
    return batches


def _drift(at_start: list[Batch], at_end: list[Batch]) -> float | None:
    """Return the fraction by which the decode speed changed between the start and the end."""
    start_tps = median(reply.decode_tps for reply in answered_replies(at_start))
    end_tps = median(reply.decode_tps for reply in answered_replies(at_end))
    if not start_tps or not end_tps:
        return None
    return round(end_tps / start_tps - 1, 4)
