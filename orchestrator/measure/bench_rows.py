"""Several requests in flight at once, and the counters around them.

The row: one cell's figures, with all that is needed to decide whether it may be compared. Its fields are locked.

Each cell's speeds, with how far its requests lay apart.
"""

import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import DraftCounters, draft_counters
from orchestrator.endpoint.reply import ErrorKind, Reply
from orchestrator.errors import BadInput
from orchestrator.files import read_text_file
from orchestrator.measure.grid import Cell, Grid
from orchestrator.measure.handover import GateSummary, Handover
from orchestrator.measure.leaks import has_think_tag
from orchestrator.measure.statistics import Spread, median, spread_of
from orchestrator.runs.records import decode
from orchestrator.units import MIB


class Batch(Struct, frozen=True):
    replies: list[Reply]
    wall_s: float
    drafts: DraftCounters | None = None

    @property
    def aggregate_tps(self) -> float | None:
        """Tokens a second over all streams. None if a request failed, since the rest then had less competition."""
        if any(reply.error or reply.completion_tokens is None for reply in self.replies):
            return None
        return sum(reply.completion_tokens or 0 for reply in self.replies) / self.wall_s


def fixed_length(output_tokens: int, hosted: bool) -> dict[str, Any]:
    """The request fields for a reply of exactly this length."""
    if hosted:  # such APIs reject or ignore ignore_eos, so there a reply may be shorter
        return {"max_tokens": output_tokens}
    return {"max_tokens": output_tokens, "ignore_eos": True}


def run_batch(client: Client, requests: Sequence[tuple[str, dict[str, Any]]], *, read_metrics: bool = True) -> Batch:
    """Send these requests at the same moment. Each is a prompt and its fields."""
    before = draft_counters(client) if read_metrics else None
    replies = [Reply(error="the request was not sent", error_kind=ErrorKind.CONNECTION) for _ in requests]
    go = threading.Event()

    def send(index: int) -> None:
        go.wait()
        prompt, fields = requests[index]
        replies[index] = client.chat(prompt, **fields)

    # Daemon threads, not a pool: Ctrl-C must not wait for a five-minute prefill.
    threads = [threading.Thread(target=send, args=[index], daemon=True) for index in range(len(requests))]
    for thread in threads:
        thread.start()
    started = time.perf_counter()
    go.set()
    for thread in threads:
        thread.join()
    wall_s = time.perf_counter() - started

    of_each_reply = [DraftCounters(r.drafted_tokens, r.accepted_tokens or 0) for r in replies if r.drafted_tokens]
    drafts = total_drafts(of_each_reply)
    if before and (after := draft_counters(client)):
        drafts = DraftCounters(after.drafted - before.drafted, after.accepted - before.accepted)
    return Batch(replies, wall_s, drafts)


def total_drafts(counters: Sequence[DraftCounters | None]) -> DraftCounters | None:
    known = [counter for counter in counters if counter]
    return DraftCounters(sum(c.drafted for c in known), sum(c.accepted for c in known)) if known else None


SPECULATIVE_MODES = ("off", "mtp", "dspark", "draft", "eagle3", "ngram")
UNKNOWN, OBSERVED, LIVE, VERIFIED = "unknown", "provider-observed", "live", "verified"
_PARITY_BY_GATE = {True: VERIFIED, False: "gate-failed"}


class BenchRow(Struct, frozen=True, kw_only=True):
    """One cell's figures: medians over the requests that succeeded, or None where the server gave none."""

    model_id: str
    provider_route: str = UNKNOWN
    engine_route: str = UNKNOWN
    hosting: str = UNKNOWN
    prompt_shape: str
    length: int = 0
    content: str = UNKNOWN
    streams: int = 1
    ttft_ms: float | None = None
    first_answer_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    output_toks_per_s: float | None = None
    aggregate_toks_per_s: float | None = None
    prefill_toks_per_s: float | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    prompt_cache_miss_tokens: int | None = None
    cache_attribution: str = UNKNOWN
    speculative: str = ""
    accepted_token_ratio: str = UNKNOWN
    requests: int = 0
    errors: int = 0
    think_tag_leaks: int = 0
    drift: float | None = None
    quality_parity: str = "unverified"
    gate: GateSummary | None = None
    measurement: str = UNKNOWN
    speed_provenance: str = UNKNOWN
    fingerprint: str | None = None
    configuration: dict[str, str] = {}

    @property
    def parity(self) -> str:
        """`quality_parity`, with what it rests on."""
        return f"{self.quality_parity} ({self.gate})" if self.gate else self.quality_parity


