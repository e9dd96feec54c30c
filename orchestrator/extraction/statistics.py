"""Figures over rows. Each is None when the rows do not give it."""

import math
import statistics
from collections.abc import Iterable, Sequence

from msgspec import Struct

from orchestrator.extraction.asking import Row

_Z_95 = 1.959964


def median(values: Iterable[float | None], digits: int = 3) -> float | None:
    known = [value for value in values if value is not None]
    return round(statistics.median(known), digits) if known else None


def wilson_interval(successes: int, trials: int) -> tuple[float, float] | None:
    if not trials:
        return None
    share, spread = successes / trials, _Z_95**2 / trials
    half_width = _Z_95 * math.sqrt(share * (1 - share) / trials + spread / (4 * trials))
    low, high = ((share + spread / 2 + sign * half_width) / (1 + spread) for sign in (-1, 1))
    return round(max(low, 0), 4), round(min(high, 1), 4)


class Speeds(Struct, frozen=True, kw_only=True):
    """Medians, except the overall ratio."""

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
    cold, warm = ([row.reply for row in answered if row.warm is is_warm] for is_warm in (False, True))
    counted = [
        (row.warm, row.reply.cached_tokens, row.reply.prompt_tokens)
        for row in answered
        if row.reply.cached_tokens is not None and row.reply.prompt_tokens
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
