"""Checks on the server's token counts: that it reuses its prompt cache, and that the counts can be true.

The first question about a document is cold, and the later ones are warm. Without a working cache, every warm question
reads the whole document again.
"""

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.gate.evidence import Evidence, Finding, Reading, Trouble
from orchestrator.measure.statistics import median
from orchestrator.measure.suites.suite import speeds_of_rows
from orchestrator.units import format_seconds

LARGEST_UBATCH = 4096
_TEMPLATE_OPENING_TOKENS = 128  # every prompt shares these
_NEW_WARM_TOKENS = 96  # the part of a warm prompt that is new: its question
_WARM_REPLIES_TO_GIVE_UP = 3
_FULL_SUITE_ITEMS = 121
_SHORTEST_TIMED_MS = 500
_NEGLIGIBLE_SAVING = 0.2

# The server's count of a prompt must lie between these shares of the tokens that were sent.
_MIN_REPORTED_SHARE = 0.99
_MAX_REPORTED_SHARE = 1.05
_LONGEST_QUESTION_TOKENS = 256
_MAX_CHARACTERS_PER_TOKEN = 8  # English takes about four
_CHARACTERS_THAT_MUST_COUNT = 20  # questions that differ by this much cannot all be one length in tokens


def prompt_cache(evidence: Evidence) -> Finding:
    """Check that the server finds enough of each warm prompt in its cache."""
    figures = speeds_of_rows(evidence.rows)
    ratio = figures.warm_cache_ratio
    if ratio is None:
        return _judge_without_ratio(evidence)

    wanted = evidence.settings.min_cache_ratio
    reread_tokens = round(figures.cache_gap_tokens or 0)
    detail = (
        f"warm prompts were {ratio:.1%} cached (needs {wanted:.0%}), with {reread_tokens:,} tokens read again; "
        f"all prompts {figures.overall_cache_ratio:.1%}"
    )
    if ratio >= wanted:
        return Finding("pass", detail)

    warm_replies = _warm_replies(evidence)
    if shows_no_reuse(evidence):
        cost = _describe_cost(warm_replies)
        return Finding("fail", f"no reuse: {detail}; {cost}", Trouble.NO_REUSE)
    if _falls_short_by_one_block(ratio, warm_replies, evidence):
        block_tokens = evidence.facts.block_tokens
        return Finding("pass", f"{detail}; that is enough, since it caches only whole blocks of {block_tokens} tokens")
    if wanted < 1 and _rereads_one_step(reread_tokens, warm_replies, evidence):
        enough_tokens = round(2 * max(reread_tokens, healthy_reread_tokens(evidence)) / (1 - wanted))
        detail = f"the server reads one ubatch or block again, so this prompt is too short to judge: {detail}"
        return Finding("unknown", detail, f"Set gate.prompt_tokens to {enough_tokens} or more.")
    return Finding("fail", f"partial reuse: {detail}", "Check that nothing else is using the server's slots.")


def cold_rows(evidence: Evidence) -> Finding:
    """Check that a prompt which was never sent before is not reported as mostly cached."""
    most_cached_tokens = None
    for row in evidence.answered:
        cached_tokens = row.reply.cached_tokens
        if row.warm or cached_tokens is None:
            continue
        is_mostly_cached = cached_tokens > (row.reply.prompt_tokens or 0) / 2
        if is_mostly_cached and reused_more_than_opening(row.reply, evidence):
            detail = f"{cached_tokens:,} tokens of a prompt never sent before were reported as cached"
            return Finding("fail", detail, Trouble.FALSE_COUNTS)
        most_cached_tokens = max(cached_tokens, most_cached_tokens or 0)
    if most_cached_tokens is None:
        return Finding("skipped", "the server reported no cached-token count for a new prompt")
    return Finding("pass", f"at most {most_cached_tokens} tokens of a new prompt were reported as cached")


def prompt_length(evidence: Evidence) -> Finding:
    """Check that the server's token counts can be true, and that they match the documents that were sent."""
    replies = evidence.all_replies
    for reply in replies:
        if impossible := _impossible_count(reply, evidence.facts.ctx_per_slot):
            return Finding("fail", f"a reply reports {impossible}", Trouble.FALSE_COUNTS)
    if not any(reply.prompt_tokens for reply in replies):
        return Finding("skipped", "the server reports no token counts")

    readings = [reading for reading in evidence.readings if reading.prompt_tokens]
    if not readings:
        return Finding("skipped", "no document was read; the counts of the short replies are plausible")
    for reading in readings:
        if sign := sign_of_cutting(reading):
            return Finding("fail", f"{reading.name} was cut short: {sign}", Trouble.PROMPT_CUT)
        if _has_grown(reading, evidence):
            detail = f"{reading.name} grew on its way to the model: {_describe_length(reading)}"
            return Finding("fail", detail, Trouble.FALSE_COUNTS)
    if evidence.stopped_early and not all(reading.sent_tokens for reading in readings):
        return Finding("skipped", "the gate stopped early, and without a tokenizer this check needs every answer")
    return Finding("pass", "; ".join(f"{reading.name}: {_describe_length(reading)}" for reading in readings))


