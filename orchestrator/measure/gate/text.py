"""Checks on the chat template, and on the text that comes back: its reasoning, leaked markup and loops."""

import hashlib
import math
import re
from functools import lru_cache
from pathlib import PurePath

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import TokenCounter
from orchestrator.endpoint.reply import Reply
from orchestrator.files import quoted
from orchestrator.measure import leaks
from orchestrator.measure.gate.evidence import NOTHING_ANSWERED, Claims, Evidence, Finding, Trouble, pass_if
from orchestrator.measure.gate.result import Status

_CHECKS_THAT_ASK_FOR_CODES = ("recall", "multi_turn", "isolation")
WORD_FOR_THINKING = re.compile("think|thought|reasoning", re.IGNORECASE)
_MOST_TAGS_TO_LOOK_UP = 50
_CLOSING_TAG_TOKENS = 8  # closing the reasoning takes a few tokens beyond the budget

_RULE_CHARACTERS = r"-=_*#. "  # healthy Markdown draws long runs of these
_SHORT_LOOP = re.compile(
    r"\ufffd"  # a broken character
    rf"|([^{_RULE_CHARACTERS}])\1{{23}}"  # any other character, 24 times
    rf"|(?![{_RULE_CHARACTERS}|:]{{8}})(.{{2,80}}?)\2{{11}}"  # a short piece that is not a table's rule, 12 times
    r"|(.)\3{199}",  # any character at all, 200 times
    re.DOTALL,
)
# A longer piece is a loop if it comes this many times in a row, and fills this many characters.
_LOOP_REPEATS = 4
_LOOP_CHARACTERS = 1000
_SAMPLE_CHARACTERS = 250
_SAMPLE_SPACING = 50
_TEXTS_REMEMBERED = 512
_SEARCHED_CHARACTERS = 100_000  # at each end of a text


def chat_template(evidence: Evidence) -> Finding:
    """Check that the served template is the entry's file, and record its source and its hash."""
    claims = evidence.claims
    served = evidence.facts.chat_template
    if not served:
        status: Status = "unknown" if claims.is_launched else "skipped"
        return Finding(status, "the server does not show its template")

    digest = f"sha256 {_sha256(served)[:12]}"
    if claims.template_file is None:
        source = "embedded in the model" if claims.is_launched else "as served"
        return Finding("pass", f"{source}, {digest}")
    name = PurePath(claims.template_file).name
    if served.split() != (claims.template_text or "").split():
        return Finding("fail", f"the served template ({digest}) is not {name}", "Look in the log for a template error.")
    return Finding("pass", f"the file {name}, {digest}")


def thinking_switch(evidence: Evidence) -> Finding:
    """Check that the rendered prompt has thinking switched the way that the entry declares."""
    declared = evidence.claims.reasoning
    if declared == "auto":
        return Finding("skipped", "no thinking mode is declared")
    if evidence.rendered is None:
        return Finding("skipped", "the server does not show its prompts")
    as_declared = evidence.rendered_on if declared == "on" else evidence.rendered_off
    if evidence.facts.is_behind_llama_swap and evidence.has_thinking_switch and evidence.rendered != as_declared:
        # A filter may set the switch in each request. The reasoning check judges whether one does.
        return Finding("skipped", "llama-swap shows a prompt without its filters")

    fix = "Use a template that reads enable_thinking (chat_template_file), and check extra_args."
    if declared == "off" and evidence.rendered.rstrip().endswith("<think>"):
        return Finding("fail", "thinking is declared off, but the prompt ends in an open <think>", fix)
    if not evidence.has_thinking_switch:
        # This is harmless for a model that always or never thinks. The reasoning check judges what it really does.
        return Finding("warn", "switching thinking on or off does not change the prompt", fix)
    if declared == "on" and evidence.rendered == evidence.rendered_off:
        return Finding("fail", "thinking is declared on, but the prompt has it switched off", fix)
    if declared == "off" and evidence.rendered == evidence.rendered_on:
        return Finding("fail", "thinking is declared off, but the prompt has it switched on", fix)
    return Finding("pass", f"the prompt has thinking switched {declared}, and the switch works")


