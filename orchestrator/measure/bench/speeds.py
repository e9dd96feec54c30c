"""Each cell's speeds, with how far its requests lay apart."""

from collections.abc import Sequence

from msgspec import Struct

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.bench.batch import Batch
from orchestrator.measure.bench.grid import Cell
from orchestrator.measure.statistics import Spread, median, spread_of

_CLOCKS_AGREE = 1.25  # llama.cpp counts the first token as decoded, which flatters a short reply


class CellSpeeds(Struct, frozen=True):
    cell: Cell
    first_token_ms: Spread | None
    prefill_tps: Spread | None
    decode_tps: Spread | None
    aggregate_tps: Spread | None


def speeds_of(cell: Cell, batches: Sequence[Batch]) -> CellSpeeds:
    replies = _answered(batches)
    return CellSpeeds(
        cell,
        first_token_ms=spread_of(reply.ttft_ms for reply in replies),
        prefill_tps=spread_of(reply.prefill_tps for reply in replies),
        decode_tps=spread_of(reply.decode_tps for reply in replies),
        aggregate_tps=spread_of(batch.aggregate_tps for batch in batches),
    )


def clock_dispute(batches: Sequence[Batch]) -> str | None:
    """In words, if our clock and the server's own timing tell different stories."""
    replies = [reply for reply in _answered(batches) if reply.server_decode_tps]
    ours_ms = median(reply.stream_tpot_ms for reply in replies)
    servers = median(reply.server_decode_tps for reply in replies)
    if ours_ms is None or not servers or 1 / _CLOCKS_AGREE < ours_ms * servers / 1000 < _CLOCKS_AGREE:
        return None
    came = f"at {1000 / ours_ms:,.1f} tokens/s" if ours_ms else "all at once"
    return f"the stream came {came}, and the server's own timing says {servers:,.1f} tokens/s; the slower is reported"


def _answered(batches: Sequence[Batch]) -> list[Reply]:
    return [reply for batch in batches for reply in batch.replies if not reply.error]
