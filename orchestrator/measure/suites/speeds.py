"""Speed and cache figures over a suite's rows. Each is None when the rows do not give it."""

from collections.abc import Sequence

from msgspec import Struct

from orchestrator.measure.statistics import median
from orchestrator.measure.suites.asking import Row


class Speeds(Struct, frozen=True, kw_only=True):
    """Speed and cache figures. All are medians, except the overall ratio and the longest prompt."""

    decode_tps: float | None
    cold_prefill_tps: float | None
    cold_ttft_ms: float | None
    warm_ttft_ms: float | None
    warm_cache_ratio: float | None
    overall_cache_ratio: float | None
    cache_gap_tokens: float | None
    longest_prompt_tokens: int | None


def speeds(rows: Sequence[Row]) -> Speeds:
    answered = [row for row in rows if not row.reply.error]
    cold = [row.reply for row in answered if not row.warm]
    warm = [row.reply for row in answered if row.warm]
    counted = [
        (row.warm, row.reply.cached_tokens or 0, row.reply.prompt_tokens or 0)
        for row in answered
        if row.reply.cached_share is not None
    ]
    prompt_tokens = sum(prompt for _, _, prompt in counted)
    return Speeds(
        decode_tps=median((row.reply.decode_tps for row in answered), 1),
        cold_prefill_tps=median((reply.prefill_tps for reply in cold), 1),
        cold_ttft_ms=median((reply.ttft_ms for reply in cold), 1),
        warm_ttft_ms=median((reply.ttft_ms for reply in warm), 1),
        warm_cache_ratio=median((cached / prompt for is_warm, cached, prompt in counted if is_warm), 4),
        overall_cache_ratio=round(sum(cached for _, cached, _ in counted) / prompt_tokens, 4) if counted else None,
        cache_gap_tokens=median(prompt - cached for is_warm, cached, prompt in counted if is_warm),
        longest_prompt_tokens=max((row.reply.prompt_tokens or 0 for row in answered), default=0) or None,
    )
