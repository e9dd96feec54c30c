"""What to show while a server reads a long prompt."""

from collections.abc import Callable, Iterable

from orchestrator.endpoint.facts import ServerFacts, Software
from orchestrator.endpoint.reply import Reply
from orchestrator.endpoint.stream import Prefill
from orchestrator.progress import Progress
from orchestrator.units import format_seconds

_TOKENS_TO_TIME = 200  # a shorter prompt's time is mostly overhead


def show_reading(
    progress: Progress, label: str, facts: ServerFacts, tokens: int | None, earlier: Iterable[Reply]
) -> Callable[[Prefill], None] | None:
    """Announce a cold prompt. For a server that reports how far it has read, returns what shows its reports."""
    text = f"{label}: reading the document"
    timed = [reply for reply in earlier if reply.prefill_tps and reply.read_tokens >= _TOKENS_TO_TIME]
    if tokens and timed:
        speed = max(timed, key=lambda reply: reply.read_tokens).prefill_tps or 1
        text = f"{label}: reading {tokens:,} tokens, about {format_seconds(tokens / speed)} at the speed so far"
    progress.working(text)
    if facts.software is not Software.LLAMA_CPP:
        return None

    def show(prefill: Prefill) -> None:
        read, unread = prefill.processed - prefill.cache, prefill.total - prefill.processed
        if read > 0 and unread >= 0:
            left = format_seconds(unread * prefill.time_ms / read / 1000)
            done = f"{prefill.processed:,} of {prefill.total:,} tokens read, about {left} left"
            progress.working(f"{label}: {done}", prefill.processed, prefill.total)

    return show