def reasoning(evidence: Evidence) -> Finding:
    """Check that the model never reasons with thinking off, and reasons on at least half of the items with it on."""
    declared = evidence.claims.reasoning
    if declared == "on" and never_thinks(evidence):
        fix = 'Set reasoning = "off" and remove its -nothink twin, or add the model again with --no-twin.'
        return Finding("fail", "thinking is declared on, but this model's template has no thinking", fix)

    replies = [row.reply for row in evidence.answered]
    if declared == "off":  # one reply that reasons is too many, whatever was asked
        replies = evidence.main_replies + evidence.replies_for(*_CHECKS_THAT_ASK_FOR_CODES, "tool_calls")
    reasoned = [reply for reply in replies if reply.reasoning.strip() or reply.reasoning_tokens]
    detail = f"thinking is declared {declared}; {len(reasoned)} of {len(replies)} replies reasoned"
    if reasoned and reasoned[0].reasoning_field:
        detail += f" (in {reasoned[0].reasoning_field})"

    if declared == "auto" or not replies:
        return Finding("skipped", detail)
    if declared == "off" and reasoned:
        if evidence.has_thinking_switch and evidence.rendered == evidence.rendered_off:
            fix = 'The prompt has thinking off, so the model thinks by itself: set reasoning = "on".'
            return Finding("fail", detail, fix)
        return Finding("fail", detail, "The template ignores the switch, or something in extra_args overrides it.")
    if declared == "on" and len(reasoned) < len(replies) / 2:
        return Finding("fail", detail, Trouble.LEAKED_MARKUP)
    return Finding("pass", detail)


def reasoning_budget(evidence: Evidence) -> Finding:
    """Check that no reasoning runs past the entry's budget."""
    budget = evidence.claims.reasoning_budget
    longest_tokens = evidence.longest_reasoning_tokens
    if budget is None:
        return Finding("skipped", "no budget is set")
    if longest_tokens is None:
        return Finding("unknown", "the server neither counts reasoning tokens nor tokenizes text")
    detail = f"the longest reasoning took {longest_tokens} tokens (budget: {budget})"
    return pass_if(longest_tokens <= budget * 1.05 + _CLOSING_TAG_TOKENS, detail, Trouble.BUDGET_IGNORED)


def empty_at_budget(evidence: Evidence) -> Finding:
    """Check that the model still answers when the budget ends its reasoning."""
    claims = evidence.claims
    if not evidence.answered:
        return NOTHING_ANSWERED
    if claims.reasoning == "off":
        return Finding("skipped", "thinking is off")

    replies = [row.reply for row in evidence.answered]
    if not evidence.waives("dividend_echo"):  # that check says only that it was empty
        replies.append(evidence.division)
    empty = [reply for reply in replies if ran_out_of_budget(reply, claims)]
    if not empty:
        return Finding("pass", "no answer was lost to the reasoning budget")
    detail = (
        f"{len(empty)} replies used up the reasoning budget and gave no answer "
        f"({empty[0].completion_tokens} tokens, budget {claims.reasoning_budget or 'not given'}, finish_reason stop)"
    )
    return Finding("fail", detail, "Raise reasoning_budget, or have the system_prompt ask for a concise answer.")


def think_tags(evidence: Evidence) -> Finding:
    """Check that no special token, such as </think>, leaks into the content of a reply."""
    if not evidence.main_replies:
        return NOTHING_ANSWERED
    for reply in _replies_to_search(evidence):
        if token := leaked_token(reply.content, evidence):
            detail = f"{quoted(token)} is in the content of a reply: {quoted(reply.content)}"
            return Finding("fail", detail, Trouble.LEAKED_MARKUP)
    return Finding("pass", "none in content")


