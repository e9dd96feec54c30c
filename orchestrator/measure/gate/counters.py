"""Do the server's token counts match what was sent, and can they be true?"""

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.gate.advice import Trouble, fix_for
from orchestrator.measure.gate.evidence import Evidence, Finding, Reading

_LEAST_SHARE, _MOST_SHARE = 0.99, 1.05  # of the tokens sent
_QUESTION_TOKENS = 256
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
    return (reading.prompt_tokens or 0) > sent_tokens * _MOST_SHARE + template_tokens + _QUESTION_TOKENS


def _sent_and_reported(reading: Reading) -> str:
    if reading.sent_tokens:
        return f"{reading.sent_tokens:,} tokens sent, {reading.prompt_tokens:,} reported with the question"
    return f"{reading.sent_characters:,} characters sent, {reading.prompt_tokens:,} tokens reported"
