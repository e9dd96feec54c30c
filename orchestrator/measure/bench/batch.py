"""Several requests in flight at once, and the counters around them."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import DraftCounters, draft_counters
from orchestrator.endpoint.reply import ErrorKind, Reply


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
