"""Several requests in flight at once, and the counters around them."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import DraftCounters, draft_counters
from orchestrator.endpoint.values import Reply


class Batch(Struct, frozen=True):
    replies: list[Reply]
    wall_s: float
    drafts: DraftCounters | None = None

    @property
    def aggregate_tps(self) -> float | None:
        """None for a batch with a failure in it, whose others had the server more to themselves."""
        if any(reply.error or reply.completion_tokens is None for reply in self.replies):
            return None
        return sum(reply.completion_tokens or 0 for reply in self.replies) / self.wall_s


def fixed_length(output_tokens: int, hosted: bool) -> dict[str, Any]:
    """Hosted APIs reject or ignore ignore_eos, so there a reply may be shorter."""
    return {"max_tokens": output_tokens} | ({} if hosted else {"ignore_eos": True})


def run_batch(client: Client, requests: Sequence[tuple[str, dict[str, Any]]], *, read_metrics: bool = True) -> Batch:
    """Each request is a prompt and its fields."""
    before = draft_counters(client) if read_metrics else None
    replies = [Reply(error="the request was not sent", error_kind="connection") for _ in requests]
    go = threading.Event()

    def send(index: int) -> None:
        go.wait()
        replies[index] = client.chat(requests[index][0], **requests[index][1])

    # Daemon threads, not a pool: Ctrl-C must not wait for a five-minute prefill.
    threads = [threading.Thread(target=send, args=[index], daemon=True) for index in range(len(requests))]
    for thread in threads:
        thread.start()
    started = time.perf_counter()
    go.set()
    for thread in threads:
        thread.join()
    wall_s = time.perf_counter() - started

    drafts = total_drafts(
        [DraftCounters(r.drafted_tokens, r.accepted_tokens or 0) for r in replies if r.drafted_tokens]
    )
    if before and (after := draft_counters(client)):
        drafts = DraftCounters(after.drafted - before.drafted, after.accepted - before.accepted)
    return Batch(replies, wall_s, drafts)


def total_drafts(counters: Sequence[DraftCounters | None]) -> DraftCounters | None:
    known = [counter for counter in counters if counter]
    return DraftCounters(sum(c.drafted for c in known), sum(c.accepted for c in known)) if known else None
