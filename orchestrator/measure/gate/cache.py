"""Checks on the prompt cache. Without it every question reads the whole filing again.

Do the server's token counts match what was sent, and can they be true?
"""

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.gate.evidence import Evidence, Finding, Reading, Trouble, fix_for
from orchestrator.measure.statistics import median
from orchestrator.measure.suites.suite import speeds
from orchestrator.units import format_seconds

WARM_ROWS_TO_GIVE_UP = 3
_QUESTION_TOKENS = 96  # the part of a warm prompt that is new
PREAMBLE_TOKENS = 128  # the template's own opening, which every prompt shares
LARGEST_UBATCH = 4096
_SUITE_ITEMS = 121
_SHORTEST_TIMED_MS = 500
_NO_SAVING = 0.2


def _warm_replies(evidence: Evidence) -> list[Reply]:
    rows = [row for reading in evidence.readings for row in reading.answered]
    return [row.reply for row in rows if row.warm and row.reply.cached_share is not None]


def _reused_the_document(reply: Reply, evidence: Evidence) -> bool:
    return (reply.cached_tokens or 0) > PREAMBLE_TOKENS + evidence.shared_opening_tokens


def step_tokens(evidence: Evidence) -> int:
    """How much of a cached prompt a healthy server of this kind reads again."""
    return max(evidence.claims.reread_tokens or 0, evidence.facts.block_tokens or 0)


def shows_no_reuse(evidence: Evidence) -> bool:
    """True if the server read every warm prompt from its start, though each was long enough to have been cached."""
    warm = _warm_replies(evidence)
    if len(warm) < WARM_ROWS_TO_GIVE_UP or any(_reused_the_document(reply, evidence) for reply in warm):
        return False
    shortest_to_judge = step_tokens(evidence) + _QUESTION_TOKENS + PREAMBLE_TOKENS
    return all((reply.prompt_tokens or 0) > shortest_to_judge for reply in warm)


def prompt_cache(evidence: Evidence) -> Finding:
    found, wanted, warm = speeds(evidence.rows), evidence.settings.min_cache_ratio, _warm_replies(evidence)
    ratio, gap = found.warm_cache_ratio, round(found.cache_gap_tokens or 0)
    if ratio is None:
        if not any(row.warm for row in evidence.answered):
            return Finding("unknown", "no warm row was answered")
        if any(row.reply.cached_tokens is not None for row in evidence.answered if row.warm):
            return Finding("unknown", "its cached-token counts cannot be true")
        return _by_timing(evidence)
    detail = f"warm median {ratio:.2f} (needs {wanted:.2f}), overall {found.overall_cache_ratio:.2%}"
    detail += f", {gap:,} tokens re-read"
    if ratio >= wanted:
        return Finding("pass", detail)
    if shows_no_reuse(evidence):
        each_s = (median(reply.e2e_ms for reply in warm) or 0) / 1000
        each, total = format_seconds(each_s), format_seconds(each_s * _SUITE_ITEMS)
        cost = f"at {each} a question, the {_SUITE_ITEMS}-item suite would take about {total}"
        return Finding("fail", f"no reuse: {detail}; {cost}", fix_for(Trouble.NO_REUSE, evidence))

    prompt, block = median(reply.prompt_tokens for reply in warm) or 1, evidence.facts.block_tokens or 0
    cached = median(reply.cached_tokens for reply in warm) or 0
    if block and cached >= 2 * block and ratio + block / prompt >= wanted:
        return Finding("pass", f"{detail}; met once its {block}-token blocks are allowed for")
    # Behind a URL we do not know the ubatch, so any steady gap up to the largest in use may be one.
    gaps = [(reply.prompt_tokens or 0) - (reply.cached_tokens or 0) for reply in warm]
    steady = evidence.claims.model_path is None and max(gaps) - min(gaps) <= _QUESTION_TOKENS
    step = step_tokens(evidence)
    if not step and steady and _reused_the_document(warm[0], evidence):
        step = LARGEST_UBATCH
    if step and gap <= step + _QUESTION_TOKENS + PREAMBLE_TOKENS and wanted < 1:
        enough = round(2 * max(gap, step_tokens(evidence)) / (1 - wanted))
        detail = f"it re-reads one ubatch or block, and the prompt is too short to judge: {detail}"
        return Finding("unknown", detail, f"Set gate.prompt_tokens to {enough} or more.")
    return Finding("fail", f"partial reuse: {detail}", "Check that nothing else is using the server's slots.")


def _time_saved(reading: Reading) -> float | None:
    """The share of a cold prompt's wait that a warm one is spared. None if the cold wait is too short to tell by."""
    cold_ms = median(row.reply.ttft_ms for row in reading.answered if not row.warm)
    warm_ms = median(row.reply.ttft_ms for row in reading.answered if row.warm)
    if cold_ms is None or warm_ms is None or cold_ms < _SHORTEST_TIMED_MS:
        return None
    return max(1 - warm_ms / cold_ms, 0)


