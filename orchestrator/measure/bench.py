"""Prompts made offline from a seed. Each is unique from its first line, so no request finds another's in a cache.

Measure a grid on an endpoint: warm up, every cell, then the first cell again to see how far the machine drifted.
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

_TEMPLATE_TOKENS = 48  # left for the chat template and the first line
_TASKS = {
    "prose": "Continue this story at great length.",
    "code": "Explain each function above and write tests for it.",
    "reasoning": "Work out, step by step, which of these statements conflict.",
    "json": "Rewrite these records as one JSON object grouped by site.",
}


def seed_for(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode()) & 0x7FFFFFFF


def body(content: str, seed: int, characters: int) -> str:
    return f"{filler(content, seed, characters)}\n\n{_TASKS[content]}"


def prompt(counter: TokenCounter, content: str, tokens: int, seed: int) -> str:
    """A prompt of about this many tokens. The seed decides all but its first line, which keeps it out of caches."""
    characters = counter.longest_within(lambda size: body(content, seed, size), tokens - _TEMPLATE_TOKENS)
    return f"{random.SystemRandom().randrange(10**12):012}\n{body(content, seed, characters)}"


_WARM_UP = Cell(256, "prose", 1, 16)


class Measured(Struct, frozen=True):
    """One batch, as stored beside the rows."""

    prompt_shape: str
    repeat: int
    is_drift_repeat: bool
    seeds: list[int]
    batch: Batch


class BenchResult(Struct, frozen=True, kw_only=True):
    grid: Grid
    rows: list[BenchRow]
    skipped: dict[str, str]
    drift: float | None
    errors: int
    first_error: str | None
    sized_by_tokenizer: bool
    speeds: list[CellSpeeds] = []
    disputes: dict[str, str] = {}  # by cell, see `clock_dispute`
    date: str | None = None
    setup: Description | None = None  # None for a server at a URL


def run_grid(
    handover: Handover, grid: Grid, requests_path: Path, progress: Progress, timeout_s: float, *, with_drift: bool
) -> BenchResult:
    """Measure every cell. Batches already in `requests_path` are kept, unless a request in them failed."""
    misfits = {cell.shape: cell.too_large_for(handover.ctx_per_slot, handover.kv_pool_tokens) for cell in grid.cells}
    skipped = {shape: why for shape, why in misfits.items() if why}
    cells = [cell for cell in grid.cells if cell.shape not in skipped]
    if not cells:
        reasons = "; ".join(f"{shape}: {why}" for shape, why in list(skipped.items())[:3])
        message = f"No cell fits this server ({reasons})."
        raise Refused(Cause.CONTEXT_TOO_SMALL, message, "Lower --lengths or --output-tokens.")
    most, slots = max(cell.streams for cell in cells), handover.slots
    if slots and most > slots:
        progress.warn(f"{most} streams on {slots} slot(s): the rest queue, and their wait counts as first-token time")

    done = [old for old in read_rows(requests_path, Measured) if not any(reply.error for reply in old.batch.replies)]
    write_rows(requests_path, done)
    wanted = [(cell, repeat, False) for cell in cells for repeat in range(grid.repeats)]
    if with_drift:
        wanted += [(cells[0], repeat, True) for repeat in range(grid.repeats)]
    have = {(old.prompt_shape, old.repeat, old.is_drift_repeat) for old in done}
    with Client(handover, timeout_s, retries=0) as client:  # a second try would hide the wait before it
        counter = TokenCounter(client)
        progress.working(f"{handover.model}: bench, warming up")
        _measure(client, counter, handover, _WARM_UP, [grid.seed])
        for cell, repeat, is_drift in wanted:
            if (cell.shape, repeat, is_drift) not in have:
                doing = "drift check" if is_drift else cell.shape
                progress.working(f"{handover.model}: bench, {doing}", len(done), len(wanted))
                seeds = [seed_for(grid.seed, cell.shape, repeat, stream) for stream in range(cell.streams)]
                batch = _measure(client, counter, handover, cell, seeds)
                done.append(Measured(cell.shape, repeat, is_drift, seeds, batch))
                append_row(requests_path, done[-1])

    def batches(cell: Cell, is_drift: bool = False) -> list[Batch]:
        return [one.batch for one in done if (one.prompt_shape, one.is_drift_repeat) == (cell.shape, is_drift)]

    drift = _drift(batches(cells[0]), batches(cells[0], is_drift=True))
    errors = [reply.error for one in done for reply in one.batch.replies if reply.error]
    return BenchResult(
        grid=grid,
        rows=[measured_row(cell, batches(cell), handover, drift) for cell in cells],
        skipped=skipped,
        drift=drift,
        errors=len(errors),
        first_error=next(iter(errors), None),
        sized_by_tokenizer=counter.exact,
        speeds=[speeds_of(cell, batches(cell)) for cell in cells],
        disputes={cell.shape: dispute for cell in cells if (dispute := clock_dispute(batches(cell)))},
        date=datetime.now(UTC).date().isoformat(),
    )


def _measure(client: Client, counter: TokenCounter, handover: Handover, cell: Cell, seeds: list[int]) -> Batch:
    length = cell.length - counter.count(handover.system_prompt or "")
    fields = fixed_length(cell.output_tokens, handover.hosted)
    requests = [(prompt(counter, cell.content, length, seed), fields | {"seed": seed}) for seed in seeds]
    batch = run_batch(client, requests, read_metrics=not handover.hosted)
    if all(reply.server_is_gone for reply in batch.replies) and client.ask("/v1/models") is None:
        message = f"The server stopped answering at {cell.shape}."
        hint = "Run the same command with --resume; the cells so far are kept."
        raise Failure(Cause.REQUEST_FAILED, message, hint, said=batch.replies[0].error)
    return batch


def _decode_tps(batches: list[Batch]) -> float | None:
    return median(reply.decode_tps for batch in batches for reply in batch.replies if not reply.error)


def _drift(first: list[Batch], again: list[Batch]) -> float | None:
    """How much decode speed changed between the start and the end, as a fraction."""
    before, after = _decode_tps(first), _decode_tps(again)
    return round(after / before - 1, 4) if before and after else None