def shows_no_reuse(evidence: Evidence) -> bool:
    """Return True if the server read every warm prompt from its start, though each was long enough to be cached."""
    warm_replies = _warm_replies(evidence)
    if len(warm_replies) < _WARM_REPLIES_TO_GIVE_UP:
        return False
    if any(reused_more_than_opening(reply, evidence) for reply in warm_replies):
        return False
    too_short_tokens = healthy_reread_tokens(evidence) + _NEW_WARM_TOKENS + _TEMPLATE_OPENING_TOKENS
    return all((reply.prompt_tokens or 0) > too_short_tokens for reply in warm_replies)


def healthy_reread_tokens(evidence: Evidence) -> int:
    """Return how much of a cached prompt a healthy server of this kind reads again, or 0 if none is known."""
    return max(evidence.claims.reread_tokens or 0, evidence.facts.block_tokens or 0)


def reused_tokens(reply: Reply, evidence: Evidence) -> int:
    """Return how many cached tokens a reply reports beyond the system prompt, which every request shares."""
    return (reply.cached_tokens or 0) - evidence.shared_opening_tokens


def reused_more_than_opening(reply: Reply, evidence: Evidence) -> bool:
    """Return True if the server reused some of the prompt's own text, and not only what opens every prompt."""
    return reused_tokens(reply, evidence) > _TEMPLATE_OPENING_TOKENS


def _warm_replies(evidence: Evidence) -> list[Reply]:
    """Return the replies to warm questions whose cached share is known."""
    replies = []
    for reading in evidence.readings:
        for row in reading.answered:
            if row.warm and row.reply.cached_share is not None:
                replies.append(row.reply)
    return replies


def _describe_cost(warm_replies: list[Reply]) -> str:
    """Say how long the full suite would take at the pace of these replies."""
    question_s = (median(reply.e2e_ms for reply in warm_replies) or 0) / 1000
    total = format_seconds(question_s * _FULL_SUITE_ITEMS)
    return f"at {format_seconds(question_s)} a question, the {_FULL_SUITE_ITEMS}-item suite would take about {total}"


def _falls_short_by_one_block(ratio: float, warm_replies: list[Reply], evidence: Evidence) -> bool:
    """Return True if the server reuses at least two whole blocks, and one more block would meet the wanted ratio."""
    block_tokens = evidence.facts.block_tokens
    if not block_tokens:
        return False
    prompt_tokens = median(reply.prompt_tokens for reply in warm_replies) or 1
    cached_tokens = median(reply.cached_tokens for reply in warm_replies) or 0
    ratio_with_block = ratio + block_tokens / prompt_tokens
    return cached_tokens >= 2 * block_tokens and ratio_with_block >= evidence.settings.min_cache_ratio


def _rereads_one_step(reread_tokens: int, warm_replies: list[Reply], evidence: Evidence) -> bool:
    """Return True if the server reads no more again than one ubatch or block, as a healthy one may."""
    step_tokens = healthy_reread_tokens(evidence)
    if not step_tokens:
        # The ubatch of a server at a URL is unknown, so any steady amount up to the largest in use may be one.
        read_tokens = [reply.read_tokens for reply in warm_replies]
        is_steady = max(read_tokens) - min(read_tokens) <= _NEW_WARM_TOKENS
        if evidence.claims.is_launched or not is_steady or not reused_more_than_opening(warm_replies[0], evidence):
            return False
        step_tokens = LARGEST_UBATCH
    return reread_tokens <= step_tokens + _NEW_WARM_TOKENS + _TEMPLATE_OPENING_TOKENS


def _judge_without_ratio(evidence: Evidence) -> Finding:
    """Judge the cache when no warm reply has usable counts."""
    warm_rows = [row for row in evidence.answered if row.warm]
    if not warm_rows:
        return Finding("unknown", "no second question about a document was answered")
    if any(row.reply.cached_tokens is not None for row in warm_rows):
        return Finding("unknown", "the server's cached-token counts cannot be true")
    return _judge_by_timing(evidence)