def _by_timing(evidence: Evidence) -> Finding:
    """For a server that counts no cached tokens. A wait also has fixed costs, so this errs low."""
    no_counts, wanted = "the server reports no cached-token counts", evidence.settings.min_cache_ratio
    saved = min((share for share in map(_time_saved, evidence.readings) if share is not None), default=None)
    if saved is None:
        return Finding("unknown", no_counts, fix_for(Trouble.NO_CACHE_COUNTS, evidence))
    detail = f"{no_counts}; by the clock, a warm prompt saves {saved:.0%} of the wait (needs {wanted:.0%})"
    if saved >= wanted:
        return Finding("pass", detail)
    if saved < _NO_SAVING:
        return Finding("fail", f"no reuse: {detail}", fix_for(Trouble.NO_REUSE, evidence))
    return Finding("unknown", detail, fix_for(Trouble.NO_CACHE_COUNTS, evidence))


def cold_rows(evidence: Evidence) -> Finding:
    cold = [row for row in evidence.answered if not row.warm and row.reply.cached_tokens is not None]
    if not cold:
        return Finding("skipped", "no cold row came with a cached-token count")
    for row in cold:
        mostly_cached = (row.reply.cached_tokens or 0) > (row.reply.prompt_tokens or 0) / 2
        if mostly_cached and _reused_the_document(row.reply, evidence):
            detail = f"{row.reply.cached_tokens:,} tokens of a prompt never sent before were reported as cached"
            fix = "Its counters cannot be trusted; is --cache-reuse on, or a proxy in between?"
            return Finding("fail", detail, fix)
    return Finding("pass", f"at most {max(row.reply.cached_tokens or 0 for row in cold)} tokens were cached")


_LEAST_SHARE, _MOST_SHARE = 0.99, 1.05  # of the tokens sent
_COUNTERS_QUESTION_TOKENS = 256
_MOST_CHARACTERS_A_TOKEN = 8  # English takes about four
_CHARACTERS_THAT_MUST_COUNT = 20  # questions that differ by this much cannot all be one length in tokens


def prompt_length(evidence: Evidence) -> Finding:
    replies = evidence.replies + evidence.replies_for()
    for reply in replies:
        if impossible := _impossible(reply, evidence.facts.ctx_per_slot):
            fix = "No figure that rests on its counts can be trusted. Look for a proxy, or try another version."
            return Finding("fail", f"a reply reports {impossible}", fix)
    if not any(reply.prompt_tokens for reply in replies):
        return Finding("skipped", "the server reports no token counts")
    readings = [reading for reading in evidence.readings if reading.prompt_tokens]
    for reading in readings:
        if cut := _cut(reading):
            return Finding("fail", f"{reading.name} was cut short: {cut}", fix_for(Trouble.PROMPT_CUT, evidence))
        if _is_inflated(reading, evidence):
            fix = "Look for a proxy or a template that adds to the prompt."
            return Finding("fail", f"{reading.name} grew: {_sent_and_reported(reading)}", fix)
    if not readings:
        return Finding("skipped", "the short replies' counts can be true; no document was read")
    if evidence.stopped_early and not all(reading.sent_tokens for reading in readings):
        return Finding("skipped", "with no tokenizer it takes every question, and the gate stopped early")
    return Finding("pass", "; ".join(f"{reading.name}: {_sent_and_reported(reading)}" for reading in readings))


def _impossible(reply: Reply, context: int | None) -> str | None:
    prompt, cached, completion = reply.prompt_tokens, reply.cached_tokens, reply.completion_tokens
    if min(cached or 0, completion or 0, reply.reasoning_tokens or 0) < 0:
        return "a negative count of tokens"
    if completion == 0 and (reply.content or reply.reasoning):
        return "0 tokens for a reply that has text"
    if prompt is None:
        return None
    if prompt <= 0:
        return f"a prompt of {prompt:,} tokens"
    if cached and cached > prompt:
        return f"{cached:,} cached tokens of a prompt of {prompt:,}"
    if context and prompt > context:
        return f"a prompt of {prompt:,} tokens in a context of {context:,}"
    return None


def _cut(reading: Reading) -> str | None:
    counted = [row for row in reading.answered if row.reply.prompt_tokens]
    counts = {row.reply.prompt_tokens or 0 for row in counted}
    if reading.sent_tokens:
        is_short = min(counts) < reading.sent_tokens * _LEAST_SHARE
        return f"{reading.sent_tokens:,} tokens were sent, and {min(counts):,} reported" if is_short else None
    lengths = [reading.question_lengths[row.id] for row in counted]
    if len(counts) == 1 and max(lengths) - min(lengths) >= _CHARACTERS_THAT_MUST_COUNT:
        return f"prompts of different lengths were all reported as {min(counts):,} tokens"
    if reading.sent_characters > min(counts) * _MOST_CHARACTERS_A_TOKEN:
        return f"{reading.sent_characters:,} characters were reported as {min(counts):,} tokens"
    return None


def _is_inflated(reading: Reading, evidence: Evidence) -> bool:
    template_tokens = (evidence.division_streamed or Reply()).prompt_tokens or 0
    sent_tokens = reading.sent_tokens or reading.sent_characters
    return (reading.prompt_tokens or 0) > sent_tokens * _MOST_SHARE + template_tokens + _COUNTERS_QUESTION_TOKENS


def _sent_and_reported(reading: Reading) -> str:
    if reading.sent_tokens:
        return f"{reading.sent_tokens:,} tokens sent, {reading.prompt_tokens:,} reported with the question"
    return f"{reading.sent_characters:,} characters sent, {reading.prompt_tokens:,} tokens reported"