def measured_row(cell: Cell, batches: Sequence[Batch], handover: Handover, drift: float | None) -> BenchRow:
    replies = [reply for batch in batches for reply in batch.replies]
    good = [reply for reply in replies if not reply.error]

    def middle(name: str) -> float | None:
        return median(getattr(reply, name) for reply in good)

    def count(name: str) -> int | None:
        value = middle(name)
        return None if value is None else round(value)

    prompt_tokens, hits, gate = count("prompt_tokens"), count("cached_tokens"), handover.gate
    drafts = total_drafts([batch.drafts for batch in batches])
    return BenchRow(
        model_id=handover.model,
        provider_route=urlsplit(handover.base_url).netloc,
        engine_route=handover.engine_pin or UNKNOWN,
        hosting="hosted" if handover.hosted else "self-hosted",
        prompt_shape=cell.shape,
        length=cell.length,
        content=cell.content,
        streams=cell.streams,
        ttft_ms=middle("ttft_ms"),
        first_answer_ms=middle("first_answer_ms"),
        tpot_ms=middle("tpot_ms"),
        e2e_ms=middle("e2e_ms"),
        output_toks_per_s=middle("decode_tps"),
        aggregate_toks_per_s=median(batch.aggregate_tps for batch in batches),
        prefill_toks_per_s=middle("prefill_tps"),
        prompt_tokens=prompt_tokens,
        completion_tokens=count("completion_tokens"),
        reasoning_tokens=count("reasoning_tokens"),
        prompt_cache_hit_tokens=hits,
        prompt_cache_miss_tokens=None if hits is None or prompt_tokens is None else prompt_tokens - hits,
        cache_attribution=UNKNOWN if hits is None else OBSERVED,
        # Drafts from a server whose mode nobody named leave the label off the vocabulary, which compare refuses.
        speculative=handover.speculative or (UNKNOWN if drafts else "off"),
        accepted_token_ratio=f"{drafts.accepted / drafts.drafted:.3f}" if drafts and drafts.drafted else UNKNOWN,
        requests=len(replies),
        errors=len(replies) - len(good),
        think_tag_leaks=sum(has_think_tag(reply.content) for reply in good),
        drift=drift,
        quality_parity=_PARITY_BY_GATE[gate.passed] if gate else "unverified",
        gate=gate,
        measurement=LIVE,
        speed_provenance=OBSERVED,
        fingerprint=handover.fingerprint,
        configuration=handover.configuration,
    )


def fixture_rows(grid: Grid, model_id: str) -> list[BenchRow]:
    """Placeholder rows, worked out from the axes alone, for building tools against the schema."""
    return [
        BenchRow(
            model_id=model_id,
            provider_route="none",
            engine_route="none",
            hosting="none",
            prompt_shape=cell.shape,
            length=cell.length,
            content=cell.content,
            streams=cell.streams,
            ttft_ms=cell.length * cell.streams,
            tpot_ms=10 * cell.streams,
            e2e_ms=(cell.length + 10 * cell.output_tokens) * cell.streams,
            output_toks_per_s=100 / cell.streams,
            prompt_tokens=cell.length,
            completion_tokens=cell.output_tokens,
            speculative="off",
            measurement="dry-run-fixture",
            speed_provenance="fixture-placeholder-not-measured",
        )
        for cell in grid.cells
    ]


def read_bench_rows(path: Path) -> list[BenchRow]:
    """The rows of a JSONL file, which may have passed through an editor or PowerShell."""
    lines = read_text_file(path, "bench file", 64 * MIB).unix_text.split("\n")
    rows = [decode(line, BenchRow, f"{path}:{number}") for number, line in enumerate(lines, 1) if line.strip()]
    if not rows:
        raise BadInput(Cause.BAD_RECORD, f"{path} holds no rows.", "Give the output of `orchestrator bench`.")
    return rows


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