def _judge_by_timing(evidence: Evidence) -> Finding:
    """Judge the cache by how much sooner a warm prompt is answered than a cold one.

    A wait also has fixed costs, so this understates the reuse.
    """
    no_counts = "the server reports no cached-token counts"
    savings = [saving for saving in map(_time_saved, evidence.readings) if saving is not None]
    if not savings:
        return Finding("unknown", no_counts, Trouble.NO_CACHE_COUNTS)

    saved = min(savings)
    wanted = evidence.settings.min_cache_ratio
    detail = f"{no_counts}; by the clock, a warm prompt saves {saved:.0%} of the wait (needs {wanted:.0%})"
    if saved >= wanted:
        return Finding("pass", detail)
    if saved < _NEGLIGIBLE_SAVING:
        return Finding("fail", f"no reuse: {detail}", Trouble.NO_REUSE)
    return Finding("unknown", detail, Trouble.NO_CACHE_COUNTS)


def _time_saved(reading: Reading) -> float | None:
    """Return the share of a cold prompt's wait that a warm one saves, or None if the wait is too short to tell."""
    cold_ms = median(row.reply.ttft_ms for row in reading.answered if not row.warm)
    warm_ms = median(row.reply.ttft_ms for row in reading.answered if row.warm)
    return share_of_wait_saved(cold_ms, warm_ms)


def share_of_wait_saved(cold_ms: float | None, warm_ms: float | None) -> float | None:
    """Return how much shorter the second wait is, or None if a wait is unknown or the first is too short to tell."""
    if cold_ms is None or warm_ms is None or cold_ms < _SHORTEST_TIMED_MS:
        return None
    return max(1 - warm_ms / cold_ms, 0)


def _impossible_count(reply: Reply, context_tokens: int | None) -> str | None:
    """Describe a count in this reply that cannot be true, if it has one."""
    if min(reply.cached_tokens or 0, reply.completion_tokens or 0, reply.reasoning_tokens or 0) < 0:
        return "a negative count of tokens"
    if reply.completion_tokens == 0 and (reply.content or reply.reasoning):
        return "0 tokens for a reply that has text"
    prompt_tokens = reply.prompt_tokens
    if prompt_tokens is None:
        return None
    if prompt_tokens <= 0:
        return f"a prompt of {prompt_tokens:,} tokens"
    if reply.cached_tokens and reply.cached_tokens > prompt_tokens:
        return f"{reply.cached_tokens:,} cached tokens of a prompt of {prompt_tokens:,}"
    if context_tokens and prompt_tokens > context_tokens:
        return f"a prompt of {prompt_tokens:,} tokens in a context of {context_tokens:,}"
    return None


def sign_of_cutting(reading: Reading) -> str | None:
    """Describe what shows that the server read only part of a document, if anything does."""
    counted_rows = [row for row in reading.answered if row.reply.prompt_tokens]
    counts = {row.reply.prompt_tokens or 0 for row in counted_rows}
    if not counts:
        return None
    fewest = min(counts)
    if reading.sent_tokens:
        if fewest < reading.sent_tokens * _MIN_REPORTED_SHARE:
            return f"{reading.sent_tokens:,} tokens were sent, and {fewest:,} reported"
        return None

    # With no tokenizer, only the lengths in characters are there to go by.
    lengths = [reading.question_lengths[row.id] for row in counted_rows]
    if len(counts) == 1 and max(lengths) - min(lengths) >= _CHARACTERS_THAT_MUST_COUNT:
        return f"prompts of different lengths were all reported as {fewest:,} tokens"
    if len(reading.text) > fewest * _MAX_CHARACTERS_PER_TOKEN:
        return f"{len(reading.text):,} characters were reported as {fewest:,} tokens"
    return None


def _has_grown(reading: Reading, evidence: Evidence) -> bool:
    """Return True if the server reports more tokens than the document, the template and a question can explain."""
    template_tokens = evidence.division.prompt_tokens or 0
    sent_tokens = reading.sent_tokens or len(reading.text)
    most_tokens = sent_tokens * _MAX_REPORTED_SHARE + template_tokens + _LONGEST_QUESTION_TOKENS
    return (reading.prompt_tokens or 0) > most_tokens


def _describe_length(reading: Reading) -> str:
    if reading.sent_tokens:
        return f"{reading.sent_tokens:,} tokens sent, {reading.prompt_tokens:,} reported with the question"
    return f"{len(reading.text):,} characters sent, {reading.prompt_tokens:,} tokens reported"