def degenerate_text(evidence: Evidence) -> Finding:
    """Check that no reply loops or holds a broken character."""
    if not evidence.main_replies:
        return NOTHING_ANSWERED
    for reply in _replies_to_search(evidence):
        for text in (reply.content, reply.reasoning):
            if reply.is_cut_off:  # the cut may have halved the last character
                text = text.removesuffix("\ufffd")
            if fault := degeneracy(text):
                return Finding("fail", fault, Trouble.NOISE)
    return Finding("pass", "no long repeats or broken characters")


def never_thinks(evidence: Evidence) -> bool:
    """Return True if the served template knows nothing of thinking, and no reply so far has shown any."""
    template = evidence.facts.chat_template
    if not template or evidence.has_thinking_switch or WORD_FOR_THINKING.search(template):
        return False
    replies = evidence.all_replies
    for reply in replies:
        if reply.reasoning.strip() or reply.reasoning_tokens or leaks.has_think_tag(reply.content):
            return False
    return bool(replies)


def ran_out_of_budget(reply: Reply, claims: Claims) -> bool:
    """Return True if the reasoning was cut at its budget, and the model then stopped without an answer."""
    if reply.content.strip() or reply.finish_reason != "stop" or claims.reasoning == "off":
        return False
    if claims.reasoning_budget is None:  # a server at a URL may have a budget that we were not told of
        return not claims.is_launched and bool(reply.reasoning.strip())
    return (reply.completion_tokens or 0) >= claims.reasoning_budget


def look_up_tags(client: Client, evidence: Evidence) -> None:
    """Ask the server's tokenizer about each new tag in the replies. Only a special token comes back as one token."""
    for reply in evidence.all_replies:
        for tag in leaks.tags_in(reply.content):
            if tag not in evidence.is_one_token and len(evidence.is_one_token) < _MOST_TAGS_TO_LOOK_UP:
                evidence.is_one_token[tag] = TokenCounter(client).exact_count(tag) == 1


def leaked_token(content: str, evidence: Evidence) -> str | None:
    """Return a special token in the content: a well-known one, or a tag that the template or the tokenizer has."""
    if token := leaks.known_token_in(content):
        return token
    template = evidence.facts.chat_template or ""
    for tag in leaks.tags_in(content):
        if tag in template or evidence.is_one_token.get(tag):
            return tag
    return None


@lru_cache(maxsize=_TEXTS_REMEMBERED)  # the gate judges all of its replies again after each exercise
def degeneracy(text: str) -> str | None:
    """Describe a broken character or a loop of any period in the text, or return None if it has neither."""
    if len(text) > 2 * _SEARCHED_CHARACTERS:
        text = text[:_SEARCHED_CHARACTERS] + text[-_SEARCHED_CHARACTERS:]
    if match := _SHORT_LOOP.search(text):
        return f"a reply holds {quoted(match[0], 30)}"

    # If a sample of the text comes again later, what lies between the two may be one turn of a loop.
    sample_starts: dict[str, int] = {}
    for position in range(len(text) - _SAMPLE_CHARACTERS + 1):
        sample = text[position : position + _SAMPLE_CHARACTERS]
        start = sample_starts.pop(sample, None)
        if position % _SAMPLE_SPACING == 0:
            sample_starts[sample] = position
        if start is None:
            continue
        period = position - start
        repeats = max(_LOOP_REPEATS, math.ceil(_LOOP_CHARACTERS / period))
        if not text.startswith(sample[:period], start + period * (repeats - 1)):  # this rules most out at little cost
            continue
        piece = text[start:position]
        if text.startswith(piece * repeats, start) and piece.strip(f"{_RULE_CHARACTERS}|:\n"):
            return f"a reply repeats the {period:,} characters of {quoted(piece, 30)} {repeats} times or more"
    return None


def _replies_to_search(evidence: Evidence) -> list[Reply]:
    """Return the replies whose text is searched for leaks and loops."""
    return evidence.main_replies + evidence.replies_for(*_CHECKS_THAT_ASK_FOR_CODES)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
